"""Keeps two servers with one `server_id` off one engine, where each would destroy the other's containers.

The lock is a container, since its name is unique on the engine whichever machine a server is on. It exits
when its server's connection closes, so a server that is killed leaves no lock.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import secrets
import socket
from typing import TYPE_CHECKING, Any

from ...errors import ServerIdTaken
from ...tasks import cancel_and_wait, run_to_completion
from ..programs import isolated
from . import options
from .attach import AttachStream
from .container import Container
from .engine import Engine, EngineError
from .settings import DockerSettings

if TYPE_CHECKING:
    from docker import DockerClient

logger = logging.getLogger(__name__)

_HOLDER, _HOST = "sandgate.holder", "sandgate.host"
# The backends of all of a server's profiles share its lock.
_THIS_SERVER = secrets.token_hex(8)
_BEAT_SECONDS = 1
# A lock outlives a machine that vanished by this long.
_SILENCE_SECONDS = 30
# How long a lock that is not running yet gets to start.
_START_SECONDS = 10
_MEMORY_MB = 64
_NAME_TAKEN = 409
_MAY_BEAT = ("created", "running")


class ServerLock:
    def __init__(self, engine: Engine, settings: DockerSettings, server_id: str) -> None:
        self._engine = engine
        self._settings = settings
        self._server_id = server_id
        self._name = f"sandgate-lock-{server_id}"
        # An image and its Python. With none, the server has had no sandbox, and so has nothing to guard.
        self._program: tuple[str, str] | None = None
        self._beating: asyncio.Task[None] | None = None
        self._taking: asyncio.Task[None] | None = None
        self._changing = asyncio.Lock()
        self._closed = False

    @property
    def has_image(self) -> bool:
        return self._program is not None

    async def require(self, program: tuple[str, str] | None = None) -> None:
        """Raise if another server has the lock. Otherwise take it, once there is an image for it."""
        async with self._changing:
            self._program = program or self._program
            while self._beating is None or self._beating.done():
                if (found := await self._find()) is not None:
                    if await self._is_ours(found):
                        return
                    await Container(self._engine, found["Id"], self._name).remove()
                if self._program is None or self._closed:
                    return
                self._taking = asyncio.create_task(self._take(*self._program))
                try:
                    await run_to_completion(self._taking)
                    return
                except EngineError as error:
                    # The image may have been pruned. The next sandbox brings another.
                    if error.status != _NAME_TAKEN and await self._find() is None:
                        logger.warning("Cannot lock the server_id on the Docker engine: %s", error.message)
                        self._program = None

    async def close(self) -> None:
        self._closed = True
        # A health check may be taking the lock again, and needs the engine until it is done.
        if self._taking is not None:
            await asyncio.wait([self._taking])
        await cancel_and_wait(self._beating)

    async def _find(self) -> dict[str, Any] | None:
        return await Container(self._engine, self._name, self._name).inspect()

    async def _is_ours(self, found: dict[str, Any]) -> bool:
        """Return False if the lock's server is gone. Raise if it is another, and alive."""
        labels = found["Config"]["Labels"] or {}
        ours, running = labels.get(_HOLDER) == _THIS_SERVER, found["State"]["Running"]
        if ours and running:
            return True
        if found["State"]["Status"] not in _MAY_BEAT:
            return False
        if not await self._beats(found["Id"], _SILENCE_SECONDS if running else _START_SECONDS):
            return False
        if ours:
            return True
        raise ServerIdTaken(self._server_id, f"this Docker engine, from the host {labels.get(_HOST)!r}")

    async def _beats(self, container_id: str, seconds: float) -> bool:
        with contextlib.suppress(EngineError, TimeoutError):
            stream = await self._engine.attach(container_id, stdin=False)
            try:
                # An engine keeps a stream open to a container that ended just before, so look again.
                if (found := await self._find()) is None or found["State"]["Status"] not in _MAY_BEAT:
                    return False
                async with asyncio.timeout(seconds):
                    # The first may be the last of a server that has just been killed.
                    return bool(await stream.read() and await stream.read())
            finally:
                await stream.close()
        return False

    async def _take(self, image_id: str, python: str) -> None:
        command = isolated(python, "container/hold", _SILENCE_SECONDS)
        wanted = options.closed("lock", self._settings, image_id, command, _MEMORY_MB)
        wanted["labels"] |= {_HOLDER: _THIS_SERVER, _HOST: socket.gethostname()}

        def create(client: DockerClient) -> str:
            return str(client.containers.create(name=self._name, **wanted).id)

        container = Container(self._engine, await self._engine.call(create), self._name)
        async with container.discarded_on_failure():
            stream = await container.attach()
            await self._engine.call(lambda client: client.api.start(container.id))
        self._beating = asyncio.create_task(_beat(stream))


async def _beat(stream: AttachStream) -> None:
    try:
        with contextlib.suppress(OSError):
            await stream.write(b".")
            while await stream.read():
                await asyncio.sleep(_BEAT_SECONDS)
                await stream.write(b".")
    finally:
        await stream.close()
