"""The `jupyter` backend: a gateway in a container for each session, or the operator's own for all."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from ...errors import Reason, ServiceError
from ...progress import Progress
from ...record import SessionRecord
from ..base import Backend, Capabilities, Found, Sandbox, SandboxSpec
from .settings import JupyterSettings


class JupyterBackend(Backend[JupyterSettings]):
    settings_type = JupyterSettings

    @property
    def capabilities(self) -> Capabilities:
        confined = self.settings.url is None
        return Capabilities(memory_limit=confined, closed_network=confined, host_list=confined, magics=True)

    @functools.cached_property
    def _mode(self) -> Backend[Any]:
        if find_spec("websockets") is None:
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                "The jupyter backend needs websockets. Install it with: pip install 'sandgate[jupyter]'",
            )
        from .contained import ContainedGateways
        from .existing import ExistingGateway

        return (ExistingGateway if self.settings.url else ContainedGateways)(self.settings, self.context)

    async def check(self) -> None:
        await self._mode.check()

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        await self._mode.prepare(packages, progress)

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        return await self._mode.create(spec, progress)

    async def list_own(self) -> list[Found]:
        return await self._mode.list_own()

    async def adopt(self, found: Found, record: SessionRecord | None) -> Sandbox:
        return await self._mode.adopt(found, record)

    async def close(self) -> None:
        if "_mode" in vars(self):
            await self._mode.close()
