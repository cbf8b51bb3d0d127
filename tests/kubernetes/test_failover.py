"""Replicas that are killed, frozen, replaced or cut off."""

import json
import signal
import time
from urllib.parse import urlsplit

import pytest
from smolagents import CodeAgent, tool

from executor_server.backends.kubernetes import manifest
from executor_server.backends.programs import isolated
from sandgate import SandboxExecutor
from sandgate_conformance.scripted import ScriptedModel
from tests.kubernetes.cluster import Balancer, holder_of, kubectl, name_of, pod_of, pods
from tests.kubernetes.test_replicas import renew
from tests.server.wire import refused
from tests.services import eventually

PROFILE = '[profiles.kubernetes]\nbackend = "kubernetes"\naccept_unenforced_network = true\n'


@tool
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number.
    """
    return 2 * number


def test_an_agent_keeps_its_variables_through_a_kill_and_then_a_rolling_update(start):
    first, second, third = start(PROFILE, 3)
    endings = iter([lambda: first.stop(signal.SIGKILL), second.stop, lambda: None])
    model = ScriptedModel("kept = [double(1)]", "kept.append(double(2))", "final_answer([*kept, double(3)])")
    with (
        Balancer(first.address, second.address, third.address) as service,
        SandboxExecutor("kubernetes", server=service.address, retry_seconds=100) as executor,
    ):
        callbacks = [lambda step: next(endings)()]
        agent = CodeAgent([double], model, executor=executor, step_callbacks=callbacks, verbosity_level=-1)
        assert agent.run("Count.") == [2, 4, 6]
        assert [step.error for step in agent.memory.steps[1:]] == [None] * 3
        assert (first.process.returncode, second.process.returncode) == (-signal.SIGKILL, 0)
    assert pods(f"sandgate.server={first.id}") == []


@pytest.mark.long
def test_a_frozen_replica_that_wakes_neither_drives_nor_destroys_what_it_lost(start):
    frozen, other = start(PROFILE, 2)
    session = frozen.wire.create()
    frozen.wire.run(session, "kept = 1")
    name = name_of(pod_of(session))
    frozen.process.send_signal(signal.SIGSTOP)
    try:
        assert other.wire.value(session, "kept += 1\nkept") == 2
        taken = holder_of(session)
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: '"moved"' in frozen.log)

    # Even a connection that was on its way is turned back, by the pod itself.
    relay = isolated("python3", "pod/relay", manifest.RUN, taken[1] - 1, 0)
    with pytest.raises(AssertionError, match="another replica has the sandbox"):
        kubectl("exec", name, "--", *relay)

    assert frozen.stop() == 0
    assert other.wire.value(session, "kept") == 2
    assert (name_of(pod_of(session)), holder_of(session)) == (name, taken)


def test_a_session_outlasts_an_outage_of_the_api_server(start, account, tmp_path):
    config = json.loads(account.read_text())
    cluster = config["clusters"][0]["cluster"]
    real = urlsplit(cluster["server"])
    with Balancer(real.netloc) as route:
        cluster |= {"server": f"https://{route.address}", "tls-server-name": real.hostname}
        (tmp_path / "config").write_text(json.dumps(config))
        [server] = start(f'{PROFILE}settings.kubeconfig = "{tmp_path / "config"}"')
        session = server.wire.create()
        server.wire.run(session, "kept = 1")
        route.addresses = []
        route.cut()
        with refused("BACKEND_UNAVAILABLE", "cannot be reached"):
            server.wire.create()
        route.addresses = [real.netloc]
        assert server.wire.value(session, "kept") == 1
        assert server.wire.ids() == [session.id]
        server.stop()


def test_leases_and_reaping_hold_across_replicas(start):
    first, second = start(f"lifetimes.lease_seconds = 10\n{PROFILE}pool_size = 1", 2)
    lapsing = first.wire.create()
    kept = first.wire.create()
    holder = holder_of(kept)

    def renewed_while_waiting(condition):
        eventually(lambda: renew(second.wire, kept) and condition(), 120)

    began = time.monotonic()
    renewed_while_waiting(lambda: lapsing.id not in second.wire.ids() and time.monotonic() > began + 11)
    assert holder_of(kept) == holder
    with refused("SESSION_NOT_FOUND"):
        second.wire.get(lapsing)

    # With no call to prompt it, the survivor takes up the session and reaps it, and the warm pod too.
    first.stop(signal.SIGKILL)

    def holders():
        return {
            pod["metadata"]["annotations"]["sandgate.holder"] for pod in pods(f"sandgate.server={first.id}")
        }

    eventually(lambda: holder[0] not in holders(), 120)
    eventually(lambda: not pods(f"sandgate.session={kept.id}"))
    assert '"restored"' in second.log
