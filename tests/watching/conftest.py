import json

import pytest

from executor_api.v1 import watch_pb2
from executor_server.auth.tokens import TokenFile
from tests.server.wire import PROCESS, Wire, refused
from tests.services import ServerProcess, eventually, free_port


class Watcher(Wire):
    def watch(self, session=None, **fields):
        request = watch_pb2.WatchEventsRequest(session_id=session.id if session else "", **fields)
        return self.call("WatchEvents", request)

    def events(self, session=None, **fields):
        return [event for response in self.watch(session, **fields) for event in response.events]

    def status(self, **fields):
        return self.call("GetStatus", watch_pb2.GetStatusRequest(**fields))


class Hosted(ServerProcess):
    """A shared server with two tenants and an admin, each with a client."""

    def __init__(self, folder, telemetry=""):
        self.metrics = f"127.0.0.1:{free_port()}"
        self.tokens = TokenFile(folder / "tokens")
        made = {name: self.tokens.add(name, admin=name == "ops", note="") for name in ("red", "blue", "ops")}
        config = f"""
            tokens_file = "tokens"
            caps.sessions = 40
            tenants.red.caps = {{ sessions = 30, memory_mb = 65536 }}
            tenants.blue.packages = []
            [telemetry]
            metrics_address = "{self.metrics}"
            {telemetry}
            {PROCESS}
            private_addresses = ["127.0.0.1"]
        """
        super().__init__(folder, config)
        self.token_ids = {name: token.id for name, (token, _) in made.items()}
        self.secrets = {name: secret for name, (_, secret) in made.items()}
        self.red, self.blue, self.ops = (Watcher(self.address, secret) for secret in self.secrets.values())

    def audit(self, **wanted):
        if self.process.poll() is None:
            # Lines are written in order, so this one shows that all earlier ones are there.
            count = self.log.count("PROFILE_NOT_FOUND")
            with refused("PROFILE_NOT_FOUND"):
                self.blue.create(profile="missing")
            eventually(lambda: self.log.count("PROFILE_NOT_FOUND") > count)
        lines = map(json.loads, self.log.rpartition("\n")[0].splitlines())
        return [line for line in lines if "event" in line and wanted.items() <= line.items()]


@pytest.fixture(scope="session")
def hosted(tmp_path_factory):
    with Hosted(tmp_path_factory.mktemp("hosted"), "watch_content = true") as running:
        yield running
    assert '"level": "error"' not in running.log


@pytest.fixture
def session(hosted):
    session = hosted.red.create()
    yield session
    if session.id in hosted.red.ids():
        hosted.red.delete(session)


def kinds(events):
    return [event.WhichOneof("kind") for event in events]
