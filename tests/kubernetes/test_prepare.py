import pytest

from executor_server import config
from executor_server.app.shared import offline_catalog
from executor_server.backends.base import Context
from executor_server.backends.kubernetes import KubernetesBackend, KubernetesSettings
from executor_server.guest.handle import RELEASED
from executor_server.packages import IndexSettings, PackageStore
from executor_server.progress import no_progress
from tests.kubernetes.cluster import new_id, pods
from tests.packages.loopback import Index


@pytest.mark.long
async def test_a_session_asks_the_index_nothing_after_prepare(account, tmp_path):
    server_id = new_id()
    with Index() as index:
        index.add("app", "1.0")
        settings = IndexSettings(index_url=index.url)
        # Built as a program outside the server would build it.
        context = Context(server_id, "pods", True, tmp_path, PackageStore(tmp_path, settings))
        backend = KubernetesBackend(KubernetesSettings(kubeconfig=account), context)
        try:
            await backend.prepare(["app"], no_progress)
        finally:
            await backend.close()
        assert index.downloads()
        index.requests.clear()

        pods_profile = config.ProfileConfig(
            backend="kubernetes", index=settings, settings={"kubeconfig": account}
        )
        whole = config.Config(server_id=server_id, cache_dir=tmp_path, profiles={"pods": pods_profile})
        profile = offline_catalog(whole).pools["pods"].profile
        try:
            guest = await profile.start(
                profile.spec(256, pods_profile.defaults.network, ["app"]), no_progress
            )
            await guest.end(RELEASED)
        finally:
            await profile.close()
        assert (guest.info.target.installed["app"], index.requests) == ("1.0", [])
    assert pods(f"sandgate.server={server_id}") == []
