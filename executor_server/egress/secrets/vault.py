"""A session's secrets. Their values are only in memory: a client's here, and an operator's in the profile."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from executor_api.secrets import MAX_AUTHORITY_BYTES, clean_value, placeholder
from executor_api.v1 import secret_pb2 as pb

from ...errors import Reason, ServiceError
from ...network_rule import SecretRule
from .refusal import HttpRefusal
from .scrubber import spellings

# How long after a restart a request waits for the client to come back with the values.
RETURN_SECONDS = 20.0


@dataclass(frozen=True)
class Key:
    """A secret with its value."""

    rule: SecretRule
    value: str = field(repr=False)
    # PEM. Empty for the authorities that the server trusts.
    authorities: bytes = field(default=b"", repr=False)

    @classmethod
    def read(cls, secret: pb.Secret) -> Key:
        try:
            rule = SecretRule.parse(secret.name, secret.hosts, secret.headers)
            value = clean_value(secret.value)
        except ValueError as error:
            raise ServiceError(Reason.INVALID_ARGUMENT, str(error)) from None
        if len(secret.authorities) > MAX_AUTHORITY_BYTES:
            message = f"The authorities of the secret {rule.name} are over the limit of 64 KiB."
            raise ServiceError(Reason.LIMIT_EXCEEDED, message)
        return cls(rule, value, secret.authorities)

    @property
    def placeholder(self) -> bytes:
        return placeholder(self.rule.name).encode()

    @functools.cached_property
    def replacements(self) -> dict[bytes, bytes]:
        return dict.fromkeys(spellings(self.value), self.placeholder)


class Vault:
    def __init__(
        self,
        rules: Sequence[SecretRule],
        seed: str,
        of_profile: Callable[[str], Key | None],
        on_use: Callable[[str, str], None],
    ) -> None:
        """`of_profile` gives an operator's secret as it is now. `on_use` gets a secret's name and a host."""
        self.on_use = on_use
        self.rules = rules
        self.seed = seed
        self._of_profile = of_profile
        self._of_client: dict[str, Key] = {}
        self._supplied = asyncio.Event()
        self._wait_until: float | None = None

    def supply(self, secrets: Sequence[pb.Secret]) -> None:
        """Take the client's values, all or none."""
        if len(secrets) > len(self.rules):
            raise ServiceError(Reason.INVALID_ARGUMENT, "The session was made with fewer secrets than these.")
        keys = [Key.read(secret) for secret in secrets]
        for key in keys:
            if key.rule not in self.rules:
                message = (
                    f"The session was not made with a secret {key.rule.name} for those hosts and headers. "
                    "Give the secrets that it was made with, or make a new session."
                )
                raise ServiceError(Reason.INVALID_ARGUMENT, message)
        self._of_client.update((key.rule.name, key) for key in keys)
        if all(rule.from_profile or rule.name in self._of_client for rule in self.rules):
            self._supplied.set()

    def lacks(self, rule: SecretRule) -> bool:
        return self._key(rule) is None

    async def wait_for_values(self, host: str, port: int) -> None:
        if any(rule.covers(host, port) and self.lacks(rule) and not rule.from_profile for rule in self.rules):
            self._wait_until = self._wait_until or time.monotonic() + RETURN_SECONDS
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._wait_until - time.monotonic()):
                    await self._supplied.wait()

    def keys(self, host: str, port: int) -> list[Key]:
        """Raises HttpRefusal if one is lacking, since its value could not be taken out of a response."""
        keys = []
        for rule in self.rules:
            if rule.covers(host, port):
                key = self._key(rule)
                if key is None or not key.rule.covers(host, port):
                    why = (
                        "the operator has withdrawn it"
                        if rule.from_profile
                        else "the server has restarted, and the user has not given it again in secrets="
                    )
                    raise HttpRefusal(503, f"The secret {rule.name} cannot be used: {why}.")
                keys.append(key)
        return keys

    def _key(self, rule: SecretRule) -> Key | None:
        return self._of_profile(rule.name) if rule.from_profile else self._of_client.get(rule.name)
