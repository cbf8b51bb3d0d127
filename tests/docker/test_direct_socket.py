"""The socket that spares a local engine's containers the attach, and each way back to the attach."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from executor_server.backends.docker import direct
from executor_server.guest.link import Link
from executor_server.progress import no_progress
from sandgate import Client
from tests.docker.steps import failure, profile
from tests.services import eventually
from tests.steps import value

DIAL = f"import socket\nwith socket.socket(socket.AF_UNIX) as mine: mine.connect({direct.TARGET!r})"


@pytest.fixture
def temporary(monkeypatch):
    """The server's temporary folder. pytest's own can be too deep for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        yield Path(folder)


async def route_of(backend, spec):
    """Start a sandbox, talk to its guest, and name the kind of stream."""
    sandbox = await backend.create(spec(), no_progress)
    stream = await sandbox.connect()
    link = Link(stream, None)
    try:
        assert (await link.open({}, resume=False)).flag("threaded")
    finally:
        await link.close()
        await sandbox.destroy()
    return type(stream).__name__


async def test_a_local_engine_needs_no_attach_and_no_file(backend_with, spec, temporary):
    backend = backend_with()
    sandbox = await backend.create(spec(), no_progress)
    assert not os.listdir(temporary)
    await sandbox.destroy()
    assert await route_of(backend, spec) == "DirectStream"
    assert await route_of(backend_with(direct_socket=False), spec) == "AttachStream"


@pytest.mark.parametrize("fault", ["unseen", "unreachable"])
async def test_an_engine_that_cannot_use_the_socket_is_offered_only_one(
    backend_with, spec, image, temporary, monkeypatch, fault
):
    offered = []

    class Faulty(direct.Listener):
        def __init__(self):
            super().__init__()
            offered.append(self)
            if fault == "unseen":
                self.mount["Source"] += "-on-another-machine"
            else:
                os.chmod(self.mount["Source"], 0)

    monkeypatch.setattr(direct, "Listener", Faulty)
    backend = backend_with()
    assert [await route_of(backend, spec) for _ in range(2)] == ["AttachStream"] * 2
    assert len(offered) == 1 and not os.listdir(temporary) and not image.containers()


async def test_a_temporary_folder_too_deep_for_a_socket(backend_with, spec, temporary, monkeypatch):
    deep = temporary / ("x" * 120)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    assert await route_of(backend_with(), spec) == "AttachStream"
    assert not os.listdir(deep)


def test_only_old_files_of_killed_servers_are_swept(temporary):
    old, new = direct.Listener(), direct.Listener()
    os.utime(os.path.dirname(old.mount["Source"]), (0, 0))
    direct.remove_left_files(3600)
    assert [os.path.exists(each.mount["Source"]) for each in (old, new)] == [False, True]
    old.close()
    new.close()


def test_code_cannot_use_the_socket_and_the_session_outlives_it(serve, image):
    server = serve(profile(image))
    with Client(server.address) as client, client.create_session("box") as session:
        assert "Connection refused" in failure(session, DIAL)
        assert "Read-only" in failure(session, f"import os; os.chmod({direct.TARGET!r}, 0o777)")
        cut = """
            import gc
            (own,) = [each._socket for each in gc.get_objects() if type(each).__name__ == "Dialled"]
            own.shutdown(2)
            kept = 42
        """
        assert value(session, cut) == 42
        server.stop(signal.SIGKILL)
        server.start()
        assert value(session, "kept") == 42
    eventually(lambda: not image.containers())


def test_a_death_is_explained_on_the_attach_too(start):
    assert "exited with status 3" in failure(start(direct_socket=False), "import os; os._exit(3)")
