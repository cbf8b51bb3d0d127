"""What a caller adds to a step's errors, and what it gets of the step's output."""

import pytest

from sandgate import CodeAgent, Sandbox, errors
from sandgate_conformance.scripted import ScriptedModel


def test_each_step_brings_its_callers_remedy(session):
    for code in ("import absent", "!pip install absent"):
        assert "; ask Ops." in session.run(code, install_hint="ask Ops").error.message
    assert "`packages=`" in session.run("import absent").error.message
    assert "InstallPackages" in session.run("import absent", install_hint="").error.message


def test_a_code_agent_names_an_argument_that_it_has():
    with CodeAgent([], ScriptedModel(), verbosity_level=-1) as agent:
        message = agent.python_executor.sandbox.run("import absent").error.message
    assert "`additional_authorized_imports=`" in message and "packages=" not in message


def test_a_hint_that_is_not_a_line_is_refused():
    with pytest.raises(errors.ConfigurationError, match="install_hint"):
        Sandbox(install_hint=None, lazy=True)


@pytest.mark.parametrize("limit", [1000, 600_000])
def test_the_stream_keeps_the_redraws_that_the_logs_drop(session, limit):
    pieces = []
    code = "print(*range(4000), sep='\\r')"
    assert session.run(code, on_output=pieces.append, max_output_chars=limit).logs == "3999\n"
    assert "".join(pieces) == "\r".join(map(str, range(4000))) + "\n"
