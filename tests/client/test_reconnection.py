"""Whatever becomes of the connection, no step and no tool call runs twice."""

import contextlib
import signal
import socket
import threading

import pytest
from smolagents.utils import AgentError

from sandgate import Client, SandboxExecutor, errors
from tests.client.conftest import PROCESS
from tests.client.relay import Relay


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.address)) as made:
        yield made


@pytest.fixture
def session(relay):
    with Client(relay.address, retry_seconds=30) as client, client.create_session("process") as made:
        made.run("runs = 0")
        yield made


@pytest.mark.parametrize("lost", ["step", "call", "reply", "chunk", "result"])
def test_a_message_that_is_lost_with_its_connection(relay, session, lost):
    calls = []

    def tool(argument):
        calls.append(argument)
        return ["<reply>", "." * 3_000_000 + "<chunk>" * 1000] if lost == "chunk" else ["<reply>", ""]

    session.send_tools({"tool": tool})
    relay.cut_at(f"<{lost}>".encode())
    result = session.run(
        "runs += 1  # <step>\nprint('p')\ngot = tool('<' + 'call>')\nruns, len(got), '<' + 'result>'"
    )
    assert (result.value, result.logs) == ((1, 2, "<result>"), "p\n")
    assert (calls, relay.cuts) == (["<call>"], 1)


def test_a_lost_step_does_not_get_the_result_of_another_clients(server, relay, session):
    with Client(server.address) as other, other.attach(session.id) as shared:
        shared.run("'theirs'")
    relay.cut_at(b"<step>")
    assert session.run("runs += 1  # <step>\nruns").value == 1
    assert relay.cuts == 1


def test_cuts_between_steps_and_in_a_tool(relay, session):
    session.send_tools({"cut": relay.cut})
    for n in range(1, 4):
        relay.cut()
        assert session.run("runs += 1\ncut()\nruns").value == n
    assert relay.cuts == 6


def test_the_final_answer_survives_a_cut(relay, session):
    session.send_tools({"final_answer": lambda answer: relay.cut() or [answer]})
    result = session.run("final_answer(1)")
    assert (result.is_final_answer, result.value, relay.cuts) == (True, [1], 1)


def test_transfers_start_again(relay, session):
    data = bytes(3_000_000) + b"<end>" * 1000
    for transfer in (lambda: session.write_file("f", data), lambda: session.send_variables({"v": data})):
        relay.cut_at(b"<end>")
        transfer()
    for fetch in (lambda: session.read_file("f"), lambda: session.get_variable("v")):
        relay.cut_at(b"<end>")
        assert fetch() == data
    assert relay.cuts == 4


def test_an_interrupt_during_an_outage_is_not_lost(relay, session):
    def cut_and_interrupt(text):
        relay.cut()
        session.interrupt()

    assert (
        session.run("print('x', end='')\nwhile True: pass", on_output=cut_and_interrupt).error.kind
        == "interrupted"
    )


def test_a_server_that_stays_away_is_not_the_models_fault(relay, client):
    with SandboxExecutor("process", server=relay.address, retry_seconds=1) as executor:
        executor.send_tools({"vanish": relay.close})
        with pytest.raises(errors.ServerUnavailableError, match=relay.address) as caught:
            executor("vanish()")
        assert not isinstance(caught.value, AgentError)
    client.delete_session(executor.session_id)


def test_an_address_that_never_answered_fails_without_retrying(monkeypatch):
    monkeypatch.setattr(
        "sandgate.transport.waiting.Blocking.sleep", lambda *arguments: pytest.fail("it retried")
    )
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(errors.ServerUnavailableError, match="Check that it is running"):
            SandboxExecutor(server=f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.slow
def test_after_a_restart_that_loses_the_session_reset_makes_another(serve):
    server = serve(PROCESS)
    with SandboxExecutor("process", server=server.address) as executor:
        executor.send_tools({"one": lambda: 1})
        server.stop(signal.SIGKILL)
        restart = threading.Thread(target=server.start)
        restart.start()
        with pytest.raises(errors.SessionNotFoundError):
            executor("one()")
        restart.join()
        executor.reset()
        assert executor("one()").output == 1


def test_retry_info_is_honoured_for_a_bounded_time(serve, monkeypatch):
    pauses = []

    async def make_room(waiting, seconds):
        pauses.append(seconds)
        first.close()

    monkeypatch.setattr("sandgate.transport.waiting.Blocking.sleep", make_room)
    server = serve(PROCESS + "[caps]\nsessions = 1")
    with Client(server.address, retry_seconds=0) as hasty, Client(server.address) as patient:
        first = hasty.create_session("process")
        with pytest.raises(errors.CapacityError) as caught:
            hasty.create_session("process")
        assert pauses == []
        with patient.create_session("process", progress=False):
            assert min(pauses) >= caught.value.retry_after > 0
