"""A Unix socket straight to a container's guest, which spares each frame two hops through the engine.

The server listens, and the socket's file alone is mounted, read-only. The file is removed once the
container has started, and the listener closes after one connection, before any code has run. Every later
connection is an attach, as is that of a guest that could not reach the socket.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from executor_api.limits import CHUNK_BYTES

from ...tasks import cancel_and_wait
from .. import sockets
from ..base import AsyncioStream, Stream
from .attach import AttachStream
from .engine import CALL_SECONDS

# /dev is in memory, so the mount leaves no mark on the container's layer.
TARGET = "/dev/sandgate"
_PREFIX = "sandgate-start-"


class Listener:
    """Raises OSError if this machine cannot make one, as when the temporary folder's path is too long."""

    _socket: socket.socket
    _folder: str
    # For the container's `mounts`.
    mount: dict[str, Any]

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("an engine here runs on another kernel")
        self._socket = socket.socket(socket.AF_UNIX)
        self._folder = ""
        try:
            self._folder = tempfile.mkdtemp(prefix=_PREFIX)
            path = f"{self._folder}/s"
            self._socket.bind(path)
            # The container's user is another. Only the engine can enter the folder to mount it.
            os.chmod(path, 0o666)
            self._socket.listen(1)
            self._socket.setblocking(False)
        except OSError:
            self.close()
            raise
        self.mount = {"Type": "bind", "Source": path, "Target": TARGET, "ReadOnly": True}

    def remove_file(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = ""

    def close(self) -> None:
        self.remove_file()
        self._socket.close()

    async def accept(self, attached: AttachStream) -> Stream | None:
        """Return None if the guest is on `attached` instead, or has ended."""
        try:
            accepting = asyncio.create_task(sockets.accept(self._socket))
            spoke = asyncio.create_task(attached.read())
            async with contextlib.AsyncExitStack() as unless_connected:
                unless_connected.push_async_callback(cancel_and_wait, spoke)
                unless_connected.push_async_callback(_close_accepted, accepting)
                await asyncio.wait([accepting, spoke], timeout=CALL_SECONDS, return_when="FIRST_COMPLETED")
                if not accepting.done():
                    return None
                connection = accepting.result()
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)
                reader, writer = await asyncio.open_connection(sock=connection, limit=CHUNK_BYTES)
                unless_connected.pop_all()
        finally:
            self.close()
        spoke.add_done_callback(lambda _: _stop_reading(connection))
        return DirectStream(reader, writer, attached, spoke)


async def _close_accepted(accepting: asyncio.Task[socket.socket]) -> None:
    await cancel_and_wait(accepting)
    if not accepting.cancelled() and not accepting.exception():
        accepting.result().close()


def _stop_reading(connection: socket.socket) -> None:
    """What has arrived can still be read."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RD)


class DirectStream(AsyncioStream):
    """It ends with `spoke`, a read of the attached stream, and never before.

    That read ends when the guest has left the socket, or when the container has said on stderr why it ends.
    """

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        attached: AttachStream,
        spoke: asyncio.Task[bytes],
    ) -> None:
        super().__init__(reader, writer)
        self._attached = attached
        self._spoke = spoke

    async def read(self) -> bytes:
        if not (data := await super().read()):
            await asyncio.wait([self._spoke])
        return data

    async def close(self) -> None:
        await super().close()
        await self._attached.close()
        await cancel_and_wait(self._spoke)


def remove_left_files(seconds: float) -> None:
    """Remove what a server that was killed during a start left more than `seconds` ago."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if folder.lstat().st_mtime < time.time() - seconds:
                shutil.rmtree(folder)
