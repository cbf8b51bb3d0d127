"""How an adapter takes Sandbox's options, and makes sandboxes from them later."""

from __future__ import annotations

import dataclasses
import difflib
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

from ..code_mode import Tool
from ..errors import UnknownOptionError
from ..sandbox.asynchronous import AsyncSandbox
from ..sandbox.blocking import Sandbox
from ..transport.endpoint import shared_endpoint

T = TypeVar("T")

_NAMES = list(inspect.signature(Sandbox).parameters)
# A session that exists has these already.
_FIXED = ("memory_mb", "network", "labels", "backend_options")


class Recipe:
    """Checks the options at once, so that a mistake shows where the agent is built and not in mid-run.

    Without `backend`, the embedded server uses `auto`, and a shared one its default profile.
    `without` names the options that the adapter sets itself, or that would mean nothing there.
    """

    def __init__(self, backend: str | None = None, *, without: Collection[str] = (), **options: Any) -> None:
        for name in options:
            if name in without:
                raise UnknownOptionError(f"This adapter does not take Sandbox's option {name!r}.")
            if name not in _NAMES:
                close = difflib.get_close_matches(name, _NAMES, 1)
                hint = f"Did you mean {close[0]!r}?" if close else "See docs/agents/sandbox.md."
                raise UnknownOptionError(f"Neither this adapter nor Sandbox has an option {name!r}. {hint}")
        # It starts nothing. Its own copy of the options has no iterators, which would serve only once.
        checked = AsyncSandbox(backend, **options).options
        self.options: dict[str, Any] = options | checked | {"lazy": True}

    def blocking(self, **changes: Any) -> Sandbox:
        """A new sandbox, which starts at its first use. With `session_id` it attaches to that session."""
        return Sandbox(**self._arguments(changes))

    def asynchronous(self, **changes: Any) -> AsyncSandbox:
        """The same for asyncio."""
        return AsyncSandbox(**self._arguments(changes))

    def _arguments(self, changes: dict[str, Any]) -> dict[str, Any]:
        given = self.options | changes
        if given.get("session_id") is not None:
            return {name: value for name, value in given.items() if name not in _FIXED}
        if given["backend"] is None and not shared_endpoint(
            given["server"], given["token"], given["tls"], given["insecure"]
        ):
            given["backend"] = "auto"
        return given


def recovers(options: Mapping[str, Any]) -> bool:
    """Whether a sandbox that replaces a lost one gets its variables and files."""
    return bool(options["recover"] or options["rollback_on_error"])


def converted_tools(tools: Iterable[T] | Mapping[str, T], convert: Callable[[T], Tool]) -> list[Tool]:
    """Frameworks take tools in a list, and Sandbox takes them by name. An adapter takes both."""
    if isinstance(tools, Mapping):
        return [dataclasses.replace(convert(each), name=name) for name, each in tools.items()]
    return [convert(each) for each in tools]
