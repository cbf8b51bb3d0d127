"""`sandgate doctor` says ready only of a profile that has just run code."""

import json
import sys

import pytest

from executor_api.v1.session_pb2 import Profile
from executor_server.backends.base import Context
from executor_server.backends.e2b import E2BBackend
from executor_server.backends.modal import ModalBackend
from executor_server.packages import PackageStore
from sandgate import Client
from sandgate.cli.commands.doctor import _examine
from tests.cli.command import sandgate

CONFIG = f"""
caps.sessions = 1
[profiles.good]
backend = "process"
[profiles.dies]
backend = "process"
settings.command = {json.dumps([sys.executable, "-c", "pass"])}
"""


def test_a_start_is_the_check_and_a_listing_makes_none(serve):
    server = serve(CONFIG)
    with Client(server.address) as client:
        assert [(each.problem, each.start_cost) for each in client.list_profiles(check=True)] == [
            ("", "")
        ] * 2
        assert "session_started" not in server.log

        done = sandgate("doctor", "--json", "--server", server.address)
        good, dies = json.loads(done.out)
        assert good == {
            "name": "good",
            "backend": "process",
            "ready": True,
            "state": "ready",
            "problem": None,
        }
        assert (done.returncode, dies["ready"]) == (0, False) and "did not start" in dies["problem"]
        assert "session_started" in server.log and not client.list_sessions()


@pytest.mark.slow
def test_the_start_counts_against_the_caps(serve):
    server = serve(CONFIG)
    with Client(server.address) as client, client.create_session():
        done = sandgate("doctor", "good", "--json", "--server", server.address)
    assert done.returncode == 1 and "cap of 1 sessions" in json.loads(done.out)[0]["problem"]


@pytest.mark.parametrize("kind", [E2BBackend, ModalBackend])
async def test_a_cloud_is_not_started_unasked(kind, tmp_path):
    backend = kind(kind.settings_type(), Context("test", "paid", False, tmp_path, PackageStore(tmp_path)))
    state, text = _examine(None, Profile(name="paid", start_cost=await backend.start_cost()), False)
    assert state == "unknown" and "money" in text and "`sandgate doctor paid --start`" in text


def test_nothing_is_started_unasked_on_a_server_that_states_no_cost():
    assert _examine(None, Profile(name="old"), False)[0] == "unknown"
