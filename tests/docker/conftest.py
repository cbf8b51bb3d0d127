"""Each test has an image of its own, whose label marks every container and layer made from it."""

import contextlib
import io
import os
import secrets
import tempfile

import pytest

from executor_server.backends.base import Context, SandboxSpec
from executor_server.backends.docker import DockerBackend, DockerSettings
from executor_server.network_rule import NetworkRule
from executor_server.packages import IndexSettings, PackageStore
from sandgate import Client
from tests.backends.docker import IMAGE, connect
from tests.client.relay import Relay
from tests.packages.loopback import Index


class OwnImage:
    def __init__(self, engine):
        self.engine = engine
        self.mark = secrets.token_hex(6)
        self.name = f"sandgate-test:{self.mark}"
        self.filters = {"label": f"test={self.mark}"}
        self.dockerfile = f"FROM {IMAGE}\nLABEL test={self.mark}\n"
        self.extend()

    def extend(self, *lines):
        text = self.dockerfile + "\n".join(lines)
        # A search of the cache fails if another test removes its image meanwhile.
        self.engine.images.build(
            fileobj=io.BytesIO(text.encode()), tag=self.name, rm=True, network_mode="none", nocache=True
        )

    def containers(self, role="sandgate.role"):
        """Leaves out a shared server's lock, which lasts as long as that server."""
        found = self.engine.api.containers(all=True, filters={"label": [self.filters["label"], role]})
        return [one for one in found if one["Labels"]["sandgate.role"] != "lock"]

    def layers(self):
        return self.engine.api.images(filters={"label": [self.filters["label"], "sandgate.layer"]})

    def remove(self):
        from docker.errors import APIError

        for container in self.engine.api.containers(all=True, filters=self.filters):
            with contextlib.suppress(APIError):
                self.engine.api.remove_container(container["Id"], v=True, force=True)
        for image in self.engine.api.images(filters=self.filters):
            with contextlib.suppress(APIError):
                self.engine.api.remove_image(image["Id"], force=True)


@pytest.fixture(scope="session")
def engine():
    with contextlib.closing(connect()) as client:
        yield client


@pytest.fixture
def image(engine):
    own = OwnImage(engine)
    yield own
    own.remove()


@pytest.fixture
def start(engine):
    """Start sessions on the embedded server. Keywords that are not limits are the backend's settings."""
    with Client() as client, contextlib.ExitStack() as stack:

        def session(*, packages=(), memory_mb=None, network=None, progress=False, **settings):
            limits = {"packages": packages, "memory_mb": memory_mb, "network": network}
            return stack.enter_context(
                client.create_session("docker", backend_options=settings, progress=progress, **limits)
            )

        yield session


@pytest.fixture
async def backend_with(image, tmp_path):
    """Make backends on the test's image, each as if in a server of its own."""
    made = []

    def make(*, index=None, **settings):
        store = PackageStore(tmp_path, IndexSettings(index_url=index.url) if index else IndexSettings())
        context = Context(secrets.token_hex(4), "docker", False, tmp_path, store)
        made.append(DockerBackend(DockerSettings(**{"image": image.name, **settings}), context))
        return made[-1]

    yield make
    for backend in made:
        await backend.close()


@pytest.fixture
def spec():
    defaults = {"memory_mb": 256, "packages": (), "orphan_seconds": 300, "lifetime_seconds": 300}
    return lambda **changes: SandboxSpec(**{**defaults, "network": NetworkRule(), **changes})


@pytest.fixture
def index():
    with Index() as site:
        for name in ("alpha", "beta", "gamma"):
            site.add(name, "1.0")
        yield site


@pytest.fixture
def relay(engine):
    # A socket's path must be short.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Relay(os.environ["DOCKER_HOST"], f"{folder}/engine")) as made,
    ):
        yield made
