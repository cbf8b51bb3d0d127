"""Environment variables that the caller sets."""

import pytest

from sandgate import Sandbox, ToolSource, errors
from sandgate_conformance.cases import ODD


@pytest.mark.transport
def test_the_code_and_its_children_see_env_exactly(backend, arguments_for):
    env = {"ODD": ODD, "EMPTY": "", "PYTHONPATH": "src", "TZ": "AAA-3"}
    with Sandbox(**arguments_for(backend), env=env) as box:
        box.write_file("src/own.py", "NAME = 'own'")
        result = box.run("import os, own\nos.environ['ODD'], os.environ['EMPTY'], own.NAME")
        assert result.value == (ODD, "", "own")
        if box.info.capabilities.processes:
            child = "import subprocess\nsubprocess.check_output('printf %s \"$ODD\"', shell=True).decode()"
            assert box.run(child).value == ODD
            assert box.run("import time\ntime.localtime(0).tm_hour").value == 3


@pytest.mark.client
def test_a_new_sandbox_gets_env_again_and_before_its_tools(backend, arguments_for):
    tool = ToolSource("import os\nAT_LOAD = os.environ['A']\ndef at_load(): return AT_LOAD", "at_load")
    with Sandbox(**arguments_for(backend), env={"A": "1"}, tools={"at_load": tool}) as box:
        assert box.run("import os; os._exit(1)").error.sandbox_replaced
        assert box.run("at_load()").value == "1"


@pytest.mark.client
@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"A=secret": "b"}, "'A' cannot be set"),
        ({"": "secret"}, "empty"),
        ({"A": "secret\0"}, "NUL"),
        ({"A": "secret" * 30_000}, "128 KiB"),
        ({"A": "secret\ud800"}, "valid Unicode"),
        ({"A": 1}, "must be a str"),
        (["A=secret"], "must be a dict"),
    ],
)
def test_a_wrong_env_is_refused_without_showing_a_value(shared, backend, arguments_for, env, words):
    with pytest.raises(errors.InvalidRequestError, match=words) as caught:
        Sandbox(backend, server=arguments_for(backend).get("server"), session_id=shared.session_id, env=env)
    assert "secret" not in str(caught.value)
