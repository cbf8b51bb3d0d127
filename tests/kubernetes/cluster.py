"""The test cluster as its administrator sees it, and a load balancer for replicas."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import threading

from tests.backends.kubernetes import KUBECONFIG
from tests.services import ROOT

DEPLOY = ROOT / "deploy" / "kubernetes"
SANDBOXES = "sandgate-sandboxes"


def kubectl(*arguments, stdin=None, check=True):
    command = [os.environ["KUBECTL"], "--kubeconfig", KUBECONFIG, *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout


def pods(selector, namespace=SANDBOXES):
    """The pods that are not being deleted."""
    listed = json.loads(
        kubectl("get", "--raw", f"/api/v1/namespaces/{namespace}/pods?labelSelector={selector}")
    )
    return [pod for pod in listed["items"] if "deletionTimestamp" not in pod["metadata"]]


def pod_of(session):
    [pod] = pods(f"sandgate.session={session.id}")
    return pod


def name_of(pod):
    return pod["metadata"]["name"]


def holder_of(session):
    notes = pod_of(session)["metadata"]["annotations"]
    return notes.get("sandgate.holder"), int(notes["sandgate.term"])


def new_id():
    return f"test-{secrets.token_hex(4)}"


def credentials_for_account(path):
    """Write a kubeconfig with no more rights than deploy/kubernetes gives the server."""
    kubectl("apply", "-f", DEPLOY / "server" / "namespace.yaml")
    config = json.loads(kubectl("config", "view", "--raw", "-o", "json"))
    token = kubectl("create", "token", "sandgate", "--namespace", "sandgate", "--duration", "24h")
    config["users"][0]["user"] = {"token": token.strip()}
    path.write_text(json.dumps(config))
    return path


class Balancer:
    """Passes each connection to the first of the addresses that accepts it, as a Service would."""

    def __init__(self, *addresses):
        self.addresses = list(addresses)
        self._clients = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cut(self):
        """Break every connection."""
        while self._clients:
            with contextlib.suppress(OSError):
                self._clients.pop().shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        self._clients.append(client)
        with client:
            for address in self.addresses:
                host, port = address.rsplit(":", 1)
                with contextlib.suppress(OSError), socket.create_connection((host, int(port))) as server:
                    threading.Thread(target=_copy, args=(server, client), daemon=True).start()
                    _copy(client, server)
                    return


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
