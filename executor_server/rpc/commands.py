"""The RPCs for commands and forwarded ports."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from executor_api.v1 import command_pb2 as pb

from ..auth.caller import Caller, RpcContext
from ..errors import Reason, ServiceError
from ..sessions.registry import shutting_down
from ..sessions.session import Session
from ..tasks import abandon, spawn
from . import ports
from .handlers import Servicer, peek, rpc
from .tickets import ticket


class CommandRpcs(Servicer):
    @rpc
    async def RunCommand(
        self, requests: AsyncIterator[pb.RunCommandRequest], caller: Caller, call: RpcContext
    ) -> None:
        # Whether the client is following a command to its end, which a shutdown gives it time for.
        following = False
        # A command counts against the caps from its start, and for as long as this stream follows it.
        place = contextlib.ExitStack()

        async def answer(request: pb.RunCommandRequest) -> pb.RunCommandResponse:
            nonlocal following
            following = not request.HasField("wait_seconds")
            # A token that was revoked must not live on in a stream that it opened.
            session = await self._find(self.gate(call), request.session_id)
            session.supply(request.secrets)
            # Once `start` is on its way, a new generation must not be taken for the command's own.
            request.generation = request.generation or session.record.generation
            if request.HasField("start"):
                place.close()
                place.callback(ticket.get().take_place())
            try:
                response = await session.commands.exchange(request)
            finally:
                _own_command(session, request.command_id)
            await call.write(response)
            following = following and not response.HasField("exit")
            if not following:
                place.close()
            return response

        async def converse() -> None:
            async for request in requests:
                if request.to_end and (request.more_stdin or request.HasField("wait_seconds")):
                    message = "to_end cannot go with more_stdin or wait_seconds."
                    raise ServiceError(Reason.INVALID_ARGUMENT, message)
                response, latest = await answer(request), request
                while request.to_end and not response.HasField("exit"):
                    response = await answer(latest := _next_request(latest, response))
                if self.registry.stopping and not following:
                    raise shutting_down()

        with place:
            await self._until_shutdown(converse(), lambda: following)

    @rpc
    async def KillCommand(
        self, request: pb.KillCommandRequest, caller: Caller, call: RpcContext
    ) -> pb.KillCommandResponse:
        session = await self._find(caller, request.session_id)
        return pb.KillCommandResponse(was_running=await session.commands.kill(request.command_id))

    @rpc
    async def ForwardPort(
        self, requests: AsyncIterator[pb.ForwardPortRequest], caller: Caller, call: RpcContext
    ) -> None:
        first, requests = await peek(aiter(requests))
        session = await self._find(caller, first.session_id)

        async def while_allowed() -> AsyncIterator[pb.ForwardPortRequest]:
            async for request in requests:
                self.gate(call)
                yield request

        forwarding = ports.forward(session, first, while_allowed(), call, self.registry.observer)
        await self._until_shutdown(forwarding, lambda: False)

    async def _find(self, caller: Caller, session_id: str) -> Session:
        try:
            return await self.replicas.find(caller, session_id)
        except ServiceError as error:
            if error.reason is not Reason.SESSION_BUSY:
                raise
            message = (
                "Another replica of the server holds the session until its step ends. Try again shortly."
            )
            raise ServiceError(Reason.SESSION_BUSY, message, retry_after=0.2) from None

    async def _until_shutdown(self, work: Coroutine[Any, Any, None], busy: Callable[[], bool]) -> None:
        """Serve a stream that may stay open for long, and that must not hold up a shutdown unless `busy`."""
        task = asyncio.create_task(work)
        self.registry.streams[task] = lambda: busy() or task.cancel()
        try:
            await asyncio.wait([task])
        finally:
            abandon(task)
            del self.registry.streams[task]
        if task.cancelled():
            raise shutting_down()
        task.result()


def _own_command(session: Session, command_id: str) -> None:
    if (watch := session.commands.watch_on(command_id)) is not None:
        ticket.get().own(watch, lambda _: spawn(session.commands.kill(command_id)))


def _next_request(last: pb.RunCommandRequest, response: pb.RunCommandResponse) -> pb.RunCommandRequest:
    return pb.RunCommandRequest(
        session_id=last.session_id,
        generation=last.generation,
        command_id=last.command_id,
        stdin=last.stdin[max(response.stdin_offset - last.stdin_offset, 0) :],
        stdin_offset=response.stdin_offset,
        stdout_offset=response.stdout_offset + len(response.stdout),
        stderr_offset=response.stderr_offset + len(response.stderr),
    )
