"""sandgate.CodeAgent on every backend."""

import os

import pytest
import smolagents

from sandgate import CodeAgent, SandboxExecutor

pytestmark = pytest.mark.client

SPIN = "kept = 1\nprint('busy')\nwhile True: pass"


@pytest.fixture
def team(backend, arguments_for, scripted):
    """A manager, and a managed agent of smolagents' own class. Whatever is printed interrupts the run."""
    options = dict(arguments_for(backend))
    member = smolagents.CodeAgent([], scripted(), name="member", description="Helps.", verbosity_level=-1)
    with CodeAgent(
        [],
        scripted(),
        managed_agents=[member],
        executor_type=options.pop("backend"),
        executor_kwargs={**options, "on_output": lambda text: manager.interrupt()},
        verbosity_level=-1,
    ) as manager:
        yield manager, member


def test_a_managed_agent_works_in_a_sandbox_of_its_own(team):
    manager, member = team
    assert isinstance(member.python_executor, SandboxExecutor)
    manager.model.remaining = ["own = 1\nfinal_answer(member(task='add', additional_args={'n': 41}))"]
    member.model.remaining = [
        "import os\nos.environ['SANDGATE_MARK'] = 'set'\nfinal_answer([n + 1, 'own' in dir()])"
    ]
    assert manager.run("go").endswith("[42, False]")
    assert "SANDGATE_MARK" not in os.environ


def test_interrupt_stops_the_running_step_of_either_agent(team):
    manager, member = team
    member.model.remaining = [SPIN, "final_answer('went on')"]
    for code in (SPIN, "member(task='spin')"):
        manager.model.remaining = [code, "final_answer(kept)"]
        with pytest.raises(smolagents.AgentError, match="Agent interrupted"):
            manager.run("go")
        assert "interrupt" in str(manager.memory.steps[-1].error).lower()
    assert "interrupt" in str(member.memory.steps[-1].error).lower() and len(member.model.remaining) == 1
    assert manager.run("go on") == 1


def test_the_prompt_has_one_true_rule_on_imports(team):
    manager, _ = team
    rule = next(line for line in manager.system_prompt.splitlines() if "You can use imports" in line)
    assert "the whole standard library" in rule and "'unicodedata'" not in manager.system_prompt
    assert "unicodedata" in manager.authorized_imports
