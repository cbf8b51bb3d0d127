"""A backend whose library is slow to load, or may not be installed."""

from __future__ import annotations

import abc
import asyncio
import importlib
from collections.abc import Collection, Sequence
from typing import Any

from executor_api.extras import how_to_install

from ..errors import Reason, ServiceError
from ..progress import Progress
from ..record import SessionRecord
from ..tasks import cancel_and_wait
from .base import Backend, Found, Sandbox, SandboxSpec, SettingsT


class DeferredBackend(Backend[SettingsT]):
    """Loads the backend that does the work when it is first needed, and passes each call on to it."""

    _loading: asyncio.Task[Backend[Any]] | None = None

    @abc.abstractmethod
    async def _load(self) -> Backend[Any]: ...

    async def _loaded(self) -> Backend[Any]:
        # Callers share one attempt, so that in an outage they do not wait for its deadline in turn.
        if self._loading is None or (self._loading.done() and self._loading.exception()):
            self._loading = asyncio.create_task(self._load())
        return await asyncio.shield(self._loading)

    @property
    def _if_loaded(self) -> Backend[Any] | None:
        task = self._loading
        if task is None or not task.done() or task.cancelled() or task.exception():
            return None
        return task.result()

    @property
    def starts_at_once(self) -> int:
        return backend.starts_at_once if (backend := self._if_loaded) else super().starts_at_once

    async def ping(self) -> bool:
        return await backend.ping() if (backend := self._if_loaded) else False

    async def check(self) -> None:
        await (await self._loaded()).check()

    async def remark(self) -> str:
        return await (await self._loaded()).remark()

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        await (await self._loaded()).prepare(packages, progress)

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        return await (await self._loaded()).create(spec, progress)

    async def list_own(self) -> list[Found]:
        return await (await self._loaded()).list_own()

    async def list_outside(self, profiles: Collection[str]) -> list[Found]:
        return await (await self._loaded()).list_outside(profiles)

    async def adopt(self, found: Found, record: SessionRecord | None) -> Sandbox:
        return await (await self._loaded()).adopt(found, record)

    async def close(self) -> None:
        loading, self._loading = self._loading, None
        await cancel_and_wait(loading)
        if loading is not None and not loading.cancelled() and loading.exception() is None:
            await loading.result().close()


async def import_extra(extra: str, *modules: str) -> None:
    """Import on a thread, since a library can take a second to load."""
    try:
        for module in modules:
            await asyncio.to_thread(importlib.import_module, module)
    except ImportError as error:
        raise ServiceError(
            Reason.BACKEND_NOT_READY,
            f"The {extra} backend lacks a library ({error}). {how_to_install(extra)}",
        ) from error
