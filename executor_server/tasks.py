"""Work that must finish even if the call that began it is cancelled."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from .errors import ServiceError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_finished)
    return task


async def finish_spawned(timeout: float) -> None:
    """Wait for the spawned work, and for what that spawns."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + timeout
    while (mine := [task for task in _running if task.get_loop() is loop]) and loop.time() < deadline:
        await asyncio.wait(mine, timeout=deadline - loop.time())


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if isinstance(error, ServiceError):
        logger.warning("Background work failed: %s", error.message)
    elif error is not None:
        logger.error("Background work failed", exc_info=error)
