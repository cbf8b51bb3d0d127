"""A guest that runs as one process of a provider's sandbox, and talks on its stdin and stdout."""

from __future__ import annotations

import abc
import asyncio
import time
from dataclasses import dataclass
from typing import ClassVar

from ... import guest_source
from ..base import Cause, Ending, Sandbox, SandboxSpec, Stream, TextStream
from ..programs import crashed
from ..signals import LinuxSignal
from .calls import CloudError, Fault, Provider
from .creation import CloudSettings
from .stream import CloudStream

_MAX_STDERR_CHARS = 500
_NOT_FOUND_STATUS = 127
# The provider's clock for a sandbox starts a little before or after the server's.
_CLOCK_SLACK_SECONDS = 2.0


@dataclass(frozen=True)
class Exit:
    """How the guest's process ended. A signal counts as 128 plus its number, as in a shell."""

    status: int | None


class CloudSandbox(Sandbox):
    reconnects = True
    measures_itself = True
    text_only: ClassVar[bool] = False

    def __init__(
        self, sandbox_id: str, provider: Provider, settings: CloudSettings, spec: SandboxSpec, lifetime: float
    ) -> None:
        self.id = sandbox_id
        self.tunnelled = settings.tunnels(spec.network)
        self._provider = provider
        self._settings = settings
        self._lifetime = lifetime
        self._orphan_seconds = spec.orphan_seconds
        self._born = time.monotonic()
        self._stream: CloudStream | None = None
        self._exit: Exit | None = None
        self._stderr = ""
        self._destroyed = False

    @abc.abstractmethod
    async def _start(self, command: list[str], stream: CloudStream) -> None:
        """Start the guest, and have `stream` follow its output."""

    @abc.abstractmethod
    async def _attach(self, stream: CloudStream) -> None:
        """Have `stream` follow the output of the guest that runs already."""

    @abc.abstractmethod
    async def _send(self, data: bytes) -> None: ...

    @abc.abstractmethod
    async def _shell(self, command: str) -> None:
        """Run a short command beside the guest."""

    @abc.abstractmethod
    async def _inspect(self) -> Ending | Exit | None:
        """Ask the provider what became of the sandbox or, if that runs, of the guest."""

    @abc.abstractmethod
    async def _remove(self) -> None: ...

    @property
    def _age(self) -> float:
        return time.monotonic() - self._born

    @property
    def _follow_seconds(self) -> float:
        """No stream can outlast its sandbox, so this is the deadline for following one."""
        return max(self._lifetime - self._age, 0) + self._provider.seconds

    async def connect(self) -> Stream:
        stream = CloudStream(self._write)
        if self._stream is None:
            await self._deliver(stream)
        else:
            await self._stream.close()
            await self._provider.call("reconnect to the sandbox", self._attach(stream))
            self._stream = stream
        return TextStream(stream) if self.text_only else stream

    async def _deliver(self, stream: CloudStream) -> None:
        command = guest_source.boot_command(
            self._settings.python,
            workspace=self._settings.workspace,
            orphan_seconds=self._orphan_seconds,
            text=self.text_only,
        )
        bundle = await asyncio.to_thread(guest_source.bundle)
        action = "start Python in the sandbox"
        await self._provider.call(action, self._start(command, stream), self._settings.create_seconds)
        self._stream = stream
        try:
            await stream.write(bundle)
        except OSError as error:
            # Half a delivery cannot be resumed.
            self.reconnects = False
            if ending := await self.why_ended():
                fault = Fault.REFUSED if ending.cause is Cause.CRASHED else Fault.VANISHED
                raise self._provider.error(fault, action, ending.message) from error
            raise self._provider.error(Fault.OUTAGE, action, "the stream was dropped") from error

    async def _write(self, data: bytes) -> None:
        await self._provider.call("write to the sandbox", self._send(data))

    def _note_stderr(self, text: str) -> None:
        self._stderr = (self._stderr + text)[-_MAX_STDERR_CHARS:]

    async def interrupt(self, request_id: int, pid: int) -> None:
        # Neither SDK can send SIGINT. A pid that is or wraps to 0 or less would mean a group of processes.
        if 0 < pid < 2**31:
            await self._provider.call("interrupt the code", self._shell(f"kill -INT {pid:d}"))

    async def why_ended(self) -> Ending | None:
        if self._destroyed:
            return self._vanished()
        found = None
        try:
            found = await self._provider.call("find the sandbox", self._inspect())
        except CloudError as error:
            # Any other fault says nothing of the guest, and `connect` will report it if it lasts.
            if error.fault is Fault.VANISHED:
                found = self._vanished()
        if isinstance(found, Ending):
            return found
        ended = found or self._exit
        return None if ended is None else self._exited(ended.status)

    def _vanished(self) -> Ending:
        if self._age > self._lifetime - _CLOCK_SLACK_SECONDS:
            return self._expired()
        return Ending(Cause.VANISHED, f"The sandbox was removed on {self._provider.name}'s side.")

    def _expired(self) -> Ending:
        return Ending(
            Cause.EXPIRED,
            f"The sandbox reached the end of its lifetime on {self._provider.name}, {self._lifetime:g} s.",
        )

    def _exited(self, status: int | None) -> Ending:
        if status is None:
            return Ending(Cause.CRASHED, "Python ended in the sandbox.")
        if status == 128 + LinuxSignal.SIGKILL:
            # The sandbox runs on, so the provider has no reason to give.
            return Ending(Cause.OUT_OF_MEMORY, "Python was killed, most likely since it ran out of memory.")
        message = crashed("sandbox", status).message
        if status == _NOT_FOUND_STATUS and self._stderr:
            message += f" The sandbox must have {self._settings.python!r}, or set the profile's `python`."
        if self._stderr:
            message += f" It wrote {self._stderr.strip()!r}."
        return Ending(Cause.CRASHED, message)

    async def destroy(self) -> None:
        if self._stream is not None:
            await self._stream.close()
        if not self._destroyed:
            try:
                await self._provider.call("remove the sandbox", self._remove())
            except CloudError as error:
                if error.fault is not Fault.VANISHED:
                    raise
            self._destroyed = True
