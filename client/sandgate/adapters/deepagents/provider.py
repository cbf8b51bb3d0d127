"""`dcode --sandbox sandgate`. The package deepagents-code loads this by its entry point."""

from __future__ import annotations

from typing import Any

from deepagents_code.integrations.sandbox_provider import (
    SandboxNotFoundError,
    SandboxProvider,
    SandboxProviderMetadata,
)

from ...errors import SessionNotFoundError
from ..recipe import Recipe
from .backend import SandgateSandbox


class SandgateProvider(SandboxProvider):  # type: ignore[misc]  # It needs Python 3.12, so mypy lacks it.
    """The `params` of the command line's configuration are Sandbox's options."""

    def __init__(self) -> None:
        # `delete` gets only an id, and these know their server and token.
        self._opened: dict[str, SandgateSandbox] = {}

    @property
    def metadata(self) -> SandboxProviderMetadata:
        # With no hint on installing, which would look for Sandgate on an index.
        return SandboxProviderMetadata("sandgate", "/workspace")

    def get_or_create(self, *, sandbox_id: str | None = None, **options: Any) -> SandgateSandbox:
        try:
            backend = SandgateSandbox(**options | {"session_id": sandbox_id})
        except SessionNotFoundError as error:
            raise SandboxNotFoundError(str(error)) from error
        self._opened[backend.id] = backend
        return backend

    def delete(self, *, sandbox_id: str, **options: Any) -> None:
        opened = self._opened.pop(sandbox_id, None)
        (opened.sandbox if opened else Recipe(**options).blocking(session_id=sandbox_id)).destroy()
