"""Ways to start, shield and stop asyncio tasks."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from .errors import ServiceError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# The event loop holds tasks only weakly.
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start work that must finish even if the call that began it is cancelled."""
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


async def run_to_completion(work: Awaitable[T]) -> T:
    """Put off a cancellation until `work` is over, so that what it makes can be found and removed."""
    task = asyncio.ensure_future(work)
    cancelled = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        _ = task.cancelled() or task.exception()
        raise cancelled
    return task.result()


async def cancel_and_wait(task: asyncio.Task[Any] | None) -> None:
    if task is not None:
        task.cancel()
        await asyncio.wait([task])


def abandon(task: asyncio.Future[Any]) -> None:
    """Cancel work that nobody will wait for."""
    task.cancel()
    silence(task)


def silence(task: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging its error, if nobody waits for it by then."""
    task.add_done_callback(lambda _: task.cancelled() or task.exception())


async def run_all(works: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run them together. The first failure stops the others, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(work) for work in works]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
    return [task.result() for task in tasks]


async def repeat(work: Callable[[], Awaitable[None]], pause: Callable[[], float], delay: float = 0) -> None:
    await asyncio.sleep(delay)
    while True:
        try:
            await work()
        except Exception:
            logger.exception("A periodic task failed")
        await asyncio.sleep(pause())


def _finished(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    error = None if task.cancelled() else task.exception()
    if isinstance(error, ServiceError):
        logger.warning("Background work failed: %s", error.message)
    elif error is not None:
        logger.error("Background work failed", exc_info=error)
