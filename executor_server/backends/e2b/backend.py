"""The E2B backend, which loads its SDK when it is first used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...progress import Progress
from ...record import SessionRecord
from ..base import Backend, Capabilities, Found, Sandbox, SandboxSpec
from ..cloud.calls import import_sdk
from .settings import E2BSettings

if TYPE_CHECKING:
    from .service import E2BService


class E2BBackend(Backend[E2BSettings]):
    settings_type = E2BSettings
    metered = True
    _loaded: E2BService | None = None

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(memory_limit=self.settings.sizes_memory)

    async def _service(self) -> E2BService:
        if self._loaded is None:
            await import_sdk(f"{__package__}.service", extra="e2b")
            from .service import E2BService

            self._loaded = E2BService(self.settings, self.context)
        return self._loaded

    async def check(self) -> None:
        await (await self._service()).check()

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        """Only a running sandbox can tell what its template lacks, so there is nothing to fetch yet."""
        await self.check()

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        service = await self._service()
        progress("Starting a sandbox on E2B", None)
        return await service.create(spec)

    async def list_own(self) -> list[Found]:
        return await (await self._service()).find({})

    async def adopt(self, found: Found, record: SessionRecord | None) -> Sandbox:
        return (await self._service()).leftover(found.sandbox_id)
