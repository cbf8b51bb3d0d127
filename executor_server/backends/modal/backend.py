"""The Modal backend, which loads its SDK when it is first used."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...progress import Progress
from ...record import SessionRecord
from ..base import Backend, Capabilities, Found, Sandbox, SandboxSpec
from ..cloud.calls import import_sdk
from .settings import ModalSettings

if TYPE_CHECKING:
    from .service import ModalService


class ModalBackend(Backend[ModalSettings]):
    settings_type = ModalSettings
    metered = True
    _connecting: asyncio.Task[ModalService] | None = None

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(memory_limit="memory" not in self.settings.create_kwargs)

    async def _service(self) -> ModalService:
        # Callers share one attempt, so that in an outage they do not wait for its deadline in turn.
        if self._connecting is None or (self._connecting.done() and self._connecting.exception()):
            self._connecting = asyncio.create_task(self._connect())
        return await asyncio.shield(self._connecting)

    async def _connect(self) -> ModalService:
        await import_sdk(f"{__package__}.service", extra="modal")
        from .service import ModalService

        return await ModalService.connect(self.settings, self.context)

    async def check(self) -> None:
        await (await self._service()).check()

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        await (await self._service()).prepare(packages, progress)

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        return await (await self._service()).create(spec, progress)

    async def list_own(self) -> list[Found]:
        return await (await self._service()).find({})

    async def adopt(self, found: Found, record: SessionRecord | None) -> Sandbox:
        return (await self._service()).leftover(found.sandbox_id)

    async def close(self) -> None:
        connecting, self._connecting = self._connecting, None
        if connecting is not None:
            connecting.cancel()
            await asyncio.wait([connecting])
            if not connecting.cancelled() and connecting.exception() is None:
                await connecting.result().close()
