"""What the error of a step says when its sandbox is lost."""

import pytest

from executor_server.backends.base import Cause, Ending
from executor_server.backends.programs import crashed, out_of_memory
from executor_server.sessions import step_errors
from sandgate import Client


def test_it_names_the_tools_that_ran_and_claims_nothing_that_the_client_did_not_send():
    paid = []
    with Client() as client, client.create_session("process") as session:
        session.send_tools({"pay": paid.append, "look": lambda: None, "unused": lambda: None})
        message = session.run("import os\npay(1), pay(2), look()\nos._exit(1)").error.message
        assert paid == [1, 2] and "already called pay (2 times), look." in message
        assert "can be run again" not in message and "are back" not in message
        assert session.run("pay").error.type == "NameError"


@pytest.mark.parametrize(
    ("calls", "networked", "expected"),
    [
        ({}, False, "can be run again"),
        ({}, True, "over the network stands"),
        ({"pay": 1}, False, "already called pay."),
        (None, False, "may have called tools"),
    ],
)
def test_only_a_step_with_no_effects_can_be_run_again(calls, networked, expected):
    said = step_errors.effects(Ending(Cause.VANISHED, "It was removed."), calls, networked=networked)
    assert expected in said and ("can be run again" in said) == (calls == {} and not networked)


def test_advice_on_memory_comes_once_and_only_for_a_lack_of_it():
    message = step_errors.lost(out_of_memory("container", "64 MB"), None, 64, "").message
    assert message.count("memory_mb") == message.count("smaller pieces") == 1
    assert "memory" not in step_errors.with_advice(crashed("container", 1), 64)
