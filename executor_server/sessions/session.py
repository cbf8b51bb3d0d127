"""One tenant's namespace, through all the sandboxes that hold it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from executor_api.limits import MAX_CODE_BYTES, MAX_LOG_CHARS
from executor_api.notices import SEND_AGAIN
from executor_api.v1 import step_pb2 as pb
from executor_api.v1.secret_pb2 import Secret

from ..backends.base import Cause, Ending, SandboxSpec
from ..errors import Reason, ServiceError
from ..guest.fields import GuestFault
from ..guest.handle import RELEASED, Guest, GuestInfo
from ..guest.link import Disconnected
from ..observer import Observer
from ..packages.requirements import MAX_ENTRIES, requirement_name
from ..profiles.pool import Pool
from ..progress import Progress, no_progress
from ..record import SessionRecord
from ..tasks import cancel_and_wait, spawn
from . import step_errors
from .commands import SessionCommands
from .limits.guest_lock import GuestLock
from .limits.pace import OutputBudget, StepPace
from .secrets import equip, equip_again, open_vault
from .step import StepRun
from .usage import Meter

_STORE_DELAY_SECONDS = 0.02


class Attached(Protocol):
    def end(self, error: ServiceError, *, after_step: bool = False) -> None: ...


class Session:
    """Only one thing uses the guest at a time: a step, or a call that is inside `use`. Commands go beside."""

    def __init__(self, record: SessionRecord, pool: Pool, observer: Observer) -> None:
        self.record = record
        self.pool = pool
        self.profile = pool.profile
        self.guest: Guest | None = None
        self.info: GuestInfo | None = None
        self.tools: frozenset[str] = frozenset()
        self.last_step = 0
        # The latest step, which may be of the generation before.
        self.step: StepRun | None = None
        self.attached: Attached | None = None
        # How many Run calls wait for a step.
        self.runs = 0
        # Once no new work may start, the error that calls get.
        self.refusal: ServiceError | None = None
        self.renewed = self.used = time.monotonic()
        # The longest lease that a client may be counting on.
        self.lease_seconds = 0.0
        # Called if another replica takes the sandbox.
        self.on_moved: Callable[[], object] | None = None
        # Counts a replacement against the rate of creation, and says how long the session must then wait.
        self.charge_restart: Callable[[], float] = lambda: 0
        self.output_budget: OutputBudget | None = None
        self.commands = SessionCommands(self, observer)
        self.meter = Meter(self, observer)
        self.vault = open_vault(record, self.profile, lambda *use: observer.secret_used(self.record, *use))
        self._observer = observer
        self.lock = GuestLock(self.mark_used)
        self._paused_until = 0.0
        self._starting: asyncio.Task[bool] | None = None
        self._storing: asyncio.Task[None] | None = None
        self.last_ending = Ending(Cause.VANISHED, "The sandbox was lost.")
        self._closed = False

    @property
    def id(self) -> str:
        return self.record.session_id

    @property
    def running(self) -> bool:
        return self.step is not None and self.step.running

    @property
    def awaited(self) -> bool:
        """Whether a client waits for the guest's work. One that was killed in mid-step does not."""
        followed = self.running and (self.attached is not None or self.runs > 0)
        return self.lock.at_work or followed or self.commands.awaited

    @property
    def serving(self) -> bool:
        """Whether a call other than a step has the guest."""
        return self.lock.held

    @property
    def spec(self) -> SandboxSpec:
        record = self.record
        return self.profile.spec(record.memory_mb, record.network, record.packages, record)

    def renew(self) -> None:
        self.renewed = time.monotonic()

    def mark_used(self) -> None:
        """Renew the lease, and put off the end for idleness too."""
        self.renewed = self.used = time.monotonic()

    def supply(self, secrets: Sequence[Secret]) -> None:
        """Take the values of the client's secrets, which it repeats in case the server has restarted."""
        if secrets:
            if self.vault is None:
                message = "The session was made without secrets, and cannot gain any. Make a new one."
                raise ServiceError(Reason.INVALID_ARGUMENT, message)
            self.vault.supply(secrets)

    async def start(self, progress: Progress) -> bool:
        """Give the session a sandbox, and say whether that was warm."""
        spec = self.spec
        warm = self.pool.take(spec)
        if self.profile.backend.ledger is not None:
            return await self._start_and_store(warm, progress)
        self._hold(await self._new_guest(warm, progress))
        self.pool.note_use(spec)
        if warm is not None:
            self._store_record()
        return warm is not None

    async def resume(self, guest: Guest) -> None:
        """Take up a guest that an earlier server left, with its latest step."""
        self._hold(guest)
        self.meter.begin(adopted=True)
        self.tools, self.last_step = guest.info.tools, guest.info.step
        if guest.info.step:
            step = pb.Step(number=guest.info.step, generation=self.record.generation, stream_output=True)
            timeout = self.record.timeout_seconds
            if (terms := guest.info.terms) is not None:
                step.key, step.max_log_chars = terms.key, terms.log_chars
                # The ceiling may have been lowered since, and the guest may lie.
                ceiling = self.profile.config.ceilings.timeout_seconds or math.inf
                timeout = self.profile.timeout(min(terms.timeout_seconds, ceiling))
            run = self._launch(guest, step, None, timeout)
            if not guest.info.running:
                await asyncio.wait([run.task], timeout=10)
        elif self.vault is not None:
            await equip_again(guest, self.vault)

    def lose(self, ending: Ending) -> None:
        """Move on to the next generation, whose sandbox is made when it is needed."""
        self.guest = None
        if self._closed:
            return
        if ending.cause is Cause.MOVED and self.on_moved is not None:
            self.on_moved()
            return
        self._observer.sandbox_lost(self.record, ending.cause)
        self.last_ending = Ending(ending.cause, step_errors.with_advice(ending, self.record.memory_mb))
        self.record = dataclasses.replace(self.record, generation=self.record.generation + 1)
        self.tools, self.last_step = frozenset(), 0
        self._paused_until = time.monotonic() + self.charge_restart()
        self.replace_for_next_server()

    def replace_for_next_server(self) -> None:
        """Replace a lost sandbox now if another server may take the session: it finds it by its sandbox."""
        if self.pool.keeps_sessions and self.guest is None and not self._closed:
            self._replace()

    @contextlib.asynccontextmanager
    async def use(self, generation: int = 0, *, beside_tool: bool = False) -> AsyncIterator[Guest]:
        """With `beside_tool`, a step that waits for its client's tool does not stand in the way."""
        self._check_free(beside_tool)
        async with self.lock:
            guest = await self._ready_guest(generation, beside_tool)
            try:
                yield guest
            except (GuestFault, Disconnected) as error:
                if isinstance(error, GuestFault):
                    guest.fail_protocol(error)
                if await guest.settle() is None:
                    message = "The connection to the sandbox broke and was restored. Repeat the call."
                    raise ServiceError(Reason.BACKEND_UNAVAILABLE, message, retry_after=0) from None
                raise self.refusal or self._replaced() from None
            finally:
                self.mark_used()

    async def beside_steps(self, generation: int) -> Guest:
        """The guest, for new work that takes no turn."""
        while True:
            if self.refusal is not None:
                raise self.refusal
            if generation not in (0, self.record.generation):
                raise self._replaced()
            self._check_rate()
            if self.guest is not None:
                return self.guest
            starting, generation = self._replace(), self.record.generation
            await asyncio.wait([starting])
            if self.refusal is None:
                starting.result()

    async def start_step(self, asked: pb.Step) -> StepRun:
        code = asked.code.encode()
        _check_step(asked, len(code))
        has_timeout = asked.HasField("timeout_seconds")
        timeout = self.profile.timeout(asked.timeout_seconds) if has_timeout else self.record.timeout_seconds
        self._check_free(False)
        async with self.lock:
            guest = await self._ready_guest(asked.generation, False)
            if asked.number not in (0, self.last_step + 1):
                raise self._out_of_order(asked.number)
            self.last_step += 1
            asked.number, asked.generation = self.last_step, self.record.generation
            return self._launch(guest, asked, code, timeout)

    def find_step(self, number: int, generation: int, key: int = 0) -> StepRun | None:
        """Return the latest step if it is the one named; 0 stands for the current one, and for any key."""
        step = self.step
        if step is None or step.generation != (generation or self.record.generation):
            return None
        if number not in (0, step.number):
            return None
        if key not in (0, step.key):
            if step.generation != self.record.generation:
                raise self._replaced()
            message = f"Step {step.number} is another client's, and yours has not run. Start the next."
            raise ServiceError(
                Reason.STEP_OUT_OF_ORDER, message, last_step=step.number, generation=step.generation, taken=1
            )
        return step

    def rejoin(self, which: pb.Rejoin) -> StepRun | pb.StepResult:
        number, generation = which.step, which.generation
        if step := self.find_step(number, generation, which.key):
            return step
        if 0 < generation < self.record.generation:
            return pb.StepResult(step=number, generation=generation, error=step_errors.unknown(replaced=True))
        raise self._out_of_order(number)

    def interrupt(self, which: pb.Interrupt) -> bool:
        step = self.find_step(which.step, which.generation)
        if step is None or not step.running:
            return False
        step.stop(step_errors.INTERRUPTED)
        self._observer.operation_ended(self.record, "step_interrupted", "ok", 0, {"step": step.number})
        return True

    async def install(self, requirements: Sequence[str], progress: Progress) -> None:
        # A tool's result can need a package that the sandbox lacks.
        async with self.use(beside_tool=True) as guest:
            # Resolve the earlier requirements too, so that the new ones cannot break them.
            # A new requirement replaces an earlier one of the same name.
            names = {requirement_name(requirement) for requirement in requirements}
            kept = [old for old in self.record.packages if requirement_name(old) not in names]
            packages = tuple(sorted({*kept, *requirements}))
            if len(packages) > MAX_ENTRIES:
                message = f"A session has a limit of {MAX_ENTRIES} requirements in all. Create a new one."
                raise ServiceError(Reason.LIMIT_EXCEEDED, message)
            await self.profile.install(guest, (*self.profile.config.packages, *packages), progress)
            self.record = dataclasses.replace(self.record, packages=packages)
            self.info = guest.info
            self._store_record()

    async def close(self, why: ServiceError, *, destroy: bool = True) -> None:
        """End the session. Without `destroy`, its sandbox is left for the next server."""
        self._closed, self.refusal = True, why
        self.lock.break_off(why)
        if self.attached is not None:
            self.attached.end(why)
        if self._starting is not None:
            if not destroy:
                await asyncio.wait([self._starting], timeout=10)
            await cancel_and_wait(self._starting)
        if self._storing is not None and not destroy:
            await asyncio.wait([self._storing])
        # Or a tenant's totals would lack all that its short sessions use.
        if destroy and self.profile.server.shared and self.meter.is_behind:
            await self.meter.measure(seconds=0.5)
        if self.guest is not None:
            await asyncio.wait([self.guest.end(RELEASED, destroy=destroy)])

    async def _start_and_store(self, warm: Guest | None, progress: Progress) -> bool:
        """The next call may reach another replica, so the record is stored before this one returns."""
        guest = await self._new_guest(warm, progress)
        try:
            await guest.sandbox.claim(self.record)
        except BaseException as error:
            guest.end(RELEASED)
            if warm is None or not isinstance(error, ServiceError):
                raise
            return await self._start_and_store(None, progress)
        self._hold(guest)
        return warm is not None

    async def _new_guest(self, warm: Guest | None, progress: Progress) -> Guest:
        return await equip(warm or await self.profile.start(self.spec, progress), self.profile, self.vault)

    def _hold(self, guest: Guest) -> None:
        guest.vault = self.vault
        self.guest, self.info = guest, guest.info
        self.meter.begin()
        guest.on_end = self.lose
        if guest.ending is not None:
            self.lose(guest.ending)

    def _store_record(self) -> None:
        """Nobody waits for this. If the server dies first, the next destroys a sandbox that has no record."""
        if self.guest is not None:
            self._storing = spawn(self._store_after(self._storing, self.guest))

    async def _store_after(self, earlier: asyncio.Task[None] | None, guest: Guest) -> None:
        # The session's first step goes first, since storing competes with it for the processor.
        await (asyncio.sleep(_STORE_DELAY_SECONDS) if earlier is None else asyncio.wait([earlier]))
        pauses = [1, 5]
        while guest.ending is None:
            try:
                await guest.sandbox.claim(self.record)
                return
            except ServiceError:
                if guest.ending is None:
                    if not pauses:
                        raise
                    await asyncio.sleep(pauses.pop(0))

    def _check_free(self, beside_tool: bool) -> None:
        if self.refusal is not None:
            raise self.refusal
        if self.step is not None and self.running and not (beside_tool and self.step.waits_for_client):
            message = f"Step {self.last_step} of this session is running. Wait for it, or interrupt it."
            raise ServiceError(Reason.SESSION_BUSY, message)

    def _check_rate(self) -> None:
        if (wait := self._paused_until - time.monotonic()) > 0:
            message = (
                "Each sandbox that is lost counts against the cap on new sessions a minute, and that cap is "
                f"reached. This session can go on in {math.ceil(wait)} s."
            )
            raise ServiceError(Reason.RATE_LIMITED, message, retry_after=wait)

    async def _ready_guest(self, generation: int, beside_tool: bool) -> Guest:
        if self.guest is not None:
            await self.guest.settle()
        self._check_free(beside_tool)
        if generation not in (0, self.record.generation):
            raise self._replaced()
        self._check_rate()
        if self.guest is None:
            starting = self._replace()
            await asyncio.wait([starting])
            self._check_free(beside_tool)
            starting.result()
        if self.guest is None:
            raise self._replaced()
        return self.guest

    def _replace(self) -> asyncio.Task[bool]:
        if self._starting is None or self._starting.done():
            self._starting = spawn(self.start(no_progress))
        return self._starting

    def _launch(self, guest: Guest, step: pb.Step, code: bytes | None, timeout: float) -> StepRun:
        ceilings = self.profile.config.ceilings
        observe = self._observer.step_resumed if code is None else self._observer.step_started
        observer = observe(self.record, step)
        pace = StepPace(self.output_budget, self.record.tenant)
        self.step = StepRun(
            guest, step, code, timeout, ceilings, self.tools, observer, self._step_ended, pace
        )
        return self.step

    def _step_ended(self, result: pb.StepResult) -> None:
        self.mark_used()
        # Replace a lost sandbox now, since the client is about to send its tools again.
        if self.guest is None and self.refusal is None and self.used >= self._paused_until:
            self._replace()

    def _replaced(self) -> ServiceError:
        message, cause = f"{self.last_ending.message} {SEND_AGAIN}", self.last_ending.cause
        return ServiceError(Reason.SANDBOX_REPLACED, message, generation=self.record.generation, cause=cause)

    def _out_of_order(self, number: int) -> ServiceError:
        last = self.last_step
        message = f"Step {number} is refused: the latest is {last}. Rejoin that one, or start {last + 1}."
        return ServiceError(
            Reason.STEP_OUT_OF_ORDER, message, last_step=last, generation=self.record.generation
        )


def _check_step(step: pb.Step, size: int) -> None:
    if size > MAX_CODE_BYTES:
        message = f"{size:,} bytes of code are over the limit of 1 MiB. Send data as a variable or a file."
        raise ServiceError(Reason.LIMIT_EXCEEDED, message)
    if step.max_log_chars > MAX_LOG_CHARS:
        message = f"max_log_chars is over the limit of {MAX_LOG_CHARS:,}. Use stream_output to get more."
        raise ServiceError(Reason.LIMIT_EXCEEDED, message)
    if len(step.traceparent) > 256:
        raise ServiceError(Reason.INVALID_ARGUMENT, "traceparent is not a W3C trace context.")
