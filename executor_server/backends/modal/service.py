"""Creating, listing and removing sandboxes through Modal's API."""

from __future__ import annotations

import asyncio
import math
import os
import uuid
from collections.abc import Sequence
from typing import Any, Self

import modal
from modal import exception
from modal.config import config

from ...errors import Reason, ServiceError
from ...network_rule import NetworkRule, is_address
from ...progress import Progress
from ..base import Context, Found, Sandbox, SandboxSpec
from ..cloud import creation
from ..cloud.calls import CloudError, Fault, Provider
from ..cloud.service import CREATION_LABEL, CloudService
from . import objects
from .images import Images, configured_image
from .sandbox import ModalSandbox
from .settings import RESERVED, ModalSettings

# Modal bills the greater of request and use, so the requests are its least and the limits are the caps.
_LEAST_CPU = 0.125
_LEAST_MEMORY_MB = 128
# A sandbox is idle once its guest has exited, which an orphaned guest does by itself.
_IDLE_SECONDS = 120
_THROTTLE_SECONDS = 5
_ARGUMENTS = creation.parameter_names(modal.Sandbox.create) - {"args", *RESERVED}
_OUTBOUND_ARGUMENTS = (
    "block_network",
    "outbound_policy",
    "outbound_cidr_allowlist",
    "outbound_domain_allowlist",
    "cidr_allowlist",
    "_experimental_outbound_policy",
)
_SDK_SECRETS = ("token_id", "token_secret", "access_token", "oauth_refresh_token", "oauth_jwt_key")


def classify(error: Exception) -> Fault:
    error = getattr(error, "final_exception", error)
    if isinstance(error, exception.AuthError):
        # Only one that the service sent has a status.
        return Fault.WRONG_KEY if hasattr(error, "_grpc_status") else Fault.MISSING_KEY
    if isinstance(error, exception.ResourceExhaustedError):
        if not hasattr(error, "_grpc_status"):
            return Fault.OUTAGE  # the SDK gave up waiting for a machine
        # The status is the same for both. One that is worth retrying has a delay in its details.
        passing = getattr(error, "_grpc_details", None) or "rate limit" in str(error).lower()
        return Fault.RATE_LIMIT if passing else Fault.QUOTA
    refusals = (
        exception.InvalidError,
        exception.NotFoundError,
        exception.AlreadyExistsError,
        exception.PermissionDeniedError,
        exception.ImageBuildError,
        exception.VersionError,
        FileNotFoundError,
        TypeError,
    )
    return Fault.REFUSED if isinstance(error, refusals) else Fault.OUTAGE


class ModalService(CloudService[ModalSettings]):
    @classmethod
    async def connect(cls, settings: ModalSettings, context: Context) -> Self:
        # Otherwise the SDK obeys a throttle until the call's deadline, and it looks like an outage.
        if config.get("max_throttle_wait") is None:
            os.environ["MODAL_MAX_THROTTLE_WAIT"] = str(_THROTTLE_SECONDS)
        token = [
            part.get_secret_value().strip() for part in (settings.token_id, settings.token_secret) if part
        ]
        provider = Provider(
            "Modal",
            settings.request_seconds,
            "Run `modal token new` on the server, set MODAL_TOKEN_ID and MODAL_TOKEN_SECRET in its "
            "environment, or set `token_id` and `token_secret` in the profile's settings.",
            classify,
            lambda: [*token, *map(config.get, _SDK_SECRETS)],
        )
        if settings.create_objects and context.shared:
            raise ServiceError(Reason.NOT_ALLOWED, "A shared server takes no create_objects.")
        provider.check_form(*token or map(config.get, ("token_id", "token_secret")))
        opening = modal.Client.from_credentials.aio(*token) if token else modal.Client.from_env.aio()
        client = await provider.call("reach Modal", opening)
        arguments = dict(settings.create_kwargs)
        try:
            if settings.create_objects:
                arguments |= await asyncio.to_thread(objects.unpack, settings.create_objects, client)
            return cls(settings, context, provider, client, arguments)
        except BaseException:
            if token:
                await client.close.aio()
            raise

    def __init__(
        self,
        settings: ModalSettings,
        context: Context,
        provider: Provider,
        client: modal.Client,
        arguments: dict[str, Any],
    ) -> None:
        creation.refuse_unknown(arguments, _ARGUMENTS, "Modal")
        base = arguments.pop("image", None) or configured_image(settings, client)
        if not isinstance(base, modal.Image) or "app" in arguments:
            raise ServiceError(
                Reason.INVALID_ARGUMENT,
                "Name an image or an app with the settings `image` and `app_name`, not in create_kwargs. "
                "Pass Modal's own objects through sandgate.modal_objects.modal_settings.",
            )
        if workdir := arguments.get("workdir"):
            settings = settings.model_copy(update={"workspace": str(workdir)})
        super().__init__(settings, context)
        self._provider = provider
        self._client = client
        self._arguments = arguments
        # Modal's builder knows nothing of the operator's index, and must not be given its credentials.
        own_index = context.packages.index.model_fields_set - {"timeout_seconds", "refresh_seconds"}
        layers = settings.packages == "layer" and not own_index
        self._images = Images(base, provider, settings.build_seconds, layers=layers)
        self._found_app: modal.App | None = None

    async def _app(self, *, create: bool) -> modal.App:
        if self._found_app is None:
            name = self.settings.app_name
            lookup = modal.App.lookup.aio(
                name,
                client=self._client,
                environment_name=self.settings.environment,
                create_if_missing=create and not _is_app_id(name),
            )
            self._found_app = await self._provider.call(f"find the app {name!r}", lookup)
        return self._found_app

    async def check(self) -> None:
        await self._provider.call("reach Modal", self._client.hello.aio())

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        await self._images.build(await self._app(create=True), packages, progress)

    async def _find(self, more_labels: dict[str, str]) -> list[Found]:
        try:
            app = await self._app(create=False)
        except CloudError as error:
            if isinstance(error.__cause__, exception.NotFoundError):
                return []
            raise

        async def read_pages() -> list[Found]:
            listed = modal.Sandbox.list.aio(
                app_id=app.app_id, tags=self._labels | more_labels, client=self._client
            )
            return [Found(sandbox.object_id, None, sandbox.returncode is None) async for sandbox in listed]

        return await self._provider.call("list sandboxes", read_pages(), self.settings.create_seconds)

    async def _remove(self, sandbox_id: str) -> None:
        removal = ModalSandbox.terminate(modal.Sandbox.from_id(sandbox_id, self._client))
        await self._provider.call("remove a sandbox", removal)

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        settings = self.settings
        key = str(uuid.uuid4())
        lifetime = creation.lifetime(spec.lifetime_seconds, self._arguments.get("timeout"))
        arguments = self._with_network(spec.network)
        app = await self._app(create=True)
        image, has_packages = await self._images.build(app, spec.packages, progress)
        progress("Starting a sandbox on Modal", None)
        arguments = {
            "gpu": settings.gpu,
            "idle_timeout": _IDLE_SECONDS,
            **arguments,
            **self._resources(spec),
            "timeout": math.ceil(lifetime),
            "tags": arguments.get("tags", {}) | self._labels | {CREATION_LABEL: key},
            "app": app,
            "image": image,
            "client": self._client,
        }

        async def request() -> modal.Sandbox:
            # The SDK repeats this with one idempotency key.
            return await modal.Sandbox.create.aio("sleep", "infinity", **arguments | self._attachments())

        async def make() -> Sandbox:
            try:
                remote = await self._provider.call("create a sandbox", request(), settings.create_seconds)
            except CloudError as error:
                if error.fault is Fault.REFUSED:
                    self._found_app = None  # it may have been stopped, and can then be made anew
                raise
            sandbox = ModalSandbox(remote, self._provider, settings, spec, lifetime)
            sandbox.has_packages = has_packages
            return sandbox

        return await self._create_or_undo(make(), key)

    def _resources(self, spec: SandboxSpec) -> dict[str, Any]:
        """A lone number would be only a request to Modal, and no cap."""
        caps = {
            "cpu": (_LEAST_CPU, self.settings.cpu),
            "memory": (min(_LEAST_MEMORY_MB, spec.memory_mb), spec.memory_mb),
        }
        for name in caps.keys() & self._arguments.keys():
            given = self._arguments[name]
            caps[name] = tuple(given) if isinstance(given, list | tuple) else (given, given)
        return caps

    def _attachments(self) -> dict[str, Any]:
        settings = self.settings
        where: dict[str, Any] = {"environment_name": settings.environment, "client": self._client}
        volumes = {}
        for path, entry in settings.volumes.items():
            volume = modal.Volume.from_name(entry if isinstance(entry, str) else entry.name, **where)
            read_only = not isinstance(entry, str) and entry.read_only
            volumes[path] = volume.with_mount_options(read_only=True) if read_only else volume
        secrets = [modal.Secret.from_name(name, **where) for name in settings.secrets]
        return {
            "env": settings.env | self._arguments.get("env", {}),
            "secrets": [*secrets, *self._arguments.get("secrets", ())],
            "volumes": volumes | self._arguments.get("volumes", {}),
        }

    def _with_network(self, rule: NetworkRule) -> dict[str, Any]:
        """Return the profile's arguments with the rule. They may narrow an open network and widen none."""
        if rule.open and not rule.secrets:
            return self._arguments
        for name in _OUTBOUND_ARGUMENTS:
            if not rule.closed and self._arguments.get(name, False) is not False:
                raise creation.two_network_rules(name)
        arguments = {
            name: value for name, value in self._arguments.items() if name not in _OUTBOUND_ARGUMENTS
        }
        if rule.closed or self.settings.tunnels(rule):
            return arguments | {"block_network": True}
        names = [host.name for host in rule.hosts]
        routes = []
        if domains := [name for name in names if not is_address(name)]:
            routes.append(modal.OutboundRoute.tls(domains=domains))
        if cidrs := [f"{name}/32" for name in names if is_address(name)]:
            routes.append(modal.OutboundRoute.ip(cidrs=cidrs))
        policy = modal.OutboundPolicy(routes=[*routes, modal.OutboundRoute.any().block()])
        return arguments | {"outbound_policy": policy}

    async def close(self) -> None:
        # The client from the environment is shared by the whole process.
        if self.settings.token_id:
            await self._provider.call("disconnect from Modal", self._client.close.aio())


def _is_app_id(name: str) -> bool:
    return len(name) == 25 and name.startswith("ap-") and name[3:].isalnum()
