"""The native backend."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any

from ...errors import Reason, ServiceError
from ...progress import Progress
from ..base import Backend, Found, Sandbox, SandboxSpec
from ..deferred import DeferredBackend
from .launcher import Launcher
from .settings import NativeSettings


class NativeBackend(DeferredBackend[NativeSettings]):
    """The part that does the work can be imported only on Linux."""

    settings_type = NativeSettings

    @property
    def starts_at_once(self) -> int:
        return os.cpu_count() or 1

    async def _load(self) -> Backend[Any]:
        launcher = await Launcher.find(self.settings.python, self.context.cache_dir)
        if sys.platform == "linux":
            from .forks import Forks

            return Forks(self.settings, self.context, launcher)
        raise AssertionError("Only Linux has bubblewrap.")

    async def check(self) -> None:
        with _naming_other_backends():
            await super().check()

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        with _naming_other_backends():
            return await super().create(spec, progress)

    async def list_own(self) -> list[Found]:
        """No sandbox outlives its server, so a sweep need not load anything."""
        return []

    async def list_outside(self, profiles: Collection[str]) -> list[Found]:
        return []


@contextlib.contextmanager
def _naming_other_backends() -> Iterator[None]:
    try:
        yield
    except ServiceError as error:
        if error.reason is not Reason.BACKEND_NOT_READY:
            raise
        raise ServiceError(error.reason, f"{error.message} Or use the docker or wasm backend.") from error
