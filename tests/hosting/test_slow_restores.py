"""Restarts at which a guest or the engine does not answer."""

import os
import signal
import time
from pathlib import Path

import pytest

from executor_api.v1.session_pb2 import Session
from tests.server.wire import Wire, refused
from tests.services import eventually, missing

pytestmark = pytest.mark.docker

UNKNOWN = Session(id="0" * 24)


@pytest.fixture
def start(host):
    def start(before="", after=""):
        server = host(before, after)
        server.wires = lambda: [Wire(server.address, one["token"]) for one in (server.red, server.blue)]
        return server

    return start


def signal_guest(server, pid, how):
    """The server's oldest container has the guest."""
    container = min(server.containers(), key=lambda one: one["Created"])
    kill = ["python3", "-c", f"import os; os.kill({pid}, {int(how)})"]
    assert server.engine.containers.get(container["Id"]).exec_run(kill).exit_code == 0


def silence(server, wire):
    """Make the server's first session, stop its guest, and return both."""
    session = wire.create()
    pid = wire.value(session, "import os\nx = 42\nos.getpid()")
    signal_guest(server, pid, signal.SIGSTOP)
    # The engine gives containers' ages in whole seconds.
    time.sleep(1)
    return session, pid


def restart(server, how=signal.SIGKILL):
    server.stop(how)
    paths = [str(Path(__file__).with_name("quick_restores")), os.environ["PYTHONPATH"]]
    server.env = {"PYTHONPATH": os.pathsep.join(paths)}
    server.start()
    return server.wires()


def test_a_silent_guest_holds_up_nobody_and_keeps_its_session(start):
    server = start("tenants.red.caps.sessions = 1\ntenants.blue = {}\ncaps.sessions = 3")
    red, blue = server.wires()
    silent, pid = silence(server, red)
    other = blue.create()
    blue.run(other, "y = 7")
    restart(server)
    # A shutdown in mid-restore leaves the session to the next server.
    red, blue = restart(server, signal.SIGTERM)
    assert eventually(lambda: '"how": "restored"' in server.log.rsplit("Shutting down")[-1])
    assert blue.value(other, "y") == 7
    with refused("SHUTTING_DOWN", "has not answered yet") as status:
        red.get(silent)
    assert status.details.retry_after > 0
    for session in (silent, UNKNOWN):
        with refused("SESSION_NOT_FOUND", "earlier server"):
            blue.get(session)
    assert (red.ids(), blue.ids()) == ([silent.id], [other.id])
    with refused("QUOTA_EXCEEDED", "'red' is at its cap"):
        red.create()
    blue.create()
    with refused("QUOTA_EXCEEDED", "The server is at its cap"):
        blue.create()
    eventually(lambda: server.log.rsplit("Shutting down")[-1].count("Its guest does not answer") >= 2)
    signal_guest(server, pid, signal.SIGCONT)
    eventually(lambda: server.log.rsplit("Shutting down")[-1].count('"how": "restored"') == 2)
    assert (red.value(silent, "x"), red.get(silent).generation) == (42, 1)


@pytest.mark.long
def test_a_guest_that_stays_silent_is_replaced_in_the_end(start):
    server = start("lifetimes.orphan_seconds = 8")
    silent, _ = silence(server, server.wires()[0])
    (old,) = server.containers()
    red, _ = restart(server)
    eventually(lambda: '"how": "restored"' in server.log)
    assert '"cause": "unresponsive"' in server.log
    assert old["Id"] not in [one["Id"] for one in server.containers()]
    assert (red.value(silent, "1"), red.get(silent).generation) == (1, 2)


def test_sessions_outlast_an_engine_that_is_away_at_the_start(start, tmp_path_factory):
    scheme, _, socket = os.environ["DOCKER_HOST"].partition("://")
    if scheme != "unix":
        missing("docker", "an engine on a Unix socket")
    link = tmp_path_factory.mktemp("engine") / "s"
    link.symlink_to(socket)
    server = start(after=f'settings.host = "unix://{link}"')
    red, _ = server.wires()
    session = red.create()
    red.run(session, "x = 42")
    link.unlink()
    red, blue = restart(server)
    for wire, asked in ((red, session), (blue, session), (blue, UNKNOWN)):
        with refused("SHUTTING_DOWN", "cannot tell yet") as status:
            wire.get(asked)
        assert status.details.retry_after > 0
    link.symlink_to(socket)
    eventually(red.ids)
    assert red.value(session, "x") == 42
    with refused("SESSION_NOT_FOUND"):
        blue.get(session)


@pytest.mark.long
def test_an_engine_that_stays_away_is_not_waited_for_without_end(serve, tmp_path):
    profile = f'[profiles.docker]\nbackend = "docker"\nsettings.host = "unix://{tmp_path}/none"'
    wire = Wire(serve(f"lifetimes.orphan_seconds = 6\n{profile}").address)
    with refused("SHUTTING_DOWN", "cannot tell yet"):
        wire.get(UNKNOWN)
    time.sleep(6)
    with refused("SESSION_NOT_FOUND"):
        wire.get(UNKNOWN)


def test_default_profiles_with_no_engine_leave_no_doubt(serve, tmp_path):
    wire = Wire(serve(env={"DOCKER_HOST": f"unix://{tmp_path}/none"}).address)
    with refused("SESSION_NOT_FOUND"):
        wire.get(UNKNOWN)
