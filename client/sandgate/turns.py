"""Lets a session's callers take turns, in order of arrival, from any thread or event loop."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextvars import ContextVar
from typing import TypeVar

from .errors import ReentryError
from .waiting import Waiting

T = TypeVar("T")


class _Turn:
    ready: Future[None] | None = None


# A context, unlike a thread's id, tells tasks apart and follows a tool into asyncio.to_thread.
_held: ContextVar[tuple[_Turn, ...]] = ContextVar("sandgate_turns", default=())


def in_a_turn() -> bool:
    """Whether the caller is a tool or callback of some step, so that its arguments may be a sandbox's."""
    return bool(_held.get())


class Turns:
    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        self._lock = threading.Lock()
        self._line: deque[_Turn] = deque()

    async def take(self, work: Callable[[], Awaitable[T]]) -> T:
        turn, held = _Turn(), _held.get()
        try:
            with self._lock:
                if self._line:
                    if self._line[0] in held:
                        raise ReentryError(
                            "A tool or callback cannot use the sandbox whose step is waiting for it. "
                            "Return the data from the tool, or use a second sandbox."
                        )
                    turn.ready = Future()
                self._line.append(turn)
            if turn.ready is not None:
                await self._waiting.wait(turn.ready)
            _held.set((*held, turn))
            return await work()
        finally:
            self._leave(turn)
            _held.set(held)

    def _leave(self, turn: _Turn) -> None:
        with self._lock:
            if turn in self._line:
                self._line.remove(turn)
            ready = self._line[0].ready if self._line else None
        if ready is not None:
            # It has its turn already, or was cancelled and is about to leave.
            with contextlib.suppress(InvalidStateError):
                ready.set_result(None)
