"""`files` and `output_dir` work with a server or a guest that has no folder calls."""

import pytest

from executor_api.v1.service_pb2_grpc import ExecutorServiceStub
from sandgate import errors
from sandgate.cli.mcp.tools import SandboxTools
from tests.files.trees import read, write
from tests.steps import CRASH

FORGET_REQUESTS = """
import sys
files = sys.modules["sandgate_guest.services.files"].Files
del files._write_folder, files._read_folder, files._stat_file, files._make_folder, files._move_file
"""


class OlderChannel:
    """Sends the newer calls to a name that the server does not know."""

    def __init__(self, channel):
        self._channel = channel

    def __getattr__(self, kind):
        def method(name, **options):
            is_newer = name.endswith(("Folder", "StatFile", "MoveFile"))
            return getattr(self._channel, kind)(name + "Unknown" if is_newer else name, **options)

        return method


@pytest.fixture
def older_server(monkeypatch):
    make = ExecutorServiceStub.__init__
    monkeypatch.setattr(
        ExecutorServiceStub, "__init__", lambda stub, channel: make(stub, OlderChannel(channel))
    )


def use_files(box, tmp_path, remedy):
    given, out = write(tmp_path / "r", {"a": "0", "d/b": "0", "d/c": "0", "link": "-> a"}), tmp_path / "out"
    box.add_files([given])
    box.write_file("input", "0")
    assert box.run("for name in 'r/a', 'made':\n    with open(name, 'w') as f: f.write('11')").logs == ""
    assert read(out) == {"r/a": "11", "made": "11"}
    write(given, {"d/b": None, "d/c": "host"})
    assert box.run("import os\nos.listdir('r/d'), open('r/d/c').read()").value == (["c"], "host")
    assert box.read_file("r/link") == b"0" and read(out) == {"r/a": "11", "made": "11"}
    for call in (
        lambda: box.upload(given),
        lambda: box.download("r", given),
        lambda: box.make_folder("new"),
        lambda: box.move_file("made", "new"),
        lambda: box.write_file("made", "", in_place=True),
    ):
        with pytest.raises(errors.UnenforceableError, match=remedy):
            call()
    box.run(CRASH)
    assert (box.read_file("r/a"), box.read_file("made")) == (b"11", b"11")


def test_an_older_server(older_server, start, tmp_path):
    use_files(start(output_dir=tmp_path / "out"), tmp_path, "Upgrade the server")


def test_the_mcp_tool_writes_to_an_older_server(older_server, start):
    box = start()
    SandboxTools(box, allow_install=False).write_file("made", "text")
    assert box.read_file("made") == b"text"


def test_an_older_guest(start, tmp_path):
    box = start(output_dir=tmp_path / "out")
    box.list_files()
    assert box.run(FORGET_REQUESTS).error is None
    use_files(box, tmp_path, "Create a new session")
