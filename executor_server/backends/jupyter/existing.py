"""Kernels on a gateway that the operator runs, and confines."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from ...errors import Reason, ServiceError
from ...progress import Progress
from ...tasks import run_to_completion
from ..base import Backend, Cause, Context, Ending, Sandbox, SandboxSpec, Stream
from ..programs import expired, program
from .channel import Channel, kernel_id_in
from .gateway import Gateway
from .settings import JupyterSettings
from .web import Rejected

logger = logging.getLogger(__name__)

# A gateway tells a kernel's clients nothing when the kernel is deleted.
_WATCH_SECONDS = 3
# It fails to delete a kernel that it is restarting just then.
_DELETE_PAUSES = (0, 0.2, 0.5, 1, 3)

_DIED = Ending(
    Cause.CRASHED,
    "The kernel died: it crashed, was killed or ran out of memory on the gateway's machine.",
)
_DELETED = Ending(
    Cause.VANISHED,
    "The kernel was deleted from outside, or its gateway restarted. The code did not cause this.",
)


class Kernel(Sandbox):
    def __init__(self, gateway: Gateway, spec: SandboxSpec, environment: dict[str, str]) -> None:
        self.id = ""
        self._gateway = gateway
        self._spec = spec
        self._environment = environment
        self._expires = time.monotonic() + spec.lifetime_seconds
        self._channel: Channel | None = None
        self._watch: asyncio.Task[None] | None = None

    async def launch(self, name: str | None) -> None:
        async with self._gateway.translated():
            reply = await self._gateway.call("POST", "/api/kernels", {"name": name} if name else {})
            self.id = kernel_id_in(reply)

    async def connect(self) -> Stream:
        async with self._gateway.translated():
            self._channel = Channel(await self._gateway.dial(), self._gateway.endpoint, self.id)
            await self._channel.start_guest(
                orphan_seconds=self._spec.orphan_seconds,
                environment=self._environment,
                keeper=program("jupyter/keeper"),
                lifetime_seconds=self._spec.lifetime_seconds,
            )
        self._watch = asyncio.create_task(self._close_once_deleted(self._channel))
        return self._channel

    async def interrupt(self, request_id: int, pid: int) -> None:
        await self._gateway.call_on_kernel("POST", self.id, "/interrupt")

    async def why_ended(self) -> Ending | None:
        if time.monotonic() >= self._expires:
            return expired("kernel")
        if self._channel and self._channel.kernel_died:
            return _DIED
        return None if await self._gateway.call_on_kernel("GET", self.id) else _DELETED

    async def destroy(self) -> None:
        if self._watch:
            self._watch.cancel()
        if self._channel:
            await self._channel.close()
        if self.id:
            await self._delete()

    async def _delete(self) -> None:
        for pause in _DELETE_PAUSES:
            await asyncio.sleep(pause)
            try:
                await self._gateway.call_on_kernel("DELETE", self.id)
                return
            except ServiceError as error:
                problem = error.message
                if not isinstance(error.__cause__, Rejected):
                    break
        logger.warning("The kernel %s is left to end by itself: %s", self.id, problem)

    async def _close_once_deleted(self, channel: Channel) -> None:
        exists = True
        while exists:
            await asyncio.sleep(_WATCH_SECONDS)
            with contextlib.suppress(ServiceError):
                exists = await self._gateway.call_on_kernel("GET", self.id)
        await channel.close()


class ExistingGateway(Backend[JupyterSettings]):
    def __init__(self, settings: JupyterSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._gateway = Gateway(settings)

    async def check(self) -> None:
        async with self._gateway.translated():
            reply = await self._gateway.call("GET", "/api/kernelspecs")
            try:
                languages = {name: kind["spec"]["language"] for name, kind in reply["kernelspecs"].items()}
                name = self.settings.kernel_name or str(reply["default"])
            except (AttributeError, KeyError, TypeError) as error:
                raise ConnectionError("something else listens there") from error
        pythons = sorted(kind for kind, language in languages.items() if str(language).lower() == "python")
        if name not in pythons:
            remedy = f"Set `kernel_name` to one of: {', '.join(pythons)}" if pythons else "Install ipykernel"
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                f"The Kernel Gateway at {self.settings.url} has no Python kernel named {name!r}. {remedy}.",
            )

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        """Only a kernel can say which wheels suit it."""
        await self.check()

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        await self.check()
        kernel = Kernel(self._gateway, spec, self.settings.environment)
        try:
            await run_to_completion(kernel.launch(self.settings.kernel_name))
        except BaseException:
            await run_to_completion(kernel.destroy())
            raise
        return kernel
