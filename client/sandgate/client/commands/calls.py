"""The command calls of all four public classes, written once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Protocol, TypeVar

from executor_api.limits import CHUNK_BYTES

from ...errors import ClosedError, CommandNotFoundError, InvalidRequestError, SandgateError
from ...protocol.arguments import check_listeners, is_number, is_whole
from ...protocol.command import (
    DEFAULT_OUTPUT_BYTES,
    CommandLine,
    CommandProtocol,
    ExecResult,
    ProcessOutput,
    Stdin,
    build_command,
)
from ..session.commands import CommandCalls
from ..stop import Stop, check_stop
from ..turns import CallbackError, Turns
from .ports import PortForwarder

T = TypeVar("T")

_STOPPED = ExecResult(137, stderr=b"The command was stopped before it started.\n", started=False)


class Host(Protocol):
    """The calls of a Session or of a Sandbox."""

    @property
    def session(self) -> CommandCalls | None: ...

    async def with_sandbox(
        self, turns: Turns, work: Callable[[CommandCalls], Awaitable[T]], command: CommandProtocol | None
    ) -> T: ...

    async def after_command(self, turns: Turns) -> tuple[str, ...]: ...


class Commands:
    def __init__(self, host: Host, turns: Turns) -> None:
        self._host = host
        self._turns = turns

    async def exec(
        self,
        command: CommandLine,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        stdin: Stdin = b"",
        timeout: float | None = None,
        on_output: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
        stop: Stop | None = None,
    ) -> ExecResult:
        """Run a command to its end. A string goes to `sh -c`, and a list is run as it is.

        A command that fails or times out gives a result; nothing is raised.
        The result keeps the last `max_output_bytes` of each stream. `on_output` gets all, as it comes.
        `on_stderr`, if given, gets what went to stderr in place of `on_output`.
        Ctrl-C, cancellation or an exception from `on_output` kills the command and is then raised.
        `stop` kills it from any thread, and the result then has the output so far.
        """
        check_listeners(on_output=on_output, on_stderr=on_stderr)
        check_stop(stop)
        protocol = CommandProtocol(build_command(command, cwd, env, timeout), stdin, max_output_bytes)
        listeners = on_output, on_output if on_stderr is None else on_stderr

        async def follow(session: CommandCalls) -> None:
            if stop is not None and stop.pulled:
                return
            kill = functools.partial(session.abandon_command, protocol)
            try:
                with stop.on_pull(lambda: _in_a_thread(kill)) if stop else contextlib.nullcontext():
                    while protocol.exit is None:
                        pieces = await session.follow_command(protocol, None)
                        for listener, data in zip(listeners, pieces, strict=True):
                            if listener is not None and data:
                                await _emit(session, listener, data)
            except (SandgateError, GeneratorExit):
                raise
            except BaseException:
                if protocol.exit is None:
                    await session.waiting.call(kill)
                raise

        try:
            await self._host.with_sandbox(self._turns, follow, protocol)
        except CallbackError as carrier:
            raise carrier.error from None
        if protocol.exit is None:
            return _STOPPED
        return protocol.result(await self._host.after_command(self._turns))

    async def spawn(
        self,
        command: CommandLine,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        max_output_bytes: int = DEFAULT_OUTPUT_BYTES,
    ) -> ProcessCalls:
        """Start a command, and leave it running. It has no timeout, unless the profile has a ceiling."""
        protocol = CommandProtocol(
            build_command(command, cwd, env, timeout, background=True), b"", max_output_bytes
        )

        async def start(session: CommandCalls) -> ProcessCalls:
            try:
                await session.follow_command(protocol, 0)
            except (SandgateError, GeneratorExit):
                raise
            except BaseException:
                await session.waiting.call(lambda: session.abandon_command(protocol))
                raise
            return ProcessCalls(session, protocol, lambda: self._host.after_command(self._turns))

        return await self._host.with_sandbox(self._turns, start, protocol)

    async def forward_port(self, port: int, wait: float) -> PortForwarder:
        if not is_whole(port, 1, 65535):
            raise InvalidRequestError(f"A port is a whole number from 1 to 65535, not {port!r}.")
        _check_wait("wait", wait)
        await self._host.with_sandbox(self._turns, lambda session: session.check_port(port), None)
        return PortForwarder(lambda: self._host.session, port, wait)


class ProcessCalls:
    def __init__(
        self,
        session: CommandCalls,
        protocol: CommandProtocol,
        deliver: Callable[[], Awaitable[tuple[str, ...]]],
    ) -> None:
        self.protocol = protocol
        self.undelivered: tuple[str, ...] = ()
        self._session = session
        self._deliver: Callable[[], Awaitable[tuple[str, ...]]] | None = deliver

    async def poll(self) -> int | None:
        """The exit code, or None while it runs."""
        # The sandbox holds a chunk of each stream at most, but a busy process keeps filling them.
        for _ in range(4):
            if self.protocol.exit is not None:
                break
            if sum(map(len, await self._follow(0))) < CHUNK_BYTES // 2:
                break
        return await self._exit_code()

    async def wait(self, timeout: float | None = None) -> int:
        """Return the exit code. After `timeout` seconds raise TimeoutError, and leave the process running."""
        if timeout is not None:
            _check_wait("timeout", timeout)
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while (code := await self._exit_code()) is None:
            left = deadline - time.monotonic()
            if left > 0:
                await self._follow(left)
            elif await self.poll() is None:
                raise TimeoutError(f"The process is still running after {timeout:g} s.")
        return code

    async def kill(self) -> None:
        """Kill the process and its tree, and wait for its end. It is safe to repeat."""
        with _naming_the_process():
            await self._session.kill_command(self.protocol)
        await self.wait()

    async def output(self) -> ProcessOutput:
        """All that it has printed so far, as `stdout` and `stderr`.

        If its sandbox has gone, this is what had arrived by then, and `truncated` is set.
        """
        try:
            await self.poll()
        except (ClosedError, CommandNotFoundError):
            return dataclasses.replace(self.protocol.output(), truncated=True)
        return self.protocol.output()

    async def _follow(self, wait: float) -> tuple[bytes, bytes]:
        with _naming_the_process():
            return await self._session.follow_command(self.protocol, wait)

    async def _exit_code(self) -> int | None:
        if self.protocol.exit is None:
            return None
        deliver, self._deliver = self._deliver, None
        if deliver is not None:
            self.undelivered = await deliver()
        return self.protocol.exit.code


class ProcessHandle:
    """What Process and AsyncProcess share."""

    def __init__(self, calls: ProcessCalls) -> None:
        self._calls = calls

    @property
    def timed_out(self) -> bool:
        """Whether it is known to have been killed because its time was up."""
        ending = self._calls.protocol.exit
        return ending is not None and ending.timed_out

    @property
    def undelivered(self) -> tuple[str, ...]:
        """Once its end is known: a line about each file that did not reach `output_dir`."""
        return self._calls.undelivered

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._calls.protocol.id}>"


@contextlib.contextmanager
def _naming_the_process() -> Iterator[None]:
    """After `reset`, the caller's Sandbox is open, so "make a new one" would mislead."""
    try:
        yield
    except ClosedError:
        raise ClosedError("The sandbox that this process was started in has been closed or reset.") from None


async def _emit(session: CommandCalls, listener: Callable[[bytes], object], data: bytes) -> None:
    try:
        await session.waiting.invoke(functools.partial(listener, data))
    except SandgateError as error:
        raise CallbackError(error) from None


def _in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="sandgate-kill", daemon=True).start()


def _check_wait(name: str, seconds: float) -> None:
    if not (is_number(seconds) and seconds >= 0):
        raise InvalidRequestError(f"{name} must be a number of seconds, 0 or more, not {seconds!r}.")
