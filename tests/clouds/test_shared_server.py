"""A shared server in front of a stand-in: credentials, leases and the reaper."""

import signal
import time

import pytest

from sandgate import Client, SandboxExecutor, errors
from tests.clouds.stand_ins.cloud import PAGE_SIZE
from tests.services import eventually

CONFIG = """
server_id = "server-a"
telemetry.log_level = "debug"
lifetimes.orphan_seconds = {orphan}
profiles.main.backend = "{name}"
"""
SEARCH = """
import os, pathlib
paths = [path for path in pathlib.Path.home().parent.rglob("*") if not path.is_symlink()]
files = [path.read_bytes() for path in paths if path.is_file()]
repr([dict(os.environ), open("/proc/self/cmdline").read(), files])
"""


@pytest.fixture
def server_with(cloud, serve):
    return lambda env=cloud.environment, orphan=900: serve(
        CONFIG.format(name=cloud.name, orphan=orphan), env=env
    )


def test_credentials_stay_on_the_server(cloud, server_with):
    server = server_with()
    with SandboxExecutor("main", server=server.address) as executor, Client(server.address) as client:
        inside = executor(SEARCH).output
        told = repr([client.list_profiles(), client.list_sessions(), executor.instructions])
    eventually(lambda: not cloud.running)
    [machine] = cloud.machines.values()
    assert "PATH" in inside and executor.session_id in told and executor.session_id in server.log
    for key in cloud.environment.values():
        assert key not in inside + told + server.log + str(machine.request)


def test_a_wrong_key_reaches_neither_client_nor_log(cloud, server_with):
    wrong = {name: f"{key}-wrong" for name, key in cloud.environment.items()}
    server = server_with(wrong)
    with pytest.raises(errors.BackendNotReadyError, match="rejected") as caught:
        SandboxExecutor("main", server=server.address)
    assert caught.value.metadata["fault"] == "wrong_key"
    server.stop()
    assert not any(key in str(caught.value) + server.log for key in wrong.values())


def test_a_server_reaps_its_forerunners_sandboxes_and_its_own_end_when_it_is_killed(cloud, server_with):
    labels = {"sandgate-server": "server-a", "sandgate-profile": "main"}
    for _ in range(2 * PAGE_SIZE + 1):
        cloud.plant(labels)
    other = cloud.plant(labels | {"sandgate-server": "server-b"})
    server = server_with(orphan=3)
    eventually(lambda: cloud.running == [other])

    with Client(server.address) as client:
        session = client.create_session("main")
        _, machine = cloud.running
        if cloud.name == "e2b":
            first = machine.expires
            eventually(lambda: time.time() > first)
            assert session.run("1").error is None and cloud.running == [other, machine]
        server.stop(signal.SIGKILL)
    if cloud.name == "e2b":
        eventually(lambda: machine.ended == "timeout")
    else:
        # Modal's idle timeout starts once no command runs.
        eventually(lambda: all(process.exited.is_set() for process in machine.processes))
        assert machine.request.definition.idle_timeout_secs
