"""Server processes for tests, and what to do when a service that a test needs is not there."""

import asyncio
import os
import signal
import socket
import urllib.request
from pathlib import Path

import pytest

from sandgate_conformance.checks import eventually as eventually
from sandgate_conformance.server import ServerProcess as ServerProcess

ROOT = Path(__file__).parent.parent


def missing(name, remedy):
    """Skip the test, or fail it if SANDGATE_TEST_REQUIRE names the service, as it does in CI."""
    required = name in os.environ.get("SANDGATE_TEST_REQUIRE", "").replace(",", " ").split()
    (pytest.fail if required else pytest.skip)(f"needs {name}: {remedy}")


async def until(condition):
    """Like `eventually`, but the event loop goes on meanwhile."""
    async with asyncio.timeout(60):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def restart(server, how):
    server.stop(how)
    server.start()


def reload(server, config=None, logged="was reloaded"):
    """Have the server read its configuration again, and wait for a new line that has `logged`."""
    before = server.log.count(logged)
    if config is not None:
        server.config.write_text(config)
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.log.count(logged) > before)


def scrape(address):
    """A server's metrics, past any proxy that the environment names."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=60) as response:
        return response.read().decode()
