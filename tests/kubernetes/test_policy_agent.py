"""The network check against a cluster in memory, whose policies come late and are shared as on EKS."""

import asyncio
import copy
import itertools

import pytest

from executor_server.backends.base import Context, SandboxSpec
from executor_server.backends.kubernetes import (
    KubernetesBackend,
    KubernetesSettings,
    manifest,
    network_check,
    pods,
)
from executor_server.backends.kubernetes.api import Api, ApiError
from executor_server.errors import Reason, ServiceError
from executor_server.network_rule import NetworkRule
from executor_server.progress import no_progress
from executor_server.record import SessionRecord
from tests.services import until

CLOSED = NetworkRule()
RECORD = SessionRecord(
    session_id="0" * 24,
    tenant="t",
    profile="p",
    generation=1,
    created=0,
    memory_mb=128,
    timeout_seconds=1,
    network=CLOSED,
)


def group_of(name):
    return name.rpartition("-")[0]


class Cluster(Api):
    """Each pod has a node of its own. Pods of one group get the sum of the policies that select any."""

    def __init__(self):
        super().__init__(KubernetesSettings())
        self.version, self.enforces, self.has_owner = "v1.34.1-eks-0123abc", True, True
        self.pods = {}
        # Each pod's policy arrives once so many more connections have been tried.
        self.delay, self._waits = 4, {}
        self._events, self._versions = asyncio.Queue(), itertools.count(1)

    def is_closed(self, name):
        networks = {self.pods[one]["metadata"]["labels"][manifest.NETWORK] for one in self._group(name)}
        return self.enforces and self._waits[name] <= 0 and networks == {"closed"}

    def with_role(self, role):
        return [name for name, pod in self.pods.items() if pod["metadata"]["labels"][manifest.ROLE] == role]

    async def call(self, method, path, body=None, **query):
        if path == "/version":
            return {"gitVersion": self.version}
        if path.startswith("configmaps/"):
            if not self.has_owner:
                raise ApiError(403, "forbidden")
            return {"metadata": {"uid": "the-uid"}}
        if method == "POST":
            name = body["metadata"]["name"]
            inherits = any(self._waits[one] <= 0 for one in self._group(name))
            self._waits[name] = 0 if inherits else self.delay
            running = [{"name": "sandbox", "state": {"running": {}}}]
            self.pods[name] = body | {"status": {"podIP": name, "containerStatuses": running}}
            return self._announce("ADDED", self.pods[name])
        if path == "pods":
            return {"metadata": {"resourceVersion": "0"}, "items": []}
        if (name := path.removeprefix("pods/")) not in self.pods:
            raise ApiError(404, "not found")
        return self._announce("DELETED", self.pods.pop(name)) if method == "DELETE" else self.pods[name]

    async def watch(self, selector, version):
        while True:
            yield await self._events.get()

    async def output_of(self, pod, command, seconds):
        said = "closed" if self.is_closed(pod) else "open"
        # The worst order: the check's pods get their policies first.
        for name in self.with_role("probe"):
            self._waits[name] -= 1
        return said

    def _group(self, name):
        return [one for one in self.pods if group_of(one) == group_of(name)]

    def _announce(self, kind, pod):
        pod["metadata"]["resourceVersion"] = str(next(self._versions))
        self._events.put_nowait({"type": kind, "object": copy.deepcopy(pod)})
        return pod


@pytest.fixture
def cluster(monkeypatch):
    made = Cluster()
    monkeypatch.setattr(pods, "Api", lambda settings: made)
    monkeypatch.setattr(network_check, "_LATE_SECONDS", 1)
    return made


@pytest.fixture
async def kubernetes(cluster, tmp_path):
    made = KubernetesBackend(KubernetesSettings(), Context("s", "p", False, tmp_path, None))
    yield made
    await made.close()
    assert cluster.with_role("probe") == []


def create(kubernetes, network=CLOSED, record=RECORD):
    return kubernetes.create(SandboxSpec(128, network, (), 60, 60, record), no_progress)


async def test_on_eks_each_sandbox_is_closed_when_it_is_handed_out(cluster, kubernetes):
    await create(kubernetes, NetworkRule.parse(True))
    for _ in range(2):
        sandbox = await create(kubernetes)
        assert cluster.is_closed(sandbox.id)
        await sandbox.destroy()

    [anchor] = cluster.with_role("probe")
    await cluster.call("DELETE", f"pods/{anchor}")
    await until(lambda: not kubernetes._network.trusted)
    assert cluster.is_closed((await create(kubernetes)).id)
    assert (len(cluster.with_role("sandbox")), len(cluster.with_role("probe"))) == (2, 1)


@pytest.mark.parametrize("fault", [{"enforces": False}, {"version": "v1.34.1"}])
async def test_a_policy_that_never_comes_or_is_late_elsewhere_is_refused(cluster, kubernetes, fault):
    vars(cluster).update(fault)
    with pytest.raises(ServiceError, match="is not closed"):
        await create(kubernetes)
    assert cluster.pods == {}


def test_pods_that_an_operators_policy_can_tell_apart_are_in_different_groups():
    own = {manifest.NETWORK: "closed", manifest.PROFILE: "p"}
    others = [own, own | {manifest.PROFILE: "q"}, own | {"database": "allowed"}]
    assert len({group_of(manifest.name_prefix(labels) + "0") for labels in others}) == 3


@pytest.mark.parametrize("has_owner", [True, False])
async def test_pods_have_an_owner_if_the_role_allows_it(cluster, kubernetes, has_owner):
    cluster.has_owner = has_owner
    await create(kubernetes)
    owners = [[one["uid"] for one in pod["metadata"]["ownerReferences"]] for pod in cluster.pods.values()]
    assert owners == [["the-uid"] if has_owner else []] * 2


@pytest.mark.parametrize("version", ["v1.34.1", "v1.34.1-eks-0123abc"])
async def test_a_warm_pod_is_checked_again_before_it_is_claimed(cluster, kubernetes, version):
    cluster.version, cluster.delay = version, 0
    first, second = await create(kubernetes, record=None), await create(kubernetes, record=None)
    kubernetes._network._passed_at -= 601
    await first.claim(RECORD)

    cluster.enforces = False
    kubernetes._network._passed_at -= 601
    with pytest.raises(ServiceError) as raised:
        await second.claim(RECORD)
    assert raised.value.reason is Reason.UNENFORCEABLE
    assert list(cluster.pods) == [first.id]


async def test_warm_pods_are_removed_once_the_network_is_found_open(cluster, kubernetes, monkeypatch):
    monkeypatch.setattr(network_check, "_RENEW_SECONDS", 0.01)
    cluster.version, cluster.delay = "v1.34.1", 0
    in_use, _ = await create(kubernetes), await create(kubernetes, record=None)
    cluster.enforces = False
    kubernetes._network._passed_at -= 301
    await until(lambda: list(cluster.pods) == [in_use.id])
