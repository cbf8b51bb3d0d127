import pytest

from executor_server.auth.tokens import TokenFile
from tests.backends.docker import connect

CONFIG = 'tokens_file = "tokens.json"\n[profiles.docker]\nbackend = "docker"\n'


@pytest.fixture
def host(serve):
    """Start a server with the tenants red and blue, and remove its containers afterwards."""
    engine, servers = connect(), []

    def start(before="", after="", env=None):
        server = serve(f"{before}\n{CONFIG}{after}", env=env)
        tokens = TokenFile(server.folder / "tokens.json")
        server.red, server.blue = (
            {
                "server": server.address,
                "token": tokens.add(name, admin=False, note="")[1],
                "retry_seconds": 120,
            }
            for name in ("red", "blue")
        )
        own = {"label": "sandgate.server=" + server.log.split("Serving as ")[1].split('"')[0]}
        server.engine = engine
        server.containers = lambda: engine.api.containers(all=True, filters=own)
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.stop()
        for container in server.containers():
            if container["State"] != "removing":
                engine.api.remove_container(container["Id"], force=True)
    engine.close()
