"""The client and the server treat state alike on every backend, so these tests use a plain process."""

import contextlib

import pytest

from sandgate import Client, Sandbox
from tests.services import ServerProcess

CONFIG = """
[profiles.process]
backend = "process"
[profiles.two]
backend = "process"
ceilings.checkpoints = 2
"""


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("checkpoints-server"), CONFIG) as process:
        yield process


@pytest.fixture
def client(server):
    with Client(server.address) as made:
        yield made


@pytest.fixture
def start(server):
    with contextlib.ExitStack() as stack:

        def make(profile="process", **options):
            return stack.enter_context(Sandbox(profile, **{"server": server.address, **options}))

        yield make


def contents_of(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}
