"""Carries one TCP connection between a client's stream and a port in the sandbox."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import AsyncIterator
from typing import Any

from executor_api.limits import CHUNK_BYTES
from executor_api.v1 import command_pb2 as pb

from ..auth.caller import RpcContext
from ..errors import Reason, ServiceError
from ..guest.commands import WAIT_SECONDS, read_progress
from ..guest.fields import GuestFault
from ..guest.handle import Guest
from ..guest.link import Disconnected, ErrorReply
from ..observer import Observer
from ..sessions.commands import check_guest
from ..sessions.session import Session
from ..tasks import run_all, spawn

MAX_CONNECTIONS = 128
# Longer than the guest tries to connect.
_OPEN_SECONDS = 60


async def forward(
    session: Session,
    first: pb.ForwardPortRequest,
    requests: AsyncIterator[pb.ForwardPortRequest],
    call: RpcContext,
    observer: Observer,
) -> None:
    commands = session.commands
    if not 0 < first.port < 2**16:
        raise ServiceError(Reason.INVALID_ARGUMENT, f"A port is from 1 to 65535, not {first.port}.")
    commands.check_backend()
    guest = await session.beside_steps(0)
    check_guest(guest)
    if first.check_only:
        await call.write(pb.ForwardPortResponse())
        return
    if commands.connections >= MAX_CONNECTIONS:
        message = f"The session has {MAX_CONNECTIONS} forwarded connections, which is the limit. Close one."
        raise ServiceError(Reason.QUOTA_EXCEEDED, message, retry_after=0.2)
    connection = _Connection(session, guest, first.port)
    commands.connections += 1
    try:
        await connection.exchange({"port": first.port, "wait": _OPEN_SECONDS})
        observer.port_forwarded(session.record, first.port)
        await call.write(pb.ForwardPortResponse())
        await run_all([connection.send(requests), connection.receive(call)])
    finally:
        commands.connections -= 1
        session.mark_used()
        spawn(connection.close())


class _Connection:
    def __init__(self, session: Session, guest: Guest, port: int) -> None:
        self._session = session
        self._guest = guest
        self._port = port
        # No command's id can hold a colon.
        self._name = f"port:{secrets.token_hex(8)}"

    async def exchange(self, fields: dict[str, Any], data: bytes = b"") -> pb.RunCommandResponse:
        opening, fields = "port" in fields, {"name": self._name, "wait": WAIT_SECONDS, **fields}
        try:
            return read_progress(
                await self._session.commands.ask(self._guest, "command_exchange", fields, data)
            )
        except ErrorReply as error:
            if opening:
                raise ServiceError(
                    Reason.PORT_UNREACHABLE,
                    f"Cannot connect to port {self._port} in the sandbox: {error.message.rstrip('.')}. "
                    "Start a server that listens there, on 127.0.0.1 or on all addresses.",
                ) from None
        except GuestFault as fault:
            self._guest.fail_protocol(fault)
        except Disconnected:
            pass
        raise self._session.refusal or self._broken()

    async def send(self, requests: AsyncIterator[pb.ForwardPortRequest]) -> None:
        sent, reading = 0, True
        async for request in requests:
            if len(data := request.data) > CHUNK_BYTES:
                raise ServiceError(Reason.LIMIT_EXCEEDED, "Send data in pieces of at most 1 MiB.")
            # A program that has stopped reading may still have an answer on its way.
            if data and reading:
                reading = await self._write(sent, data, more=True)
                sent += len(data)
            if request.end:
                if reading:
                    await self._write(sent, b"", more=False)
                return
        # gRPC can end a broken stream like a whole one, which is why only `end` counts.
        raise self._broken()

    async def _write(self, offset: int, data: bytes, *, more: bool) -> bool:
        """Wait until there is room for more, and return True, or until the input has closed."""
        reply = await self.exchange({"input": [offset, more]}, data)
        while not (reply.wants_stdin or reply.HasField("exit")):
            reply = await self.exchange({"input": [offset + len(data), more]})
        return reply.wants_stdin

    async def receive(self, call: RpcContext) -> None:
        offset, ended = 0, False
        while not ended:
            reply = await self.exchange({"output": [offset]})
            data, ended = reply.stdout, reply.HasField("exit")
            offset += len(data)
            if data or ended:
                await call.write(pb.ForwardPortResponse(data=data, end=ended and not reply.exit.code))
        if reply.exit.code:
            raise self._broken()

    async def close(self) -> None:
        with contextlib.suppress(Disconnected, ErrorReply):
            await self._session.commands.ask(self._guest, "command_kill", {"name": self._name})

    def _broken(self) -> ServiceError:
        message = f"The connection to port {self._port} in the sandbox broke. Connect again."
        return ServiceError(Reason.PORT_UNREACHABLE, message)
