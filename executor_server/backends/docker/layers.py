"""Packages, cached on the engine as one more layer on top of an image.

A layer is made in a container of its own and then committed, so it is either whole or absent, whoever
else is making the same one and whenever its maker is killed. Sandboxes share it read-only.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
import weakref
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from executor_api.limits import CHUNK_BYTES

from ... import guest_source
from ...cache import digest, prune
from ...errors import Reason, ServiceError
from ...packages import PackageStore, Wheel
from ...progress import Progress
from ...tasks import run_to_completion
from ..programs import isolated, supervised
from . import options
from .attach import AttachStream
from .container import Container
from .ending import stderr_of, why_ended
from .engine import Engine, EngineError
from .image import inspect
from .options import Image
from .settings import DockerSettings

if TYPE_CHECKING:
    from docker import DockerClient

logger = logging.getLogger(__name__)

PACKAGES = "/opt/sandgate/packages"
REPOSITORY = "sandgate-packages"
# Its value is the layer's tag, which an image that someone builds on top of a layer does not have.
_LABEL = "sandgate.layer"
_BUILD_SECONDS = 1800
_ANSWER_SECONDS = _BUILD_SECONDS + 60
# Enough to compile in. A wheel is also held twice while it is unpacked.
_BUILD_MEMORY_MB = 1024
# Raise this whenever a layer's contents change, so that older layers are not used.
_FORMAT = 1
# One cache can serve several engines.
_KEPT_USES = 200


class Layers:
    def __init__(
        self, engine: Engine, settings: DockerSettings, store: PackageStore, cache_dir: Path
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._store = store
        # An empty file for each layer, with the time of its latest use by a server with this cache.
        self._uses = cache_dir / "docker-layers"
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._uncompilable: set[str] = set()

    async def add(self, base: Image, requirements: Sequence[str], progress: Progress) -> Image:
        """Return an image that has the packages in PACKAGES, and a byte-compiled standard library."""
        if wheels := await self._store.resolve(requirements, base.facts.target, progress):
            return await self._layered(base, wheels, progress)
        # The official images come without .pyc files, which would slow every import of every session.
        if not base.facts.compiled and base.id not in self._uncompilable:
            try:
                return await self._layered(base, [], progress)
            except ServiceError as error:
                logger.warning("The image's standard library stays uncompiled: %s", error.message)
                self._uncompilable.add(base.id)
        return base

    async def _layered(self, base: Image, wheels: list[Wheel], progress: Progress) -> Image:
        hashes = sorted(wheel.sha256 for wheel in wheels)
        tag = digest(base.id, base.facts.executable, _FORMAT, hashes)
        name = f"{REPOSITORY}:{tag}"
        lock = self._locks.setdefault(tag, asyncio.Lock())
        async with lock:
            # Tagging it again finds it, and tells every server of its use. The containerd image store
            # ignores a tag that changes nothing, so the cache has the time too.
            if await self._engine.find(lambda client: client.api.tag(name, REPOSITORY, tag)) is None:
                await self._build(base, wheels, tag, progress)
                await self._prune(keep=tag)
            await asyncio.to_thread(self._note_use, tag)
        return dataclasses.replace(base, id=name)

    async def _build(self, base: Image, wheels: list[Wheel], tag: str, progress: Progress) -> None:
        python = base.facts.executable
        command = isolated(python, "container/layer", guest_source.boot_source(), PACKAGES)
        command += [] if base.facts.compiled else ["stdlib"]
        command = supervised(python, _BUILD_SECONDS, command)
        largest = max((wheel.path.stat().st_size for wheel in wheels), default=0)
        memory_mb = _BUILD_MEMORY_MB + (2 * largest >> 20)
        wanted = options.closed("layer", self._settings, base.id, command, memory_mb)
        wanted |= {"user": "0:0", "read_only": False, "cap_add": ["DAC_OVERRIDE"], "pids_limit": 256}
        # gVisor keeps a container's writes to itself, where a commit would miss them.
        wanted.pop("runtime", None)
        container, stream = await Container.start(self._engine, wanted)
        try:
            # The container has a deadline of its own, but a frozen engine would never report it.
            async with asyncio.timeout(_ANSWER_SECONDS):
                with contextlib.suppress(ConnectionError):
                    await _send(stream, wheels, progress)
                progress("Byte-compiling " + ("packages" if wheels else "the image's standard library"), None)
                done = await _is_done(stream)
            if not done:
                ending = await why_ended(container, None)
                said = stderr_of(container) or (ending.message if ending else "the connection was lost")
                raise ServiceError(
                    Reason.PACKAGE_UNAVAILABLE,
                    f"The packages could not be placed on the Docker engine: {said.rstrip('.')}. Choose "
                    "other versions, free some of the engine's disk, or use an image that has the packages.",
                )
            progress("Saving the layer on the Docker engine", None)
            await run_to_completion(self._engine.call(lambda client: _commit(client, container.id, tag)))
        except TimeoutError as error:
            message = (
                "The Docker engine stopped answering while packages were placed. Check it, and try again."
            )
            raise ServiceError(Reason.BACKEND_UNAVAILABLE, message) from error
        finally:
            await container.discard()

    async def _prune(self, keep: str) -> None:
        """Remove the least recently used layers past the limit. The engine refuses for those in use."""
        listed = await self._engine.call(lambda client: client.api.images(filters={"label": _LABEL}))
        tagged, unwanted = [], []
        for entry in listed:
            tag = entry["Labels"][_LABEL]
            names = [name for name in entry.get("RepoTags") or () if name != "<none>:<none>"]
            if not names and entry["Labels"].get(options.ROLE) == "layer":
                # It lost its tag to the same layer, made at the same time by another server.
                unwanted.append(entry["Id"])
            elif tag != keep and any(name.endswith(f"{REPOSITORY}:{tag}") for name in names):
                tagged.append(f"{REPOSITORY}:{tag}")
        if (excess := len(tagged) + 1 - self._settings.package_sets) > 0:
            used = {name: await self._last_use(name) for name in tagged}
            unwanted += sorted(tagged, key=used.__getitem__)[:excess]
        for name in unwanted:
            with contextlib.suppress(EngineError):
                await self._remove(name)

    async def _remove(self, name: str) -> None:
        await self._engine.call(lambda client: client.api.remove_image(name))

    def _note_use(self, tag: str) -> None:
        # With a cache that cannot be written, a layer may only be removed too soon.
        with contextlib.suppress(OSError):
            self._uses.mkdir(parents=True, exist_ok=True)
            (self._uses / tag).touch()
            prune(self._uses, "*", max(_KEPT_USES, self._settings.package_sets))

    async def _last_use(self, name: str) -> float:
        found = await inspect(self._engine, name) or {}
        stamps = [(found.get("Metadata") or {}).get("LastTagTime"), found.get("Created")]
        times = [datetime.fromisoformat(stamp).timestamp() for stamp in stamps if stamp]
        with contextlib.suppress(OSError):
            times.append(await asyncio.to_thread(os.path.getmtime, self._uses / name.partition(":")[2]))
        return max(times, default=0)


async def _send(stream: AttachStream, wheels: list[Wheel], progress: Progress) -> None:
    await stream.write(await asyncio.to_thread(guest_source.bundle))
    for index, wheel in enumerate(wheels):
        progress(f"Copying {wheel.name} {wheel.version} to the Docker engine", index / len(wheels))
        with await asyncio.to_thread(wheel.path.open, "rb") as file:
            header = {"name": wheel.name, "filename": wheel.path.name, "size": file.seek(0, 2)}
            await stream.write(json.dumps(header).encode() + b"\n")
            file.seek(0)
            while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                await stream.write(data)
    await stream.write(b"\n")


async def _is_done(stream: AttachStream) -> bool:
    output = b""
    while not output.endswith(b"done\n") and (data := await stream.read()):
        output = output[-16:] + data
    return output.endswith(b"done\n")


def _commit(client: DockerClient, container_id: str, tag: str) -> None:
    # The SDK's `commit` has the timeout of an ordinary call, and a large layer takes longer.
    response = client.api.post(
        f"{client.api.base_url}/v{client.api.api_version}/commit",
        params={
            "container": container_id,
            "repo": REPOSITORY,
            "tag": tag,
            "pause": "false",
            "changes": f"LABEL {_LABEL}={tag}",
        },
        json={},
        timeout=_BUILD_SECONDS,
    )
    if not response.ok:
        raise EngineError(response.status_code, response.text[:500])
