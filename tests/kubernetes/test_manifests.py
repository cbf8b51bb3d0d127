"""deploy/kubernetes, as the API server and the server read it."""

import base64
import json
from urllib.parse import urlsplit

import pytest
import yaml

from executor_server.app.shared import offline_catalog
from executor_server.backends.kubernetes import credentials
from executor_server.config.file import load_config
from tests.kubernetes.cluster import DEPLOY, SANDBOXES, kubectl, pods

pytestmark = pytest.mark.usefixtures("account")
STRICTLY = ("--dry-run=server", "--validate=strict", "--warnings-as-errors")


@pytest.fixture(scope="module")
def objects(account):
    return {one["kind"]: one for one in yaml.safe_load_all(kubectl("kustomize", DEPLOY))}


def test_the_api_server_accepts_them():
    accepted = kubectl("apply", "-k", DEPLOY, *STRICTLY)
    for kind in (
        "deployment",
        "service/",
        "poddisruptionbudget",
        "networkpolicy",
        "rolebinding",
        "resourcequota",
    ):
        assert kind in accepted


def test_the_servers_own_pod_is_restricted(objects):
    pod = {"apiVersion": "v1", "kind": "Pod", **objects["Deployment"]["spec"]["template"]}
    pod["metadata"] = {"name": "trial", "namespace": "sandgate"}
    assert "created" in kubectl("create", "-f", "-", *STRICTLY, stdin=yaml.safe_dump(pod))
    pod["spec"] = {**pod["spec"], "securityContext": {}}
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        kubectl("create", "-f", "-", *STRICTLY, stdin=yaml.safe_dump(pod))


def test_the_configuration_fits_the_deployment(objects):
    config = load_config(DEPLOY / "server" / "sandgate.toml")
    assert offline_catalog(config).pools["kubernetes"].profile.backend.settings.namespace == SANDBOXES
    template = objects["Deployment"]["spec"]["template"]
    [server] = template["spec"]["containers"]
    port = int(config.listeners[0].address.rpartition(":")[2])
    assert {server[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")} == {port}
    mounted = {mount["mountPath"] for mount in server["volumeMounts"]}
    assert {str(config.cache_dir), str(config.tokens_file.parent)} <= mounted
    assert template["spec"]["terminationGracePeriodSeconds"] > config.lifetimes.shutdown_seconds + 35
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]


@pytest.mark.long
async def test_the_configuration_works_with_what_a_pod_is_given(account, tmp_path, monkeypatch):
    config = json.loads(account.read_text())
    cluster = config["clusters"][0]["cluster"]
    (tmp_path / "ca.crt").write_bytes(base64.b64decode(cluster["certificate-authority-data"]))
    (tmp_path / "token").write_text(config["users"][0]["user"]["token"])
    (tmp_path / "namespace").write_text("sandgate")
    monkeypatch.setattr(credentials, "ACCOUNT", tmp_path)
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", urlsplit(cluster["server"]).hostname)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
    profile = offline_catalog(load_config(DEPLOY / "server" / "sandgate.toml")).pools["kubernetes"].profile
    try:
        await profile.backend.prepare([], lambda *_: None)
        await profile.backend.check()
    finally:
        await profile.close()
    assert pods("sandgate.server=sandgate") == []


@pytest.mark.parametrize(
    ("action", "allowed"),
    [
        (f"create pods -n {SANDBOXES}", "yes"),
        (f"get secrets -n {SANDBOXES}", "no"),
        (f"delete networkpolicies -n {SANDBOXES}", "no"),
        ("create pods --subresource=exec -n sandgate", "no"),
        ("list pods --all-namespaces", "no"),
    ],
)
def test_the_account_has_only_the_sandboxes_pods(account, action, allowed):
    said = kubectl("--kubeconfig", account, "auth", "can-i", *action.split(), check=False)
    assert said.strip() == allowed
