import pytest

from tests.server.wire import PROCESS, Wire
from tests.services import ServerProcess


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A shared server for a whole module. Its log must show no fault of its own."""
    config = f"""
        {PROCESS}
        [profiles.capped]
        backend = "process"
        ceilings = {{ timeout_seconds = 100, memory_mb = 2048, network = ["*.example.com"], tool_calls = 3 }}
        [profiles.brief]
        backend = "process"
        defaults.timeout_seconds = 1
        ceilings.wall_seconds = 2
    """
    with ServerProcess(tmp_path_factory.mktemp("server"), config) as running:
        yield running
    assert '"level": "error"' not in running.log


@pytest.fixture
def wire(server):
    wire = Wire(server.address)
    with wire.channel:
        yield wire


@pytest.fixture
def session(wire):
    session = wire.create()
    yield session
    wire.delete(session)
