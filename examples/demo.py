"""A CodeAgent analyses a file of made-up orders in a Wasm sandbox, with a tool that runs on the host.

For a real model, set SANDGATE_DEMO_MODEL to its name. It is called through Hugging Face's inference
providers (with HF_TOKEN), or at SANDGATE_DEMO_URL, any OpenAI-compatible address (with SANDGATE_DEMO_KEY).
"""

import os
from pathlib import Path
from typing import Any

from smolagents import ChatMessage, CodeAgent, InferenceClientModel, MessageRole, Model, tool

from sandgate import SandboxExecutor

TASK = "Which region in orders.csv has the highest paid revenue in euros, and how much is it?"

# This stays in the agent's process, as a database connection or an API key would.
EUROS_PER_UNIT = {"EUR": 1.0, "GBP": 1.17, "JPY": 0.0061, "USD": 0.92}

SCRIPT = [
    """\
import csv
with open("orders.csv", newline="") as file:
    orders = list(csv.DictReader(file))
print(len(orders), "orders, such as", orders[0])
collections.Counter(order["status"] for order in orders)""",
    """\
rates = {code: euro_rate(code) for code in sorted({order["currency"] for order in orders})}
print(rates)""",
    """\
revenue = collections.Counter()
for order in orders:
    if order["status"] == "paid":
        revenue[order["region"]] += float(order["amount"]) * rates[order["currency"]]
for region, euros in revenue.most_common():
    print(f"{region:10}{euros:10,.2f}")""",
    """\
region, euros = revenue.most_common(1)[0]
final_answer(f"{region}, with {euros:,.2f} euros")""",
]


@tool
def euro_rate(currency: str) -> float:
    """Return what one unit of a currency is worth in euros.

    Args:
        currency: A code such as "USD".
    """
    return EUROS_PER_UNIT[currency]


class Script(Model):
    """Plays SCRIPT in place of a language model."""

    def __init__(self) -> None:
        super().__init__(model_id="scripted steps")
        self.steps = iter(SCRIPT)

    def generate(self, *messages: Any, **options: Any) -> ChatMessage:
        return ChatMessage(MessageRole.ASSISTANT, f"<code>\n{next(self.steps)}\n</code>")


def choose_model() -> Model:
    name = os.environ.get("SANDGATE_DEMO_MODEL")
    if not name:
        print("The steps are scripted, and the sandbox is real. For a real model, set SANDGATE_DEMO_MODEL.")
        return Script()
    print(f"The steps are written by the model {name}.")
    url, key = os.environ.get("SANDGATE_DEMO_URL"), os.environ.get("SANDGATE_DEMO_KEY")
    if not url:
        return InferenceClientModel(name)
    # Without a key of its own, the client would send the user's Hugging Face token to that address.
    return InferenceClientModel(url, api_key=key or "none", model=name)


def main() -> None:
    model = choose_model()
    with SandboxExecutor(files=[Path(__file__).with_name("orders.csv")]) as executor:
        agent = CodeAgent([euro_rate], model, executor=executor, instructions=executor.instructions)
        print(f"Answer: {agent.run(TASK)}")


if __name__ == "__main__":
    main()
