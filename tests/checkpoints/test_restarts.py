"""Checkpoints through a restart of the server."""

import signal

import pytest

from sandgate import Sandbox, errors
from tests.hosting.conftest import host  # noqa: F401 - a fixture
from tests.services import eventually, restart
from tests.steps import value


@pytest.mark.docker
def test_checkpoints_and_their_ceiling_outlive_the_server(host):  # noqa: F811
    server = host(after="ceilings.checkpoints = 1")
    with Sandbox("docker", **server.red) as box:
        value(box, "x = 1")
        checkpoint = box.checkpoint()
        value(box, "x = 2")
        eventually(lambda: any("r1-" in one["Names"][0] for one in server.containers()))
        restart(server, signal.SIGKILL)
        with pytest.raises(errors.LimitExceededError):
            box.checkpoint()
        box.restore(checkpoint)
        assert value(box, "x") == 1
