"""The client is the same on every backend, so these tests use the quickest: a plain process."""

import pytest

from sandgate import Client
from tests.services import ServerProcess

PROCESS = '[profiles.process]\nbackend = "process"\n'


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("client-server"), PROCESS) as process:
        yield process


@pytest.fixture
def client(server):
    with Client(server.address) as made:
        yield made


@pytest.fixture
def session(client):
    with client.create_session("process") as made:
        yield made
