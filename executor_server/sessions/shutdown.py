"""Winds a server's sessions down. It waits only for work that the next server could not take up."""

from __future__ import annotations

import asyncio

from .registry import Registry, shutting_down
from .session import Session

# Most steps and transfers end within this, and their clients then need not rejoin or repeat them.
_BRIEF_SECONDS = 0.5
_POLL_SECONDS = 0.02
# How long a backend gets to say whether a sandbox whose stream has just ended is lost.
_SETTLE_SECONDS = 5
_UNDO_SECONDS = 15


async def wind_down(registry: Registry, grace: float) -> None:
    """Return within about `grace` seconds, having left to the next server the sessions that it restores."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + grace
    # Meanwhile the sessions that will survive are served as ever.
    registry.stopping = registry.lingering = True
    _stop_streams(registry)
    while loop.time() < deadline:
        # A Run whose step has no number cannot be repeated, so its client could not learn the outcome.
        ending = [one for one in registry.sessions.values() if one.runs or not registry.outlives(one.pool)]
        for session in ending:
            _refuse(session)
        if not any(one.running or (registry.streams and one.commands.running) for one in ending):
            break
        await asyncio.sleep(_POLL_SECONDS)

    registry.lingering = False
    for session in registry.sessions.values():
        _refuse(session)
    _stop_streams(registry)
    kept = [one for one in registry.sessions.values() if registry.outlives(one.pool)]
    if kept:
        deadline = min(deadline, loop.time() + _BRIEF_SECONDS)
    while loop.time() < deadline and (registry.streams or any(one.running or one.serving for one in kept)):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    # A lost sandbox must be replaced first, since the next server finds the session by its sandbox.
    unsure = [one.guest for one in kept if one.guest is not None and one.guest.link.ended.done()]
    if unsure:
        await asyncio.wait([asyncio.create_task(guest.settle()) for guest in unsure], timeout=_SETTLE_SECONDS)
    for session in kept:
        if session.id in registry.sessions:
            registry.leave(session, "left_for_restart", shutting_down())


async def finish_starts(registry: Registry) -> None:
    """A creation whose call was cut off still needs its backend, to remove what it had made."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _UNDO_SECONDS
    while registry.starting and loop.time() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)


def _refuse(session: Session) -> None:
    if session.refusal is None:
        session.refusal = shutting_down()
        if session.attached is not None:
            session.attached.end(session.refusal, after_step=True)


def _stop_streams(registry: Registry) -> None:
    for stop in registry.streams.values():
        stop()
