"""What an operator may say about a profile's pods."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from ..base import Settings
from ..layout import DEFAULT_IMAGE

CONTAINER = "sandbox"

_LIFETIME = "Sandgate replaces and ends pods itself; see [lifetimes]"
_FIXED_IN_SPEC = {
    "hostNetwork": "no NetworkPolicy applies to the node's own network",
    "hostPID": "the sandbox's first process must be process 1",
    "shareProcessNamespace": "the sandbox's first process must be process 1",
    "restartPolicy": _LIFETIME,
    "activeDeadlineSeconds": _LIFETIME,
}


class KubernetesSettings(Settings):
    """docs/operators/kubernetes.md describes each."""

    kubeconfig: Path | None = None
    context: str | None = None
    namespace: str | None = Field(
        default_factory=lambda: os.environ.get("SANDGATE_KUBERNETES_NAMESPACE") or None,
        validate_default=True,
        pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$",
    )

    image: str = Field(
        default_factory=lambda: os.environ.get("SANDGATE_KUBERNETES_IMAGE") or DEFAULT_IMAGE,
        validate_default=True,
        pattern=r"^\S+$",
    )
    python: str = Field(default="python3", min_length=1)
    runtime_class_name: str | None = Field(default=None, min_length=1)
    node_selector: dict[str, str] = Field(default_factory=dict)
    environment: dict[str, str] = Field(default_factory=dict, repr=False)
    user: int = Field(default=65534, ge=1, lt=2**31)

    cpus: float = Field(default=2, ge=0.01, le=4096)
    cpu_request: float = Field(default=0.01, ge=0.001, le=4096)
    memory_request_mb: int = Field(default=128, ge=1)
    workspace_mb: int | None = Field(default=None, ge=1)

    schedule_seconds: float = Field(default=3, ge=0, allow_inf_nan=False)
    start_seconds: float = Field(default=300, gt=0, allow_inf_nan=False)
    pod_overrides: dict[str, Any] = Field(default_factory=dict, repr=False)

    @field_validator("pod_overrides")
    @classmethod
    def _leave_the_essentials(cls, pod: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(pod, allow_nan=False)
            problem = _problem_in(pod)
        except (AttributeError, KeyError, TypeError, ValueError):
            problem = "write part of a Pod, with tables `metadata` and `spec`, and a `name` in each container"
        if problem:
            raise ValueError(problem)
        return pod


def _problem_in(pod: dict[str, Any]) -> str | None:
    metadata, spec = pod.get("metadata", {}), pod.get("spec", {})
    if extra := pod.keys() - {"metadata", "spec"}:
        return f"{min(extra)!r} is not `metadata` or `spec`; did you mean spec.{min(extra)}?"
    if extra := metadata.keys() - {"labels", "annotations"}:
        return f"metadata.{min(extra)} cannot be set, only `labels` and `annotations`"
    for key in (*metadata.get("labels", {}).keys(), *metadata.get("annotations", {}).keys()):
        if key.startswith("sandgate."):
            return f"{key!r} cannot be set: names that begin with 'sandgate.' are Sandgate's own"
    for key in sorted(spec.keys() & _FIXED_IN_SPEC):
        return f"spec.{key} cannot be set: {_FIXED_IN_SPEC[key]}"
    for container in spec.get("containers", ()):
        if container["name"] != CONTAINER:
            continue
        if container.keys() & {"command", "args", "restartPolicy"}:
            return "the sandbox's command and restart policy cannot be set; `python` names its interpreter"
        if "memory" in container.get("resources", {}).get("limits", {}):
            return "the sandbox's memory limit is the session's; set the profile's defaults.memory_mb"
    return None
