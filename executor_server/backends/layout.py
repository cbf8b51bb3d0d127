"""The folders, variables and network of a sandbox, for the backends that set these up themselves."""

from __future__ import annotations

import math

from ..network_rule import NetworkRule

WORKSPACE = "/workspace"
DEFAULT_IMAGE = "python:3.13-slim"


def folder_mb(memory_mb: int) -> int:
    """The default size of a writable folder. Its files count as memory, so it leaves room for the code."""
    return max(memory_mb // 2, 1)


def environment(cpus: float) -> dict[str, str]:
    # Numeric libraries start a thread for each of the machine's cores, which can pass the limit on processes.
    threads = str(math.ceil(cpus))
    return {"HOME": "/tmp", "OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads}


def needs_tunnel(rule: NetworkRule, shared: bool) -> bool:
    """A container's own network cannot filter by name, nor keep a stranger's code from private addresses."""
    return bool(rule.hosts or rule.secrets) or (rule.open and shared)
