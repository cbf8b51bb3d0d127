"""Squares the server's sessions with its backends' records: restores some sandboxes, destroys orphans."""

from __future__ import annotations

import asyncio
import logging

from .backends.base import Cause, Ending, Found
from .errors import ServiceError
from .pool import Pool
from .profile import RELEASED
from .record import SessionRecord
from .registry import Registry
from .session import Session

logger = logging.getLogger(__name__)

_AT_ONCE = 16
_DIED_ALONE = Ending(Cause.VANISHED, "The sandbox ended while the server was away.")


class Sweeper:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def sweep(self) -> None:
        await asyncio.gather(*(self._sweep(pool) for pool in self._registry.catalog.to_sweep()))

    async def _sweep(self, pool: Pool) -> None:
        try:
            listed = await pool.profile.backend.list_own()
        except ServiceError as error:
            # A profile that nobody uses is often not set up at all.
            level = logging.WARNING if pool.profile.used else logging.DEBUG
            logger.log(level, "Cannot list the sandboxes of '%s': %s", pool.profile.name, error.message)
            return
        if not listed:
            return
        # A listed sandbox may belong to a creation that is under way.
        listed_at = asyncio.get_running_loop().time()
        pools = self._registry.catalog.all_pools()
        while any(began <= listed_at for one in pools for began in one.profile.starting):  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        await asyncio.gather(*(self._settle(pool, *stray) for stray in self._strays(listed)))

    def _strays(self, listed: list[Found]) -> list[tuple[Found, SessionRecord | None]]:
        """Return each sandbox that nothing holds, with its record if its session should be restored."""
        registry = self._registry
        sessions = {**registry.sessions, **registry.starting}
        held = {session.guest.sandbox.id for session in sessions.values() if session.guest is not None}
        held = held.union(*(pool.sandbox_ids for pool in registry.catalog.all_pools()))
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
        taken = {*sessions, *registry.ended}
        for index, (found, record) in enumerate(strays):
            if record is not None and record.session_id in taken:
                strays[index] = (found, None)
            elif record is not None:
                taken.add(record.session_id)
        return strays

    async def _settle(self, pool: Pool, found: Found, record: SessionRecord | None) -> None:
        backend = pool.profile.backend
        async with self._turns:
            try:
                if record is not None and backend.capabilities.survives_restart:
                    await self._restore(pool, found, record)
                else:
                    await (await backend.adopt(found, record)).destroy()
            except ServiceError as error:
                logger.warning("Cannot take up or remove the sandbox %s: %s", found.sandbox_id, error.message)

    async def _restore(self, pool: Pool, found: Found, record: SessionRecord) -> None:
        registry, profile = self._registry, pool.profile
        began = asyncio.get_running_loop().time()
        session = Session(record, pool, registry.observer)
        guest = profile.guest(await profile.backend.adopt(found, record), session.spec)
        ending = None if found.alive else await guest.sandbox.why_ended() or _DIED_ALONE
        if ending is None:
            try:
                await guest.open(resume=True)
            except ServiceError:
                ending = _DIED_ALONE
        if ending is None:
            await session.resume(guest)
        else:
            await guest.end(RELEASED)
            session.lose(ending)
        registry.sessions[session.id] = session
        registry.observer.session_started(
            session.record, "restored", asyncio.get_running_loop().time() - began, ""
        )
