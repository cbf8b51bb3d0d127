"""A process's standard streams, over a connection that the engine hands over."""

from __future__ import annotations

import asyncio
import struct

from ..base import AsyncioStream

# Each piece of output follows a header with its stream's number and its size.
_HEADER = struct.Struct(">BxxxI")
_STDOUT = 1
_PIECE_BYTES = 256 * 1024
# Enough for the end of a traceback.
_STDERR_BYTES = 4096


class AttachStream(AsyncioStream):
    """Reads stdout and writes stdin. Of stderr it keeps only the end, to explain a failure."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__(reader, writer)
        self._source = _STDOUT
        self._left = 0
        self._stderr = b""

    @property
    def stderr(self) -> str:
        return self._stderr.decode(errors="replace")

    async def read(self) -> bytes:
        try:
            while True:
                while not self._left:
                    self._source, self._left = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                data = await self._reader.read(min(self._left, _PIECE_BYTES))
                self._left -= len(data)
                if self._source == _STDOUT or not data:
                    return data
                self._stderr = (self._stderr + data)[-_STDERR_BYTES:]
        except (asyncio.IncompleteReadError, OSError):
            return b""

    @property
    def ended(self) -> bool:
        return self._writer.is_closing() or self._reader.at_eof()

    @property
    def _ended(self) -> bool:
        return self.ended
