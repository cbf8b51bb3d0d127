"""Reads from a pod's status why it does not start, or why it ended."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...errors import Reason, ServiceError
from ..base import Cause, Ending
from ..programs import EXIT_REPORT, crashed, out_of_memory
from .api import ApiError, Json
from .settings import CONTAINER

_NOT_THE_CODE = "The code did not cause this."
_PULL_FAILURES = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_CREATE_FAILURES = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
# Longer than for the server's own caps, since each try is a request to the cluster.
_QUOTA_RETRY_SECONDS = 2.0
_EXPIRED = Ending(Cause.EXPIRED, "The pod reached its deadline.")

DELETED = Ending(Cause.VANISHED, f"The pod was deleted from outside. {_NOT_THE_CODE}")


@dataclass(frozen=True, slots=True)
class Obstacle:
    """What keeps a pod from starting."""

    message: str
    # No node has room, which may change.
    unschedulable: bool = False


def ending_of(pod: Json) -> Ending | None:
    status = pod.get("status", {})
    if status.get("reason") == "DeadlineExceeded":
        return _EXPIRED
    if status.get("reason") == "Evicted":
        return Ending(Cause.VANISHED, f"The pod was evicted by its node ({_said(status)}).")
    disruption = _condition(pod, "DisruptionTarget", "True")
    # Kubernetes withdraws the condition if the eviction is called off.
    if disruption and ("deletionTimestamp" in pod["metadata"] or status.get("phase") == "Failed"):
        return Ending(Cause.VANISHED, f"The pod was evicted ({_said(disruption)}). {_NOT_THE_CODE}")
    if "deletionTimestamp" in pod["metadata"]:
        return DELETED
    if ended := _state(pod).get("terminated"):
        return _why_terminated(ended, _container(pod)["resources"]["limits"]["memory"])
    if status.get("phase") in ("Failed", "Succeeded"):
        return Ending(Cause.VANISHED, f"The pod's node gave it up ({_said(status)}).")
    return None


def is_running(pod: Json) -> bool:
    return "running" in _state(pod)


def obstacle_of(pod: Json) -> Obstacle | None:
    unscheduled = _condition(pod, "PodScheduled", "False")
    if unscheduled and unscheduled.get("reason") == "Unschedulable":
        return Obstacle(
            f"No node can take the pod ({_said(unscheduled)}). Add capacity, or change the profile's "
            "`node_selector` or requests. If the cluster adds nodes by itself, raise `schedule_seconds`.",
            unschedulable=True,
        )
    status = pod.get("status", {})
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _PULL_FAILURES:
            return Obstacle(
                f"The node cannot pull the image {container['image']!r} ({_said(waiting)}). Check the "
                "profile's `image`, and for a private one set spec.imagePullSecrets in `pod_overrides`."
            )
        if waiting.get("reason") in _CREATE_FAILURES:
            return Obstacle(f"The pod's container cannot be made ({_said(waiting)}). Check `pod_overrides`.")
    return None


def explain_creation(error: ApiError, namespace: str) -> ServiceError:
    said = error.said
    if "exceeded quota" in said:
        message = (
            f"The namespace '{namespace}' is at its quota ({said}). Delete a session, or raise the quota."
        )
        return ServiceError(Reason.QUOTA_EXCEEDED, message, retry_after=_QUOTA_RETRY_SECONDS)
    if "violates PodSecurity" in said:
        message = f"The namespace's Pod Security level refuses the pod ({said}). Change `pod_overrides`."
    elif "RuntimeClass" in said:
        message = f"The pod was refused ({said}). Install that runtime, or change `runtime_class_name`."
    elif error.status == 404:
        message = (
            f"There is no namespace '{namespace}'. Apply deploy/kubernetes/sandboxes, or set the profile's "
            "`namespace`."
        )
    elif error.status in (400, 403, 422) and "cannot create resource" not in said:
        message = f"The pod was refused ({said}). Check the profile's settings and `pod_overrides`."
    else:
        return error
    return ServiceError(Reason.BACKEND_NOT_READY, message)


def _why_terminated(ended: Json, limit: str) -> Ending:
    report = EXIT_REPORT.fullmatch(ended.get("message", "").rstrip().rpartition("\n")[2])
    why = report[1] if report else None
    if why == "memory" or (why is None and ended.get("reason") == "OOMKilled"):
        # The API server rewrites 1024Mi as 1Gi.
        size = re.fullmatch(r"(\d+)([MGT])i", limit)
        shown = f"{int(size[1]) << 10 * 'MGT'.index(size[2])} MB" if size else limit
        return out_of_memory("pod", shown)
    if why == "expired":
        return _EXPIRED
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        message = f"The pod's command cannot run ({_said(ended)}). Check the profile's `image` and `python`."
        return Ending(Cause.CRASHED, message)
    return crashed("pod", ended.get("exitCode", 0))


def _container(pod: Json) -> Json:
    containers: list[Json] = pod["spec"]["containers"]
    return next(one for one in containers if one["name"] == CONTAINER)


def _state(pod: Json) -> Json:
    statuses = pod.get("status", {}).get("containerStatuses", ())
    return next((one.get("state", {}) for one in statuses if one["name"] == CONTAINER), {})


def _condition(pod: Json, kind: str, value: str) -> Json | None:
    conditions = pod.get("status", {}).get("conditions", ())
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, value)), None)


def _said(about: Json) -> str:
    said = str(about.get("message") or about.get("reason") or "no reason given")
    return " ".join(said.split())[:600].rstrip(".")
