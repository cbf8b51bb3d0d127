"""The `kubernetes` backend: the guest listens on a socket in its pod, and an exec'd relay reaches it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Sequence
from datetime import datetime

from ... import guest_source
from ...errors import Reason, ServiceError
from ...network_rule import NetworkRule
from ...progress import Progress
from ...tasks import cancel_and_wait, run_to_completion, spawn
from ..base import Backend, Capabilities, Context, Sandbox, SandboxSpec
from ..layout import WORKSPACE, needs_tunnel
from ..programs import Facts, isolated, program, supervised
from . import manifest
from .api import CALL_SECONDS, Json
from .ledger import PodLedger
from .network_check import NetworkCheck
from .pods import Pods
from .sandbox import PodSandbox
from .settings import KubernetesSettings

# An ended pod's own server, if it lives, removes it long before this.
_ABANDONED_SECONDS = 600


class KubernetesBackend(Backend[KubernetesSettings]):
    settings_type = KubernetesSettings
    # A kubeconfig that happens to be there may be for production, so it is not used unasked.
    metered = True

    def __init__(self, settings: KubernetesSettings, context: Context) -> None:
        super().__init__(settings, context)
        self._pods = Pods(settings, context)
        self._network = NetworkCheck(self._pods)
        self._tidying: asyncio.Task[None] | None = None
        if context.shared:
            self.ledger = PodLedger(self._pods)

    @property
    def capabilities(self) -> Capabilities:
        closes = not self.context.accept_unenforced_network
        return Capabilities(closed_network=closes, host_list=closes, survives_restart=True)

    async def check(self) -> None:
        pod = self._manifest(SandboxSpec(128, NetworkRule(), (), 60, 60))
        pod["metadata"]["generateName"] = "sandgate-"
        await self._pods.submit(pod, dryRun="All")
        if self.capabilities.closed_network:
            await self._network.require()

    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        """Only a pod can say which wheels suit the image."""
        sandbox = await self.create(SandboxSpec(256, NetworkRule(), (), 300, 3600), progress)
        try:
            facts = await self._probe(sandbox.id)
        finally:
            await run_to_completion(sandbox.destroy())
        await self.resolve(packages, facts.target, progress)

    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        boot = await asyncio.to_thread(self._boot, spec)
        await self._pods.watch.open()
        self._tidying = self._tidying or asyncio.create_task(self._remove_abandoned())
        trusted = self._network.trusted
        sandbox = await self._start(spec, boot, progress)
        if self._must_be_closed(spec):
            if self._network.anchor and not trusted:
                # The pod is older than the anchor, so its own node may not have closed it yet.
                await run_to_completion(sandbox.destroy())
                sandbox = await self._start(spec, boot, progress)
            if spec.record is None:
                self._network.keep_warm(sandbox.id)
        return sandbox

    async def close(self) -> None:
        await cancel_and_wait(self._tidying)
        await self._network.close()
        await self._pods.close()

    async def _start(self, spec: SandboxSpec, boot: bytes, progress: Progress) -> Sandbox:
        # Start the pod during the check, since other replicas find the session by its pod.
        # The pod gets no guest until the check has passed.
        checking = asyncio.create_task(self._check_network(spec))
        try:
            pod = await self._pods.start(self._manifest(spec), progress, spec.record)
        except BaseException:
            checking.cancel()
            raise
        sandbox = PodSandbox(
            self._pods,
            pod.name,
            pod.term,
            tunnelled=not self._is_direct(spec),
            boot=boot,
            network=self._network,
        )
        try:
            if not checking.done():
                progress("Checking that the cluster closes the network", None)
            if error := await checking:
                raise error
        except BaseException:
            await asyncio.wait([spawn(sandbox.destroy())])
            raise
        return sandbox

    def _must_be_closed(self, spec: SandboxSpec) -> bool:
        return self.capabilities.closed_network and not self._is_direct(spec)

    def _is_direct(self, spec: SandboxSpec) -> bool:
        return spec.network.open and not needs_tunnel(spec.network, self.context.shared)

    async def _probe(self, pod: str) -> Facts:
        command = [self.settings.python, "-c", program("container/probe")]
        stream = await self._pods.api.execute(pod, command, stdin=False)
        try:
            async with asyncio.timeout(CALL_SECONDS):
                return await Facts.read(stream)
        except (TimeoutError, ValueError) as error:
            message = "The pod's Python did not describe itself. Check the profile's `image` and `python`."
            raise ServiceError(Reason.BACKEND_NOT_READY, message) from error
        finally:
            await stream.close()

    async def _check_network(self, spec: SandboxSpec) -> ServiceError | None:
        try:
            if self._must_be_closed(spec):
                await self._network.require()
        except ServiceError as error:
            return error
        return None

    def _manifest(self, spec: SandboxSpec) -> Json:
        settings = self.settings
        network = "open" if self._is_direct(spec) else "closed"
        labels = {**self._pods.labels, manifest.ROLE: "sandbox", manifest.NETWORK: network}
        # The guest comes only after the network check, whose pods may be slower to start than this one.
        entry = isolated(
            settings.python, "pod/entry", manifest.RUN, spec.orphan_seconds + settings.start_seconds
        )
        command = supervised(settings.python, spec.lifetime_seconds, entry)
        return manifest.build(settings, labels, command, spec.memory_mb, spec.lifetime_seconds)

    def _boot(self, spec: SandboxSpec) -> bytes:
        """What sandbox_images/pod/entry.py reads."""
        command = guest_source.boot_command(
            self.settings.python,
            workspace=WORKSPACE,
            orphan_seconds=spec.orphan_seconds,
            listen=f"{manifest.RUN}/socket",
        )
        arguments = "\0".join(command).encode()
        return b"%08d" % len(arguments) + arguments + guest_source.bundle()

    async def _remove_abandoned(self) -> None:
        """A killed embedded server's pods end by themselves, but Kubernetes keeps them listed."""
        api = self._pods.api
        with contextlib.suppress(ServiceError):
            ended = "status.phase!=Running,status.phase!=Pending"
            query = {"labelSelector": f"{manifest.SHARED}=false", "fieldSelector": ended, "limit": "200"}
            for pod in (await api.call("GET", "pods", None, **query))["items"]:
                changes = [one.get("lastTransitionTime") for one in pod["status"].get("conditions", ())]
                last = max([pod["metadata"]["creationTimestamp"], *filter(None, changes)])
                if datetime.fromisoformat(last).timestamp() < time.time() - _ABANDONED_SECONDS:
                    await api.call("DELETE", f"pods/{pod['metadata']['name']}")
