"""Reads what a session is doing, and what it or a tenant uses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from executor_api.v1.session_pb2 import Session, Usage


def state_of(session: Session) -> str:
    if session.HasField("end_time"):
        return "ended"
    return "running" if session.running or session.running_command else "idle"


def usage_fields(usage: Usage) -> dict[str, Any]:
    """What the backend cannot measure is None, where the message would give 0."""
    return {
        "cpu_seconds": usage.cpu_seconds if usage.HasField("cpu_seconds") else None,
        "cpu_cores": usage.cpu_cores if usage.HasField("cpu_cores") else None,
        "memory_bytes": usage.memory_bytes if usage.HasField("memory_bytes") else None,
        "bytes_in": usage.bytes_in,
        "bytes_out": usage.bytes_out,
    }
