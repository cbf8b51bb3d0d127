"""Finds the sandboxes that no session here holds, and restores their sessions or destroys them."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from ..backends.base import Cause, Ending, Found
from ..config.file import ConfigError
from ..errors import ServerIdTaken, ServiceError
from ..guest.handle import RELEASED, UNRESPONSIVE, Guest
from ..profiles.pool import Pool
from ..record import SessionRecord
from ..tasks import spawn
from .registry import Registry, Restoration, shutting_down
from .session import Session

logger = logging.getLogger(__name__)
T = TypeVar("T")

_AT_ONCE = 16
# Only _AT_ONCE restores run together, to spare the backend. One that takes longer than this is only
# waiting for its guest, so it stops counting.
_TURN_SECONDS = 1
# How long the start waits for the first listings, without which the caps count too little.
_START_SECONDS = 5
# How long a backend or a guest gets to answer after a restart.
_ANSWER_SECONDS = 120
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 4
_ENDED_MEANWHILE = Ending(Cause.VANISHED, "The sandbox ended while the server was away.")


class Sweeper:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._rival: ServerIdTaken | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    async def start(self) -> None:
        """Learn which sessions an earlier server left. Their restores go on in the background.

        Raises ConfigError if that server is still running.
        """
        awaited = []
        for pool in self._registry.catalog.to_sweep():
            profile, listing = pool.profile, self._spawn(self._list(pool))
            if _restores(pool):
                self._registry.unlisted.add(profile.name)
                awaited.append(listing)
                self._spawn(self._sweep_first(pool, listing))
            else:
                self._spawn(self._sweep(pool, listing))
                if self._registry.catalog.is_configured(profile.name) and not profile.backend.metered:
                    awaited.append(listing)
        if awaited:
            await asyncio.wait(awaited, timeout=_START_SECONDS)
        if self._rival is not None:
            self.stop()
            raise ConfigError(self._rival.message)

    async def sweep(self) -> None:
        pools = self._registry.catalog.to_sweep()
        await asyncio.gather(*(self._sweep(pool, self._list(pool)) for pool in pools))
        for session in list(self._registry.sessions.values()):
            if _restores(session.pool):
                session.replace_for_next_server()

    def stop(self) -> None:
        """What is not restored yet is left for the next server."""
        # Set this first, or a call that waits for a restore would be told that its session is gone.
        self._registry.stopping = True
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = spawn(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _answer_seconds(self, at_least: float = 0) -> float:
        """Past `orphan_seconds` a sandbox has given up on its server."""
        return min(max(_ANSWER_SECONDS, at_least), self._registry.config.lifetimes.orphan_seconds)

    async def _sweep(self, pool: Pool, listing: Awaitable[list[Found] | None]) -> None:
        await self._remove_orphans(pool, await listing)

    async def _sweep_first(self, pool: Pool, listing: Awaitable[list[Found] | None]) -> None:
        registry, name = self._registry, pool.profile.name
        listed, pause = None, _FIRST_PAUSE_SECONDS
        try:
            async with asyncio.timeout(self._answer_seconds()):
                listed = await listing
                # A default profile that fails most likely has no engine, and so no sessions.
                if not registry.catalog.is_configured(name):
                    registry.unlisted.discard(name)
                while listed is None:
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                    listed = await self._list(pool)
        except TimeoutError:
            return
        finally:
            registry.unlisted.discard(name)
        await self._remove_orphans(pool, listed)

    async def _list(self, pool: Pool) -> list[Found] | None:
        """List a profile's sandboxes, and begin to restore those with a session that is not known here."""
        registry, profile = self._registry, pool.profile
        try:
            listed = await profile.backend.list_own()
        except ServerIdTaken as error:
            self._rival = error
            logger.error("The profile '%s' cannot be used: %s", profile.name, error.message)
            return None
        except ServiceError as error:
            # A profile that nobody uses is often not set up at all.
            expected = profile.used or (_restores(pool) and registry.catalog.is_configured(profile.name))
            level = logging.WARNING if expected else logging.DEBUG
            logger.log(level, "Cannot list the sandboxes of '%s': %s", profile.name, error.message)
            return None
        for found, record in self._strays(listed) if _restores(pool) else ():
            if record is not None:
                task = self._spawn(self._restore(pool, found, record))
                registry.restoring[record.session_id] = Restoration(record, found.sandbox_id, task)
        registry.unlisted.discard(profile.name)
        return listed

    async def _remove_orphans(self, pool: Pool, listed: list[Found] | None) -> None:
        if listed is None:
            return
        outside: list[Found] = []
        # The next sweep tries again.
        with contextlib.suppress(ServiceError):
            outside = await pool.profile.backend.list_outside(list(self._registry.catalog.pools))
        if not (listed or outside):
            return
        # A listed sandbox may belong to a creation that is under way.
        listed_at = asyncio.get_running_loop().time()
        pools = self._registry.catalog.all_pools()
        while any(began <= listed_at for one in pools for began in one.profile.starting):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        orphans = [stray for stray in self._strays(listed) if stray[1] is None or not _restores(pool)]
        for found, record in self._strays(outside):
            logger.warning("Removing the sandbox %s, whose profile is no longer configured", found.sandbox_id)
            orphans.append((found, record))
        await asyncio.gather(*(self._remove(pool, *orphan) for orphan in orphans))

    def _strays(self, listed: list[Found]) -> list[tuple[Found, SessionRecord | None]]:
        """Return each sandbox that nothing holds, with its record if its session should be restored."""
        registry = self._registry
        sessions = {**registry.sessions, **registry.starting}
        held = {session.guest.sandbox.id for session in sessions.values() if session.guest is not None}
        held = held.union(*(pool.sandbox_ids for pool in registry.catalog.all_pools()))
        held.update(one.sandbox_id for one in registry.restoring.values())
        strays: list[tuple[Found, SessionRecord | None]] = []
        for found in listed:
            if found.sandbox_id in held:
                continue
            try:
                strays.append((found, SessionRecord.from_text(found.record) if found.record else None))
            except ValueError:
                logger.warning(
                    "The sandbox %s has a record of a later release, and is left", found.sandbox_id
                )
        # A crash in mid-replacement leaves two generations, of which the later counts.
        strays.sort(key=lambda stray: -stray[1].generation if stray[1] else 0)
        taken = {*sessions, *registry.restoring, *registry.ended}
        for index, (found, record) in enumerate(strays):
            if record is not None and record.session_id in taken:
                strays[index] = (found, None)
            elif record is not None:
                taken.add(record.session_id)
        return strays

    async def _remove(self, pool: Pool, found: Found, record: SessionRecord | None) -> None:
        async with self._turns:
            try:
                await (await pool.profile.backend.adopt(found, record)).destroy()
            except ServiceError as error:
                logger.warning("Cannot remove the sandbox %s: %s", found.sandbox_id, error.message)

    async def _restore(self, pool: Pool, found: Found, record: SessionRecord) -> None:
        registry, began = self._registry, time.monotonic()
        session = registry.new_session(record, pool)
        try:
            async with self._turns:
                taking_up = self._spawn(self._take_up(session, found))
                await asyncio.wait([taking_up], timeout=_TURN_SECONDS)
            await taking_up
        except BaseException:
            spawn(session.close(shutting_down(), destroy=False))
            raise
        finally:
            del registry.restoring[session.id]
        session.mark_used()
        registry.sessions[session.id] = session
        registry.observer.session_started(session.record, "restored", time.monotonic() - began, "")

    async def _take_up(self, session: Session, found: Found) -> None:
        """Keep trying, since a guest cannot answer while its step is in a call that holds the GIL."""
        outcome, pause = None, _FIRST_PAUSE_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._answer_seconds(session.record.timeout_seconds)):
                while (outcome := await _reopen(session, found)) is None:
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        if isinstance(outcome, Guest):
            await session.resume(outcome)
            return
        if outcome is None:
            await self._remove(session.pool, found, session.record)
        session.lose(outcome or UNRESPONSIVE)


def _restores(pool: Pool) -> bool:
    """Whether the sweeper restores the pool's sessions. With a ledger, `replicas.takeover` does."""
    backend = pool.profile.backend
    return backend.capabilities.survives_restart and backend.ledger is None


async def _reopen(session: Session, found: Found) -> Guest | Ending | None:
    """Return the guest; or why its sandbox ended, once that is removed; or None if it may yet answer."""
    profile = session.profile
    try:
        guest = profile.guest(await profile.backend.adopt(found, session.record), session.spec)
        if found.alive:
            with contextlib.suppress(ServiceError):
                await guest.open(resume=True)
                return guest
        ending = await guest.sandbox.why_ended() or (None if found.alive else _ENDED_MEANWHILE)
        if ending is not None:
            # This fails if the backend is only out of reach, and the sandbox then gets another try.
            await asyncio.shield(guest.end(RELEASED))
            return ending
        problem = "Its guest does not answer."
    except ServiceError as error:
        problem = error.message
    logger.warning("Cannot take up the sandbox %s yet: %s", found.sandbox_id, problem)
    return None
