"""What a new sandbox is asked for with: its lifetime, its network and the operator's own arguments."""

from __future__ import annotations

import inspect
import ipaddress
import sys
from collections.abc import Callable
from typing import Any, Literal

import pydantic

from ...errors import Reason, ServiceError
from ...network_rule import HostPattern, NetworkRule
from ..base import Settings

# Both providers' longest lifetime.
MAX_LIFETIME_SECONDS = 24 * 3600


class CloudSettings(Settings):
    python: str = "python3"
    # Relative to the folder in which the provider starts commands.
    workspace: str = "workspace"
    host_lists: Literal["provider", "tunnel"] = "provider"
    request_seconds: float = pydantic.Field(30, gt=0, allow_inf_nan=False)
    create_seconds: float = pydantic.Field(120, gt=0, allow_inf_nan=False)

    def tunnels(self, rule: NetworkRule) -> bool:
        """Whether the server must enforce `rule`, with the provider's network off."""
        if rule.secrets:
            return True
        return bool(rule.hosts) and (self.host_lists == "tunnel" or not all(map(_is_public, rule.hosts)))


def _is_public(host: HostPattern) -> bool:
    """A provider's filter knows no ports, and its private addresses are not the operator's."""
    if host.port is not None:
        return False
    try:
        address = ipaddress.ip_address(host.name)
    except ValueError:
        name = host.name.removeprefix("*.")
        return "." in name and "_" not in name and not name.endswith((".localhost", ".local", ".internal"))
    return address.version == 4 and address.is_global


def lifetime(longest: float, configured: float | None) -> float:
    return min(longest, configured or longest, MAX_LIFETIME_SECONDS)


def parameter_names(function: Callable[..., Any]) -> frozenset[str]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Annotations would be evaluated now, when `list[str]` in an SDK's class means its method `list`.
        signature = inspect.signature(function, annotation_format=Format.STRING)
    else:
        signature = inspect.signature(function)
    return frozenset(signature.parameters)


def checked_arguments(
    given: dict[str, Any], reserved: dict[str, str], tables: tuple[str, ...]
) -> dict[str, Any]:
    """Raise ValueError for `create_kwargs` that Sandgate cannot pass on. `reserved` says why, by name."""
    # False and None only spell out the default.
    arguments = {
        name: value for name, value in given.items() if value is not None and (value or name not in reserved)
    }
    for name in arguments.keys() & reserved.keys():
        raise ValueError(f"{name!r} cannot be set: {reserved[name]}")
    seconds = arguments.get("timeout")
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError("'timeout' must be a positive number of seconds")
    for name in tables:
        if not isinstance(arguments.get(name, {}), dict):
            raise ValueError(f"{name!r} must be a table")
    return arguments


def refuse_unknown(arguments: dict[str, Any], known: frozenset[str], provider: str) -> None:
    if unknown := sorted(arguments.keys() - known):
        message = (
            f"create_kwargs has {unknown[0]!r}, which is not an argument of {provider}'s Sandbox.create."
        )
        raise ServiceError(Reason.INVALID_ARGUMENT, message)


def two_network_rules(argument: str) -> ServiceError:
    return ServiceError(
        Reason.UNENFORCEABLE,
        f"A list of hosts cannot be combined with {argument!r} in the profile's create_kwargs. "
        "Remove that argument, or ask for network=True, which it then narrows.",
    )
