"""Stops the request that the main thread is serving: once, and only where that is safe."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found,unused-ignore]
from _thread import get_ident
from sys import _getframe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, TypeVar

    from executor_api.framing import Header

    T = TypeVar("T")

_set_handler, _SIGINT = signal.signal, signal.SIGINT
_LOOP_MODULES = ("asyncio.", f"{__package__}.steps.event_loop")
_LOOP_RUNNERS = ("run_forever", "run_until_complete", "run_step", "call_outside_loop")
# Generators and coroutines, which run inside a task and can take any exception.
_RESUMABLE = 0x20 | 0x80 | 0x200
# A callback that is written in C may block for good, with a frame of asyncio's as the innermost.
_MAX_DELAYS = 25


class Job:
    """A request for the main thread. A `rejoin` changes `id` and `epoch`."""

    def __init__(self, header: Header, payload: bytes, epoch: int) -> None:
        self.header = header
        self.payload = payload
        self.id: int = header["id"]
        self.epoch = epoch
        self.asked_to_stop = False
        self.interrupted = False
        self.delays = 0
        self.done = False


class Interrupts:
    """Raises an interrupt only inside `allow`. As a context manager, it delays one until the block ends."""

    def __init__(self, on_ask: Callable[[Job], None], signal_again: Callable[[], bool]) -> None:
        self.job: Job | None = None
        # Gives the id of the request that a SIGINT is meant for, on a backend that can tell.
        self.signalled_request: Callable[[], int | None] = lambda: None
        # Runs at the next safe point of the main thread.
        self.pending: Callable[[], None] | None = None
        # Another thread's way to end the step. It raises, so it waits as an interrupt does.
        self.ending: Callable[[], None] | None = None
        self._on_ask = on_ask
        self._signal_again = signal_again
        self._main = get_ident()
        self._armed = False
        # The outermost frame in a `with` block. A count would stay up if an exception skipped the exit.
        self._holder: FrameType | None = None
        # The code's own signal handlers that wait for that block to end, with their frames.
        self._handlers: dict[int, tuple[Callable[[int, Any], object], object]] = {}

    def listen(self) -> None:
        """Take SIGINT, perhaps back from the model's code."""
        if get_ident() == self._main:
            try:  # noqa: SIM105 - contextlib would slow the start
                _set_handler(_SIGINT, self._on_sigint)
            except ValueError:
                pass  # The guest is a thread of another program, which keeps its signals.

    def _on_sigint(self, number: int, frame: FrameType | None) -> None:
        job = self.job
        if job is not None and self.signalled_request() in (None, job.id):
            self.ask(job)
        self.deliver(frame)

    def ask(self, job: Job) -> None:
        if not job.asked_to_stop:
            job.asked_to_stop = True
            self._on_ask(job)

    def run_handler(self, handler: Callable[[int, Any], object], number: int, frame: Any) -> None:
        """Run one of the code's signal handlers, which may raise only where an interrupt could."""
        self._handlers[number] = handler, frame
        self.deliver(frame)

    def _run_handlers(self) -> None:
        for number in [*self._handlers]:
            if waiting := self._handlers.pop(number, None):
                try:
                    waiting[0](number, waiting[1])
                except BaseException:
                    if self._armed:
                        raise

    def _is_held(self) -> bool:
        frame: FrameType | None = _getframe(1)
        while frame is not None and frame is not self._holder:
            frame = frame.f_back
        return frame is not None

    def deliver(self, frame: FrameType | None = None) -> None:
        """A signal's handler gives the frame in which the signal landed, for `_first_landing` to find."""
        if self._holder is not None and self._is_held():
            return
        if self._handlers:
            self._run_handlers()
        job = self.job
        if job is None or not self._armed:
            return
        interrupt = job.asked_to_stop and not job.interrupted
        if interrupt or self.ending:
            if _runs_a_loop(_first_landing()) and job.delays < _MAX_DELAYS and self._signal_again():
                job.delays += 1
                return
            if interrupt:
                job.interrupted = True
                raise KeyboardInterrupt
            ending, self.ending = self.ending, None
            if ending is not None:
                ending()
        pending, self.pending = self.pending, None
        if pending is not None:
            pending()

    def allow(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that an interrupt may stop."""
        try:
            self._armed = True
            self.deliver()
            return function(*arguments)
        finally:
            self._armed = False

    def switch_to(self, job: Job | None) -> None:
        self._armed, self._holder, self.pending, self.ending = False, None, None, None
        self.job = job

    def on_main_thread(self) -> bool:
        return get_ident() == self._main

    def __enter__(self) -> None:
        if get_ident() == self._main and (self._holder is None or not self._is_held()):
            self._holder = _getframe(1)

    def __exit__(self, *exception: object) -> None:
        if self._holder is _getframe(1):
            self._holder = None
            self.deliver()


def _first_landing() -> FrameType | None:
    """Where an exception would come out. An interrupt can arrive while an earlier signal is being served."""
    landing = None
    caller: FrameType | None = _getframe(1)
    while caller:
        if caller.f_code is Interrupts.deliver.__code__:
            landing = caller.f_locals["frame"] or landing
        caller = caller.f_back
    return landing


def _runs_a_loop(frame: FrameType | None) -> bool:
    """Whether asyncio is starting a loop, stopping it, or between two of its tasks.

    An exception there can leave the loop marked as running, or a task that never gets a turn again.
    """
    while frame and str(frame.f_globals.get("__name__")).startswith(_LOOP_MODULES):
        if frame.f_code.co_flags & _RESUMABLE:
            break
        if frame.f_code.co_name in _LOOP_RUNNERS:
            return True
        frame = frame.f_back
    return False
