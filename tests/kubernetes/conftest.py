import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.backends.kubernetes import require_cluster
from tests.kubernetes.cluster import DEPLOY, SANDBOXES, credentials_for_account, kubectl, new_id
from tests.server.wire import Wire
from tests.services import ServerProcess


@pytest.fixture(scope="session")
def account(tmp_path_factory):
    """The kubeconfig of every server here: exactly the RBAC of deploy/kubernetes."""
    require_cluster()
    return credentials_for_account(tmp_path_factory.mktemp("account") / "kubeconfig")


@pytest.fixture(scope="module")
def start(account, tmp_path_factory):
    """Start replicas of one server. Each has a `wire`, and must log no fault of its own."""
    started = []

    def start(config, count=1, server_id=None):
        server_id = server_id or new_id()

        def one(folder):
            text = f'server_id = "{server_id}"\n{config}'
            server = ServerProcess(folder, text, env={"KUBECONFIG": str(account)})
            server.id, server.wire = server_id, Wire(server.address)
            started.append(server)
            return server

        with ThreadPoolExecutor() as threads:
            return list(threads.map(one, [tmp_path_factory.mktemp("server") for _ in range(count)]))

    yield start
    with ThreadPoolExecutor() as threads:
        list(threads.map(ServerProcess.stop, started))
    if started:
        ids = ",".join({server.id for server in started})
        kubectl("delete", "pods", "--all-namespaces", "--wait=false", "-l", f"sandgate.server in ({ids})")
    for server in started:
        server.wire.channel.close()
        assert '"level": "error"' not in server.log


@pytest.fixture(scope="module")
def namespace(account):
    """Make namespaces from deploy/kubernetes/sandboxes. They enforce no policy unless `firewall`."""
    shipped = kubectl("kustomize", DEPLOY / "sandboxes").split("\n---\n")
    with contextlib.ExitStack() as stack:

        def make(*, firewall=False, without=(), quota=None):
            name = new_id()
            kept = [one for one in shipped if not any(f"  name: {left}\n" in one for left in without)]
            text = "\n---\n".join(kept).replace(SANDBOXES, name)
            if quota is not None:
                text = text.replace('pods: "500"', f"pods: {json.dumps(str(quota))}")
            kubectl("apply", "-f", "-", stdin=text)
            stack.callback(kubectl, "delete", "namespace", name, "--wait=false")
            if firewall:
                kubectl("label", "namespace", name, "sandgate.test-firewall=on")
            kubectl(
                "wait", "-n", name, "quota/sandgate", "--for=jsonpath={.status.used.pods}", "--timeout=100s"
            )
            return name

        yield make
