"""Files move alike on every backend, so these tests use the quickest: a plain process."""

import contextlib

import pytest

from sandgate import Client, Sandbox
from tests.services import ServerProcess

PROCESS = '[profiles.process]\nbackend = "process"\n'


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("files-server"), PROCESS) as process:
        yield process


@pytest.fixture
def client(server):
    with Client(server.address) as made:
        yield made


@pytest.fixture
def start(server):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Sandbox("process", server=server.address, **options))


@pytest.fixture(scope="module")
def kept(server):
    with Sandbox("process", server=server.address) as box:
        yield box


@pytest.fixture
def box(kept):
    """A sandbox that other tests have used, with an empty workspace."""
    kept.run("import os\nfor n in os.listdir(): os.rename(n, f'../{os.urandom(8).hex()}')")
    return kept
