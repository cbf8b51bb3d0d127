"""A session's command calls. They take no turn, and have streams of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from executor_api.v1 import command_pb2 as pb

from ... import errors
from ...protocol.command import CommandProtocol
from ...protocol.secret import with_values
from ...transport.connection import RetryBudget, Rpc
from ..turns import Turns
from .base import ABANDON_SECONDS, SessionBase

T = TypeVar("T")

_MAY_HAVE_RUN = "The command may have run, in whole or in part, and was not repeated."


class CommandCalls(SessionBase):
    async def with_sandbox(
        self, turns: Turns, work: Callable[[CommandCalls], Awaitable[T]], command: CommandProtocol | None
    ) -> T:
        """Do `work`, which starts `command`. A Sandbox has this call too, and fills its sandbox first."""
        self.check()
        if command is not None:
            command.generation = self.position.generation
        try:
            return await work(self)
        except (errors.SandboxReplacedError, errors.CommandNotFoundError) as error:
            self.note_loss(error)
            raise

    async def after_command(self, turns: Turns) -> tuple[str, ...]:
        """A Sandbox delivers the command's files here."""
        return ()

    @property
    def session(self) -> CommandCalls | None:
        return self

    @property
    def in_step(self) -> bool:
        return self._stream.running

    def note_loss(self, error: errors.SandgateError) -> None:
        if (generation := int(error.metadata.get("generation", 0))) > self.position.generation:
            self.position.enter(generation)

    async def follow_command(self, command: CommandProtocol, wait: float | None) -> tuple[bytes, bytes]:
        """Start the command if need be, wait for news of it, and return what is new of stdout and stderr."""
        retries = None
        while True:
            self.check()
            stream, was_sent = self._connection.take_command_stream(), command.may_have_started
            try:
                command.may_have_started = True
                stream.send((with_values(command.request(self.id, wait), self._secrets),))
                if (response := await self.waiting.call(stream.receive)) is None:
                    raise errors.ServerUnavailableError("The server ended the stream in mid-command.")
            except errors.SandgateError as error:
                stream.cancel()
                self.check()
                if isinstance(error, _REFUSALS):
                    command.may_have_started = was_sent
                retries = retries or RetryBudget(self._connection)
                try:
                    delay = retries.delay(error)
                except errors.SandgateError:
                    raise _explained(error, command) from None
            except BaseException:
                stream.cancel()
                raise
            else:
                self._connection.keep_command_stream(stream)
                return command.receive(response)
            await self.waiting.sleep(delay)

    async def kill_command(self, command: CommandProtocol) -> None:
        await self._unary("KillCommand", pb.KillCommandRequest(session_id=self.id, command_id=command.id))

    def abandon_command(self, command: CommandProtocol) -> None:
        """Block for one attempt to kill it. If that fails, its timeout ends it."""
        request = pb.KillCommandRequest(session_id=self.id, command_id=command.id)
        with contextlib.suppress(errors.SandgateError):
            self._connection.call_once("KillCommand", request, ABANDON_SECONDS)

    async def check_port(self, port: int) -> None:
        first = pb.ForwardPortRequest(session_id=self.id, port=port, check_only=True)

        async def attempt() -> None:
            call = self._connection.listen("ForwardPort", iter([first]))
            try:
                await self.waiting.call(call.receive)
            finally:
                call.cancel()

        await self._connection.retrying(self.waiting, attempt)

    def open_port(self, port: int, pieces: Iterator[bytes]) -> Rpc:
        """One of gRPC's threads draws on `pieces`, only as fast as the server reads. An empty one ends."""

        def requests() -> Iterator[pb.ForwardPortRequest]:
            yield pb.ForwardPortRequest(session_id=self.id, port=port)
            for data in pieces:
                yield pb.ForwardPortRequest(data=data, end=not data)

        self.check()
        return self._connection.listen("ForwardPort", requests())


# The request that met one of these started nothing.
_REFUSALS = (
    errors.SandboxReplacedError,
    errors.InvalidRequestError,
    errors.UnenforceableError,
    errors.CapacityError,
    errors.SessionBusyError,
)


def _explained(error: errors.SandgateError, command: CommandProtocol) -> errors.SandgateError:
    if command.may_have_started and isinstance(error, errors.SandboxReplacedError):
        lost = errors.CommandNotFoundError(
            f"The sandbox was lost with its variables and files. {_MAY_HAVE_RUN}"
        )
        lost.metadata = error.metadata
        return lost
    if isinstance(error, errors.ServerUnavailableError) or (
        command.may_have_started and isinstance(error, (*_REFUSALS, errors.SessionNotFoundError))
    ):
        error.args = (f"{error} {_MAY_HAVE_RUN}",)
    return error
