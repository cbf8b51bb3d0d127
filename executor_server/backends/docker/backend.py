"""The `docker` backend: the guest runs in a container, and talks on a socket or its standard streams."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from ... import guest_source
from ...errors import ServiceError
from ...progress import Progress, no_progress
from ...record import SessionRecord
from ...tasks import cancel_and_wait, spawn
from ..base import Backend, Capabilities, Context, Ending, Found, Reading, Sandbox, SandboxSpec, Stream
from ..layout import WORKSPACE, needs_tunnel
from ..programs import supervised
from . import direct, ending, image, options
from .container import Container
from .engine import CALL_SECONDS, STARTS_AT_ONCE, Engine, EngineError
from .image import ImageSource
from .layers import PACKAGES, Layers
from .limits import Limits
from .mounts import check_volumes, mounted_folders
from .options import Image
from .server_lock import ServerLock
from .settings import DockerSettings

logger = logging.getLogger(__name__)

_SERVER = "sandgate.server"
_PROFILE = "sandgate.profile"
_NEVER_STARTED = {"label": options.ROLE, "status": "created"}
# Far longer than any start takes, with room for an engine whose clock differs.
_NEVER_STARTED_SECONDS = 3600
_RELOCK_SECONDS = 5


class DockerSandbox(Sandbox):
    has_packages = True
    reconnects = True
    measures_itself = True

    def __init__(self, container: Container, memory_mb: int | None, tunnelled: bool, packages: bool) -> None:
        self.container = container
        self.id = container.id
        self.tunnelled = tunnelled
        self.paths = (PACKAGES,) if packages else ()
        self._memory_mb = memory_mb
        # The stream that it was started with, until `connect` hands it out.
        self._unused = container.stream
        self._listener: direct.Listener | None = None
        self._direct: Stream | None = None
        self._on_refusal: Callable[[], None] = lambda: None

    def expect(self, listener: direct.Listener, on_refusal: Callable[[], None]) -> None:
        """The guest will dial `listener`. `on_refusal` is called if it runs, but cannot."""
        self._listener, self._on_refusal = listener, on_refusal

    async def connect(self) -> Stream:
        attached, self._unused = self._unused, None
        if attached is None:
            await self._close_direct()
            return await self.container.attach()
        if self._listener is not None:
            self._direct = await self._listener.accept(attached)
            if self._direct is None and not attached.ended:
                self._on_refusal()
        return self._direct or attached

    async def _close_direct(self) -> None:
        if self._listener is not None:
            self._listener.close()
        if self._direct is not None:
            await self._direct.close()

    async def interrupt(self, request_id: int, pid: int) -> None:
        await self.container.signal("SIGINT")

    async def why_ended(self) -> Ending | None:
        return await ending.why_ended(self.container, self._memory_mb)

    async def destroy(self) -> None:
        await self._close_direct()
        await self.container.remove()

    async def usage(self) -> Reading | None:
        return await self.container.usage()

    async def claim(self, record: SessionRecord) -> None:
        await self.container.set_note(record.to_text())


class DockerBackend(Backend[DockerSettings]):
    settings_type = DockerSettings
    # The extra that installs what the backend needs.
    extra = "docker"

    def __init__(self, settings: DockerSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.engine = Engine(settings.host, settings.cert_path, self.extra)
        self._source = ImageSource(self.engine, settings, context.cache_dir)
        self._layers = Layers(self.engine, settings, context.packages, context.cache_dir)
        self.limits = Limits(self.engine, settings)
        self._labels = {_SERVER: context.server_id, _PROFILE: context.profile}
        # An embedded server's id is its own.
        self._lock = ServerLock(self.engine, settings, context.server_id) if context.shared else None
        self._sweep: asyncio.Task[None] | None = None
        # False once a container on this engine has turned out not to reach this machine's sockets.
        self._try_direct = settings.direct_socket
        if ignored := sorted(options.IGNORED_RUN_KWARGS.intersection(settings.container_run_kwargs)):
            logger.warning("Sandgate sets these container_run_kwargs itself: %s", ", ".join(ignored))

    @property
    def capabilities(self) -> Capabilities:
        limited = "memory" not in self.settings.accept_unenforced_limits
        return Capabilities(memory_limit=limited, survives_restart=True)

    @property
    def starts_at_once(self) -> int:
        """It leaves room in `engine.starts` for other tenants' first starts."""
        most = STARTS_AT_ONCE - 2
        return min(os.cpu_count() or 1, most) if self.engine.may_be_local else most

    async def ping(self) -> bool:
        await self.engine.ping()
        # The lock ends with an engine's restart, or with a broken connection.
        # Its calls wait behind the others, so on a busy engine it is left to a later ping.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELOCK_SECONDS):
                await self._require_lock(())
        return True

    def mounted_folders(self) -> dict[str, bool]:
        return mounted_folders(self.settings)

    async def check(self) -> None:
        await self.limits.check_engine()
        await check_volumes(self.engine, self.settings)
        # A missing image is no fault yet: `create` pulls or builds it, with progress.
        if await image.inspect(self.engine, self._source.name) and not self.settings.dockerfile_content:
            await self._source.get(no_progress)

    async def start_cost(self) -> str:
        return await self._source.cost()

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        await self.image_with(packages, progress)

    async def image_with(self, packages: Sequence[str], progress: Progress) -> Image:
        await self.limits.check_engine()
        return await self._layers.add(await self._source.get(progress), packages, progress)

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        try:
            sandbox = await self.start(spec, await self.image_with(spec.packages, progress))
        except EngineError as error:
            if error.status != 404:
                raise
            # The image was pruned between the two calls.
            sandbox = await self.start(spec, await self.image_with(spec.packages, progress))
        self._sweep = self._sweep or asyncio.create_task(self._remove_never_started())
        return sandbox

    async def start(self, spec: SandboxSpec, image: Image) -> Sandbox:
        # Podman would make a missing source on its own machine, and leave it there.
        if not (self._try_direct and self.engine.may_be_local) or self.engine.is_podman:
            return await self._start_guest(spec, image, None)
        try:
            listener = direct.Listener()
        except OSError as error:
            logger.info("The container gets no socket of its own: %s", error)
            return await self._start_guest(spec, image, None)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(listener.close)
            # The engine refuses the mount if it sees other files than this server does, or may not read them.
            with _unless_refused():
                sandbox = await self._start_guest(spec, image, listener)
                listener.remove_file()
                sandbox.expect(listener, self._give_up_direct)
                on_failure.pop_all()
                return sandbox
        sandbox = await self._start_guest(spec, image, None)
        self._give_up_direct()
        return sandbox

    def _give_up_direct(self) -> None:
        logger.info("Containers cannot reach this server's sockets, so their frames go through the engine")
        self._try_direct = False

    async def _start_guest(
        self, spec: SandboxSpec, image: Image, listener: direct.Listener | None
    ) -> DockerSandbox:
        command = guest_source.boot_command(
            image.facts.executable,
            workspace=WORKSPACE,
            orphan_seconds=spec.orphan_seconds,
            dial=direct.TARGET if listener else None,
        )
        # The first takes a while to make, and the engine takes longer.
        bundling = spawn(asyncio.to_thread(guest_source.bundle_for, image.facts.python))
        mounts = [listener.mount] if listener else []
        container, stream = await self.start_container(spec, image, command, mounts)
        async with container.discarded_on_failure():
            # If the guest has died already, the server finds the stream ended and asks why.
            with contextlib.suppress(OSError):
                async with asyncio.timeout(CALL_SECONDS):
                    await stream.write(await bundling)
        return self._sandbox(container, spec)

    async def start_container(
        self, spec: SandboxSpec, image: Image, command: list[str], mounts: Sequence[options.Options] = ()
    ) -> tuple[Container, Stream]:
        """Run `command` under the spec's limits, in a container that `list_own` finds."""
        wanted = options.for_sandbox(
            self.settings,
            image,
            supervised(image.facts.executable, spec.lifetime_seconds, command),
            memory_mb=spec.memory_mb,
            networked=spec.network.open and not needs_tunnel(spec.network, self.context.shared),
            labels=self._labels,
            podman=self.engine.is_podman,
        )
        wanted["mounts"] += mounts
        await check_volumes(self.engine, self.settings)
        if self._lock is not None:
            await self._lock.require((image.id, image.facts.executable))
        container, stream = await Container.start(
            self.engine, wanted, spec.record.to_text() if spec.record else ""
        )
        async with container.discarded_on_failure():
            self.limits.check_container(container.host_config)
        return container, stream

    async def list_own(self) -> list[Found]:
        return await self._list(lambda profile: profile == self.context.profile)

    async def list_outside(self, profiles: Collection[str]) -> list[Found]:
        return await self._list(lambda profile: profile not in profiles)

    async def _list(self, is_wanted: Callable[[str], bool]) -> list[Found]:
        wanted = [f"{options.ROLE}=sandbox", f"{_SERVER}={self.context.server_id}"]
        listed = await self.engine.call(
            lambda client: client.api.containers(all=True, filters={"label": wanted})
        )
        await self._require_lock(listed)
        return [
            Found(entry["Id"], _name(entry["Names"]).partition(".")[2] or None, entry["State"] == "running")
            for entry in listed
            if is_wanted(entry["Labels"].get(_PROFILE, ""))
        ]

    async def adopt(self, found: Found, record: SessionRecord | None) -> Sandbox:
        container = Container(self.engine, found.sandbox_id, "")
        if details := await container.inspect():
            container = Container(self.engine, found.sandbox_id, details["Name"])
        return self._sandbox(container, record)

    async def close(self) -> None:
        await cancel_and_wait(self._sweep)
        if self._lock is not None:
            await self._lock.close()
        await self.engine.close()

    async def _require_lock(self, listed: Sequence[Mapping[str, Any]]) -> None:
        """A server that has started no sandbox yet takes the lock's image from one that it finds."""
        if self._lock is None:
            return
        found = None
        if listed and not self._lock.has_image:
            found = await Container(self.engine, listed[0]["Id"], "").inspect()
        await self._lock.require((found["Image"], found["Path"]) if found else None)

    def _sandbox(self, container: Container, spec: SandboxSpec | SessionRecord | None) -> DockerSandbox:
        if spec is None:
            return DockerSandbox(container, None, tunnelled=False, packages=False)
        memory_mb = None if self.settings.container_run_kwargs.get("mem_limit") else spec.memory_mb
        tunnelled = needs_tunnel(spec.network, self.context.shared)
        return DockerSandbox(container, memory_mb, tunnelled, packages=bool(spec.packages))

    async def _remove_never_started(self) -> None:
        """A container removes itself only once it has run, and its server may have been killed before."""
        await asyncio.to_thread(direct.remove_left_files, _NEVER_STARTED_SECONDS)
        with contextlib.suppress(ServiceError):
            listed = await self.engine.call(
                lambda client: client.api.containers(all=True, filters=_NEVER_STARTED)
            )
            for entry in listed:
                name = _name(entry["Names"])
                if name.startswith("sandgate-") and entry["Created"] < time.time() - _NEVER_STARTED_SECONDS:
                    await Container(self.engine, entry["Id"], name).remove()


@contextlib.contextmanager
def _unless_refused() -> Iterator[None]:
    """Pass over an error that the engine answered with, also one that `Container.start` has explained."""
    try:
        yield
    except ServiceError as error:
        # An image that is gone says nothing about sockets.
        cause = error if isinstance(error, EngineError) else error.__cause__
        if not isinstance(cause, EngineError) or cause.status == 404:
            raise


def _name(names: list[str] | None) -> str:
    """A linked container also has names below other containers'."""
    return min(names or [""], key=lambda name: name.count("/")).lstrip("/")
