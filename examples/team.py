"""A manager hands part of its task to a sub-agent. Each has its own sandbox, and only one has the file.

python examples/team.py    # with HF_TOKEN set
"""

from pathlib import Path
from typing import Any

from smolagents import InferenceClientModel, Model

from sandgate import CodeAgent

TASK = "What share of the orders is paid? Answer with a percentage."


def main(model: Model) -> Any:
    clerk = CodeAgent(
        [],
        model,
        name="clerk",
        description="Has the orders, and counts or adds up whatever you ask.",
        additional_authorized_imports=["csv"],
        executor_kwargs={"files": [Path(__file__).with_name("orders.csv")]},
    )
    # Leaving the block ends both sandboxes.
    with CodeAgent([], model, managed_agents=[clerk]) as manager:
        return manager.run(TASK)


if __name__ == "__main__":
    print(main(InferenceClientModel()))
