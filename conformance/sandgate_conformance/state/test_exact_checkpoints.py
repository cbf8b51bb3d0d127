"""After an exact restore, another process runs the code. The backend must still reach it, and see it end."""

import pytest

from sandgate import Sandbox
from sandgate_conformance.checks import first_line, value
from sandgate_conformance.sites import Site

pytestmark = pytest.mark.needs("processes")

DOWNLOAD = """
import sys, urllib.request
response = urllib.request.urlopen(sys.argv[1], timeout=100)
for size in (6, 7):
    print(response.read(size).decode(), end="", flush=True)
"""


@pytest.mark.transport
def test_a_restored_sandbox_keeps_its_commands_and_ends_like_a_new_one(backend, arguments_for):
    with Sandbox(**arguments_for(backend)) as box:
        value(box, "import os\nnumbers = iter(range(5))")
        first = box.checkpoint()
        command = box.spawn("until [ -e go ]; do sleep 0.02; done; echo done")
        value(box, "next(numbers)")
        second = box.checkpoint()
        box.restore(first)
        box.restore(second)
        second.release()
        box.write_file("go", b"")
        command.wait(60)
        assert command.output().stdout == b"done\n"
        assert box.run("while True: pass", timeout=0.1).error.kind == "timeout"
        assert value(box, "next(numbers)") == 1
        error = box.run("os._exit(77)").error
        assert (error.kind, error.sandbox_replaced) == ("sandbox_lost", True)
        assert "77" in error.message or not first.exact


@pytest.mark.needs("isolation", "tunnel", "host_list")
def test_a_download_and_the_network_outlast_a_restore(backend, arguments_for):
    with Site("home") as site, Sandbox(**arguments_for(backend), network=[site.host]) as box:
        fetch = f"import urllib.request\nurllib.request.urlopen({site.url!r}, timeout=100).read()"
        assert value(box, fetch) == b"home"
        checkpoint = box.checkpoint()
        command = box.spawn(["python", "-c", DOWNLOAD, f"{site.url}/stream"])
        first_line(command)
        box.restore(checkpoint)
        assert value(box, fetch) == b"home"
        site.go_on.set()
        command.wait(60)
        assert command.output().stdout == b"first\nsecond\n"
