"""Serves a call for a session that another replica may hold.

The holder keeps a session's lease and steps in memory, as a lone server does, so a step writes nothing
to the backend. A call that reaches another replica becomes a question to the holder, which either does
what is asked or releases the session. A holder that does not answer is treated as dead.
"""

from __future__ import annotations

import asyncio
import base64
import re

from executor_api.v1 import session_pb2, step_pb2, watch_pb2

from ..auth.caller import Caller
from ..backends.base import Entry, Ledger
from ..errors import Reason, ServiceError, none_if_not_ready
from ..observer import actor
from ..profiles.pool import Pool
from ..sessions.descriptions import describe_elsewhere, describe_measured, describe_record, describe_session
from ..sessions.registry import Registry, moved, not_found, shutting_down
from ..sessions.session import Session
from .questions import PASSIVE, Action, Answer, Question, Status, described
from .takeover import Takeover

ANSWER_SECONDS = 5.0
_ATTEMPTS = 5
_SESSION_ID = re.compile(r"[0-9a-f]{24}")


class Replicas:
    """Without a backend that has a ledger, every call goes straight to the registry."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.takeover = Takeover(registry)

    async def find(
        self, caller: Caller, session_id: str, want: Action = Action.USE, step: int = 0, generation: int = 0
    ) -> Session:
        """Return the session, brought here if `want` may move it now."""
        found = await self._reach(caller, session_id, Question(want=want, step=step, generation=generation))
        if isinstance(found, Answer):
            raise moved()
        return found

    async def look_at(self, caller: Caller, session_id: str) -> Session:
        """As `find`, but a session that is here keeps its lease as it is."""
        if await self.takeover.has(session_id):
            return await self._registry.find(caller, session_id, renews=False)
        return await self.find(caller, session_id)

    async def describe(
        self,
        caller: Caller,
        session_id: str,
        *,
        as_admin: bool,
        renews: bool = True,
        with_usage: bool = False,
    ) -> session_pb2.Session:
        question = Question(want=Action.RENEW if renews else Action.DESCRIBE, with_usage=with_usage)
        found = await self._reach(caller, session_id, question, as_admin)
        if isinstance(found, Answer):
            return found.session
        return (
            await describe_measured(self._registry, found)
            if with_usage
            else describe_session(self._registry, found)
        )

    async def events(
        self, caller: Caller, session_id: str, cursor: int
    ) -> watch_pb2.WatchEventsResponse | None:
        """What another replica has of a session after `cursor`, or None if the session has come here."""
        found = await self._reach(
            caller, session_id, Question(want=Action.WATCH, cursor=cursor), as_admin=True
        )
        if isinstance(found, Session):
            return None
        if not found.events:
            return watch_pb2.WatchEventsResponse(cursor=cursor, caught_up=True)
        return watch_pb2.WatchEventsResponse.FromString(base64.b64decode(found.events))

    async def interrupt(self, caller: Caller, session_id: str, which: step_pb2.Interrupt) -> bool:
        question = Question(
            want=Action.INTERRUPT, step=which.step, generation=which.generation, who=actor.get()
        )
        found = await self._reach(caller, session_id, question)
        return found.was_running if isinstance(found, Answer) else found.interrupt(which)

    async def delete(self, caller: Caller, session_id: str) -> None:
        found = await self._reach(
            caller, session_id, Question(want=Action.DELETE, who=actor.get()), as_admin=True
        )
        if isinstance(found, Session):
            await self._registry.delete(found)

    async def visible_to(self, caller: Caller) -> list[session_pb2.Session]:
        registry = self._registry
        listed = {}
        for pool, ledger in self._registry.ledgers():
            await none_if_not_ready(ledger.open())
            records = [entry.record for entry in ledger.entries() if entry.record and entry.has_begun]
            for record in sorted(records, key=lambda record: record.generation):
                if caller.may_list(record.tenant) and record.session_id not in registry.ended:
                    listed[record.session_id] = describe_elsewhere(registry, pool.profile, record)
        for coming in registry.restoring.values():
            if caller.may_list(coming.record.tenant):
                listed[coming.record.session_id] = describe_record(coming.record)
        for session in registry.sessions.values():
            if caller.may_list(session.record.tenant):
                listed[session.id] = describe_session(registry, session, brief=True)
        return list(listed.values())

    async def _reach(
        self, caller: Caller, session_id: str, question: Question, as_admin: bool = False
    ) -> Session | Answer:
        """Return the session if it is here or has come here, and else its holder's answer."""
        registry = self._registry
        for attempt in range(_ATTEMPTS):
            if await self.takeover.has(session_id) or session_id in registry.ended:
                break
            place = await self._locate(session_id)
            if place is None and attempt and question.want is Action.DELETE:
                return Answer(say=Status.DONE)
            if place is None or (record := place[2].record) is None:
                break
            pool, ledger, entry = place
            if record.tenant != caller.tenant:
                if not (as_admin and caller.admin):
                    break
                if question.want is Action.RENEW:
                    question = Question(want=Action.DESCRIBE, with_usage=question.with_usage)
            if registry.stopping:
                raise shutting_down()
            if entry.holder not in ("", ledger.holder) and session_id not in self.takeover.arriving:
                text = await ledger.ask(entry, question.model_dump_json(), ANSWER_SECONDS)
                if text == "":
                    continue
                if text is None and question.want in (Action.RENEW, Action.DESCRIBE):
                    # A slow holder will still renew the lease, and a takeover from a dead one restarts it.
                    return described(describe_elsewhere(registry, pool.profile, record))
                if text is not None and (answer := _read(text, session_id)).say is Status.DONE:
                    return answer
            if question.want is Action.WATCH:
                # Nobody can tell of it now. The sweep will give it a holder.
                return Answer(say=Status.DONE)
            await self.takeover.take(pool, ledger, entry)
            if (arrival := self.takeover.arriving.get(session_id)) and session_id not in registry.sessions:
                if early := await self.takeover.answer_early(arrival, question.want):
                    return early
                raise _arriving()
        else:
            if session_id not in registry.sessions:
                raise moved()
        tells_lease, renews = question.want is Action.RENEW, question.want not in PASSIVE
        return await registry.find(
            caller, session_id, as_admin=as_admin, tells_lease=tells_lease, renews=renews
        )

    async def _locate(self, session_id: str) -> tuple[Pool, Ledger, Entry] | None:
        if arrival := self.takeover.arriving.get(session_id):
            return arrival.pool, arrival.ledger, arrival.entry
        ledgers = self._registry.ledgers() if _SESSION_ID.fullmatch(session_id) else []
        for pool, ledger in ledgers:
            if entry := ledger.known(session_id):
                return pool, ledger, entry
        results = await asyncio.gather(
            *(none_if_not_ready(ledger.find(session_id)) for _, ledger in ledgers), return_exceptions=True
        )
        for (pool, ledger), result in zip(ledgers, results, strict=True):
            if isinstance(result, Entry):
                return pool, ledger, result
        # "No such session" would make its client give up on one that may well be there.
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return None


def _arriving() -> ServiceError:
    message = "The session is moving to this replica, and its sandbox has not answered yet. Try again."
    return ServiceError(Reason.SHUTTING_DOWN, message, retry_after=0.5)


def _read(text: str, session_id: str) -> Answer:
    answer = Answer.model_validate_json(text)
    if answer.say is Status.BUSY:
        message = "A step of this session is running. Wait for it, or interrupt it."
        raise ServiceError(Reason.SESSION_BUSY, message)
    if answer.say is Status.LATER:
        raise moved()
    if answer.say is Status.GONE:
        raise not_found(session_id, "")
    return answer
