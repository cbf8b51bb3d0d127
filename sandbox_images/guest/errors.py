"""The guest's own exceptions, and Python's by name."""

from __future__ import annotations

import builtins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

BUILTIN_EXCEPTIONS = {
    name: kind
    for name, kind in vars(builtins).items()
    if isinstance(kind, type) and issubclass(kind, Exception)
}


def refuse_in_child(name: str, /, *args: object, **kwargs: object) -> NoReturn:
    """What a call to the tool `name` does in a process that the code started."""
    raise RuntimeError(
        f"{name}() cannot be called from a child process. Call it from the main one, or use threads."
    )


class RequestError(Exception):
    """Fails a request with one of the protocol's codes."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class FinalAnswer(SystemExit):
    """Unwinds code that has answered. As a SystemExit it ends a thread quietly and stops an event loop."""


class StepEnded(SystemExit):
    """Ends a thread that still works for a step which is over."""
