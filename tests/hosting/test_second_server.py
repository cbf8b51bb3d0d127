"""Two servers with one server_id, on one engine."""

import secrets
import signal

import pytest

from tests.server.wire import Wire
from tests.services import ServerProcess, eventually, restart

pytestmark = pytest.mark.docker


def test_a_second_server_with_the_same_id_refuses_to_start(host, tmp_path):
    name = f"twin-{secrets.token_hex(4)}"
    first = host(f'server_id = "{name}"')
    wire = Wire(first.address, first.red["token"])
    session = wire.create()
    wire.run(session, "x = 42")
    # A killed server leaves no lock. The next one takes it, though it starts no sandbox.
    restart(first, signal.SIGKILL)
    wire = Wire(first.address, first.red["token"])
    eventually(lambda: '"how": "restored"' in first.log)

    with pytest.raises(RuntimeError, match=f"sandgate: Another server with the server_id '{name}' is run"):
        ServerProcess(tmp_path / "second", first.config.read_text().partition("tokens_file")[0]).stop()
    assert (wire.value(session, "x"), wire.get(session).generation) == (42, 1)

    assert first.stop() == 0
    eventually(lambda: not first.engine.api.containers(all=True, filters={"name": f"sandgate-lock-{name}"}))
