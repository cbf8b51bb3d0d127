"""The driver for CPython. The main thread runs the code, and three others read, write and capture.

Python runs signal handlers on the main thread alone, so no handler can tear a frame that the writer
writes. A small frame skips the writer if one system call can take all of it, which cannot be torn either.
"""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found,unused-ignore]
import os
import sys
from _queue import Empty, SimpleQueue
from _thread import allocate_lock, get_ident, start_new_thread
from os import _exit, dup2, read
from select import POLLIN, poll
from time import monotonic, sleep

from executor_api.limits import CHUNK_BYTES

from ..core import Guest
from ..driver import Driver
from ..imports import after_import
from ..residents import Process, Resident, Turn, private_copy, start_own_thread
from .processes import StepChildren, children_of_code, end_thread, kill_children_of_code, kill_descendants
from .signals import route_handlers
from .transports import Listener, Stdio, Text, Transport, dial, widen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _thread import LockType
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, NoReturn

    from ..driver import PendingRequest
    from ..interrupts import Job

_FLUSH_SECONDS = 0.02
# Not SIGINT, which the code may ignore or take for itself.
_WAKE = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else signal.SIGUSR2
_set_handler, _set_timer, _set_mask, _kill_thread = (
    signal.signal,
    signal.setitimer,
    signal.pthread_sigmask,
    signal.pthread_kill,
)


class ThreadedDriver(Driver, Resident):
    """Takes over the process's descriptors 0 to 2, signals and `__main__`. Make it on the main thread."""

    threaded = True
    why_no_forks = "" if sys.platform == "linux" else "Only Linux shows what a fork would lose."

    def __init__(self, transport: Transport, workspace: str, orphan_seconds: float) -> None:
        self._transport = transport
        self._main, self._writer = get_ident(), 0
        self._make_queues()
        self._children: StepChildren | None = None
        self._original_stderr = private_copy(2)
        self._capture()
        self._first_descriptors = _open_descriptors()
        Process.residents.append(self)
        self.guest = Guest(self, workspace)
        self.guest.orphan_seconds = orphan_seconds
        self.guest.output.attach()
        self._restore()
        route_handlers(self._run_handler)
        os.register_at_fork(after_in_child=self._enter_child)
        after_import("multiprocessing", _set_up_workers)
        after_import("threading", _hide_thread_exits)

    def _make_queues(self) -> None:
        self._jobs: SimpleQueue[None] = SimpleQueue()
        # A frame with its number, a lock to release once all before it is written, or a time to flush.
        self._write_queue: SimpleQueue[tuple[int, bytes] | LockType | float] = SimpleQueue()
        # The numbers of the latest frames that were queued and written. They match while the writer idles.
        self._queued = self._written = 0
        self._flush_at = 0.0
        self._heard_at = monotonic()

    def _capture(self) -> None:
        null = os.open(os.devnull, os.O_RDONLY)
        self._originals = {0: private_copy(null)}
        os.close(null)
        self._captured: dict[int, int] = {}
        self._ready = poll()
        for fd in (1, 2):
            ends = os.pipe()
            source, self._originals[fd] = map(private_copy, ends)
            for end in ends:
                os.close(end)
            # Compiled code that fills the pipe while it holds the interpreter's lock would wait for ever.
            widen(source)
            os.set_blocking(source, False)
            self._captured[source] = fd
            self._ready.register(source, POLLIN)

    def _restore(self) -> None:
        """Undo what a step may have done to the process."""
        _set_timer(signal.ITIMER_REAL, 0)
        _set_handler(_WAKE, self._on_wake)
        _set_mask(signal.SIG_UNBLOCK, (_WAKE, signal.SIGINT))
        for fd, original in self._originals.items():
            dup2(original, fd)

    def _on_wake(self, number: int, frame: FrameType | None) -> None:
        self.guest.interrupts.deliver(frame)

    def _run_handler(self, handler: Callable[[int, Any], object], number: int, frame: object) -> None:
        if self.guest.output.forked:
            handler(number, frame)
        else:
            self.guest.interrupts.run_handler(handler, number, frame)

    def _enter_child(self) -> None:
        if Process.copying:
            return
        if not self.guest.output.forked:
            self._transport.close()
            os.close(self._original_stderr)
        self.guest.output.enter_child()
        _set_handler(signal.SIGINT, lambda number, frame: sys.exit(128 + number))

    def serve(self) -> NoReturn:
        """Serve until the stream ends or the server has been silent for too long, then end the process."""
        self._start_threads()
        while True:
            try:
                self.guest.work()
                self._jobs.get()
            except BaseException:
                continue  # Another thread of the code's has raised an exception in this one.

    def _start_threads(self) -> None:
        for loop in (self._read, self._write, self._watch):
            start_own_thread(self._keep_running, loop)

    def _keep_running(self, loop: Callable[[], None]) -> None:
        # Signals then go to the main thread, where they end a blocking call.
        _set_mask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
        if Transport.turn is not None and loop == self._read:
            Transport.turn.lock.acquire()
        while True:
            try:
                loop()
            except (MemoryError, RecursionError):
                self.guest.steps.free_reserve()
                sleep(0.01)
            except BaseException as error:
                self._exit(70, f"The guest failed: {error!r}\n")

    def _exit(self, status: int, reason: str = "") -> NoReturn:
        try:
            kill_descendants()
            os.write(self._original_stderr, reason.encode())
        finally:
            _exit(status)

    def _read(self) -> None:
        while True:
            try:
                data = self._transport.read()
            except ConnectionError:
                data = b""
            if data is None:
                self.guest.restart_stream()
            elif data:
                self._heard_at = monotonic()
                self.guest.receive(data)
            else:
                self._exit(0)

    def _write(self) -> None:
        self._writer, due = get_ident(), None
        while True:
            if due is not None and monotonic() >= due:
                due = None
                self.guest.output.flush()
            try:
                item = self._write_queue.get(timeout=due and max(due - monotonic(), 0))
            except Empty:
                continue
            if isinstance(item, float):
                due = item
            elif isinstance(item, tuple):
                self._write_frame(*item)
            else:
                item.release()

    def _write_frame(self, number: int, data: bytes) -> None:
        # A finalizer may have queued it from within a `send` that is about to write its own frame.
        with self.guest.link.lock:
            pass
        try:
            self._transport.write(data)
        except OSError:
            pass  # Either a new connection comes, or the reader sees the end.
        finally:
            self._written = number

    def _watch(self) -> None:
        ready = poll()
        for source in self._captured:
            ready.register(source, POLLIN)
        while True:
            limit = self.guest.orphan_seconds
            if ready.poll(min(limit / 8, 1) * 1000 if limit else 1000):
                self.collect_output()
                self.guest.output.flush_or_batch()
            if self.guest.interrupts.ending:
                self.wake()  # A signal that lands just before a wait begins does not end it.
            self._exit_if_orphaned()

    def _exit_if_orphaned(self) -> None:
        limit, heard_at = self.guest.orphan_seconds, self._heard_at
        if 0 < limit < monotonic() - heard_at:
            sleep(0.2)  # A step may have kept the reader from running until just now.
            if heard_at == self._heard_at:
                self._exit(0, f"The guest heard nothing from its server for {limit:g} seconds.\n")

    def send(self, data: bytes) -> None:
        with self.guest.link.lock:
            if self._queued != self._written or not self._transport.write_now(data):
                self._queued += 1
                self._write_queue.put((self._queued, data))

    def drain(self) -> None:
        if self._queued == self._written:
            return
        written = allocate_lock()
        written.acquire()
        self._write_queue.put(written)
        # A finalizer that prints may run on the writer's own thread, or under a lock that the writer needs.
        if get_ident() != self._writer and not self.guest.link.lock._is_owned():  # type: ignore[attr-defined]
            while not written.acquire(timeout=0.5):
                self._exit_if_orphaned()

    def wait(self, call: PendingRequest) -> None:
        # A signal that lands just before the wait begins does not end it.
        while not call.settled.acquire(timeout=0.5):
            pass

    def job_arrived(self) -> None:
        self._jobs.put(None)

    def run_in_background(self, work: Callable[[], None]) -> None:
        start_new_thread(work, ())

    def wake(self) -> None:
        _kill_thread(self._main, _WAKE)

    def signal_again(self) -> bool:
        try:
            start_own_thread(self._wake_soon)
        except RuntimeError:
            return False  # The step has used up the threads.
        return True

    def _wake_soon(self) -> None:
        sleep(0.001)
        self.wake()

    def flush_later(self) -> None:
        if (now := monotonic()) >= self._flush_at:
            self._write_queue.put(now + _FLUSH_SECONDS)
            self._flush_at = now + _FLUSH_SECONDS

    def collect_output(self) -> None:
        with self.guest.link.lock:
            if not self._ready.poll(0):
                return
        with self.guest.interrupts, self.guest.link.lock:
            for source, _ in self._ready.poll(0):
                self.guest.output.feed(self._captured[source], read(source, CHUNK_BYTES))

    def begin_step(self, job: Job) -> None:
        self._children = StepChildren()

    def stop_step(self, job: Job) -> None:
        try:  # noqa: SIM105 - contextlib would slow the start
            start_own_thread(self._stop_children, job)
        except RuntimeError:
            pass  # The step has used up the threads. What it started is still stopped when it ends.

    def _stop_children(self, job: Job) -> None:
        """An interrupted step may go on waiting for what it started, as `os.system` and pools do."""
        pause = 0.2
        while True:
            sleep(pause)
            pause = 0.02
            with self.guest.link.lock:
                children = self._children
                if job.done or children is None:
                    return
                if job.interrupted:
                    self.guest.link.end_step()
                self.wake()
            children.stop()

    def end_step(self, job: Job) -> None:
        children, self._children = self._children, None
        self._restore()
        if job.asked_to_stop and children is not None:
            children.stop(last=True)

    def children(self) -> list[str]:
        return children_of_code()

    def end_children(self, guest: int) -> None:
        kill_children_of_code(guest)

    def end_thread(self, ident: int) -> None:
        end_thread(ident)

    def keep_streams(self) -> int:
        # The server takes the end of its stream to mean that the guest has exited.
        for fd in self._first_descriptors:
            try:  # noqa: SIM105 - contextlib would slow the start
                os.set_inheritable(fd, True)
            except OSError:
                pass
        return self._original_stderr

    def fail(self, reason: str) -> NoReturn:
        self._exit(70, reason + "\n")

    def expect_forks(self) -> None:
        if Transport.turn is None:
            Transport.turn = turn = Turn()
            turn.lock.acquire()

    def pause(self, seconds: float) -> bool:
        deadline, lock = monotonic() + seconds, self.guest.link.lock
        if Transport.turn is None or not Transport.turn.lock.acquire(timeout=seconds):
            return False
        while monotonic() < deadline and lock.acquire(timeout=seconds):
            if self._queued == self._written:
                return True
            lock.release()
            sleep(0.001)
        Transport.turn.lock.release()
        return False

    def resume(self) -> None:
        assert Transport.turn is not None
        self.guest.link.lock.release()
        Transport.turn.lock.release()

    def descriptors(self) -> list[int]:
        connection = self._transport.accepted()
        return self._first_descriptors + ([connection.fileno()] if connection else [])

    def park(self) -> None:
        if connection := self._transport.accepted():
            connection.close()

    def hand_over(self) -> Any:
        return self._transport.hand_over(), self.guest.hand_over()

    def take_over(self, state: Any) -> None:
        self._transport.take_over(state[0])
        self.guest.take_over(state[1])
        self._make_queues()
        self._start_threads()


def _open_descriptors() -> list[int]:
    """The guest's own so far, and whatever the backend left open."""
    try:
        listed = os.listdir("/proc/self/fd")
    except OSError:
        return []
    # The listing has a descriptor of its own.
    return [int(fd) for fd in listed if os.access(f"/proc/self/fd/{fd}", os.F_OK)]


def _set_up_workers(multiprocessing: Any) -> None:
    from .workers import install

    install(multiprocessing)


def _hide_thread_exits(threading: Any) -> None:
    """The stock hook passes over SystemExit, but not over the guest's subclasses of it."""
    report = threading.excepthook
    threading.excepthook = lambda ended: issubclass(ended.exc_type, SystemExit) or report(ended)


def main(
    workspace: str, orphan_seconds: float, text: bool, listen: str, unread: bytes, server: str = ""
) -> NoReturn:
    transport: Transport = Listener(listen) if listen else Stdio(unread)
    if server and isinstance(transport, Stdio):
        transport = dial(server, transport)
    ThreadedDriver(Text(transport) if text else transport, workspace, orphan_seconds).serve()
