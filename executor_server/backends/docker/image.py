"""Getting an image onto the engine, and learning about its Python."""

from __future__ import annotations

import asyncio
import contextlib
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...cache import digest, prune, write_whole
from ...errors import Reason, ServiceError
from ...progress import Progress
from ..layout import DEFAULT_IMAGE
from ..programs import Facts, program
from . import options
from .container import Container
from .ending import stderr_of
from .engine import CALL_SECONDS, Engine, EngineError
from .logins import Logins
from .options import Image
from .settings import DockerSettings

_PROBE_MEMORY_MB = 512
_KEPT_FACTS = 200
_NOT_FOUND = re.compile("executable file|finding executable|no such file", re.IGNORECASE)


async def inspect(engine: Engine, name: str) -> dict[str, Any] | None:
    return await engine.find(lambda client: client.images.get(name).attrs)


async def pull(engine: Engine, name: str, progress: Progress, platform: str | None = None) -> None:
    layers: dict[str, tuple[int, int]] = {}
    activity = f"Pulling the image {name}"
    logins = Logins()

    def on_event(event: dict[str, Any]) -> None:
        detail = event.get("progressDetail") or {}
        if event.get("status") in ("Downloading", "Extracting") and detail.get("total", 0) > 0:
            # Each layer counts twice: once as it comes, and once as it is unpacked.
            done = detail.get("current", 0) + (detail["total"] if event["status"] == "Extracting" else 0)
            layers[event["id"]] = (done, 2 * detail["total"])
            progress(
                activity, min(1, sum(a for a, _ in layers.values()) / sum(b for _, b in layers.values()))
            )

    progress(activity, None)
    try:
        await engine.follow(
            lambda client: logins.api(client).pull(name, stream=True, decode=True, platform=platform),
            on_event,
        )
    except EngineError as error:
        raise ServiceError(
            Reason.BACKEND_NOT_READY,
            f"The Docker engine has no image {name!r}, and could not pull it ({error.explanation}). Check "
            "the name, run `docker login` if it is private, or choose another with the profile's `image`."
            + logins.remedy,
        ) from error


async def build(
    engine: Engine,
    dockerfile: str,
    tag: str,
    progress: Progress,
    *,
    arguments: Mapping[str, str] | None = None,
    network: str | None = None,
    use_cache: bool = True,
) -> None:
    """Build a Dockerfile that needs no other file."""
    log, logins = "", Logins()

    def on_event(event: dict[str, Any]) -> None:
        nonlocal log
        text = re.sub(r"\x1b\[[0-9;]*m", "", event.get("stream", ""))
        log = (log + text)[-700:]
        if text.lower().startswith("step "):
            progress(f"Building {tag}: {' '.join(text.split())[:100]}", None)

    progress(f"Building {tag}", None)
    for attempts_left in (2, 1, 0):
        try:
            await engine.follow(
                lambda client: logins.api(client).build(
                    fileobj=io.BytesIO(dockerfile.encode()),
                    tag=tag,
                    buildargs=dict(arguments or {}),
                    network_mode=network,
                    nocache=not use_cache,
                    rm=True,
                    forcerm=True,
                    decode=True,
                ),
                on_event,
            )
            return
        except EngineError as error:
            # The builder's search of its cache fails if another image on the same base is removed meanwhile.
            if attempts_left and 'unable to find image "sha256:' in error.explanation:
                continue
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                f"The image {tag} could not be built: {error.explanation[-500:]}. Check its Dockerfile, "
                f"its base and the engine's network.{logins.remedy}"
                + (f" The build ended with:\n{log.strip()}" if log.strip() else ""),
            ) from error


class ImageSource:
    """A profile's image. Its name is looked up for each sandbox, so a new image under it is noticed."""

    def __init__(self, engine: Engine, settings: DockerSettings, cache_dir: Path) -> None:
        self._engine = engine
        self._settings = settings
        self._folder = cache_dir / "docker"
        self._lock = asyncio.Lock()
        self._latest: Image | None = None
        self._must_build = settings.build_new_image and settings.dockerfile_content is not None
        self.name = settings.image
        if settings.dockerfile_content and "image" not in settings.model_fields_set:
            self.name = f"sandgate-custom:{digest(settings.dockerfile_content)}"

    async def get(self, progress: Progress) -> Image:
        """Pull or build the image if need be."""
        if self._latest and not self._lock.locked():
            found = await inspect(self._engine, self.name)
            if found and found["Id"] == self._latest.id:
                return self._latest
        elif self._lock.locked():
            progress(f"Waiting for the image {self.name}", None)
        async with self._lock:
            found = None if self._must_build else await inspect(self._engine, self.name)
            if found is None:
                await self._fetch(progress)
                found = await self._engine.call(lambda client: client.images.get(self.name).attrs)
            if self._latest is None or self._latest.id != found["Id"]:
                self._latest = Image(found["Id"], await self._facts(found))
            return self._latest

    async def cost(self) -> str:
        """What `get` would have to do first, as a sentence."""
        if not self._must_build and await inspect(self._engine, self.name):
            return ""
        verb = "build" if self._settings.dockerfile_content else "pull"
        return f"The engine must first {verb} the image {self.name}."

    async def _fetch(self, progress: Progress) -> None:
        if self._settings.dockerfile_content:
            await build(self._engine, self._settings.dockerfile_content, self.name, progress)
            self._must_build = False
        else:
            await pull(self._engine, self.name, progress, self._settings.container_run_kwargs.get("platform"))

    async def _facts(self, found: dict[str, Any]) -> Facts:
        """Probing takes a container, so its answer is kept for later servers."""
        settings = self._settings
        asked = (settings.python, options.user(settings), dict(sorted(options.environment(settings).items())))
        path = self._folder / f"{digest(found['Id'], program('container/probe'), asked)}.json"
        with contextlib.suppress(OSError, ValueError):
            return Facts.model_validate_json(await asyncio.to_thread(path.read_bytes))
        candidates = [settings.python] if settings.python else ["python3", "python"]
        for python in candidates:
            if facts := await self._probe(found, python):
                await asyncio.to_thread(_keep, path, facts)
                return facts
        raise self._no_python(f"has no Python: {' and '.join(candidates)} cannot be found in it")

    async def _probe(self, found: dict[str, Any], python: str) -> Facts | None:
        volumes = sorted((found.get("Config") or {}).get("Volumes") or ())
        command = [python, "-c", program("container/probe"), *volumes]
        wanted = options.closed("probe", self._settings, found["Id"], command, _PROBE_MEMORY_MB)
        wanted |= {"user": options.user(self._settings), "environment": options.environment(self._settings)}
        try:
            container, stream = await Container.start(self._engine, wanted)
        except EngineError as error:
            if python in error.explanation and _NOT_FOUND.search(error.explanation):
                return None
            raise
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await Facts.read(stream)
        except (TimeoutError, ValueError) as error:
            said = stderr_of(container) or "it printed no error"
            raise self._no_python(f"has a {python} that is too old or does not run ({said})") from error
        finally:
            await container.discard()

    def _no_python(self, fault: str) -> ServiceError:
        return ServiceError(
            Reason.BACKEND_NOT_READY,
            f"The image {self.name!r} {fault}. Use an image with Python 3.9 or later, such as "
            f"{DEFAULT_IMAGE}, or give the interpreter's path in the profile's `python`.",
        )


def _keep(path: Path, facts: Facts) -> None:
    # A cache that cannot be written only costs a probe next time.
    with contextlib.suppress(OSError):
        write_whole(path, facts.model_dump_json())
        prune(path.parent, "*", _KEPT_FACTS)
