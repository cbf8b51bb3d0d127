import pytest

from executor_server.auth.tokens import TokenFile
from tests.server.wire import PROCESS, Wire
from tests.services import ServerProcess, free_port, reload, scrape

CONFIG = f"""
tokens_file = "tokens.json"
{PROCESS}
[tenants.red]
[tenants.blue]
[tenants.capped]
caps.calls = 1
"""


class Hosted(ServerProcess):
    def __init__(self, folder):
        self.tokens = TokenFile(folder / "tokens.json")
        self.tokens.add("red", admin=False, note="")
        self._metrics = f"127.0.0.1:{free_port()}"
        self._telemetry = f'telemetry.metrics_address = "{self._metrics}"\n'
        super().__init__(folder, self._telemetry + CONFIG)

    def metrics(self):
        return scrape(self._metrics)

    def wire(self, tenant, **terms):
        """A client with a token of its own."""
        token, secret = self.tokens.add(tenant, admin=False, note="", **terms)
        wire = Wire(self.address, secret)
        wire.token_id, wire.secret = token.id, secret
        return wire

    def reload(self, text=CONFIG):
        reload(self, self._telemetry + text, logged=" reloaded")  # Or "not reloaded".


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    with Hosted(tmp_path_factory.mktemp("hosted")) as server:
        yield server
    assert "traceback" not in server.log.lower()
