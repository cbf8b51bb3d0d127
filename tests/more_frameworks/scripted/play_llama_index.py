import asyncio

from llama_index.core.llms import ChatMessage
from llama_index.core.llms.mock import MockFunctionCallingLLM

from examples.frameworks.with_llama_index import main

steps = ["total = 2 * price('tea')", "price('soup')", "total + price('cake')"]


def reply(messages, **_):
    if steps:
        return ChatMessage(role="assistant", content=f"<execute>{steps.pop(0)}</execute>")
    seen = [message.content for message in messages if message.role == "user"]
    return ChatMessage(role="assistant", content="\n".join(seen))


print(asyncio.run(main(MockFunctionCallingLLM(response_generator=reply, is_chat_model=True))))
