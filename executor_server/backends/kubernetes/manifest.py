"""A sandbox's Pod: closed defaults that pass the `restricted` level, then what the profile changes."""

from __future__ import annotations

import copy
import hashlib
import json
import math
from typing import Any

from .. import layout
from .api import Json
from .settings import CONTAINER, KubernetesSettings

# Holds the guest's socket.
RUN = "/run/sandgate"
# The ConfigMap in deploy/kubernetes/sandboxes/owner.yaml.
OWNER = "sandgate-owner"

# Labels. The NetworkPolicies in deploy/kubernetes select by the first two.
NETWORK = "sandgate.network"
ROLE = "sandgate.role"
SERVER = "sandgate.server"
PROFILE = "sandgate.profile"
SHARED = "sandgate.shared"
TENANT = "sandgate.tenant"
SESSION = "sandgate.session"
# Annotations.
RECORD = "sandgate.record"
HOLDER = "sandgate.holder"
TERM = "sandgate.term"
READY = "sandgate.ready"
QUESTION = "sandgate.question."
ANSWER = "sandgate.answer."


def build(
    settings: KubernetesSettings, labels: Json, command: list[str], memory_mb: int, lifetime_seconds: float
) -> Json:
    usual = layout.folder_mb(memory_mb)
    # Held in memory, so a full folder is an error in the code and not an eviction some time later.
    folders = {
        "workspace": (layout.WORKSPACE, settings.workspace_mb or usual),
        "tmp": ("/tmp", usual),
        "run": (RUN, 1),
    }
    variables = layout.environment(settings.cpus) | settings.environment
    container = {
        "name": CONTAINER,
        "image": settings.image,
        "command": [_literal(word) for word in command],
        "env": [{"name": name, "value": _literal(value)} for name, value in variables.items()],
        "resources": {
            "requests": {
                "cpu": _millicores(min(settings.cpu_request, settings.cpus)),
                "memory": f"{min(settings.memory_request_mb, memory_mb)}Mi",
                "ephemeral-storage": "1Mi",
            },
            "limits": {
                "cpu": _millicores(settings.cpus),
                "memory": f"{memory_mb}Mi",
                "ephemeral-storage": "64Mi",
            },
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in folders.items()],
        # The first process says why it ends as the last line of the log.
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec = {
        "containers": [container],
        "volumes": [
            {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": f"{size}Mi"}}
            for name, (_, size) in folders.items()
        ],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": min(math.ceil(lifetime_seconds), 2**31 - 1),
        # With 0 the pod would leave the API, and its quota, while its code still ran.
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": settings.user,
            "runAsGroup": settings.user,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "nodeSelector": settings.node_selector,
    }
    if settings.runtime_class_name:
        spec["runtimeClassName"] = settings.runtime_class_name
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"labels": labels, "annotations": {}}, "spec": spec}
    merged: Json = _merge(pod, copy.deepcopy(settings.pod_overrides))
    return merged


def name_prefix(labels: Json) -> str:
    """The start of a pod's name, which pods share only if the same NetworkPolicies select them.

    EKS's policy agent gives all pods whose names agree up to the last dash the sum of their policies.
    The role is left out, so that the network check's closed pod gets the very rules that sandboxes get.
    """
    selectable = json.dumps({key: labels[key] for key in labels.keys() - {ROLE}}, sort_keys=True)
    return f"sandgate-{labels[NETWORK]}-{hashlib.sha256(selectable.encode()).hexdigest()[:10]}-"


def _merge(own: Any, given: Any) -> Any:
    """Tables merge by key and lists of named things by name. A volume's source is replaced whole."""
    if isinstance(own, dict) and isinstance(given, dict):
        if "emptyDir" in own:
            return given
        return own | {key: _merge(own.get(key), value) for key, value in given.items()}
    if isinstance(own, list) and isinstance(given, list) and all(_is_named(one) for one in own + given):
        key = "mountPath" if all("mountPath" in one for one in own + given) else "name"
        merged = {one[key]: one for one in own}
        for one in given:
            merged[one[key]] = _merge(merged.get(one[key]), one)
        return list(merged.values())
    return given


def _is_named(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("name"), str)


def _literal(text: str) -> str:
    """The kubelet would expand $(NAME)."""
    return text.replace("$", "$$")


def _millicores(cpus: float) -> str:
    return f"{round(cpus * 1000)}m"
