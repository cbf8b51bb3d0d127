"""What Modal is asked for, as its stand-in received it."""

import threading

import pydantic
import pytest

from executor_server.errors import Reason, ServiceError
from sandgate.modal_objects import modal_settings


@pytest.fixture
def provider():
    return "modal"


def definition(cloud):
    return cloud.running[-1].request.definition


def access(cloud):
    found = definition(cloud).network_access
    return found.NetworkAccessType.Name(found.network_access_type)


def dockerfile(cloud):
    return "\n".join(cloud.dockerfiles[definition(cloud).image_id])


async def test_defaults(cloud, backend_with, create):
    await create(backend_with(), memory_mb=700)
    asked = definition(cloud)
    assert (asked.resources.memory_mb_max, asked.resources.milli_cpu_max) == (700, 1000)
    assert (asked.timeout_secs, asked.idle_timeout_secs) == (43_200, 120)
    assert access(cloud) == "BLOCKED"
    assert cloud.running[0].request.app_id == cloud.apps["sandgate"]
    assert "-slim-" in dockerfile(cloud)
    assert cloud.running[0].env == {}


async def test_the_lifetime_is_at_most_a_day(cloud, backend_with, create):
    await create(backend_with(), lifetime=7 * 86_400)
    assert definition(cloud).timeout_secs == 86_400


@pytest.mark.parametrize("gpu", [None, "T4"])
async def test_settings(cloud, backend_with, create, gpu):
    cloud.secrets["warehouse"] = {"PASSWORD": "for-the-code"}
    backend = backend_with(
        app_name="analysts",
        image="example/python:3.12",
        cpu=2.5,
        gpu=gpu,
        env={"A": "1"},
        secrets=["warehouse"],
        volumes={"/scratch": "scratch", "/data": {"name": "reports", "read_only": True}},
    )
    sandbox = await create(backend)
    asked = definition(cloud)
    assert cloud.running[0].request.app_id == cloud.apps["analysts"]
    assert "FROM example/python:3.12" in dockerfile(cloud)
    assert (asked.resources.milli_cpu_max, asked.resources.gpu_config.gpu_type) == (2500, gpu or "")
    assert cloud.running[0].env == {"A": "1", "PASSWORD": "for-the-code"}
    mounts = {(mount.mount_path, mount.volume_id, mount.read_only) for mount in asked.volume_mounts}
    assert mounts == {("/scratch", "vo-scratch", False), ("/data", "vo-reports", True)}
    await sandbox.connect()
    assert await sandbox.why_ended() is None
    await sandbox.destroy()
    assert not cloud.running


async def test_an_app_that_was_stopped_is_made_anew(cloud, backend_with, create):
    backend = backend_with(app_name="stopped")
    await create(backend)
    del cloud.apps["stopped"]
    with pytest.raises(ServiceError, match="App is stopped"):
        await create(backend)
    await create(backend)
    assert "stopped" in cloud.apps


async def test_an_open_network(cloud, backend_with, create):
    await create(backend_with(), network=True)
    assert access(cloud) == "OPEN" and not definition(cloud).outbound_policy.routes


async def test_a_list_of_hosts(cloud, backend_with, create):
    sandbox = await create(backend_with(), network=["example.com", "1.2.3.4", "*.example.org"])
    names, addresses, rest = definition(cloud).outbound_policy.routes
    assert names.tls.domains == ["example.com", "*.example.org"]
    assert addresses.ip.cidrs == ["1.2.3.4/32"]
    assert rest.any.redirect.HasField("block") and not sandbox.tunnelled


async def test_a_list_with_a_port_is_tunnelled(cloud, backend_with, create):
    sandbox = await create(backend_with(), network=["example.com:8443"])
    assert sandbox.tunnelled and access(cloud) == "BLOCKED"


async def test_arguments_narrow_an_open_network_and_widen_none(cloud, backend_with, create):
    await create(backend_with(create_kwargs={"block_network": False}), network=False)
    assert access(cloud) == "BLOCKED"
    backend = backend_with(create_kwargs={"block_network": True})
    await create(backend, network=True)
    assert access(cloud) == "BLOCKED"
    with pytest.raises(ServiceError) as caught:
        await create(backend, network=["example.com"])
    assert caught.value.reason is Reason.UNENFORCEABLE


async def test_lone_numbers_among_the_arguments_become_caps(cloud, backend_with, create):
    backend = backend_with(create_kwargs={"cpu": 2, "memory": [512, 4096], "timeout": 600, "region": "eu"})
    await create(backend)
    asked = definition(cloud)
    assert (asked.resources.milli_cpu_max, asked.resources.memory_mb_max) == (2000, 4096)
    assert (asked.timeout_secs, asked.scheduler_placement.regions) == (600, ["eu"])
    assert not backend.capabilities.memory_limit


@pytest.mark.parametrize("settings", [{"packages": "upload"}, {"index": {"constraints": ["six<2"]}}])
async def test_packages_that_must_come_from_the_server(cloud, backend_with, create, settings):
    sandbox = await create(backend_with(**settings), packages=("six",))
    assert not sandbox.has_packages and "six" not in dockerfile(cloud)


async def test_what_cannot_be_sent_is_named(backend_with):
    with pytest.raises(TypeError, match="'secrets'"):
        modal_settings(create_kwargs={"secrets": [threading.Lock()]})
    with pytest.raises(TypeError, match="MODAL_TOKEN_ID"):
        modal_settings(create_kwargs={"client": object()})
    with pytest.raises(ServiceError, match="'imag'"):
        await backend_with(**modal_settings(create_kwargs={"imag": "python"})).check()
    with pytest.raises(pydantic.ValidationError, match="pty"):
        backend_with(create_kwargs={"pty": True})


async def test_only_an_owner_can_have_objects_unpickled(backend_with):
    with pytest.raises(pydantic.ValidationError):
        backend_with(create_objects="text, as a configuration file could hold")
    with pytest.raises(ServiceError) as caught:
        await backend_with(shared=True, create_objects=b"never read").check()
    assert caught.value.reason is Reason.NOT_ALLOWED
