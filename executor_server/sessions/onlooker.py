"""Reads a session's files for someone other than its owner, who must not notice."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

from ..errors import Reason, ServiceError
from ..guest.fields import Message
from ..guest.link import Disconnected
from .session import Session

_WAIT_SECONDS = 10


async def look(session: Session, op: str, fields: Mapping[str, Any]) -> Message:
    """Make a request that changes nothing. It takes no turn, starts no sandbox and interrupts nothing."""
    try:
        async with asyncio.timeout(_WAIT_SECONDS):
            if session.guest is not None:
                await session.guest.settle()
            # A request that fails makes the guest drop any transfer that is under way.
            while session.serving:  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            if session.refusal is not None:
                raise session.refusal
            if (guest := session.guest) is None:
                raise Disconnected
            step = session.step
            if step is not None and step.running and not (guest.info.threaded or step.waits_for_client):
                raise _busy("This sandbox cannot read files while a step runs.")
            _, reply = guest.link.request(op, fields)
            return await asyncio.shield(reply)
    except TimeoutError:
        raise _busy("The sandbox is busy with its owner's work.") from None
    except Disconnected:
        raise _busy("The session's sandbox is being reconnected or replaced.") from None


def _busy(why: str) -> ServiceError:
    return ServiceError(Reason.SESSION_BUSY, f"{why} Try again later.")
