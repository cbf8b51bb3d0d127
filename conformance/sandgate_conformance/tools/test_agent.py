"""SandboxExecutor under real smolagents agents, and over a session's life."""

import concurrent.futures
import os
import threading

import pytest
from smolagents import CodeAgent, LocalPythonExecutor, PythonInterpreterTool, ToolCallingAgent
from smolagents.utils import AgentError

from sandgate import Client, SandboxExecutor, errors

STUBBORN = (
    "import time\nwhile True:\n    try:\n        time.sleep(9)\n    except BaseException:\n        pass"
)
# Run on the host, it would leave its mark in this process.
MARK = "import os\nos.environ['SANDGATE_MARK'] = 'set'\n"


def member(scripted, name, *snippets, kind=CodeAgent, tools=(), **options):
    if kind is CodeAgent:
        options["additional_authorized_imports"] = ["os"]
    model = scripted(*snippets)
    return kind(list(tools), model, name=name, description="Helps.", verbosity_level=-1, **options)


def exists(backend, arguments_for, session_id):
    arguments = {k: v for k, v in arguments_for(backend).items() if k in ("server", "token")}
    with Client(**arguments) as client:
        return session_id in [session.id for session in client.list_sessions()]


@pytest.mark.transport
def test_an_agent_reads_its_error_mends_it_and_runs_again(agent):
    runner = agent(
        "rows.append(2)\nprint('so far')\nrows[9]", "final_answer(sum(rows))", "final_answer(len(rows))"
    )
    assert runner.run("add", additional_args={"rows": [1]}) == 3
    failed = runner.memory.steps[1]
    assert "so far" in failed.observations and "IndexError" in str(failed.error)
    assert runner.run("count", reset=False) == 2


@pytest.mark.client
def test_managed_agents_at_any_depth_get_sandboxes_and_lose_them(agent, scripted, backend, arguments_for):
    inner = member(scripted, "inner", MARK + "final_answer(n + 1)", MARK + "final_answer('again')")
    idle = member(scripted, "idle")
    call = "final_answer(inner(task='add', additional_args={'n': 41}))"
    middle = member(scripted, "middle", MARK + call, managed_agents=[inner, idle])
    manager = agent("final_answer(middle(task='go'))", managed_agents=[middle])
    assert "42" in manager.run("go")
    ids = {each.python_executor.session_id for each in (manager, middle, inner)}
    assert len(ids) == 3 and all(exists(backend, arguments_for, each) for each in ids)
    assert idle.python_executor.session_id == ""
    manager.cleanup()
    assert not any(exists(backend, arguments_for, each) for each in ids)

    assert "again" in agent("final_answer(inner(task='go'))", managed_agents=[inner]).run("go")
    assert "SANDGATE_MARK" not in os.environ


@pytest.mark.client
def test_code_below_a_tool_calling_agent_is_sandboxed_too(shared, scripted):
    coder = member(scripted, "coder")
    interpreter = PythonInterpreterTool(authorized_imports=["os"])
    caller = member(scripted, "caller", kind=ToolCallingAgent, tools=[interpreter], managed_agents=[coder])
    shared.send_tools({"caller": caller, "python_interpreter": interpreter})
    assert isinstance(coder.python_executor, SandboxExecutor)
    code = MARK + "print('hi')\n6 * 7"
    assert caller.tools["python_interpreter"](code) == "Stdout:\nhi\n\nOutput: 42"
    assert shared(f"python_interpreter({code!r})").output.endswith("42")
    assert "SANDGATE_MARK" not in os.environ


@pytest.mark.client
def test_an_interpreter_that_cannot_be_rerouted_is_refused(shared):
    class Own(PythonInterpreterTool):
        def forward(self, code: str) -> str:
            return str(LocalPythonExecutor([])(code))

    with pytest.raises(errors.ToolRejectedError, match="on the host"):
        shared.send_tools({"python_interpreter": Own()})


@pytest.mark.client
def test_interrupt_reaches_a_managed_agents_step(bare, scripted):
    executor = bare(on_output=lambda text: executor.interrupt())
    helper = member(scripted, "helper", "print('busy')\nwhile True: pass", "final_answer('went on')")
    executor.send_tools({"helper": helper})
    with pytest.raises(AgentError, match=r"(?i)interrupt"):
        executor("helper(task='spin')")
    assert helper.model.remaining == ["final_answer('went on')"]


@pytest.mark.client
def test_a_new_sandbox_gets_tools_variables_and_files_again(bare, tmp_path):
    (tmp_path / "given.txt").write_text("file")
    executor = bare(timeout=2, files=[tmp_path / "given.txt"], sandbox_tools=["inner"])
    executor.send_tools({"outer": lambda: "outer", "inner": lambda: "inner"})
    executor.send_variables({"given": [1]})
    executor("made = 1\ngiven.append(2)")
    session_id = executor.session_id
    with pytest.raises(AgentError, match=r"(?is)variables.*Still there.*given") as caught:
        executor(STUBBORN)
    assert caught.value.sandbox_replaced
    result = executor("outer(), inner(), given, open('given.txt').read(), 'made' in dir()")
    assert (result.output, result.logs) == (("outer", "inner", [1], "file", False), "")
    assert executor.session_id == session_id


@pytest.mark.client
def test_reset_keeps_only_tools_and_files(bare, tmp_path, backend, arguments_for):
    (tmp_path / "given.txt").write_text("file")
    executor = bare(files=[tmp_path / "given.txt"])
    executor.send_tools({"one": lambda: 1})
    executor.send_variables({"given": 1})
    executor("made = open('made.txt', 'w')")
    old = executor.session_id
    executor.reset()
    result = executor(
        "import os\none(), {'made', 'given'} & set(dir()), [n for n in os.listdir() if n[0] != '.']"
    )
    assert (result.output, result.logs) == ((1, set(), ["given.txt"]), "")
    assert not exists(backend, arguments_for, old)
    executor.send_variables({"given": 1})
    assert executor("given").output == 1


@pytest.mark.transport
def test_steps_from_many_threads_queue_and_get_their_own_results(shared):
    shared.send_tools({"thread": threading.get_ident})

    def step(n):
        result = shared(f"print({n})\nthread(), {n}")
        return (result.output, result.logs) == ((threading.get_ident(), n), f"{n}\n")

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(step, range(64)))


@pytest.mark.transport
def test_an_interrupt_stops_only_the_running_step(shared):
    shared.interrupt()
    shared.send_tools({"stop": lambda: threading.Thread(target=shared.interrupt).start()})
    with pytest.raises(AgentError) as caught:
        shared("kept = 1\nstop()\nwhile True: pass")
    assert caught.value.kind == "interrupted"
    assert shared("kept").output == 1


@pytest.mark.client
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, OSError])
def test_an_exception_from_on_output_stops_the_step_and_keeps_the_session(shared, monkeypatch, error):
    def fail(text):
        raise error

    monkeypatch.setattr(shared, "on_output", fail)
    with pytest.raises(error):
        shared("kept = 2\nprint('x')\nwhile True: pass")
    assert shared("kept").output == 2


def test_logs_can_be_longer_than_a_result_holds(shared, monkeypatch):
    monkeypatch.setattr(shared, "max_output_chars", 700_000)
    assert shared("print('x' * 600_000)").logs == "x" * 600_000 + "\n"
    logs = shared("print('a' * 400_000 + 'z' * 400_000, end='')").logs
    assert (logs.count("z"), logs[:350_001], "100,000 characters" in logs) == (
        350_000,
        "a" * 350_000 + "\n",
        True,
    )


@pytest.mark.transport
def test_cleanup_ends_a_running_step_and_the_executor(bare):
    executor = bare(on_output=lambda text: threading.Thread(target=executor.cleanup).start())
    for code in ("print('x')\nwhile True: pass", "1"):
        with pytest.raises(errors.ClosedError) as caught:
            executor(code)
        assert not isinstance(caught.value, AgentError)


@pytest.mark.client
def test_instructions_state_the_real_limits(bare):
    text = bare(timeout=7, packages=["tabulate"], max_output_chars=1234).instructions
    assert all(fact in text for fact in ("7 seconds", "tabulate==", "no network", "1,234 characters"))
