"""Each fault names its cause and remedy, and leaves no container behind."""

import asyncio
import itertools
import os
import socket
import subprocess
import sys
import threading

import pytest

from executor_server.backends.base import Context
from executor_server.backends.docker import DockerBackend, DockerSettings, ending
from executor_server.errors import ServiceError
from executor_server.packages import IndexSettings, PackageStore
from executor_server.progress import no_progress
from sandgate import Client
from sandgate.errors import BackendNotReadyError, InvalidRequestError
from tests.docker.registry import Registry
from tests.docker.steps import failure
from tests.packages.loopback import Site
from tests.services import eventually
from tests.steps import value

CHECK = """
import asyncio, sys
from executor_server.backends.docker.engine import Engine
{}
asyncio.run(Engine(sys.argv[1]).call(lambda client: client.ping()))
"""


@pytest.fixture
def registry(engine, image):
    with Registry(engine.version()["Arch"], {"test": image.mark}) as running:
        yield running


def test_no_engine(tmp_path):
    host = f"unix://{tmp_path}/none"
    with (
        Client() as client,
        pytest.raises(BackendNotReadyError, match=f"No Docker engine answers at {host}.*Start"),
    ):
        client.create_session("docker", backend_options={"host": host})


async def test_an_engine_that_is_only_busy_answers_a_ping(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("executor_server.backends.docker.backend._RELOCK_SECONDS", 0.05)
    context = Context("busy", "docker", True, tmp_path, PackageStore(tmp_path, IndexSettings()))
    backend, done = DockerBackend(DockerSettings(), context), threading.Event()
    assert await backend.ping()
    calls = asyncio.gather(*(backend.engine.call(lambda _: done.wait()) for _ in range(100)))
    try:
        await asyncio.sleep(0)
        assert await asyncio.wait_for(backend.ping(), 30)
    finally:
        done.set()
        await calls
        await backend.close()


def test_something_else_at_the_address(start):
    with Site() as site:
        site.files["/version"] = b"[]"
        with pytest.raises(BackendNotReadyError, match="something else listens there"):
            start(host=site.address)


def test_an_unusable_address_is_not_repeated_with_its_password(start):
    with pytest.raises(BackendNotReadyError, match="unix:///PATH") as raised:
        start(host="ftp://me:hunter2@127.0.0.1:1")
    assert "hunter2" not in str(raised.value)


def test_no_permission(tmp_path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := f"{tmp_path}/s")
        os.chmod(path, 0)
        # Root is held to a file's mode only without this capability.
        ordinary = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.getuid() == 0 else []
        command = [*ordinary, sys.executable, "-c", CHECK.format(""), f"unix://{path}"]
        said = subprocess.run(command, capture_output=True, text=True).stderr
    assert "no permission to use the Docker engine" in said and "usermod" in said


def test_no_sdk(tmp_path):
    command = [sys.executable, "-c", CHECK.format("sys.modules['docker'] = None"), f"unix://{tmp_path}/none"]
    assert (
        "`sandgate[docker]`, run: pip install"
        in subprocess.run(command, capture_output=True, text=True).stderr
    )


def test_no_such_image(start, registry):
    with pytest.raises(BackendNotReadyError, match=r"no image .*absent.*could not pull.*Check the name"):
        start(image=f"{registry.address}/absent")


async def test_a_pull_shows_progress_and_an_image_without_python_is_refused(backend_with, registry, image):
    told = []
    backend = backend_with(image=f"{registry.address}/bare")
    with pytest.raises(ServiceError, match=r"has no Python.*Use an image with Python 3\.9"):
        await backend.prepare((), lambda *report: told.append(report))
    assert all(activity.startswith("Pulling the image") for activity, _ in told)
    assert told[-1][1] == 1
    assert not image.containers()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"python": "/bin/sh"}, "too old or does not run"),
        ({"python": "python9"}, "python9 cannot be found"),
        ({"runtime": "absent"}, "cannot use the runtime 'absent'.*daemon.json"),
        ({"gpus": ["absent"]}, "GPU|gpu|nvidia"),
        ({"user": "stranger"}, "no user 'stranger'.*UID:GID"),
        ({"mounts": [{"source": "/absent/folder", "target": "/data"}]}, "must exist on the engine's machine"),
        ({"mounts": [{"source": "absent", "target": "/data"}]}, "volume 'absent'.*absolute path"),
        ({"container_run_kwargs": {"memlimit": "1g"}}, "container_run_kwargs.*memlimit"),
        ({"container_run_kwargs": {"environment": 3}}, "container_run_kwargs.*environment"),
        ({"dockerfile_content": "FROM scratch\nNONSENSE"}, "could not be built.*NONSENSE"),
    ],
)
async def test_a_setting_that_cannot_be_met(backend_with, spec, image, settings, expected):
    with pytest.raises(ServiceError, match=expected):
        await backend_with(**settings).create(spec(), no_progress)
    assert not image.containers()


@pytest.mark.parametrize(
    "settings",
    [
        {"image": "../containers/x"},
        {"image": "two words"},
        {"cpus": 0},
        {"environment": {"A=B": "c"}},
        {"mounts": [{"source": "./relative", "target": "/data"}]},
        {"cert_path": "/certificates"},
    ],
)
def test_a_bad_setting_is_named(start, settings):
    with pytest.raises(InvalidRequestError, match=next(iter(settings))):
        start(**settings)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("b'x' * (300 << 20)", "killed at its memory limit"),
        ("import os; os._exit(3)", "exited with status 3"),
        ("import ctypes; ctypes.string_at(0)", "SIGSEGV"),
        ("import os; os.kill(os.getpid(), 9)", "SIGKILL"),
    ],
)
def test_a_death_is_explained_and_the_container_replaced(start, image, code, expected):
    session = start(image=image.name, memory_mb=128)
    (first,) = image.containers()
    assert expected in failure(session, code)
    assert value(session, "6 * 7") == 42
    eventually(lambda: [found["Id"] != first["Id"] for found in image.containers()] == [True])


@pytest.mark.parametrize("how", ["remove", "stop"])
def test_a_container_removed_from_outside(start, image, engine, how):
    session = start(image=image.name)
    container = engine.containers.get(image.containers()[0]["Id"])
    end = (lambda _: container.remove(force=True)) if how == "remove" else (lambda _: container.stop())
    result = session.run("import time; print(end='.'); time.sleep(50)", on_output=end)
    assert "removed from outside" in result.error.message and "run again" in result.error.message
    assert value(session, "6 * 7") == 42
    session.close()
    eventually(lambda: not image.containers())


async def test_a_second_cut_does_not_cost_a_running_container(backend_with, spec, relay, monkeypatch):
    backend = backend_with(host=relay.address)
    sandbox = await backend.create(spec(), no_progress)
    answers, asked = backend.engine.answers, itertools.count(1)

    def cut_the_last_question():
        if next(asked) == len(ending._PAUSES):
            relay.cut_at(b"/_ping")
        return answers()

    monkeypatch.setattr(backend.engine, "answers", cut_the_last_question)
    relay.cut()
    assert await sandbox.why_ended() is None
    assert relay.cuts == 2
    await sandbox.destroy()
