"""Shared servers that last the whole run, since starting one for each command would be slow."""

import contextlib

import pytest

from sandgate import Client
from sandgate.errors import SessionNotFoundError
from tests.services import ServerProcess


def pytest_generate_tests(metafunc):
    if "profile" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("backend")
        metafunc.parametrize("profile", [name for name in ("wasm", "docker") if name in chosen])


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch, tmp_path):
    """`doctor` asks every backend, and must not find the developer's own cluster."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="session")
def address_of(tmp_path_factory, arguments_for):
    servers = {}
    with contextlib.ExitStack() as stack:

        def address(name):
            if name not in servers:
                arguments_for(name)
                config = f'[profiles.{name}]\nbackend = "{name}"'
                servers[name] = stack.enter_context(ServerProcess(tmp_path_factory.mktemp("cli"), config))
            return servers[name].address

        yield address


def emptied(address):
    """A command that an earlier test killed leaves its session until the lease ends."""
    with Client(address) as client:
        for session in client.list_sessions():
            with contextlib.suppress(SessionNotFoundError):
                client.delete_session(session.id)
    return address


@pytest.fixture
def each(profile, address_of):
    """Options that pick Wasm, and then Docker."""
    return ["--server", emptied(address_of(profile)), "--backend", profile]


@pytest.fixture
def address(address_of):
    return emptied(address_of("wasm"))


@pytest.fixture
def wasm(address):
    return ["--server", address]


@pytest.fixture
def client(address):
    with Client(address) as client:
        yield client
