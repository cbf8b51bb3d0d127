import contextlib
from importlib.metadata import entry_points

import pytest

from executor_server.backends.base import Context, SandboxSpec
from executor_server.network_rule import NetworkRule
from executor_server.packages import IndexSettings, PackageStore
from executor_server.progress import no_progress
from tests.clouds import seal
from tests.clouds.stand_ins import stand_in


@pytest.fixture(params=["e2b", "modal"])
def provider(request):
    return request.param


@pytest.fixture
def cloud(provider):
    """The provider's stand-in, empty even if the conformance suite has used it, and left so."""
    if provider in seal.REAL:
        pytest.skip("needs the stand-in, and the SDK is pointed at the real service")
    stand_in(provider).reset()
    yield stand_in(provider)
    stand_in(provider).reset()


@pytest.fixture
async def backend_with(cloud, tmp_path):
    """Make the provider's backend from settings, as a server would."""
    async with contextlib.AsyncExitStack() as stack:

        def build(*, server_id="server-a", profile="main", shared=False, index=None, keys=None, **settings):
            kind = entry_points(group="sandgate.backends")[cloud.name].load()
            store = PackageStore(tmp_path, IndexSettings(**index or {}))
            made = kind(
                kind.settings_type(**(cloud.credentials if keys is None else keys) | settings),
                Context(server_id, profile, shared, tmp_path, store),
            )
            stack.push_async_callback(made.close)
            return made

        yield build


@pytest.fixture
def create():
    """Have a backend create a sandbox. No guest starts until it is connected to."""

    def call(backend, *, network=False, memory_mb=1024, packages=(), orphan=900, lifetime=43_200):
        spec = SandboxSpec(memory_mb, NetworkRule.parse(network), packages, orphan, lifetime)
        return backend.create(spec, no_progress)

    return call
