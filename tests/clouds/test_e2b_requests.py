"""What E2B is asked for, as its stand-in received it."""

import time

import pydantic
import pytest

from executor_server.backends.base import Cause
from executor_server.errors import Reason, ServiceError

CLOSED = {"allowPublicTraffic": False, "denyOut": ["0.0.0.0/0"]}


@pytest.fixture
def provider():
    return "e2b"


async def test_defaults(cloud, backend_with, create):
    backend = backend_with()
    await create(backend)
    request = cloud.running[0].request
    assert request["templateID"] == "code-interpreter-v1"
    assert (request["allow_internet_access"], request["network"]) == (False, CLOSED)
    assert (request["timeout"], request["envVars"]) == (900, {})
    assert "memoryMB" not in request and not backend.capabilities.memory_limit


async def test_a_resizable_template_gets_no_more_than_the_limit(cloud, backend_with, create):
    backend = backend_with(resizable=True)
    await create(backend, memory_mb=1000)
    assert cloud.running[0].request["memoryMB"] == 896 and backend.capabilities.memory_limit
    with pytest.raises(ServiceError) as caught:
        await create(backend, memory_mb=100)
    assert caught.value.reason is Reason.UNENFORCEABLE


async def test_an_open_network(cloud, backend_with, create):
    sandbox = await create(backend_with(), network=True)
    request = cloud.running[0].request
    assert request["network"] == {"allowPublicTraffic": False}
    assert "allow_internet_access" not in request and not sandbox.tunnelled


async def test_a_list_of_hosts(cloud, backend_with, create):
    hosts = ["example.com", "*.example.org", "1.2.3.4"]
    sandbox = await create(backend_with(), network=hosts)
    assert cloud.running[0].request["network"] == CLOSED | {"allowOut": hosts}
    assert not sandbox.tunnelled


@pytest.mark.parametrize("host", ["example.com:8443", "10.0.0.5", "localhost", "db.internal", "2001:db8::1"])
async def test_a_list_that_e2b_cannot_express_is_tunnelled(cloud, backend_with, create, host):
    sandbox = await create(backend_with(), network=["example.org", host])
    request = cloud.running[0].request
    assert sandbox.tunnelled and (request["allow_internet_access"], request["network"]) == (False, CLOSED)


async def test_every_list_can_be_tunnelled(cloud, backend_with, create):
    sandbox = await create(backend_with(host_lists="tunnel"), network=["example.org"])
    assert sandbox.tunnelled and cloud.running[0].request["network"] == CLOSED


async def test_arguments_narrow_an_open_network_and_widen_none(cloud, backend_with, create):
    network = {"allow_out": ["example.org"], "deny_out": ["0.0.0.0/0"]}
    backend = backend_with(create_kwargs={"network": network, "allow_internet_access": True})
    await create(backend, network=True)
    await create(backend, network=False)
    narrowed, closed = (machine.request for machine in cloud.running)
    assert narrowed["network"] == CLOSED | {"allowOut": ["example.org"]}
    assert (closed["allow_internet_access"], closed["network"]) == (False, CLOSED)
    with pytest.raises(ServiceError) as caught:
        await create(backend, network=["example.com"])
    assert caught.value.reason is Reason.UNENFORCEABLE


async def test_the_expiry_follows_the_lease_within_the_lifetime(cloud, backend_with, create):
    backend = backend_with()
    for lifetime, asked, granted in ((43_200, 2000, 2000), (43_200, 90_000, 3600), (1000, 2000, 1000)):
        sandbox = await create(backend, lifetime=lifetime)
        await sandbox.extend(asked)
        assert cloud.machines[sandbox.id].expires - time.time() == pytest.approx(granted, abs=30)


async def test_a_lapsed_lease_is_an_expiry(cloud, backend_with, create):
    sandbox = await create(backend_with(), orphan=1)
    cloud.end(cloud.machines[sandbox.id], "timeout")
    ending = await sandbox.why_ended()
    assert ending.cause is Cause.EXPIRED and "lease" in ending.message


async def test_the_arguments_of_smolagents_executor(cloud, backend_with, create, monkeypatch):
    from e2b import Volume

    monkeypatch.setenv("E2B_DEBUG", "true")
    cloud.templates["custom"] = []
    arguments = {
        "template": "custom",
        "timeout": 120,
        "envs": {"B": "2"},
        "cpu_count": 2,
        "memory_mb": 4096,
        "secure": True,
        "volume_mounts": {"/data": Volume("vol-1", "reports", token="unused")},
        "lifecycle": {"on_timeout": "kill"},
        "request_timeout": 20,
        **cloud.credentials,
    }
    backend = backend_with(keys={}, env={"A": "1"}, resizable=True, create_kwargs=arguments)
    await create(backend)
    request = cloud.running[0].request
    assert (request["templateID"], request["timeout"], request["cpuCount"]) == ("custom", 120, 2)
    assert request["envVars"] == {"A": "1", "B": "2"}
    assert request["volumeMounts"] == [{"name": "reports", "path": "/data"}]
    assert request["memoryMB"] == 4096 and not backend.capabilities.memory_limit


@pytest.mark.parametrize(
    "arguments",
    [{"debug": True}, {"lifecycle": {"on_timeout": "pause"}}, {"timeout": "long"}, {"envs": ["A=1"]}],
)
async def test_arguments_that_are_refused(backend_with, arguments):
    with pytest.raises(pydantic.ValidationError, match=next(iter(arguments))):
        backend_with(create_kwargs=arguments)


async def test_an_unknown_argument_is_named(backend_with):
    with pytest.raises(ServiceError, match="'templat'"):
        await backend_with(create_kwargs={"templat": "base"}).check()
