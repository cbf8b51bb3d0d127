"""The settings of an E2B profile."""

from __future__ import annotations

from typing import Any

import pydantic

from ..cloud.creation import CloudSettings, checked_arguments

_RESERVED = {
    "debug": "the SDK would then run the code on the server's own host",
    "idempotency_key": "each creation gets its own",
}


class E2BSettings(CloudSettings):
    # None is the code interpreter's, which has NumPy, pandas and matplotlib.
    template: str | None = None
    env: dict[str, str] = pydantic.Field(default_factory=dict, repr=False)
    # The template can start with each session's memory limit. Most have one fixed size.
    resizable: bool = False
    # None leaves each of these to the SDK's environment variables.
    api_key: pydantic.SecretStr | None = None
    domain: str | None = None
    # Further arguments of `Sandbox.create`.
    create_kwargs: dict[str, Any] = pydantic.Field(default_factory=dict, repr=False)

    @pydantic.field_validator("create_kwargs")
    @classmethod
    def _can_be_passed_on(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        tables = ("envs", "metadata", "network", "lifecycle", "volume_mounts")
        arguments = checked_arguments(arguments, _RESERVED, tables)
        on_timeout = arguments.get("lifecycle", {}).get("on_timeout", "kill")
        if (on_timeout.get("action") if isinstance(on_timeout, dict) else on_timeout) != "kill":
            raise ValueError("'lifecycle' cannot pause a sandbox, since it would then outlive its owner")
        return arguments

    @property
    def sizes_memory(self) -> bool:
        return self.resizable and "memory_mb" not in self.create_kwargs
