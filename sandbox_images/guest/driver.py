"""What the core asks of the code that does its I/O."""

from __future__ import annotations

from _thread import allocate_lock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from executor_api.framing import Header

    from .interrupts import Job
    from .slots import WireValue

# Children that the guest has started for its own ends, and that a step's interrupt must spare.
own_children: set[int] = set()


class PendingRequest:
    """A request to the server. `settled` is released once it has an `outcome`."""

    def __init__(self, frame: bytes, of_step: bool, slot: int | None) -> None:
        self.frame = frame
        self.of_step = of_step
        self.slot = slot
        self.outcome: tuple[Header, bytes, WireValue | None] | BaseException | None = None
        self.settled = allocate_lock()
        self.settled.acquire()


class Driver:
    """The defaults suit a guest with one thread and no processes."""

    threaded = False
    # Empty if checkpoints can be exact. Only then are the last six methods called.
    why_no_forks = "This sandbox has no processes, so it cannot fork."

    def send(self, data: bytes) -> None:
        """Write all of `data`, after whatever was sent before."""
        raise NotImplementedError

    def wait(self, call: PendingRequest) -> None:
        """Block until `call` has its reply. An interrupt may end the wait."""
        raise NotImplementedError

    def drain(self) -> None:
        """Block until all that was sent has been written."""

    def job_arrived(self) -> None:
        """Have the main thread call `Guest.work`."""

    def run_in_background(self, work: Callable[[], None]) -> None:
        """Do slow work for the server while a step is running."""
        work()

    def wake(self) -> None:
        """Have the main thread call `Interrupts.deliver`, whatever it is running."""

    def signal_again(self) -> bool:
        """Repeat an interrupt's signal within milliseconds. Return False if that cannot be done."""
        return False

    def flush_later(self) -> None:
        """Call `Output.flush` within a few hundredths of a second."""

    def collect_output(self) -> None:
        """Pass what waits on descriptors 1 and 2 to `Output.feed`."""

    def begin_step(self, job: Job) -> None:
        """The model's code is about to run."""

    def stop_step(self, job: Job) -> None:
        """It was interrupted, and may be waiting for threads or processes. Must not block."""

    def end_step(self, job: Job) -> None:
        """It has ended."""

    def expect_forks(self) -> None:
        """Make the thread that reads, on which this is called, one that can be paused."""

    def children(self) -> list[str]:
        """The names of the code's processes, with those that it has yet to wait for."""
        raise NotImplementedError

    def end_children(self, guest: int) -> None:
        """Kill the processes of the code in the guest with that pid."""
        raise NotImplementedError

    def end_thread(self, ident: int) -> None:
        """Have a thread of the code's exit, once it next runs Python."""
        raise NotImplementedError

    def keep_streams(self) -> int:
        """Have the backend's streams outlast an `exec`, and return the descriptor of its stderr."""
        raise NotImplementedError

    def fail(self, reason: str) -> NoReturn:
        """End the guest."""
        raise NotImplementedError
