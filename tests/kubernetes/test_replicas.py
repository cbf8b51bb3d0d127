"""Two live replicas of one server, and calls that reach either."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from executor_api.v1 import files_pb2, namespace_pb2, session_pb2, step_pb2, watch_pb2
from executor_server.auth.tokens import TokenFile
from tests.kubernetes.cluster import holder_of, name_of, pod_of, pods
from tests.server.wire import Wire, refused
from tests.services import eventually

WAIT = "import time\nprint('on')\ntime.sleep(99)"


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    file = TokenFile(tmp_path_factory.mktemp("tokens") / "tokens")
    names = ("red", "blue", "capped", "root")
    return file.path, {name: file.add(name, admin=name == "root", note="")[1] for name in names}


@pytest.fixture(scope="module")
def replicas(start, tokens):
    profile = 'backend = "kubernetes"\naccept_unenforced_network = true'
    config = f"""
        tokens_file = "{tokens[0]}"
        tenants = {{ red = {{}}, blue = {{}}, root = {{}}, capped.caps.sessions = 2 }}
        [profiles.cold]
        {profile}
        [profiles.warm]
        {profile}
        pool_size = 1
    """
    return start(config, 2)


@pytest.fixture(scope="module")
def wires(replicas, tokens):
    made = {name: [Wire(one.address, token) for one in replicas] for name, token in tokens[1].items()}
    yield made
    for wire in itertools.chain(*made.values()):
        wire.channel.close()


@pytest.fixture(scope="module")
def kept(wires):
    return wires["red"][0].create(labels={"job": "one"})


@pytest.fixture
def session(wires, kept):
    """Held by the first replica."""
    wires["red"][0].run(kept, "1")
    return kept


def renew(wire, session):
    return wire.call("RenewSession", session_pb2.RenewSessionRequest(session_id=session.id)).session


def test_any_replica_serves_any_session(wires, session):
    a, b = wires["red"]
    a.run(session, "count = 0")
    for expected, wire in enumerate((b, a, b, b, a), 1):
        assert wire.value(session, "count += 1\ncount") == expected
    assert (a.get(session).generation, b.get(session).generation) == (1, 1)
    assert a.get(session).last_step == b.get(session).last_step
    # Questions and answers do not pile up on the pod.
    eventually(lambda: len(pod_of(session)["metadata"]["annotations"]) == 4)


def test_any_replica_watches_a_session_and_does_not_move_it(wires, session):
    a, b = wires["red"]
    step, holder = a.run(session, "1").step, holder_of(session)
    responses = b.call("WatchEvents", watch_pb2.WatchEventsRequest(session_id=session.id))
    assert [event for response in responses for event in response.events][-1].step_ended.step == step
    request = session_pb2.GetSessionRequest(session_id=session.id, with_usage=True, without_renewal=True)
    assert b.call("GetSession", request).session.usage.memory_bytes > 1 << 20
    assert holder_of(session) == holder


def test_tools_move_with_the_session(wires, session):
    a, b = wires["red"]
    a.send_tools(session, namespace_pb2.Tool(name="ask"))
    stream = b.attach(session).step("ask()")
    assert stream.reply(stream.until("tool_call"), 5).until("result").text == "5"
    stream.events.cancel()


def test_calls_to_the_other_replica_leave_a_running_step_alone(wires, session):
    a, b = wires["red"]
    a.send_tools(session, namespace_pb2.Tool(name="ask"))
    stream = a.attach(session).step("ask()")
    call, before = stream.until("tool_call"), holder_of(session)
    assert renew(b, session).running
    assert b.get(session).python_version == session.python_version
    assert session.id in b.ids()
    with refused("SESSION_BUSY"):
        b.run(session, "1")
    with refused("SESSION_BUSY"):
        b.call("ListFiles", files_pb2.ListFilesRequest(session_id=session.id))
    assert stream.reply(call, 5).until("result").text == "5"
    assert holder_of(session) == before
    stream.events.cancel()


def test_an_interrupt_reaches_the_holder(wires, session):
    a, b = wires["red"]
    stream = a.attach(session).step(WAIT, stream_output=True)
    stream.until("output")
    assert b.call("Interrupt", step_pb2.InterruptRequest(session_id=session.id)).was_running
    assert stream.until("result").error.kind == step_pb2.STEP_ERROR_KIND_INTERRUPTED
    stream.events.cancel()


def test_a_new_stream_fences_the_old_and_rejoins_its_step(wires, session):
    a, b = wires["red"]
    old = a.attach(session).step(WAIT, stream_output=True)
    number = old.until("output").step
    new = b.attach(session).send(rejoin=step_pb2.Rejoin(step=number))
    with refused("FENCED"):
        old.until("result")
    result = new.send(interrupt=step_pb2.Interrupt(step=number)).until("result")
    assert (result.step, result.error.kind) == (number, step_pb2.STEP_ERROR_KIND_INTERRUPTED)
    new.events.cancel()


def test_a_run_without_a_number_is_not_repeated_when_its_session_moves(wires, session):
    a, b = wires["red"]
    with ThreadPoolExecutor() as threads:
        running = threads.submit(a.run, session, WAIT)
        eventually(lambda: a.get(session).running)
        number = a.get(session).last_step
        new = b.attach(session).send(rejoin=step_pb2.Rejoin(step=number))
        # A status would tell the client to call again.
        assert running.result().error.kind == step_pb2.STEP_ERROR_KIND_OUTCOME_UNKNOWN

    def interrupt(stream):
        try:
            return stream.send(interrupt=step_pb2.Interrupt(step=number)).until("result")
        except grpc.RpcError as error:
            # While the session moves, a replica may ask its client to try again.
            assert error.code() == grpc.StatusCode.UNAVAILABLE, error
        finally:
            stream.events.cancel()

    result = interrupt(new) or eventually(
        lambda: interrupt(b.attach(session).send(rejoin=step_pb2.Rejoin(step=number)))
    )
    assert result.step == number


def test_replicas_that_contend_run_each_step_once(wires, session):
    a, b = wires["red"]
    a.run(session, "seen = []")
    unknown = set()

    def append(wire, numbers):
        for number in numbers:

            def attempt(number=number):
                try:
                    return wire.run(session, f"seen.append({number})")
                except grpc.RpcError as error:
                    assert error.code() in (grpc.StatusCode.ABORTED, grpc.StatusCode.UNAVAILABLE), error

            # On a loaded machine, a holder that is slow to answer can lose the session in mid-step.
            if (result := eventually(attempt)).HasField("error"):
                assert result.error.kind == step_pb2.STEP_ERROR_KIND_OUTCOME_UNKNOWN
                unknown.add(number)

    with ThreadPoolExecutor() as threads:
        list(threads.map(append, (a, b, a, b), (range(n, n + 5) for n in range(0, 20, 5))))
    seen = a.value(session, "seen")
    assert len(seen) == len(set(seen)) and set(seen) | unknown == set(range(20))


def test_only_its_tenant_and_an_administrator_see_a_session(wires, session):
    before = holder_of(session)
    stranger, root = wires["blue"][1], wires["root"][1]
    for call in (
        stranger.get,
        stranger.delete,
        lambda one: stranger.run(one, "1"),
        lambda one: root.run(one, "1"),
    ):
        with refused("SESSION_NOT_FOUND"):
            call(session)
    assert session.id not in stranger.ids()
    assert session.id in root.ids()
    assert root.get(session).labels == {"job": "one"}
    assert holder_of(session) == before


def test_a_replaced_sandbox_is_known_to_all(wires, session):
    a, b = wires["red"]
    assert a.run(session, "import os\nos._exit(1)").error.sandbox_replaced
    assert renew(b, session).generation == 2
    assert b.ids().count(session.id) == 1
    eventually(lambda: "sandgate.ready" in pod_of(session)["metadata"]["annotations"])

    def run_unless_moving():
        """The holder may still be writing to the new pod, and a client is then told to try again."""
        try:
            return b.run(session, "1", generation=1)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
        return None

    with refused("SANDBOX_REPLACED"):
        eventually(run_unless_moving)


def test_a_deletion_through_the_other_replica_ends_a_running_step_for_good(wires, session):
    a, b = wires["red"]
    stream = a.attach(session).step(WAIT, stream_output=True)
    stream.until("output")
    b.delete(session)
    with refused("SESSION_NOT_FOUND", "It was deleted."):
        stream.until("result")
    for wire in (a, b):
        with refused("SESSION_NOT_FOUND"):
            wire.get(session)
        assert session.id not in wire.ids()
    assert pods(f"sandgate.session={session.id}") == []


def create_at_once(wires, profiles):
    def create(wire, profile):
        try:
            return wire.create(profile=profile)
        except grpc.RpcError as error:
            assert "is at its cap of 2 sessions" in error.details()

    with ThreadPoolExecutor(len(profiles)) as threads:
        return list(filter(None, threads.map(create, itertools.cycle(wires), profiles)))


def test_a_tenants_cap_holds_for_creations_that_race(replicas, wires):
    a, b = wires["capped"]
    first, second = create_at_once((a, b), ["cold"] * 6)
    assert len(pods(f"sandgate.server={replicas[0].id},sandgate.tenant=capped")) == 2
    for wire in (a, b):
        with refused("QUOTA_EXCEEDED"):
            wire.create(profile="warm")
    a.delete(first)
    eventually(lambda: b.ids() == a.ids() == [second.id])
    # Two profiles share no order, so a tie may refuse both, but never admits both.
    assert len(create_at_once((a, b), ["cold", "warm"])) <= 1


def test_no_warm_pod_is_claimed_twice(replicas, wires):
    def warm():
        listed = pods(f"sandgate.server={replicas[0].id},sandgate.profile=warm,!sandgate.session")
        return {name_of(pod) for pod in listed if pod["status"]["phase"] == "Running"}

    before = eventually(lambda: len(names := warm()) == 2 and names)
    sessions = create_at_once(wires["blue"], ["warm"] * 4)
    names = {wires["blue"][0].value(one, "import socket\nsocket.gethostname()") for one in sessions}
    assert len(names) == 4
    assert names & before
