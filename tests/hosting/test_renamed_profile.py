"""The containers of a profile that is no longer in the configuration."""

import signal

import pytest

from sandgate import Client
from tests.services import eventually, reload

pytestmark = pytest.mark.docker


def sandboxes(server):
    return [one for one in server.containers() if one["Labels"]["sandgate.role"] == "sandbox"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])
def test_they_serve_on_after_a_reload_and_are_removed_at_a_restart(host, how):
    server = host()
    options = dict(server.red)
    with Client(options.pop("server"), **options) as client:
        session = client.create_session()
        session.run("x = 1")
        reload(server, server.config.read_text().replace("profiles.docker", "profiles.renamed"))
        assert session.run("x").value == 1
        assert [one.id for one in client.list_sessions()] == [session.id] and sandboxes(server)
        server.stop(how)
        server.start()
        eventually(lambda: not sandboxes(server))
