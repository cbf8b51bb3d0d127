"""Takes sessions from other replicas: one when a call needs it, and all of a replica that has died."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import random
from dataclasses import dataclass, field

import pydantic

from ..backends.base import Cause, Ending, Entry, Ledger
from ..errors import ServiceError
from ..guest.handle import RELEASED
from ..profiles.pool import Pool
from ..record import SessionRecord
from ..sessions.descriptions import describe_elsewhere
from ..sessions.registry import Registry, moved, shutting_down
from ..sessions.session import Session
from ..tasks import spawn
from .questions import Action, Answer, Question, Status, answer, described

logger = logging.getLogger(__name__)

# Longer than a call waits, since all of a silent holder's sessions are taken, even in mid-step.
PING_SECONDS = 10.0
_AT_ONCE = 16
# Calls wait for a takeover until it is this old. After that it goes on without them.
_WAIT_SECONDS = 10.0
# The least time that a guest gets to answer, however short its session's timeout.
_ANSWER_SECONDS = 20.0
_HALF_STARTED = Ending(Cause.VANISHED, "The sandbox was lost with the server that was starting it.")


@dataclass
class Arrival:
    """A takeover that is under way."""

    pool: Pool
    ledger: Ledger
    entry: Entry
    record: SessionRecord
    began: float
    task: asyncio.Task[None] = field(init=False)
    # Waits for the guest, once the sandbox is this replica's.
    opening: asyncio.Task[Ending | None] | None = None


class Takeover:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        registry.answer = self._answer
        self.arriving: dict[str, Arrival] = {}
        self._turns = asyncio.Semaphore(_AT_ONCE)
        # Sandboxes that another replica has asked for. The sweep leaves it time to take them.
        self._promised: set[str] = set()

    async def has(self, session_id: str) -> bool:
        session = self._registry.sessions.get(session_id)
        if session is not None and session.guest is None and (ledger := session.profile.backend.ledger):
            # A session with no sandbox has no connection to lose, so only the ledger shows a takeover.
            entry = ledger.known(session_id)
            if entry is not None and entry.holder != ledger.holder and _is_newer(entry, session.record):
                await self._registry.leave(session, "moved", moved())
        return session_id in self._registry.sessions

    async def take(self, pool: Pool, ledger: Ledger, entry: Entry) -> None:
        """Begin a takeover or join it, and wait a while. A caller that leaves does not stop it."""
        assert entry.record is not None
        session_id, now = entry.record.session_id, asyncio.get_running_loop().time()
        if session_id in self._registry.sessions:
            return
        if (arrival := self.arriving.get(session_id)) is None:
            arrival = self.arriving[session_id] = Arrival(pool, ledger, entry, entry.record, now)
            arrival.task = spawn(self._take(arrival))
            arrival.task.add_done_callback(lambda _: self.arriving.pop(session_id))
        await asyncio.wait([arrival.task], timeout=max(arrival.began + _WAIT_SECONDS - now, 0))
        if arrival.task.done():
            arrival.task.result()

    async def answer_early(self, arrival: Arrival, want: Action) -> Answer | None:
        """Do what needs no guest, for a session whose guest has not answered yet."""
        if want in (Action.DESCRIBE, Action.RENEW):
            return described(describe_elsewhere(self._registry, arrival.pool.profile, arrival.record))
        if want is Action.DELETE and arrival.opening is not None and arrival.opening.cancel():
            await asyncio.shield(arrival.task)
            return Answer(say=Status.DONE)
        return None

    async def sweep(self) -> None:
        """See that every sandbox has a live holder, to keep its guest alive and to reap it."""
        await asyncio.gather(*(self._sweep(*pair) for pair in self._registry.ledgers()))
        for session in list(self._registry.sessions.values()):
            if session.guest is None and await self.has(session.id):
                session.replace_for_next_server()

    async def _answer(self, entry: Entry, question: str) -> str:
        early = None
        if entry.record is not None and (arrival := self.arriving.get(entry.record.session_id)):
            with contextlib.suppress(pydantic.ValidationError):
                early = await self.answer_early(arrival, Question.model_validate_json(question).want)
        reply = early or await answer(self._registry, entry, question)
        if reply.say is Status.FREE:
            self._promised.add(entry.sandbox_id)
            asyncio.get_running_loop().call_later(_WAIT_SECONDS, self._promised.discard, entry.sandbox_id)
        return reply.model_dump_json()

    async def _take(self, arrival: Arrival) -> None:
        registry, pool, record = self._registry, arrival.pool, arrival.record
        sandbox = await arrival.ledger.take(arrival.entry)
        if sandbox is None:
            return
        session = registry.new_session(record, pool)
        guest = pool.profile.guest(sandbox, session.spec)
        ending: Ending | None = _HALF_STARTED
        if arrival.entry.ready:
            # A guest cannot answer while its step is in a call that holds the GIL, so it gets a step's time.
            seconds = min(max(record.timeout_seconds, _ANSWER_SECONDS), guest.spec.orphan_seconds)
            arrival.opening = asyncio.create_task(guest.take_over(seconds))
            await asyncio.wait([arrival.opening])
            if arrival.opening.cancelled():
                self._register(session, arrival)
                await asyncio.wait([registry.end(session, "deleted"), guest.end(RELEASED)])
                return
            ending = arrival.opening.result()
        if ending is None:
            await session.resume(guest)
        elif ending.cause is Cause.MOVED:
            await guest.end(ending)
            return
        else:
            guest.end(RELEASED)
            session.lose(ending)
        self._register(session, arrival)
        # It may have been taken from here again while its latest step was rejoined.
        if registry.stopping or session.refusal is not None:
            await registry.leave(session, "moved", session.refusal or shutting_down())

    def _register(self, session: Session, arrival: Arrival) -> None:
        self._registry.sessions[session.id] = session
        seconds = asyncio.get_running_loop().time() - arrival.began
        self._registry.observer.session_started(session.record, "restored", seconds, "")

    async def _sweep(self, pool: Pool, ledger: Ledger) -> None:
        try:
            await ledger.open()
            others = {entry.holder: entry for entry in ledger.entries()}
            asked = [entry for holder, entry in others.items() if holder not in ("", ledger.holder)]
            ping = Question(want=Action.PING).model_dump_json()
            answers = await asyncio.gather(*(ledger.ask(entry, ping, PING_SECONDS) for entry in asked))
        except ServiceError as error:
            logger.warning("Cannot follow the sandboxes of '%s': %s", pool.profile.name, error.message)
            return
        silent = {entry.holder for entry, text in zip(asked, answers, strict=True) if text is None}
        unheld = {"", ledger.holder, *silent}
        strays = [entry for entry in ledger.entries() if entry.holder in unheld and not entry.in_hand]
        strays = [entry for entry in strays if entry.sandbox_id not in self._promised]
        # The other replicas are taking these too, and a random order gives each a share.
        random.shuffle(strays)
        await asyncio.gather(*(self._settle(pool, ledger, entry) for entry in strays))

    async def _settle(self, pool: Pool, ledger: Ledger, entry: Entry) -> None:
        async with self._turns:
            try:
                if self._carries_a_session(ledger, entry):
                    await self.take(pool, ledger, entry)
                elif sandbox := await ledger.take(entry):
                    await sandbox.destroy()
            except ServiceError as error:
                logger.warning("Cannot take up or remove the sandbox %s: %s", entry.sandbox_id, error.message)

    def _carries_a_session(self, ledger: Ledger, entry: Entry) -> bool:
        record = entry.record
        if record is None or not entry.has_begun or record.session_id in self._registry.ended:
            return False
        latest = ledger.known(record.session_id)
        return latest is None or latest.sandbox_id == entry.sandbox_id


def _is_newer(entry: Entry, record: SessionRecord) -> bool:
    return entry.record is not None and entry.record.generation >= record.generation
