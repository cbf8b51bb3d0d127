"""Client and Session, against a real server."""

import gc
import io
import pickle
import subprocess
import sys
import threading
import time

import pytest
from smolagents.utils import AgentError

from executor_api.status import Reason
from sandgate import Client, SandboxExecutor, StepFailedError, Stop, ToolSource, errors
from sandgate.transport import statuses
from tests.client.conftest import PROCESS
from tests.services import eventually


def ids(client):
    return [info.id for info in client.list_sessions(page_size=1)]


def test_sessions_are_listed_described_and_deleted(client):
    assert "process" in [profile.name for profile in client.list_profiles()]
    with client.create_session("process", labels={"team": "a"}, timeout=5) as first:
        second = client.create_session("PROCESS")
        assert ids(client)[-2:] == [first.id, second.id]
        info = client.get_session(first.id)
        assert (dict(info.labels), info.limits.timeout_seconds) == ({"team": "a"}, 5)
        first.renew()
        assert first.info.expire_time.ToNanoseconds() > info.expire_time.ToNanoseconds()
        client.delete_session(second.id)
        with pytest.raises(errors.SessionNotFoundError):
            second.run("1")
        second.close()
    assert first.id not in ids(client)
    with pytest.raises(errors.ClosedError):
        first.run("1")


def test_failed_code_is_a_result(session):
    result = session.run("print('a')\n1 / 0")
    assert (result.logs, result.error.kind, result.error.type) == ("a\n", "exception", "ZeroDivisionError")
    assert session.run("while True: pass", timeout=0.2).error.kind == "timeout"


def test_stderr_can_be_told_apart(session):
    out, err = [], []
    session.run(
        "import sys\nprint('a')\nprint('b', file=sys.stderr)", on_output=out.append, on_stderr=err.append
    )
    assert ("".join(out), "".join(err)) == ("a\n", "b\n")


def test_unary_and_streamed_steps_mix(session):
    session.send_tools({"inc": ToolSource("def inc(n):\n    return n + 1", "inc")})
    assert session.run("x = inc(1)").value == 2
    result = session.run_unary("print('p')\nfinal_answer((inc(x),))")
    assert (result.value, result.logs, result.is_final_answer) == ((3,), "p\n", True)
    assert session.run("x").value == 2


def test_files_are_listed_across_pages_streamed_and_deleted(session):
    session.run("import os\nos.mkdir('d')\nfor n in range(1005): open(f'd/{n:04}', 'w').write('abc')")
    assert [entry.path for entry in session.list_files("d")] == [f"{n:04}" for n in range(1005)]
    assert len(session.list_files(recursive=True, limit=7)) == 7
    sink = io.BytesIO()
    assert (session.read_file_into("d/0000", sink), sink.getvalue()) == (3, b"abc")
    with pytest.raises(errors.LimitExceededError):
        session.read_file_into("d/0000", sink, max_bytes=2)
    session.delete_file("d")
    with pytest.raises(FileNotFoundError):
        session.list_files("d")


def test_a_replaced_sandbox_is_a_new_generation(session):
    assert session.run("import os\nos._exit(1)").error.sandbox_replaced
    assert (session.generation, session.run("1").value) == (2, 1)


def test_a_stop_that_is_pulled_early_keeps_the_step_from_running(session):
    stop = Stop()
    stop.pull()
    assert session.run("ran = 1", stop=stop).error.kind == "interrupted"
    assert session.run("'ran' in dir()").value is False
    assert session.interrupt() is False


@pytest.mark.parametrize("news", ["in time", "late"])
def test_two_clients_share_a_session_and_do_not_fight(server, session, news, monkeypatch):
    if news == "late":  # Each step is sent before its client hears that the stream was fenced.
        monkeypatch.setattr("sandgate.transport.connection.Rpc.ended", False)
    session.run("x = 1")
    with Client(server.address, retry_seconds=0) as other_client, other_client.attach(session.id) as other:
        assert other.run("x += 1").value == 2
        assert session.run("x += 1").value == 3

        started, results = threading.Event(), []
        code = "print('go')\nwhile True: pass"
        thread = threading.Thread(
            target=lambda: results.append(other.run(code, on_output=lambda _: started.set()))
        )
        thread.start()
        assert started.wait(60)
        with pytest.raises(errors.SessionBusyError):
            session.run("x += 100")
        assert session.interrupt() is True
        thread.join()
        assert results[0].error.kind == "interrupted"
    assert session.run("x").value == 3


@pytest.mark.slow
def test_an_executor_attaches_by_id_from_another_process(server, client):
    program = (
        "import sys, sandgate\n"
        "executor = sandgate.SandboxExecutor('process', server=sys.argv[1], timeout=9)\n"
        "executor('x = 41')\nprint(executor.detach())"
    )
    session_id = subprocess.check_output([sys.executable, "-c", program, server.address], text=True).strip()
    with SandboxExecutor(server=server.address, session_id=session_id) as executor:
        assert executor("x + 1").output == 42
        assert "9 seconds" in executor.instructions
    client.delete_session(session_id)


def test_a_collected_executor_frees_its_session_even_from_a_cycle(server, client):
    executor = SandboxExecutor("process", server=server.address)
    executor.send_tools({"own": lambda held=executor: 1})
    executor("own()")
    session_id = executor.session_id
    del executor
    eventually(lambda: gc.collect() >= 0 and session_id not in ids(client))


def test_closed_executors_leave_no_threads(server):
    before = set(threading.enumerate())
    for _ in range(3):
        with SandboxExecutor("process", server=server.address) as executor:
            executor("1")
    eventually(lambda: {t.name for t in set(threading.enumerate()) - before} <= {"sandgate-release"})


@pytest.mark.slow
def test_a_held_session_outlives_its_lease_and_a_detached_one_does_not(serve):
    with Client(serve(PROCESS + "[lifetimes]\nlease_seconds = 3").address) as client:
        held = client.create_session("process")
        time.sleep(1)
        dropped = client.create_session("process")
        dropped.detach()
        eventually(lambda: dropped.id not in ids(client))
        assert held.run("1").value == 1


def test_a_sandbox_lost_between_steps_is_reported_before_code_runs_on_the_new_one(server, client):
    with SandboxExecutor("process", server=server.address) as executor:
        executor.send_variables({"given": 1})
        executor("made = 1")
        client.attach(executor.session_id).run_unary("import os\nos._exit(1)")
        with pytest.raises(StepFailedError, match=r"did not run.*replaced.*given"):
            executor("given = 2")
        assert executor("given").output == 1

        # Found by another call, the loss heads the next step's logs.
        client.attach(executor.session_id).run_unary("import os\nos._exit(1)")
        executor.send_variables({"more": 2})
        result = executor("given + more")
        assert result.output == 3 and "replaced" in result.logs
        assert executor("1").logs == ""


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"backend": "nothing"}, errors.ProfileNotFoundError, "process"),
        ({"timeout": 0}, errors.InvalidRequestError, "timeout"),
        ({"timeout": float("nan")}, errors.InvalidRequestError, "timeout"),
        ({"memory_mb": "1G"}, errors.InvalidRequestError, "memory_mb"),
        ({"retry_seconds": "5"}, errors.ConfigurationError, "retry_seconds"),
        ({"network": 1}, errors.InvalidRequestError, "network"),
        ({"packages": [None]}, errors.InvalidRequestError, "packages"),
        ({"labels": {"n": 1}}, errors.InvalidRequestError, "labels"),
        ({"max_output_chars": 0}, errors.InvalidRequestError, "max_output_chars"),
        ({"on_output": True}, errors.ConfigurationError, "on_output"),
        ({"files": ["no/such/file"]}, errors.ConfigurationError, "no/such/file"),
        ({"files": {"../up": __file__}}, errors.ConfigurationError, "inside the workspace"),
        ({"output_dir": __file__}, errors.ConfigurationError, "output_dir"),
        ({"sandbox_tools": ["a"], "host_tools": ["a"]}, errors.ConfigurationError, "both"),
        ({"backend_options": {"python": "x"}}, errors.ConfigurationError, "embedded"),
        ({"session_id": "none"}, errors.SessionNotFoundError, "none"),
    ],
)
def test_set_up_faults_raise_from_the_constructor(server, client, options, error, words):
    before = set(ids(client))
    with pytest.raises(error, match=words) as caught:
        SandboxExecutor(**{"backend": "process", "server": server.address, **options})
    assert not isinstance(caught.value, AgentError)
    assert type(pickle.loads(pickle.dumps(caught.value))) is error
    assert set(ids(client)) <= before


def test_backend_options_reach_the_embedded_server():
    with SandboxExecutor("process", backend_options={"lacks": ["processes"]}) as executor:
        assert "cannot start threads" in executor.instructions


def test_every_reason_has_an_error():
    assert set(statuses._BY_REASON) == set(Reason)
