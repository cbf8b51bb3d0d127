"""The arguments of the SDK's `containers.create`: closed defaults, then what the profile opens."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any

from ...errors import Reason, ServiceError
from .. import layout
from ..programs import Facts
from .mounts import targets
from .settings import DockerSettings

logger = logging.getLogger(__name__)

Options = dict[str, Any]

# One of "sandbox", "probe", "layer" and "lock", on every container that Sandgate makes.
ROLE = "sandgate.role"

_CPU_PERIOD = 100_000
# The backend depends on its own values for these.
IGNORED_RUN_KWARGS = frozenset(
    {"auto_remove", "command", "detach", "entrypoint", "image", "init", "name", "remove", "restart_policy"}
    | {"stderr", "stdin_open", "stdout", "stream", "tty"}
)
# These apply only to a session whose rule gives it a network of its own.
_NETWORK_RUN_KWARGS = frozenset(
    {"dns", "dns_opt", "dns_search", "extra_hosts", "links", "mac_address", "network", "network_disabled"}
    | {"network_mode", "networking_config", "ports", "publish_all_ports"}
)


@dataclass(frozen=True)
class Image:
    id: str
    facts: Facts


def closed(role: str, settings: DockerSettings, image_id: str, command: list[str], memory_mb: int) -> Options:
    """A container that can reach nothing, change nothing, and is removed when it exits."""
    options: Options = {
        "image": image_id,
        "entrypoint": command[:1],
        "command": command[1:],
        "labels": {ROLE: role},
        "user": settings.user,
        "auto_remove": True,
        "init": False,
        "stop_signal": "SIGKILL",
        "stdin_open": True,
        # Otherwise the engine would write every frame to its disk.
        "log_config": {"type": "none"},
        "healthcheck": {"test": ["NONE"]},
        # The SDK would copy the user's proxy addresses, passwords and all, into the environment.
        "use_config_proxy": False,
        "network_mode": "none",
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "mem_limit": memory_mb << 20,
        "memswap_limit": memory_mb << 20,
        "pids_limit": settings.pids,
        # Unlike `nano_cpus`, a quota may be more than the machine has.
        "cpu_period": _CPU_PERIOD,
        "cpu_quota": round(settings.cpus * _CPU_PERIOD),
    }
    if settings.runtime:
        options["runtime"] = settings.runtime
    if platform := settings.container_run_kwargs.get("platform"):
        options["platform"] = platform
    return options


def user(settings: DockerSettings) -> str:
    return str(settings.container_run_kwargs.get("user", settings.user))


def environment(settings: DockerSettings) -> dict[str, str]:
    own = layout.environment(settings.cpus)
    return own | settings.environment | _as_dict(settings.container_run_kwargs.get("environment"))


def for_sandbox(
    settings: DockerSettings,
    image: Image,
    command: list[str],
    *,
    memory_mb: int,
    networked: bool,
    labels: dict[str, str],
    podman: bool,
) -> Options:
    options = closed("sandbox", settings, image.id, command, memory_mb)
    options |= {
        # Without it, the SDK has the engine close stdin at the first disconnection.
        "detach": True,
        "environment": environment(settings),
        "mounts": [
            {
                "Type": "volume" if mount.is_volume else "bind",
                "Source": mount.source,
                "Target": mount.target,
                "ReadOnly": mount.read_only,
            }
            for mount in settings.mounts
        ],
    }
    if settings.gpus:
        options["device_requests"] = [_gpu_request(settings.gpus)]
    if networked:
        del options["network_mode"]
    try:
        _apply_run_kwargs(options, settings.container_run_kwargs, networked)
        options["tmpfs"] = _scratch(settings, image, options, memory_mb, podman) | options.get("tmpfs", {})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise bad_run_kwargs(error) from error
    options["labels"] |= {**labels, ROLE: "sandbox"}
    return options


def bad_run_kwargs(error: Exception) -> ServiceError:
    return ServiceError(
        Reason.BACKEND_NOT_READY,
        f"`container_run_kwargs` cannot be used: {error}. It takes the keyword arguments of the docker "
        "SDK's `containers.run`.",
    )


def _gpu_request(gpus: str | int | tuple[str, ...]) -> dict[str, Any]:
    which = {"DeviceIDs": list(gpus)} if isinstance(gpus, tuple) else {"Count": -1 if gpus == "all" else gpus}
    return {"Capabilities": [["gpu"]], **which}


def _as_dict(pairs: Any) -> dict[str, str]:
    """The SDK takes variables and labels as a dict, or as a list of NAME=VALUE."""
    try:
        if isinstance(pairs, list | tuple):
            return {pair.partition("=")[0]: pair.partition("=")[2] for pair in pairs}
        return dict(pairs or {})
    except (AttributeError, TypeError, ValueError) as error:
        raise bad_run_kwargs(TypeError("`environment` and `labels` are dicts or lists of text")) from error


def _apply_run_kwargs(options: Options, given: Options, networked: bool) -> None:
    for key, value in given.items():
        if value is None or key in IGNORED_RUN_KWARGS or key == "environment":
            continue
        if key in _NETWORK_RUN_KWARGS and not networked:
            logger.info("container_run_kwargs[%r] is left out: the container has no network", key)
        elif key == "labels":
            options[key] |= _as_dict(value)
        elif key in ("mounts", "device_requests"):
            options[key] = [*options.get(key, ()), *value]
        elif key == "security_opt" and not any("no-new-privileges" in entry for entry in value):
            options[key] = [*options[key], *value]
        elif key == "tmpfs" and isinstance(value, list):
            options[key] = {entry.partition(":")[0]: entry.partition(":")[2] for entry in value}
        else:
            options[key] = value
    if given.get("mem_limit") and not given.get("memswap_limit"):
        options["memswap_limit"] = given["mem_limit"]
    if given.get("nano_cpus"):
        del options["cpu_period"], options["cpu_quota"]


def _scratch(
    settings: DockerSettings, image: Image, options: Options, memory_mb: int, podman: bool
) -> dict[str, str]:
    """The writable folders. They are held in memory, so they count against its limit."""
    usual = layout.folder_mb(memory_mb)
    # The engine would give a volume that the image declares a disk of no fixed size.
    sizes = dict.fromkeys([*image.facts.empty_volumes, "/tmp"], usual)
    sizes[layout.WORKSPACE] = settings.workspace_mb or usual
    # runc before 1.1.8 keeps the mode of the image's own folder, so the user must also be the owner.
    flags = "rw,exec,nosuid,nodev,mode=1777"
    if not podman:  # which refuses these options
        flags += f",uid={image.facts.uid},gid={image.facts.gid}"
    mounted = {target.rstrip("/") for target in targets(options)}
    return {folder: f"{flags},size={size}m" for folder, size in sizes.items() if folder not in mounted}
