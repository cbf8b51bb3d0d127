"""Both modes: containers on the real engine, and a real gateway on loopback."""

import contextlib

import pytest

from sandgate import Client
from tests.backends.docker import connect
from tests.jupyter.gateway import Gateway


@pytest.fixture(scope="session")
def engine(arguments_for):
    """A client of the engine, which has the backend's image."""
    arguments_for("jupyter")
    with contextlib.closing(connect()) as client:
        yield client


@pytest.fixture(scope="session")
def gateway(tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("gateway")) as running:
        yield running


@pytest.fixture(scope="session")
def client():
    with Client() as embedded:
        yield embedded


@pytest.fixture
def start(client):
    """Start sessions. Keywords that are not limits are the backend's settings."""
    with contextlib.ExitStack() as stack:

        def session(*, packages=(), memory_mb=None, network=None, **settings):
            limits = {"packages": packages, "memory_mb": memory_mb, "network": network}
            return stack.enter_context(client.create_session("jupyter", backend_options=settings, **limits))

        yield session
