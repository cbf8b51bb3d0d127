"""Stands in for a model that calls tools."""

from smolagents import ChatMessage, MessageRole, Model
from smolagents.models import ChatMessageToolCall, ChatMessageToolCallFunction


class CallingModel(Model):
    """Makes the given calls in order. Each is a tool's name and its arguments."""

    def __init__(self, *calls):
        super().__init__()
        self.calls = list(calls)

    def generate(self, messages, **options):
        name, arguments = self.calls.pop(0)
        function = ChatMessageToolCallFunction(arguments, name)
        call = ChatMessageToolCall(function, str(len(self.calls)), "function")
        return ChatMessage(MessageRole.ASSISTANT, "", [call])
