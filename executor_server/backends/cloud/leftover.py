"""A sandbox that an earlier server left behind."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from ...errors import Reason, ServiceError
from ..base import Cause, Ending, Sandbox, Stream

_MESSAGE = "The sandbox was lost when the server restarted."


class Leftover(Sandbox):
    """It holds no session record, so it can only be destroyed."""

    def __init__(self, sandbox_id: str, remove: Callable[[str], Awaitable[None]]) -> None:
        self.id = sandbox_id
        self._remove = remove

    async def connect(self) -> Stream:
        raise ServiceError(Reason.BACKEND_UNAVAILABLE, _MESSAGE)

    async def interrupt(self, request_id: int, pid: int) -> None:
        raise ServiceError(Reason.BACKEND_UNAVAILABLE, _MESSAGE)

    async def why_ended(self) -> Ending:
        return Ending(Cause.VANISHED, _MESSAGE)

    async def destroy(self) -> None:
        await self._remove(self.id)
