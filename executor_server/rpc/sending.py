"""Lets a call end with a status even if its first response was cut off.

gRPC sends a call's headers with its first response, and notes that it has only once that write ends. If the
write is cancelled, the status goes out with the headers again. That fails, and the client waits for ever.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import Any

from ..auth.caller import RpcContext
from ..tasks import silence


class SendingCall:
    """Stands in for gRPC's context. A cancellation leaves its first send running."""

    def __init__(self, call: RpcContext) -> None:
        self._call = call
        self._first: asyncio.Future[None] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    async def write(self, message: Any) -> None:
        await self._send(self._call.write(message))

    async def send_initial_metadata(self, metadata: Any) -> None:
        await self._send(self._call.send_initial_metadata(metadata))

    async def ready_for_status(self) -> None:
        """The status would queue behind the first send in any case."""
        if self._first is not None:
            await asyncio.wait([self._first])
            if self._first.exception():
                raise asyncio.CancelledError  # The client has gone.

    async def _send(self, sending: Awaitable[None]) -> None:
        if self._first is not None:
            return await sending
        self._first = first = asyncio.ensure_future(sending)
        # A shield could log the error of a send that fails once nobody waits for it.
        silence(first)
        await asyncio.wait([first])
        return first.result()
