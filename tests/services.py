"""Server processes for tests, and what to do when a service that a test needs is not there."""

import os
import socket
from pathlib import Path

import pytest

from sandgate_conformance.checks import eventually as eventually
from sandgate_conformance.server import ServerProcess as ServerProcess

ROOT = Path(__file__).parent.parent


def missing(name, remedy):
    """Skip the test, or fail it if SANDGATE_TEST_REQUIRE names the service, as it does in CI."""
    required = name in os.environ.get("SANDGATE_TEST_REQUIRE", "").replace(",", " ").split()
    (pytest.fail if required else pytest.skip)(f"needs {name}: {remedy}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def restart(server, how):
    server.stop(how)
    server.start()
