import json

from crewai import BaseLLM

from examples.frameworks.with_crewai import main

# The same code comes twice, and must not be answered from a cache.
steps = ["total = 0", "total", "total = sum(n * n for n in range(101))", "total"]


class Scripted(BaseLLM):
    def call(self, messages, *_, **__):
        if steps:
            return f"Thought: compute\nAction: python\nAction Input: {json.dumps({'code': steps.pop(0)})}"
        seen = [message["content"] for message in messages if message["role"] == "assistant"]
        return f"Final Answer: the sum is {seen[-1].rpartition('Observation:')[2].strip()}"


print(main(Scripted(model="scripted")))
