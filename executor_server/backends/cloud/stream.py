"""A stream over an SDK that pushes a process's output and takes its input in calls."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ..base import Stream
from .calls import CloudError

log = logging.getLogger(__name__)

# With this many chunks unread, the SDK is made to wait.
_MAX_CHUNKS = 16
_EXIT_STATUS_SECONDS = 2.0


class CloudStream(Stream):
    def __init__(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        self._send = send
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue(_MAX_CHUNKS)
        self._follower: asyncio.Task[None] | None = None
        self._ended = False

    def follow(self, output: Coroutine[Any, Any, None]) -> None:
        """Run `output`, which calls `feed`. The stream ends when it does."""
        self._follower = asyncio.create_task(output)
        self._follower.add_done_callback(self._end)

    async def feed(self, data: bytes) -> None:
        if self._ended:
            raise BrokenPipeError("the stream has ended")
        if data:
            await self._chunks.put(data)

    def _end(self, follower: asyncio.Task[None]) -> None:
        self._ended = True
        if self._chunks.empty():
            self._chunks.put_nowait(b"")
        if not follower.cancelled() and (error := follower.exception()):
            log.info("A sandbox's stream was dropped: %s", error)

    async def read(self) -> bytes:
        return b"" if self._ended and self._chunks.empty() else await self._chunks.get()

    async def write(self, data: bytes) -> None:
        if self._ended or self._follower is None:
            raise BrokenPipeError("the stream has ended")
        try:
            await self._send(data)
        except CloudError as error:
            # The data may have arrived, so it is not sent again. If the guest has died, its exit
            # status is on the way.
            await asyncio.wait([self._follower], timeout=_EXIT_STATUS_SECONDS)
            await self.close()
            raise ConnectionResetError(error.message) from error

    async def close(self) -> None:
        # An SDK can lose a cancellation, and would then read on.
        while self._follower is not None and not self._follower.done():
            self._follower.cancel()
            await asyncio.wait([self._follower], timeout=0.5)
