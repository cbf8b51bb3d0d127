"""Taking over sandboxes that do not answer, and the owner of pods."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from executor_api.v1 import session_pb2
from tests.kubernetes.cluster import kubectl, name_of, pod_of, pods
from tests.kubernetes.test_failover import PROFILE
from tests.server.wire import refused
from tests.services import eventually


@pytest.mark.long
def test_a_silent_sandbox_holds_up_no_call_and_gets_as_long_as_a_step(start):
    first, second = start(PROFILE, 2)
    limits = [session_pb2.Limits(timeout_seconds=seconds) for seconds in (600, 600, 10)]
    with ThreadPoolExecutor() as threads:
        slow, deleted, stuck = sessions = list(threads.map(lambda one: first.wire.create(limits=one), limits))
    pids = {one.id: first.wire.value(one, "import os\nkept = 1\nos.getpid()") for one in sessions}

    def send(session, number):
        code = f"import os; os.kill({pids[session.id]}, {number:d})"
        kubectl("exec", name_of(pod_of(session)), "--", "python3", "-c", code)

    def run(session):
        with refused("SHUTTING_DOWN", "has not answered yet"):
            second.wire.run(session, "kept")

    for session in sessions:
        send(session, signal.SIGSTOP)
    first.stop()
    with ThreadPoolExecutor() as threads:
        list(threads.map(run, sessions))

    second.wire.delete(deleted)
    assert pods(f"sandgate.session={deleted.id}") == []
    with refused("SESSION_NOT_FOUND", "It was deleted."):
        second.wire.get(deleted)

    eventually(lambda: second.wire.get(stuck).generation == 2, 120)
    assert second.wire.get(slow).generation == 1
    send(slow, signal.SIGCONT)
    eventually(lambda: second.wire.get(slow).last_step)
    assert second.wire.value(slow, "kept") == 1


@pytest.mark.long
def test_pods_have_an_owner_and_a_role_that_cannot_read_it_still_works(start, namespace):
    place = namespace()
    [server] = start(f'{PROFILE}settings.namespace = "{place}"')

    def owners():
        session = server.wire.create()
        assert server.wire.value(session, "1 + 1") == 2
        [pod] = pods(f"sandgate.session={session.id}", place)
        return [one["name"] for one in pod["metadata"].get("ownerReferences", ())]

    assert owners() == ["sandgate-owner"]
    role = json.loads(kubectl("get", "role/sandgate", "-n", place, "-o", "json"))
    role["rules"] = [rule for rule in role["rules"] if rule["resources"] != ["configmaps"]]
    kubectl("replace", "-f", "-", stdin=json.dumps(role))
    eventually(lambda: owners() == [])
    server.stop()
