"""Data analysis in a Docker container that ends in a plot. The model sees what it draws.

python examples/plot.py    # with HF_TOKEN set, and a Docker engine; writes charts/orders.png
"""

from pathlib import Path
from typing import Any

from smolagents import InferenceClientModel, Model

from sandgate import CodeAgent

TASK = """Draw a bar chart of the number of paid orders by region, from orders.csv.
Show it and check it. Then save it as orders.png, and give the figure as your answer."""
VISION_MODEL = "Qwen/Qwen2.5-VL-72B-Instruct"


def main(model: Model, output_dir: Path = Path("charts")) -> Any:
    with CodeAgent(
        [],
        model,
        additional_authorized_imports=["pandas", "matplotlib.pyplot"],
        executor_type="docker",
        executor_kwargs={
            "files": [Path(__file__).with_name("orders.csv")],
            "output_dir": output_dir,
            "network": False,
        },
        observe_images=True,
    ) as agent:
        return agent.run(TASK)


if __name__ == "__main__":
    main(InferenceClientModel(VISION_MODEL))
