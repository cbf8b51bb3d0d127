"""A handle that interrupts one particular step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from ..errors import InvalidRequestError


class Stop:
    """Interrupts one step, even if it is pulled before that step starts. Any thread may pull it."""

    def __init__(self) -> None:
        self.pulled = False
        self._actions: list[Callable[[], object]] = []

    def pull(self) -> None:
        # No lock, so that a signal handler can call this.
        self.pulled = True
        for action in tuple(self._actions):
            action()

    @contextlib.contextmanager
    def on_pull(self, action: Callable[[], object]) -> Iterator[None]:
        """Call `action` on each pull until the block ends, and at once if there was a pull already."""
        self._actions.append(action)
        try:
            if self.pulled:
                action()
            yield
        finally:
            self._actions.remove(action)


def check_stop(stop: object) -> None:
    if not isinstance(stop, Stop | None):
        raise InvalidRequestError(f"stop must be a sandgate.Stop, not a {type(stop).__name__}.")


# Inside a host tool of a Sandbox, the Stop of the step that called the tool.
calling_step: ContextVar[Stop | None] = ContextVar("sandgate_calling_step", default=None)
