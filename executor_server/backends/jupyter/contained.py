"""A gateway in a container of Sandgate's own, reached on the container's stdin and stdout."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from ...errors import Reason, ServiceError
from ...progress import Progress, no_progress
from ..base import Cause, Ending, Reading, Sandbox, SandboxSpec, Stream
from ..docker import DockerBackend, ending
from ..docker.backend import DockerSandbox
from ..docker.image import inspect
from ..docker.mounts import check_volumes
from ..docker.options import Image
from ..layout import WORKSPACE
from ..programs import program
from .channel import Channel, kernel_id_in
from .settings import DEFAULT_IMAGE
from .web import Endpoint, Rejected, request

_START_SECONDS = 120
_NEEDED = ("jupyter-kernel-gateway", "ipykernel")
_HOW_TO_BUILD = (
    f"`sandgate images build jupyter` builds {DEFAULT_IMAGE}, which has a Kernel Gateway. To use another "
    "image, set SANDGATE_JUPYTER_IMAGE or the profile's `image`."
)


class ContainedKernel(Sandbox):
    has_packages = True
    measures_itself = True

    def __init__(self, box: DockerSandbox, stream: Stream, spec: SandboxSpec) -> None:
        self.id, self.paths, self.tunnelled = box.id, box.paths, box.tunnelled
        self._box = box
        self._stream = stream
        self._spec = spec

    async def connect(self) -> Stream:
        # Sent on stdin, the token is in neither the container's description nor any process's environment.
        endpoint = Endpoint("http://127.0.0.1", secrets.token_hex(24))
        try:
            async with asyncio.timeout(_START_SECONDS), contextlib.AsyncExitStack() as on_failure:
                await self._stream.write(f"{endpoint.token}\n".encode())
                kernel_id = kernel_id_in(await request(self._stream, endpoint, "POST", "/api/kernels", {}))
                channel = Channel(self._stream, endpoint, kernel_id)
                on_failure.push_async_callback(channel.close)
                await channel.start_guest(
                    workspace=WORKSPACE, orphan_seconds=self._spec.orphan_seconds, environment={}
                )
                on_failure.pop_all()
                return channel
        except (Rejected, OSError) as error:
            ended = await self.why_ended() if isinstance(error, ConnectionError) else None
            if ended and ended.cause is not Cause.CRASHED:
                raise
            said = ending.stderr_of(self._box.container) or str(error) or "it timed out"
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                f"The Kernel Gateway in the container did not start ({said.replace(endpoint.token, '...')}). "
                f"Check the image, and that the profile's `pids` is at least 32. {_HOW_TO_BUILD}",
            ) from error

    async def interrupt(self, request_id: int, pid: int) -> None:
        await self._box.interrupt(request_id, pid)

    async def why_ended(self) -> Ending | None:
        return await self._box.why_ended()

    async def usage(self) -> Reading | None:
        return await self._box.usage()

    async def destroy(self) -> None:
        await self._box.destroy()


class ContainedGateways(DockerBackend):
    extra = "jupyter"

    async def check(self) -> None:
        await self.limits.check_engine()
        await check_volumes(self.engine, self.settings)
        await self._check_default_image()
        if not self.settings.dockerfile_content and await inspect(self.engine, self.settings.image):
            await self.image_with((), no_progress)

    async def image_with(self, packages: Sequence[str], progress: Progress) -> Image:
        await self._check_default_image()
        try:
            image = await super().image_with(packages, progress)
        except ServiceError as error:
            if error.reason is Reason.BACKEND_NOT_READY and await self._lacks_image():
                raise ServiceError(error.reason, f"{error.message} {_HOW_TO_BUILD}") from error
            raise
        installed = set(map(canonicalize_name, image.facts.installed))
        if lacking := [name for name in _NEEDED if name not in installed]:
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                f"The image's Python, {image.facts.executable}, lacks {' and '.join(lacking)}. Add `RUN pip "
                f"install jupyter_kernel_gateway ipykernel` to its Dockerfile, as root. {_HOW_TO_BUILD}",
            )
        return image

    async def start(self, spec: SandboxSpec, image: Image) -> Sandbox:
        command = [image.facts.executable, "-u", "-c", program("jupyter/launch")]
        container, stream = await self.start_container(spec, image, command)
        return ContainedKernel(self._sandbox(container, spec), stream, spec)

    async def _lacks_image(self) -> bool:
        """Whether the engine has neither the profile's image nor a Dockerfile to build it from."""
        return not self.settings.dockerfile_content and not await inspect(self.engine, self.settings.image)

    async def _check_default_image(self) -> None:
        """Never pull the default image. It is not published, so a pull could only find a stranger's."""
        name = self.settings.image
        is_own = name.partition(":")[0] == DEFAULT_IMAGE.partition(":")[0]
        if is_own and await self._lacks_image():
            message = f"The Docker engine has no image {name!r}. {_HOW_TO_BUILD}"
            raise ServiceError(Reason.BACKEND_NOT_READY, message)
