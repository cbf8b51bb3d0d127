"""The Modal backend, which loads its SDK when it is first used."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...progress import Progress
from ...record import SessionRecord
from ..base import Backend, Capabilities, Context, Found, Sandbox, SandboxSpec
from ..cloud.calls import import_sdk
from .settings import ModalSettings

if TYPE_CHECKING:
    from .service import ModalService


class ModalBackend(Backend[ModalSettings]):
    settings_type = ModalSettings
    metered = True

    def __init__(self, settings: ModalSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._connected: ModalService | None = None
        self._connecting = asyncio.Lock()

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(memory_limit="memory" not in self.settings.create_kwargs)

    async def _service(self) -> ModalService:
        async with self._connecting:
            if self._connected is None:
                await import_sdk(f"{__package__}.service", extra="modal")
                from .service import ModalService

                self._connected = await ModalService.connect(self.settings, self.context)
            return self._connected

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
        service, self._connected = self._connected, None
        if service is not None:
            await service.close()
