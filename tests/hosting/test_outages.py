"""Docker sessions through a stalled engine, a dead container, a shutdown in mid-step and an upgrade."""

import io
import os
import signal
import subprocess
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from executor_api.v1 import step_pb2
from sandgate import Client, errors
from tests.client.relay import Relay
from tests.server.wire import Wire, refused
from tests.services import ROOT, eventually, restart

pytestmark = pytest.mark.docker

RELEASE = "0abd759"


class Valve(Relay):
    """Carries nothing while it is shut, and afterwards all that waited."""

    def __init__(self, *arguments):
        self.shut = False
        super().__init__(*arguments)

    @property
    def stalled_until(self):
        eventually(lambda: not self.shut, 600)
        return 0

    @stalled_until.setter
    def stalled_until(self, _):
        pass


@pytest.fixture
def valve():
    # A socket's path must be short, and this one is as powerful as the engine's own.
    with tempfile.TemporaryDirectory(prefix="sandgate-relay-") as private:
        valve = Valve(os.environ["DOCKER_HOST"], Path(private) / "engine")
        yield valve
        valve.shut = False
        valve.close()


def test_a_stalled_engine_is_named_by_steps_deletes_starts_and_health(valve, host):
    settings = f'settings = {{ host = "{valve.address}", direct_socket = false }}'
    server = host(after=settings)
    wire = Wire(server.address, server.red["token"])
    stepping, deleted, idle = (wire.create() for _ in range(3))
    wire.run(idle, "x = 42")
    assert wire.health() == "SERVING"

    def delete():
        with refused("BACKEND_UNAVAILABLE", "not removed yet. The backend of the profile 'docker' did not"):
            wire.delete(deleted)

    def start():
        eventually(lambda: wire.health() != "SERVING")
        with refused("BACKEND_UNAVAILABLE", "did not answer"):
            wire.create()

    valve.shut = True
    try:
        with ThreadPoolExecutor() as threads:
            others = [threads.submit(delete), threads.submit(start)]
            error = wire.run(stepping, "1", timeout_seconds=0.1).error
            for other in others:
                other.result()
    finally:
        valve.shut = False
    assert error.kind == step_pb2.STEP_ERROR_KIND_SANDBOX_LOST
    assert "The code did not cause this" in error.message and "did not answer" in error.message
    eventually(lambda: wire.health() == "SERVING")
    assert (wire.value(idle, "x"), wire.value(stepping, "1")) == (42, 1)
    eventually(lambda: len(server.containers()) == 2)


def test_a_restart_keeps_a_long_step_a_dead_containers_session_and_request_ids(host):
    server = host("lifetimes.shutdown_seconds = 600")
    wire = Wire(server.address, server.red["token"])
    idle = wire.create(request_id="once")
    server.engine.api.kill(server.containers()[0]["Id"])
    eventually(lambda: wire.get(idle).generation == 2)

    def on_output(text):
        if "running" in text:
            # The step cannot end before this does, so the server has not waited for it.
            assert server.stop() == 0
            server.start()
            session.exec("touch go")

    with Client(**server.blue) as client, client.create_session("docker", timeout=600) as session:
        code = "import os, time\nprint('running')\nwhile not os.path.exists('go'): time.sleep(0.02)\n7"
        result = session.run(code, on_output=on_output)
        assert (result.value, result.logs) == (7, "running\n")
    assert '"outcome": "sandbox_lost"' not in server.log

    wire = Wire(server.address, server.red["token"])
    again = wire.create(request_id="once")
    assert (again.id, again.generation, wire.ids()) == (idle.id, 2, [idle.id])
    assert wire.value(idle, "1") == 1
    wire.delete(idle)
    assert wire.create(request_id="once").id != idle.id


@pytest.fixture
def released(tmp_path):
    """The environment in which a server is the first release's."""
    command = ["git", "archive", RELEASE, "executor_server", "proto", "sandbox_images"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}: git fetch --unshallow")
    folder = tmp_path / "released"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    # Without this, `python -m` would find the checkout's server first.
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join([str(folder), str(folder / "proto")])}


def test_a_live_session_goes_through_an_upgrade_and_back(released, host):
    server = host(env=released)
    with Client(**server.red) as client, client.create_session("docker") as session:

        def upgrade():
            server.env = {}
            restart(server, signal.SIGKILL)
            return 21

        session.send_tools({"upgrade": upgrade, "twice": lambda n: 2 * n})
        session.write_file("note", b"kept")
        assert session.run("x = upgrade()\nx").value == 21
        assert (session.run("twice(x)").value, session.read_file("note")) == (42, b"kept")
        # The sandbox still has the earlier release's guest.
        with pytest.raises(errors.SandgateError, match="earlier release"):
            session.exec("true")
        with client.create_session("docker") as newer:
            assert newer.exec("true").exit_code == 0
            newer.run("y = 5")
            server.env = released
            restart(server, signal.SIGTERM)
            assert (session.run("x").value, newer.run("y").value) == (21, 5)
            # The earlier server has no commands, so it really is the one that answers.
            with pytest.raises(errors.SandgateError):
                newer.exec("true")
