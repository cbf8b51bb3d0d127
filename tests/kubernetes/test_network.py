"""The network is closed, or the profile is refused. Only Sandgate's own pods and our own sites are aimed at.

The cluster enforces no NetworkPolicy, but for the stand-in of scripts/cluster/firewall.py.
"""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from executor_api.v1 import session_pb2 as pb
from sandgate import SandboxExecutor
from tests.kubernetes.cluster import kubectl, pods
from tests.server.wire import refused

CONNECT = """
import socket
try:
    socket.create_connection({!r}, timeout=1).close()
    reached = True
except OSError:
    reached = False
reached
"""


@pytest.fixture(scope="module")
def places(namespace):
    with ThreadPoolExecutor() as threads:
        unenforced = threads.submit(namespace)
        no_policy = threads.submit(namespace, firewall=True, without=["sandgate-closed"])
        walled = threads.submit(namespace, firewall=True, without=["sandgate-check"])
    # With everything denied, a closed pod's failure to connect would prove nothing about its own rule.
    policy = {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "deny-all"}}
    kubectl(
        "apply", "-n", walled.result(), "-f", "-", stdin=json.dumps({**policy, "spec": {"podSelector": {}}})
    )
    return {"unenforced": unenforced.result(), "no-policy": no_policy.result(), "walled": walled.result()}


@pytest.fixture(scope="module")
def server(start, places):
    config = '[profiles.closed]\nbackend = "kubernetes"\n'
    for name, place in {**places, "accepted": places["unenforced"]}.items():
        config += f'[profiles.{name}]\nbackend = "kubernetes"\nsettings.namespace = "{place}"\n'
    return start(config + "accept_unenforced_network = true")[0]


@pytest.fixture(scope="module")
def site(account):
    """A listener of ours at this machine's end of the cluster's cable."""
    node = urlsplit(kubectl("config", "view", "-o", "jsonpath={.clusters[0].cluster.server}")).hostname
    with socket.create_server((node.rpartition(".")[0] + ".1", 0)) as listener:
        yield listener.getsockname()


@pytest.fixture(scope="module")
def attempts(server):
    """One session is asked of each profile, all at once, since a check takes seconds."""
    with ThreadPoolExecutor(5) as threads:
        names = ("closed", "unenforced", "no-policy", "walled", "accepted")
        return {name: threads.submit(server.wire.create, profile=name) for name in names}


@pytest.mark.parametrize(
    ("name", "words"),
    [("unenforced", "is not closed"), ("no-policy", "is not closed"), ("walled", "cannot tell")],
)
def test_a_network_that_is_not_shown_to_be_closed_is_refused(server, attempts, places, name, words):
    with refused("UNENFORCEABLE", words) as refusal:
        attempts[name].result()
    assert "accept_unenforced_network" in refusal.message
    assert pods(f"sandgate.server={server.id},sandgate.profile={name}", places[name]) == []


def test_where_the_policy_holds_a_sandbox_reaches_nothing(server, attempts, site):
    session = attempts["closed"].result()
    assert server.wire.value(session, CONNECT.format(site)) is False
    assert pods(f"sandgate.server={server.id},sandgate.role=probe") == []


def test_an_operator_can_accept_an_open_network_and_the_profile_says_so(server, attempts, site):
    session = attempts["accepted"].result()
    assert server.wire.value(session, CONNECT.format(site)) is True
    profiles = server.wire.call("ListProfiles", pb.ListProfilesRequest()).profiles
    assert {profile.name for profile in profiles if "network" in profile.unenforced} == {"accepted"}
    with refused("UNENFORCEABLE"):
        server.wire.create(profile="accepted", limits=pb.Limits(network={"mode": pb.NETWORK_MODE_CLOSED}))


@pytest.mark.long
def test_an_open_network_is_the_pods_own_only_on_an_embedded_server(server, site):
    with SandboxExecutor("kubernetes", network=True) as executor:
        assert executor(CONNECT.format(site)).output is True
    session = server.wire.create(profile="closed", limits=pb.Limits(network={"mode": pb.NETWORK_MODE_OPEN}))
    assert server.wire.value(session, CONNECT.format(site)) is False
