"""The stdin and stdout of a command in a pod, over a WebSocket."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING

from ..base import Stream

if TYPE_CHECKING:
    import aiohttp

# Each message begins with its channel's number. The API server passes this version on untranslated.
PROTOCOL = "v4.channel.k8s.io"
_STDIN, _STDOUT = b"\0", b"\1"
_MESSAGE_BYTES = 256 * 1024


class ExecStream(Stream):
    def __init__(self, socket: aiohttp.ClientWebSocketResponse[bool]) -> None:
        self._socket = socket
        self._closed = False

    async def read(self) -> bytes:
        while not self._closed:
            message = await self._socket.receive()
            if message.type.name != "BINARY":
                break
            if len(message.data) > 1 and message.data[:1] == _STDOUT:
                return bytes(message.data[1:])
        return b""

    async def write(self, data: bytes) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _MESSAGE_BYTES):
            # aiohttp's error for a closed connection is an OSError.
            await self._socket.send_bytes(_STDIN + view[start : start + _MESSAGE_BYTES])

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            # aiohttp drops the connection if it is cancelled here, and a lost node would never answer.
            with contextlib.suppress(TimeoutError, OSError):
                async with asyncio.timeout(0.2):
                    await self._socket.close()
