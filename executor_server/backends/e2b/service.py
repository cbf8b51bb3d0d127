"""Creating, listing and removing sandboxes through E2B's API."""

from __future__ import annotations

import contextlib
import math
import os
import uuid
from collections.abc import Sequence
from typing import Any

import e2b
import httpx
from e2b.connection_config import ApiParams
from e2b_code_interpreter import AsyncSandbox

from ...errors import Reason, ServiceError
from ...network_rule import NetworkRule
from ...progress import Progress
from ..base import Context, Found, Sandbox, SandboxSpec
from ..cloud import creation
from ..cloud.calls import Fault, Provider
from ..cloud.service import CREATION_LABEL, CloudService
from .sandbox import MAX_EXPIRY_SECONDS, E2BSandbox
from .settings import E2BSettings

_EVERYWHERE = "0.0.0.0/0"
_MEMORY_STEP_MB = 128
_CONNECTION_ARGUMENTS = ApiParams.__required_keys__ | ApiParams.__optional_keys__
_CREATE_ARGUMENTS = creation.parameter_names(AsyncSandbox.create) - {"opts"}


def classify(error: Exception) -> Fault:
    status = getattr(error, "status_code", None)
    if isinstance(error, e2b.AuthenticationException):
        return Fault.WRONG_KEY
    # A quota shares its status with the rate limit, and only the words tell them apart.
    if status == 402 or (status in (403, 429) and "maximum number of concurrent" in str(error)):
        return Fault.QUOTA
    if isinstance(error, e2b.RateLimitException):
        return Fault.RATE_LIMIT
    # The second is a TimeoutException, though nothing timed out.
    if isinstance(error, e2b.SandboxNotFoundException | e2b.SandboxNotRunningException):
        return Fault.VANISHED
    if status in (400, 403, 404, 422) or isinstance(
        error, e2b.InvalidArgumentException | e2b.TemplateException | TypeError
    ):
        return Fault.REFUSED
    return Fault.OUTAGE


class E2BService(CloudService[E2BSettings]):
    def __init__(self, settings: E2BSettings, context: Context) -> None:
        given = settings.create_kwargs
        creation.refuse_unknown(given, _CREATE_ARGUMENTS | _CONNECTION_ARGUMENTS, "E2B")
        super().__init__(settings, context)
        self._arguments = {name: value for name, value in given.items() if name in _CREATE_ARGUMENTS}
        self._provider = Provider(
            "E2B",
            settings.request_seconds,
            "Set E2B_API_KEY in the server's environment, or `api_key` in the profile's settings.",
            classify,
            lambda: [self._key],
        )

    @property
    def _key(self) -> str:
        configured = self.settings.api_key and self.settings.api_key.get_secret_value()
        key = self.settings.create_kwargs.get("api_key") or configured or os.environ.get("E2B_API_KEY", "")
        return str(key).strip()

    def _connection(self) -> dict[str, Any]:
        if not self._key:
            raise self._provider.error(Fault.MISSING_KEY, "use E2B")
        self._provider.check_form(self._key)
        given = self.settings.create_kwargs
        return {
            "domain": self.settings.domain,
            "request_timeout": self.settings.request_seconds,
            **{name: given[name] for name in given.keys() & _CONNECTION_ARGUMENTS},
            "api_key": self._key,
            # With E2B_DEBUG set, the SDK would create nothing and talk to this host.
            "debug": False,
        }

    async def check(self) -> None:
        pages = AsyncSandbox.list(e2b.SandboxQuery(metadata=self._labels), limit=1, **self._connection())
        await self._provider.call("reach E2B", pages.next_items())

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        """Only a running sandbox can tell what its template lacks, so there is nothing to fetch yet."""
        await self.check()

    async def _find(self, more_labels: dict[str, str]) -> list[Found]:
        labels = self._labels | more_labels
        pages = AsyncSandbox.list(e2b.SandboxQuery(metadata=labels), **self._connection())

        async def read_pages() -> list[Found]:
            found = []
            while pages.has_next:
                found += [
                    Found(info.sandbox_id, None, info.state == e2b.SandboxState.RUNNING)
                    for info in await pages.next_items()
                    # The caller destroys these, so the service's filter is not the only one.
                    if labels.items() <= info.metadata.items()
                ]
            return found

        return await self._provider.call("list sandboxes", read_pages(), self.settings.create_seconds)

    async def _remove(self, sandbox_id: str) -> None:
        # By id, since connecting would resume a paused sandbox.
        await self._provider.call("remove a sandbox", AsyncSandbox.kill(sandbox_id, **self._connection()))

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        progress("Starting a sandbox on E2B", None)
        settings, given = self.settings, self._arguments
        key = str(uuid.uuid4())
        lifetime = creation.lifetime(spec.lifetime_seconds, given.get("timeout"))
        expiry = min(spec.orphan_seconds, lifetime, MAX_EXPIRY_SECONDS)
        arguments = {
            "template": settings.template,
            **given,
            **self._network(spec.network),
            **self._connection(),
            "timeout": math.ceil(expiry),
            "envs": settings.env | given.get("envs", {}),
            "metadata": given.get("metadata", {}) | self._labels | {CREATION_LABEL: key},
            "idempotency_key": key,
            # The async SDK knows the blocking SDK's volumes only by name.
            "volume_mounts": {
                path: getattr(volume, "name", volume)
                for path, volume in given.get("volume_mounts", {}).items()
            },
        }
        if settings.sizes_memory:
            if spec.memory_mb < _MEMORY_STEP_MB:
                message = f"E2B cannot hold a sandbox to under {_MEMORY_STEP_MB} MB. Raise memory_mb."
                raise ServiceError(Reason.UNENFORCEABLE, message)
            arguments["memory_mb"] = spec.memory_mb - spec.memory_mb % _MEMORY_STEP_MB

        async def make() -> Sandbox:
            remote = await self._provider.call(
                "create a sandbox", _create_once(arguments), settings.create_seconds
            )
            return E2BSandbox(remote, self._provider, settings, spec, lifetime, expiry)

        return await self._create_or_undo(make(), key)

    def _network(self, rule: NetworkRule) -> dict[str, Any]:
        # The code interpreter's template serves Jupyter on a port, which must not be public.
        network = {"allow_public_traffic": False, **self._arguments.get("network", {})}
        if rule.open and not rule.secrets:
            return {"network": network}
        if not rule.closed:
            if self._arguments.get("allow_internet_access") is False:
                raise creation.two_network_rules("allow_internet_access")
            if network.keys() & {"allow_out", "deny_out"}:
                raise creation.two_network_rules("network")
        network["deny_out"] = [_EVERYWHERE]
        if rule.closed or self.settings.tunnels(rule):
            # What is allowed takes precedence over what is denied.
            network.pop("allow_out", None)
            return {"network": network, "allow_internet_access": False}
        return {"network": network | {"allow_out": [host.name for host in rule.hosts]}}


async def _create_once(arguments: dict[str, Any]) -> AsyncSandbox:
    """The SDK does not repeat a request whose reply was lost, but the idempotency key makes that safe."""
    with contextlib.suppress(httpx.TransportError):
        return await AsyncSandbox.create(**arguments)
    return await AsyncSandbox.create(**arguments)
