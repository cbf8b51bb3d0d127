"""Runs a step that has `await` outside any function, and fits tools into event loops."""

from __future__ import annotations

import asyncio
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from types import AsyncGeneratorType, GeneratorType
from typing import Any

# One loop serves every step, so that tasks, locks and connections can be used in the next.
_loop: asyncio.AbstractEventLoop | None = None
_spare_loops: list[asyncio.AbstractEventLoop] = []
_other_task: weakref.ref[asyncio.Task[Any]] | None = None


def _step_loop() -> asyncio.AbstractEventLoop:
    global _loop
    if _loop is None or _loop.is_closed():
        _loop = asyncio.new_event_loop()
    return _loop


def _finish(task: asyncio.Future[Any]) -> Any:
    """Not `run_until_complete`: its callback can outlast an interrupt, and would stop a later run."""
    loop, waiting = task.get_loop(), True
    task.add_done_callback(lambda _: loop.stop() if waiting else None)
    try:
        while not task.done():
            loop.run_forever()
    finally:
        waiting = False
    return task.result()


def run_step(coroutine: Coroutine[Any, Any, Any]) -> None:
    loop = _step_loop()
    asyncio.set_event_loop(loop)
    earlier = asyncio.all_tasks(loop)
    task = loop.create_task(coroutine)
    run = asyncio.run

    def run_nested(*args: Any, **kwargs: Any) -> Any:
        """`asyncio.run` for a step that also awaits. The step's own loop stands still meanwhile."""
        if asyncio._get_running_loop() is not loop or asyncio.current_task() is not task:
            return run(*args, **kwargs)
        try:
            return call_outside_loop(lambda: run(*args, **kwargs))
        finally:
            asyncio.set_event_loop(loop)

    asyncio.run = run_nested
    try:
        _finish(task)
    except BaseException as error:
        # A signal handler's exception ends the step too, and leaves its task waiting.
        if isinstance(error, (KeyboardInterrupt, SystemExit)) or not task.done():
            _cancel_new_tasks(loop, earlier)
        raise
    finally:
        asyncio.run = run


def _cancel_new_tasks(loop: asyncio.AbstractEventLoop, earlier: set[asyncio.Task[Any]]) -> None:
    """Cancel again those that are slow to clean up, or they would go on inside a later step."""
    for seconds in (0.5, 0.1, 0.1, 0.1):
        if not (tasks := asyncio.all_tasks(loop) - earlier):
            return
        for task in tasks:
            task.cancel()
        _finish(loop.create_task(asyncio.wait(tasks, timeout=seconds)))


def call_outside_loop(function: Callable[[], Any]) -> Any:
    """Hide the running loop from `function`, so that it can run a loop of its own."""
    loop = asyncio._get_running_loop()
    task = asyncio.current_task() if loop else None
    if task:
        asyncio._leave_task(task.get_loop(), task)
    asyncio._set_running_loop(None)
    try:
        return function()
    finally:
        asyncio._set_running_loop(loop)
        if task:
            asyncio._enter_task(task.get_loop(), task)


def complete(awaitable: Awaitable[Any]) -> Any:
    """Wait for an awaitable from plain code, on a loop that stays open for the connections made on it."""
    loop = _step_loop() if threading.current_thread() is threading.main_thread() else None
    if loop is not None and not loop.is_running():
        return _run_on(loop, awaitable)
    try:
        loop = _spare_loops.pop()
    except IndexError:
        loop = asyncio.new_event_loop()
    try:
        return _run_on(loop, awaitable)
    finally:
        _spare_loops.append(loop)


def _run_on(loop: asyncio.AbstractEventLoop, awaitable: Awaitable[Any]) -> Any:
    task = asyncio.ensure_future(awaitable, loop=loop)
    try:
        return call_outside_loop(lambda: _finish(task))
    finally:
        task.cancel()


def has_other_tasks() -> bool:
    """Whether the running loop has more to do than the current task."""
    global _other_task
    current, other = asyncio.current_task(), _other_task() if _other_task else None
    # The task that was found last time saves listing them all for each of many calls.
    if (
        other is None
        or other is current
        or other.done()
        or other.get_loop() is not asyncio.get_running_loop()
    ):
        other = next((task for task in asyncio.all_tasks() if task is not current), None)
        _other_task = None if other is None else weakref.ref(other)
    return other is not None


def ready(value: Any) -> Any:
    """An awaitable that gives what a tool has returned already.

    Work that has yet to be done still fails to be awaited, as in `gather(calls)` without the star.
    """
    if inspect.isawaitable(value) or callable(value):
        return value
    if isinstance(value, (GeneratorType, AsyncGeneratorType, Future)):
        return value
    if type(value) in (list, tuple, set) and inspect.isawaitable(next(iter(value), None)):
        return value
    return _give(value)


async def _give(value: object) -> object:
    return value
