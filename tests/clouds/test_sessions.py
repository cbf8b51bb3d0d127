"""Whole sessions on the stand-ins, through the embedded server, while the provider misbehaves."""

import contextlib
import socket

import pytest
from smolagents import AgentError, tool

from sandgate import SandboxExecutor, errors
from sandgate.modal_objects import modal_settings
from sandgate_conformance.sites import Site
from tests.packages.loopback import build_wheel
from tests.services import eventually


@pytest.fixture
def start(cloud):
    with contextlib.ExitStack() as stack:
        yield lambda settings=(), **options: stack.enter_context(
            SandboxExecutor(cloud.name, backend_options=cloud.credentials | dict(settings), **options)
        )


def test_a_dropped_stream_loses_no_variable_and_repeats_no_call(cloud, start):
    executor = start()
    [machine] = cloud.running
    calls = []

    @tool
    def cut() -> int:
        """Drop the stream while the step waits for this reply."""
        calls.append(1)
        cloud.drop_streams(machine)
        return 2

    executor.send_tools({"cut": cut})
    executor("steps = 0")
    reads = cloud.calls["read"]
    assert executor("steps += 1\ncut()").output == 2
    assert executor("steps").output == 1 and calls == [1]
    assert list(cloud.machines) == [machine.id]
    assert cloud.calls["read"] > reads


def test_a_write_whose_reply_is_lost_runs_its_step_once(cloud, start):
    executor = start()
    executor("steps = 0")
    cloud.inject("write", "lost_reply", times=1)
    executor("steps += 1")
    assert executor("steps").output == 1


@pytest.mark.parametrize("provider", ["modal"])
def test_a_stream_that_the_sdk_gives_up_on_is_resumed(cloud, start):
    executor = start()
    executor("kept = 7")
    # The SDK does not retry this fault.
    cloud.inject("read", "rate_limit", times=1)
    reads = cloud.calls["read"]
    cloud.drop_streams(cloud.running[0])
    eventually(lambda: cloud.calls["read"] >= reads + 2)
    assert executor("kept").output == 7


@pytest.mark.parametrize("provider", ["e2b"])
def test_a_stream_that_cannot_be_restored(cloud, start):
    executor = start(on_output=lambda _: (cloud.inject("read", "quota"), cloud.drop_streams(machine)))
    [machine] = cloud.running
    with pytest.raises(AgentError, match="connection to the sandbox was lost"):
        executor("import time\nprint('running')\ntime.sleep(50)")
    eventually(lambda: machine.ended == "removed")


def test_a_sandbox_that_vanishes_is_replaced_and_is_no_timeout(cloud, start):
    executor = start(on_output=lambda _: cloud.end(machine))
    [machine] = cloud.running
    executor.send_variables({"sent": 3})
    with pytest.raises(AgentError, match=r"removed on \w+'s side") as caught:
        executor("import time\nprint('running')\ntime.sleep(50)")
    assert "timeout" not in str(caught.value).lower()
    assert executor("sent").output == 3


def test_the_end_of_the_lifetime_is_named(start):
    # On a busy machine, it may come while the sandbox starts.
    with pytest.raises((AgentError, errors.SandgateError), match=r"end of its lifetime on \w+, 3 s"):
        start({"create_kwargs": {"timeout": 3}}, retry_seconds=0)("import time\ntime.sleep(50)")


def test_a_guest_that_is_killed_for_its_memory(start, provider):
    executor = start({"resizable": True} if provider == "e2b" else {}, memory_mb=128)
    with pytest.raises(AgentError, match="memory"):
        executor("import time\nheld = b'x' * 200_000_000\ntime.sleep(50)")


def test_code_that_holds_the_interpreter_is_stopped_by_a_signal(cloud, start):
    executor = start(timeout=1)
    executor("import re\nkept = 7")
    with pytest.raises(AgentError):
        executor("re.match('(a+)+$', 'a' * 60 + 'b')")
    assert executor("kept").output == 7
    assert cloud.calls["start"] == 2


def test_a_list_with_ports_goes_through_the_server(start):
    fetch = "import urllib.request\nurllib.request.urlopen({!r}, timeout=30).read()"
    with Site("listed") as listed, socket.create_server(("127.0.0.2", 0)) as unlisted:
        executor = start(network=[listed.host])
        assert executor(fetch.format(listed.url)).output == b"listed"
        # A stand-in closes no network, so only the tunnel can have refused this.
        with pytest.raises(AgentError, match="is not allowed"):
            executor(fetch.format("http://{}:{}".format(*unlisted.getsockname())))


def test_a_sandbox_without_python(cloud, start):
    with pytest.raises(errors.SandgateError, match="must have 'python0'"):
        start({"python": "python0"}, retry_seconds=0)
    assert cloud.machines and not cloud.running


@pytest.mark.parametrize("provider", ["e2b"])
def test_a_package_in_the_template_is_not_uploaded(cloud, start, tmp_path):
    record = tmp_path / "templated_only-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: templated-only\nVersion: 1.0\n")
    (tmp_path / "templated_only.py").write_text("SOURCE = 'template'")
    cloud.templates["stocked"] = [tmp_path]
    executor = start({"template": "stocked"}, packages=["templated-only"])
    assert executor("import templated_only\ntemplated_only.SOURCE").output == "template"


@pytest.fixture
def builder_index(tmp_path, monkeypatch):
    """Give the stand-in's image builder, and not the server, an index with one package."""
    name, data = build_wheel("layered-only", "1.0", files={"layered_only/__init__.py": "SOURCE = 'layer'"})
    (tmp_path / name).write_bytes(data)
    from tests.clouds.stand_ins import modal_stand_in

    monkeypatch.setattr(modal_stand_in, "INSTALLER_OPTIONS", ["--no-index", "--find-links", tmp_path])


@pytest.mark.parametrize("provider", ["modal"])
def test_packages_are_a_layer_of_the_image(cloud, start, builder_index):
    executor = start(packages=["layered-only>=1"])
    assert executor("import layered_only\nlayered_only.SOURCE").output == "layer"
    last_line = cloud.dockerfiles[cloud.running[0].request.definition.image_id][-1]
    assert last_line.endswith("--only-binary :all: 'layered-only>=1'")
    with pytest.raises(errors.PackageUnavailableError, match="layered-only>=2"):
        start(packages=["layered-only>=2"])
    assert len(cloud.machines) == 1


@pytest.mark.parametrize("provider", ["modal"])
@pytest.mark.parametrize("used_before", [False, True])
def test_live_objects_reach_the_server(cloud, start, builder_index, used_before):
    import modal

    cloud.secrets["named"] = {"NAMED": "1"}
    with modal.Client.from_credentials(*cloud.credentials.values()) as client:
        app = modal.App.lookup("own-app", client=client, create_if_missing=True)
        image = modal.Image.debian_slim().uv_pip_install("layered-only")
        secret, volume = modal.Secret.from_name("named"), modal.Volume.from_name("reports")
        if used_before:
            image.build(app)
            secret.hydrate(client)
            volume.hydrate(client)
        routes = [modal.OutboundRoute.tls(domains=["example.com"]), modal.OutboundRoute.any().block()]
        settings = modal_settings(
            create_kwargs={
                "app": app,
                "image": image,
                "secrets": [secret, modal.Secret.from_dict({"INLINE": "2"})],
                "volumes": {"/data": volume.with_mount_options(read_only=True)},
                "outbound_policy": modal.OutboundPolicy(routes=routes),
                "cpu": (1, 2),
            }
        )
    assert cloud.credentials["token_secret"].encode() not in settings["create_objects"]
    executor = start(settings, network=True)
    code = "import layered_only, os\nlayered_only.SOURCE, os.environ['NAMED'], os.environ['INLINE']"
    assert executor(code).output == ("layer", "1", "2")
    request = cloud.running[0].request
    assert request.app_id == cloud.apps["own-app"]
    assert [(mount.volume_id, mount.read_only) for mount in request.definition.volume_mounts] == [
        ("vo-reports", True)
    ]
    assert request.definition.outbound_policy.routes[0].tls.domains == ["example.com"]
    assert request.definition.resources.milli_cpu_max == 2000


@pytest.mark.parametrize("provider", ["modal"])
def test_an_image_with_local_files_gets_its_packages_from_the_server(cloud, start, tmp_path):
    import modal

    (tmp_path / "notes.txt").write_text("local")
    image = modal.Image.debian_slim().add_local_file(tmp_path / "notes.txt", "/notes.txt")
    executor = start(modal_settings(create_kwargs={"image": image}), packages=["six"])
    assert executor("import six\nsix.PY3").output is True
    asked = cloud.running[0].request.definition
    assert asked.mount_ids and "six" not in str(cloud.dockerfiles[asked.image_id])
