"""The server's sessions: who may open one, who may find it, and when it lapses."""

from __future__ import annotations

import asyncio
import hashlib
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from executor_api.v1 import session_pb2 as pb

from ..auth.caller import Caller
from ..backends.base import Answerer, Ledger
from ..config import Caps, Config
from ..errors import Reason, ServiceError, none_if_not_ready
from ..guest.handle import RELEASED
from ..observer import Observer
from ..packages import to_requirements
from ..profiles.catalog import Catalog
from ..profiles.pool import Pool
from ..progress import Progress
from ..record import SessionRecord
from ..tasks import spawn
from ..telemetry.journal import History, Journal
from ..telemetry.tallies import Tallies
from .limits.admission import Admission, check_tenant
from .limits.guest_lock import lapsed
from .limits.pace import OutputBudget
from .session import Session
from .usage import Rounds

MAX_LABELS = 16
MAX_LABEL_CHARS = 128
_REMEMBERED_ENDINGS = 10_000
# Most restores take far less, and their clients then see no error.
_RESTORE_WAIT_SECONDS = 2
_ENDINGS = {
    "deleted": "It was deleted.",
    "lease": "Its lease lapsed.",
    "idle": "It was idle for longer than the server allows.",
    "lifetime": "It reached the longest life that the server allows.",
    "shutdown": "The server shut down.",
}


def shutting_down() -> ServiceError:
    return ServiceError(
        Reason.SHUTTING_DOWN, "The server is shutting down. Try again shortly.", retry_after=0.2
    )


def moved() -> ServiceError:
    message = "The session is moving between replicas of the server. Try again shortly."
    return ServiceError(Reason.SHUTTING_DOWN, message, retry_after=0.05)


def _not_yet(why: str) -> ServiceError:
    return ServiceError(
        Reason.SHUTTING_DOWN, f"The server has restarted, and {why}. Try again shortly.", retry_after=0.5
    )


@dataclass(frozen=True)
class Restoration:
    """An earlier server's session, until `task` has made it one of this server's."""

    record: SessionRecord
    sandbox_id: str
    task: asyncio.Task[None]


class Registry:
    def __init__(
        self,
        config: Config,
        catalog: Catalog,
        observer: Observer,
        *,
        shared: bool,
        tallies: Tallies | None = None,
    ) -> None:
        """`tallies`, with its journal, is what `observer` keeps for watchers."""
        self.tallies = tallies or Tallies(Journal())
        self.journal = self.tallies.journal
        self.config = config
        self.catalog = catalog
        self.observer = observer
        self.shared = shared
        self.sessions: dict[str, Session] = {}
        # Sessions that wait for their first sandbox. They count against the caps, but no call can find them.
        self.starting: dict[str, Session] = {}
        # An earlier server's sessions. They count against the caps, and a call for one is told to try again.
        self.restoring: dict[str, Restoration] = {}
        # The profiles that may hold sessions of which this server has yet to learn.
        self.unlisted: set[str] = set()
        # Each ended session's tenant and why it ended, so that errors say why and no sweep restores it.
        self.ended: OrderedDict[str, tuple[str, str]] = OrderedDict()
        # The server is shutting down. While it lingers, it still serves what the next server will take up.
        self.stopping = self.lingering = False
        # An operator is draining it, so it opens no more sessions.
        self.closed_to_new = False
        # The tasks that serve commands' and ports' streams, each with a function that has it end soon.
        self.streams: dict[asyncio.Task[None], Callable[[], object]] = {}
        # Answers other replicas' questions about the sessions here.
        self.answer: Answerer | None = None
        self._admission = Admission()
        self._output_budget = OutputBudget() if shared else None
        self._rounds = Rounds()

    async def create(
        self, caller: Caller, request: pb.CreateSessionRequest, progress: Progress, traceparent: str
    ) -> Session:
        began = time.monotonic()
        try:
            session = self._admit(caller, request)
            session.supply(request.secrets)
            self.starting[session.id] = session
            try:
                warm = await session.start(progress)
                await self._confirm(session, caller.rules.caps)
            except BaseException:
                # A sweep may have listed its sandbox, and would take it for an earlier server's.
                self._remember(session, "deleted")
                raise
            finally:
                del self.starting[session.id]
        except ServiceError as error:
            self.observer.session_refused(caller.tenant, error.reason)
            raise
        self.sessions[session.id] = session
        session.renew()
        how = "warm" if warm else "cold"
        self.observer.session_started(session.record, how, time.monotonic() - began, traceparent)
        if self._too_late_for(session.pool):
            await self.end(session, "shutdown")
            raise shutting_down()
        return session

    async def find(
        self,
        caller: Caller,
        session_id: str,
        *,
        as_admin: bool = False,
        tells_lease: bool = False,
        renews: bool = True,
    ) -> Session:
        """Another tenant's session looks the same as none."""
        coming = self.restoring.get(session_id)
        if coming is not None and (coming.record.tenant == caller.tenant or (as_admin and caller.admin)):
            await asyncio.wait([coming.task], timeout=_RESTORE_WAIT_SECONDS)
            if session_id in self.restoring:
                raise _not_yet("the session's sandbox has not answered yet")
        session = self.sessions.get(session_id)
        if session is not None and session.record.tenant == caller.tenant:
            if renews:
                self.renew(session, tells_lease=tells_lease)
            return session
        if session is not None and as_admin and caller.admin:
            return session
        if not session_id:
            raise ServiceError(Reason.INVALID_ARGUMENT, "session_id is empty. CreateSession gives one.")
        if self.stopping:
            raise shutting_down()
        tenant, why = self.ended.get(session_id, ("", ""))
        if tenant == caller.tenant:
            raise not_found(session_id, why)
        if self.unlisted:
            raise _not_yet("cannot tell yet which sessions it has")
        raise not_found(session_id, "")

    def history(self, caller: Caller, session_id: str) -> History | None:
        history = self.journal.histories.get(session_id)
        return history if history is not None and caller.may_list(history.record.tenant) else None

    def held(self) -> list[SessionRecord]:
        """The sessions that count against this server's caps."""
        sessions = (*self.sessions.values(), *self.starting.values())
        return [session.record for session in sessions] + [one.record for one in self.restoring.values()]

    async def measure(self, wait: float | None = None, idle_seconds: float = 0) -> None:
        """Bring the sessions' usage up to date, as `Rounds.refresh` does."""
        await self._rounds.refresh([one.meter for one in self.sessions.values()], wait, idle_seconds)

    def end(self, session: Session, why: str) -> asyncio.Future[None]:
        """Forget the session now. The result may be awaited for its sandbox's removal."""
        if self.sessions.pop(session.id, None) is not None:
            self._remember(session, why)
            self.observer.session_ended(session.record, why)
        return asyncio.shield(spawn(session.close(not_found(session.id, why))))

    async def delete(self, session: Session) -> None:
        """End the session, and raise unless its sandbox is removed. A later sweep then removes it."""
        guest = session.guest
        try:
            await session.profile.health.wait_for(self.end(session, "deleted"))
            if guest is not None:
                await asyncio.shield(guest.end(RELEASED))
        except ServiceError as error:
            message = f"The session has ended, but its sandbox is not removed yet. {error.message}"
            raise ServiceError(Reason.BACKEND_UNAVAILABLE, message) from error

    def leave(self, session: Session, why: str, error: ServiceError) -> asyncio.Future[None]:
        """Forget the session now, and leave its sandbox running for another server."""
        if self.sessions.get(session.id) is session:
            del self.sessions[session.id]
            self.observer.session_ended(session.record, why)
        # Set this before closing, or a running step would tell its client that the sandbox is lost.
        session.refusal = error
        if session.attached is not None:
            session.attached.end(error)
        return asyncio.shield(spawn(session.close(error, destroy=False)))

    def new_session(self, record: SessionRecord, pool: Pool) -> Session:
        session = Session(record, pool, self.observer)
        session.charge_restart = lambda: self._charge_restart(record.tenant)
        session.output_budget = self._output_budget
        if (ledger := pool.profile.backend.ledger) is not None:
            ledger.answer = self.answer
            session.on_moved = lambda: self.leave(session, "moved", moved())
        return session

    def made_by(self, tenant: str, request_id: str) -> str | None:
        """The id of the session that this request has made, here or on another server."""
        if not request_id:
            return None
        records = [one.record for one in self.sessions.values()]
        records += [one.record for one in self.restoring.values()]
        for _, ledger in self.ledgers():
            records += [entry.record for entry in ledger.entries() if entry.record and entry.has_begun]
        stem = _id_stem(tenant, request_id)
        ids = (one.session_id for one in records if one.tenant == tenant)
        return next((one for one in ids if one.startswith(stem) and one not in self.ended), None)

    def outlives(self, pool: Pool) -> bool:
        """Whether the next server takes up the pool's sessions. It lacks a profile that a reload removed."""
        return pool.keeps_sessions and pool.profile.name in self.catalog.pools

    def ledgers(self) -> list[tuple[Pool, Ledger]]:
        """The profiles whose sessions this server shares with its replicas."""
        pools = self.catalog.to_sweep() if self.shared else []
        return [(pool, ledger) for pool in pools if (ledger := pool.profile.backend.ledger) is not None]

    def reconfigure(self, config: Config) -> None:
        """Sessions keep the lease that they were granted, until their clients hear of a shorter one."""
        for session in self.sessions.values():
            session.lease_seconds = self._lease(session)
        self.config = config

    def renew(self, session: Session, *, tells_lease: bool) -> None:
        """`tells_lease` means that the client learns the configured lease. The expiry never moves back."""
        if tells_lease:
            session.lease_seconds = self.lease_left(session) or 0.0
        session.renew()

    def lease_left(self, session: Session) -> float | None:
        return session.renewed + self._lease(session) - time.monotonic() if self.shared else None

    def reap(self) -> None:
        times, now = self.config.lifetimes, time.monotonic()
        for session in list(self.sessions.values()):
            if time.time() - session.record.created > times.max_seconds:
                self.end(session, "lifetime")
            elif session.awaited:
                session.renew()
            elif now - session.renewed > self._lease(session):
                self.end(session, "lease")
            elif (
                not (session.running or session.commands.running) and now - session.used > times.idle_seconds
            ):
                self.end(session, "idle")
            elif session.lock.client_silent_for > self._lease(session):
                session.lock.break_off(lapsed(self._lease(session)))

    async def close(self) -> None:
        """Leave to the next server the sandboxes that it can take up, and destroy the rest."""
        closing = []
        for session in list(self.sessions.values()):
            if self.outlives(session.pool):
                closing.append(self.leave(session, "left_for_restart", shutting_down()))
            else:
                closing.append(self.end(session, "shutdown"))
        await asyncio.gather(*closing)

    def _lease(self, session: Session) -> float:
        return max(session.lease_seconds, self.config.lifetimes.lease_seconds)

    def _too_late_for(self, pool: Pool) -> bool:
        return self.stopping and not (self.lingering and self.outlives(pool))

    def _charge_restart(self, tenant: str) -> float:
        rules = self.config.tenants.get(tenant) if self.shared else None
        return self._admission.charge_restart(tenant, self.config.caps, rules.caps if rules else Caps())

    def _remember(self, session: Session, why: str) -> None:
        self.ended[session.id] = (session.record.tenant, why)
        if len(self.ended) > _REMEMBERED_ENDINGS:
            self.ended.popitem(last=False)

    def _admit(self, caller: Caller, request: pb.CreateSessionRequest) -> Session:
        if self.closed_to_new:
            message = "The server is being drained, and opens no new sessions. Try again, or use another."
            raise ServiceError(Reason.SHUTTING_DOWN, message, retry_after=1)
        labels = request.labels
        if len(labels) > MAX_LABELS or any(
            max(len(key), len(labels[key])) > MAX_LABEL_CHARS for key in labels
        ):
            message = (
                f"The limit is {MAX_LABELS} labels, with keys and values of {MAX_LABEL_CHARS} characters."
            )
            raise ServiceError(Reason.LIMIT_EXCEEDED, message)
        options = request.owner_options if request.HasField("owner_options") else None
        pool = self.catalog.find(caller, request.profile, options)
        if self._too_late_for(pool):
            raise shutting_down()
        limits = pool.profile.limits(request.limits, request.secrets)
        packages = to_requirements(list(request.packages))
        caller.check_packages(packages)
        record = SessionRecord(
            session_id=_id_stem(caller.tenant, request.request_id) + secrets.token_hex(4),
            tenant=caller.tenant,
            profile=pool.profile.name,
            generation=1,
            created=time.time(),
            timeout_seconds=limits.timeout_seconds,
            memory_mb=limits.memory_mb,
            network=limits.network,
            packages=packages,
            labels=tuple(sorted(labels.items())),
            authority_seed=secrets.token_hex(16) if limits.network.secrets else "",
        )
        held = self.held()
        if _counts(caller.rules.caps):
            stored = [entry.record for _, ledger in self.ledgers() for entry in ledger.entries()]
            others = [one for one in stored if one is not None and one.session_id not in self.ended]
            check_tenant(record, [*held, *others], caller.rules.caps)
        self._admission.admit(record, held, self.config.caps, caller.rules.caps)
        return self.new_session(record, pool)

    async def _confirm(self, session: Session, caps: Caps) -> None:
        """Check the caps again, since two replicas may each admit a tenant's last session. The first wins."""
        if (own := session.profile.backend.ledger) is None or not _counts(caps):
            return
        try:
            earlier = await own.rivals(session.record)
            for pool, ledger in self.ledgers():
                if pool.profile.name != session.profile.name:
                    earlier += await none_if_not_ready(ledger.rivals(session.record)) or []
            check_tenant(session.record, earlier, caps)
            if session.refusal is not None:
                raise session.refusal
        except BaseException:
            await asyncio.shield(spawn(session.close(not_found(session.id, "deleted"))))
            raise


def _id_stem(tenant: str, request_id: str) -> str:
    """The start of a session's id, by which any server knows a repeated request with nothing stored."""
    return hashlib.sha256(f"{tenant} {request_id or secrets.token_hex()}".encode()).hexdigest()[:16]


def _counts(caps: Caps) -> bool:
    return caps.sessions is not None or caps.memory_mb is not None


def not_found(session_id: str, why: str) -> ServiceError:
    cause = _ENDINGS.get(why, "It was deleted, it lapsed, or it ended with an earlier server.")
    message = f"There is no session {session_id[:64]!r}. {cause} Create a new one."
    return ServiceError(Reason.SESSION_NOT_FOUND, message)
