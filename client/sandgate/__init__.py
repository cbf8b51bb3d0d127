"""Runs an agent's Python in a sandbox.

Names load on first use, so that the command starts quickly and `Client` does not load smolagents.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING

# gRPC reads this when it loads. Without it, every fork of the user's program logs to stderr.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

if TYPE_CHECKING:
    from executor_api.codec import Record, StandIn

    from .agent.code_agent import CodeAgent
    from .agent.console import guard_console
    from .async_client import AsyncClient, AsyncSession
    from .attachment import Stop
    from .client import Client, Session
    from .endpoint import Tls
    from .errors import SandgateError
    from .executor.outcome import SandboxOutput, StepFailedError
    from .executor.sandbox_executor import SandboxExecutor
    from .results import Display, StepError, StepResult
    from .tools import ToolSource

    __version__: str

_HOMES = {
    "AsyncClient": ".async_client",
    "AsyncSession": ".async_client",
    "Client": ".client",
    "CodeAgent": ".agent.code_agent",
    "Display": ".results",
    "Record": "executor_api.codec",
    "SandboxExecutor": ".executor.sandbox_executor",
    "SandboxOutput": ".executor.outcome",
    "SandgateError": ".errors",
    "Session": ".client",
    "StandIn": "executor_api.codec",
    "StepError": ".results",
    "StepFailedError": ".executor.outcome",
    "StepResult": ".results",
    "Stop": ".attachment",
    "Tls": ".endpoint",
    "ToolSource": ".tools",
    "guard_console": ".agent.console",
}

__all__ = [
    "AsyncClient",
    "AsyncSession",
    "Client",
    "CodeAgent",
    "Display",
    "Record",
    "SandboxExecutor",
    "SandboxOutput",
    "SandgateError",
    "Session",
    "StandIn",
    "StepError",
    "StepFailedError",
    "StepResult",
    "Stop",
    "Tls",
    "ToolSource",
    "guard_console",
]


def __getattr__(name: str) -> object:
    if name == "__version__":
        return _version()
    if name == "errors":
        return importlib.import_module(".errors", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__", "errors"]


def _version() -> str:
    from importlib import metadata

    try:
        return metadata.version("sandgate")
    except metadata.PackageNotFoundError:
        return metadata.version("sandgate-client")
