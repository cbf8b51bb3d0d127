"""The RPCs for checkpoints and saved state.

The guest keeps the checkpoints and counts them, so a server that has restarted has nothing to learn.
Saved state is only passed on.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import hashlib
import itertools
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from executor_api.limits import CHUNK_BYTES, MAX_STATE_BYTES
from executor_api.v1 import checkpoint_pb2 as pb

from ..auth.caller import Caller, RpcContext
from ..errors import Reason, ServiceError
from ..guest.fields import GuestFault, Message, checked_text
from ..guest.handle import Guest
from ..guest.link import ErrorReply
from ..guest.transfers import TransferDeadline, check_chunk
from ..sessions.descriptions import describe_session
from ..sessions.limits.code_time import CodeTime
from ..sessions.session import Session
from ..tasks import abandon, run_to_completion
from .audited import audited
from .handlers import Servicer, peek, rpc, to_its_end
from .request_ids import check_request_id

_ID = re.compile(r"cp-([0-9]{1,19})-[0-9a-f]{16}")
_MAX_LEFT_OUT = 1000
_MAX_VERSION_CHARS = 64
# Pickling the variables, or loading them, runs the code's own methods and imports.
_MIN_SECONDS = 300
_TOO_LARGE = "The state is over the limit of 8 GiB. Delete large variables and files first."


class CheckpointRpcs(Servicer):
    @rpc
    async def CreateCheckpoint(
        self, request: pb.CreateCheckpointRequest, caller: Caller, call: RpcContext
    ) -> pb.CreateCheckpointResponse:
        check_request_id(request.request_id)
        session = await self.replicas.find(caller, request.session_id)
        seed = f"{session.id} {request.request_id or secrets.token_hex()}"
        async with self._working(session, request.generation, "checkpoint_created") as (guest, facts):
            name = f"cp-{session.record.generation}-{hashlib.sha256(seed.encode()).hexdigest()[:16]}"
            fields = {"name": name, "limit": session.profile.config.ceilings.checkpoints}
            # The guest may fork, and no other request must be on its way then.
            reply = await run_to_completion(_ask(session, guest, "checkpoint", fields))
            checkpoint = pb.Checkpoint(
                id=name,
                exact=reply.flag("exact"),
                why_by_value=reply.text("why_by_value", 1000),
                left_out=_left_out(reply),
            )
            facts.update(checkpoint=name, exact=checkpoint.exact)
        return pb.CreateCheckpointResponse(checkpoint=checkpoint)

    @rpc
    async def RestoreCheckpoint(
        self, request: pb.RestoreCheckpointRequest, caller: Caller, call: RpcContext
    ) -> pb.RestoreCheckpointResponse:
        session, name = await self.replicas.find(caller, request.session_id), request.checkpoint_id
        async with self._working(session, request.generation, "checkpoint_restored") as (guest, facts):
            if (generation := _generation_of(name)) is None:
                raise _not_found()
            facts["checkpoint"] = name
            if generation < session.record.generation:
                raise ServiceError(
                    Reason.CHECKPOINT_NOT_FOUND,
                    "That checkpoint ended with its sandbox, which was replaced, or is another session's. "
                    "To keep state through the loss of a sandbox, save it, or use recover=True.",
                )
            # Even if the client has gone, the server must learn which process has the session now.
            left_out = await run_to_completion(_restore(session, guest, name))
        return pb.RestoreCheckpointResponse(
            left_out=left_out, session=describe_session(self.registry, session)
        )

    @rpc
    async def ReleaseCheckpoint(
        self, request: pb.ReleaseCheckpointRequest, caller: Caller, call: RpcContext
    ) -> pb.ReleaseCheckpointResponse:
        session, name = await self.replicas.find(caller, request.session_id), request.checkpoint_id
        if _generation_of(name) == (generation := session.record.generation):
            try:
                async with self._working(session, generation, "checkpoint_released") as (guest, facts):
                    facts["checkpoint"] = name
                    await guest.ask("release_checkpoint", {"name": name})
            except ServiceError as error:
                if error.reason is not Reason.SANDBOX_REPLACED:
                    raise
        return pb.ReleaseCheckpointResponse()

    @rpc
    async def SaveState(self, request: pb.SaveStateRequest, caller: Caller, call: RpcContext) -> None:
        if len(request.since) > _MAX_VERSION_CHARS:
            raise ServiceError(Reason.INVALID_ARGUMENT, "`since` is not the version of an earlier save.")
        session = await self.replicas.find(caller, request.session_id)
        async with self._working(session, request.generation, "state_saved") as (guest, facts):
            facts["bytes"] = await _save(session, guest, request.since, session.lock.writing(call.write))

    @rpc
    async def LoadState(
        self, requests: AsyncIterator[pb.LoadStateRequest], caller: Caller, call: RpcContext
    ) -> pb.LoadStateResponse:
        first, requests = await peek(to_its_end(requests, call))
        session = await self.replicas.find(caller, first.session_id)
        async with self._working(session, first.generation, "state_loaded") as (guest, facts):
            facts["bytes"] = await _pass_on(guest, session.lock.reading(requests))
            reply = await _ask(session, guest, "load_state", {"last": True})
            return pb.LoadStateResponse(left_out=_left_out(reply))

    @contextlib.asynccontextmanager
    async def _working(
        self, session: Session, generation: int, event: str
    ) -> AsyncIterator[tuple[Guest, dict[str, Any]]]:
        """Give the guest, and a place for the audit's facts. Turn the guest's refusals into statuses."""
        async with session.use(generation) as guest:
            with audited(self.registry.observer, session, event) as facts:
                try:
                    yield guest, facts
                except ErrorReply as error:
                    if error.code == "protocol":
                        await _check_has_checkpoints(guest)
                    raise _refusal(session, error) from None


async def _restore(session: Session, guest: Guest, name: str) -> list[pb.LeftOut]:
    reply = await _ask(session, guest, "restore", {"name": name})
    session.info = guest.info = dataclasses.replace(guest.info, pid=reply.count("pid"))
    return _left_out(reply)


async def _save(
    session: Session, guest: Guest, since: str, write: Callable[[pb.SaveStateResponse], Awaitable[None]]
) -> int:
    reply = await _ask(session, guest, "save_state", {"first": True, "since": since or None})
    response = pb.SaveStateResponse(continues=bool(since) and not reply.flag("whole"))
    size, deadline = 0, TransferDeadline(guest)
    while True:
        response.data, more = reply.payload, reply.flag("more")
        size += len(reply.payload)
        if size > MAX_STATE_BYTES:
            raise ServiceError(Reason.LIMIT_EXCEEDED, _TOO_LARGE)
        # Every piece but the last is full, so a guest cannot drag the saving out.
        if len(reply.payload) > CHUNK_BYTES or (more and len(reply.payload) < CHUNK_BYTES):
            raise GuestFault("its state in pieces of the wrong size")
        if not more:
            response.version = reply.text("version", _MAX_VERSION_CHARS)
            response.left_out.extend(_left_out(reply))
            await write(response)
            return size
        # The guest reads the next piece while the client takes this one.
        following = asyncio.ensure_future(deadline.chunk(guest.ask("save_state", {})))
        try:
            await write(response)
            reply, response = await following, pb.SaveStateResponse()
        finally:
            abandon(following)


async def _pass_on(guest: Guest, requests: AsyncIterator[pb.LoadStateRequest]) -> int:
    size, deadline, first = 0, TransferDeadline(guest), True
    async for request in requests:
        data = check_chunk(request.data)
        size += len(data)
        if size > MAX_STATE_BYTES:
            raise ServiceError(Reason.LIMIT_EXCEEDED, _TOO_LARGE)
        if data:
            await deadline.chunk(guest.ask("load_state", {"first": first}, data))
            first = False
    if not size:
        raise ServiceError(Reason.INVALID_ARGUMENT, "The stream has no data. Send what SaveState gave.")
    return size


async def _ask(session: Session, guest: Guest, op: str, fields: dict[str, Any]) -> Message:
    return await CodeTime(session.profile, session.record, _MIN_SECONDS).ask(guest, op, fields)


def _generation_of(name: str) -> int | None:
    found = _ID.fullmatch(name)
    return int(found[1]) if found else None


def _left_out(reply: Message) -> list[pb.LeftOut]:
    reasons = reply.part("left_out").header if "left_out" in reply.header else {}
    return [
        pb.LeftOut(name=checked_text(name, "left_out", 256), reason=checked_text(why, "left_out", 256))
        for name, why in itertools.islice(reasons.items(), _MAX_LEFT_OUT)
    ]


def _not_found() -> ServiceError:
    return ServiceError(
        Reason.CHECKPOINT_NOT_FOUND,
        "This session has no such checkpoint: it was released, or is another session's. "
        "To give state to another session, fork or save it.",
    )


async def _check_has_checkpoints(guest: Guest) -> None:
    """A guest has one code for an unknown request and for a fault, so make a request that cannot fail."""
    try:
        await guest.ask("release_checkpoint", {"name": f"cp-0-{0:016x}"})
    except ErrorReply:
        raise ServiceError(
            Reason.UNENFORCEABLE,
            "This sandbox is from an earlier release, which has no checkpoints and cannot save or load its "
            "state. Start a new session.",
        ) from None


def _refusal(session: Session, error: ErrorReply) -> ServiceError:
    if error.code == "not_found":
        return _not_found()
    if error.code == "limit":
        profile = session.profile
        return ServiceError(
            Reason.LIMIT_EXCEEDED,
            f"The session has {profile.config.ceilings.checkpoints} checkpoints, which is the ceiling in the "
            f"profile '{profile.name}'. Release one first, or have the operator raise ceilings.checkpoints.",
        )
    if error.code == "interrupted":
        message = f"The sandbox took too long over its state. {error.message} Delete large variables first."
        return ServiceError(Reason.STATE_ERROR, message)
    return ServiceError(Reason.STATE_ERROR, error.message)
