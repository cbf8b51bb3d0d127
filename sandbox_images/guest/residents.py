"""What the guest's long-lived parts share with exact checkpoints, which move them to another process."""

from __future__ import annotations

import _thread
from _thread import allocate_lock, get_ident, start_new_thread
from time import monotonic, sleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")


class Turn:
    """A lock that a thread holds except while it waits for input. Whoever takes it has paused that thread."""

    def __init__(self) -> None:
        self.lock = allocate_lock()

    def wait(self, function: Callable[..., T], *arguments: Any) -> T:
        self.lock.release()
        try:
            return function(*arguments)
        finally:
            self.lock.acquire()


class Resident:
    """A part that does not go back in time. Its methods but `pause` and `resume` run while it is paused."""

    def pause(self, seconds: float) -> bool:
        """Stop its threads between two pieces of work. False if they did not get there in time."""
        raise NotImplementedError

    def resume(self) -> None:
        raise NotImplementedError

    def descriptors(self) -> list[int]:
        """Those that it has open, beyond what the guest started with."""
        return []

    def anchors(self) -> list[object]:
        """Objects that are older than every checkpoint, and so are handed over by their address."""
        return []

    def park(self) -> None:
        """In a parked copy, close what the running guest must be able to close for good."""

    def hand_over(self) -> Any:
        """What the next process needs to carry on. It is pickled, and may hold sockets."""
        raise NotImplementedError

    def take_over(self, state: Any) -> None:
        """Carry on from `state`, with new threads."""
        raise NotImplementedError


class Process:
    """A process has one guest."""

    # In the order in which they are paused: each may wait for those after it.
    residents: list[Resident] = []  # noqa: RUF012
    # The kernel's id of each thread that a restored guest can do without or starts again, by Python's.
    own_threads: dict[int, int] = {}  # noqa: RUF012
    # The work of those that have yet to enter that table.
    starting: list[object] = []  # noqa: RUF012
    # True while a fork makes a copy of the guest, and not a child of the code's.
    copying = False
    # Until then, the guest before this one may still have threads that count against the limit.
    crowded_until = 0.0


def start_own_thread(function: Callable[..., object], *arguments: object) -> None:
    Process.starting.append(function)
    while True:
        try:
            start_new_thread(_run_own_thread, (function, arguments))
            return
        except RuntimeError:
            if monotonic() > Process.crowded_until:
                Process.starting.remove(function)
                raise
            sleep(0.005)


def _run_own_thread(function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    Process.own_threads[get_ident()] = _thread.get_native_id()
    Process.starting.remove(function)
    try:
        function(*arguments)
    finally:
        del Process.own_threads[get_ident()]


def private_copy(fd: int) -> int:
    """A copy that no program inherits, numbered clear of those that scripts redirect."""
    import fcntl

    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 100)


def source_of(module: str) -> str:
    """The source of one of the guest's modules, for a program that runs beside it."""
    from importlib import util

    loader: Any = getattr(util.find_spec(module), "loader", None)
    source: str = loader.sources[module] if hasattr(loader, "sources") else loader.get_source(module)
    return source
