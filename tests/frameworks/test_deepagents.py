"""LangChain's own tests of a sandbox, and agents with a scripted model."""

import asyncio
import gc
import threading

import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_tests.integration_tests import SandboxIntegrationTests
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from sandgate import errors
from sandgate.adapters.deepagents import PythonMiddleware, SandgateSandbox, middleware
from tests.services import eventually

RELATIVE = "The suite expects relative paths from glob, and deepagents now gives absolute ones."
KNOWN_FAILURES = {
    "test_write_existing_file_fails": "The suite expects a refusal, and deepagents now overwrites.",
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_with_directories": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
}
GO = {"messages": "Go."}
THREAD = {"configurable": {"thread_id": "1"}}
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


@pytest.fixture(scope="module")
def shared(server):
    with SandgateSandbox(server=server) as made:
        yield made


class TestLangChainsSuite(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, shared):
        return shared

    @pytest.fixture(autouse=True)
    def known_failure(self, request):
        if reason := KNOWN_FAILURES.get(request.node.name):
            request.node.add_marker(pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError))


class Scripted(BaseChatModel):
    """Takes the steps in turn. Each is code for `python`, a tool's name and arguments, or an error."""

    steps: list
    prompts: list = []

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        self.prompts.append(messages[0].text)
        done, reply = sum(each.type == "tool" for each in messages), AIMessage("done")
        if done < len(self.steps):
            step = self.steps[done]
            if isinstance(step, type):
                raise step
            name, arguments = ("python", {"code": step}) if isinstance(step, str) else step
            reply = AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": str(done)}])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def results(state):
    return [each.text for each in state["messages"] if each.type == "tool"]


def test_the_documented_program_runs_on_the_embedded_server(first_program, capsys):
    model = Scripted(
        steps=[
            "open('sum.txt', 'w').write(str(2 * price('tea') + price('cake')))",
            ("execute", {"command": "mv sum.txt bill.txt"}),
            ("edit_file", {"file_path": "/workspace/bill.txt", "old_string": ".0", "new_string": " euros"}),
        ]
    )
    exec(first_program("deepagents").replace('"openai:gpt-6.1-sol"', "model"), {"model": model})
    assert capsys.readouterr().out == "9 euros\n"


def test_streams_keep_their_order_and_failures_are_results(shared):
    assert shared.execute("echo 1; echo 2 >&2; echo 3", timeout=0).output == "1\n2\n3\n"
    assert "yntax error" in shared.execute("if then").output
    late = shared.execute("sleep 600", timeout=1)
    assert late.exit_code == 137 and "time limit" in late.output


def test_an_edit_can_be_longer_than_one_argument(shared):
    shared.write("/workspace/long.txt", "old")
    assert shared.edit("/workspace/long.txt", "old", "я" * 24_000).error is None
    assert shared.download_files(["/workspace/long.txt"])[0].content.decode() == "я" * 24_000


@pytest.mark.parametrize("awaited", [False, True])
def test_a_long_result_is_set_aside_where_the_model_can_read_it(shared, awaited):
    steps = [
        ("execute", {"command": "seq 30000"}),
        ("read_file", {"file_path": "/large_tool_results/0", "offset": 12344, "limit": 1}),
        ("grep", {"pattern": "23456", "path": "/large_tool_results", "output_mode": "content"}),
    ]
    agent = create_deep_agent(Scripted(steps=steps), backend=shared)
    preview, line, found = results(asyncio.run(agent.ainvoke(GO)) if awaited else agent.invoke(GO))
    assert len(preview) < 5000 and "/large_tool_results/0" in preview
    assert "12345" in line and "23456" in found
    assert shared.delete("/large_tool_results/0").error is None


def test_old_messages_can_be_set_aside_and_added_to(shared):
    path = "/conversation_history/1.md"
    assert shared.write(path, "one").error is shared.edit(path, "one", "one two").error is None
    assert shared.download_files([path])[0].content == b"one two"


def test_tools_can_be_given_by_name_as_sandbox_takes_them(shared):
    python = PythonMiddleware(shared, tools={"answer": lambda: 42})
    assert results(create_agent(Scripted(steps=["answer()"]), middleware=[python]).invoke(GO)) == ["42"]


def test_one_bad_file_does_not_stop_the_others(shared):
    paths = ["/usr/new", "/workspace", "/workspace/a\0", "/workspace/good", "/workspace/good/below"]
    assert [each.error for each in shared.upload_files([(path, b"x") for path in paths])] == [
        "permission_denied",
        "is_directory",
        "invalid_path",
        None,
        "invalid_path",
    ]


async def test_cancelling_kills_the_command(shared):
    running = asyncio.create_task(shared.aexecute("echo $$ > pid; exec sleep 600", timeout=600))
    await asyncio.to_thread(eventually, lambda: shared.execute("test -s pid").exit_code == 0)
    running.cancel()
    await asyncio.to_thread(eventually, lambda: shared.execute("kill -0 $(cat pid)").exit_code)


def test_the_model_is_told_of_a_lost_sandbox_and_its_edits_reach_output_dir(server, sessions, tmp_path):
    with SandgateSandbox(server=server, output_dir=tmp_path) as own:
        pid = own.sandbox.run("import os; os.getpid()").value
        lost = own.execute(f"kill -9 {pid}; sleep 600")
        assert lost.exit_code == 125 and "sandbox" in lost.output
        assert own.write("/workspace/note.txt", "hello").error is None
        assert (tmp_path / "note.txt").read_text() == "hello"


def test_a_backend_without_processes_is_refused_but_serves_the_middleware(server, sessions):
    with pytest.raises(errors.UnenforceableError, match="no processes"):
        SandgateSandbox("wasm", server=server)
    model = Scripted(steps=["import sys", "print(sys.platform)"])
    state = create_agent(model, middleware=[PythonMiddleware("wasm", server=server)]).invoke(GO)
    assert results(state)[1] == "emscripten" and not sessions()


@pytest.mark.parametrize("awaited", [False, True])
def test_code_calls_tools_of_each_kind_and_each_run_has_its_own_sandbox(server, sessions, awaited):
    loops, sent = [], []

    @tool
    def rows(count: int, runtime: ToolRuntime[dict]) -> list:
        """Make rows."""
        return [runtime.context["name"]] * count

    @tool
    async def fetch(key: str) -> dict:
        """Fetch a record."""
        loops.append(asyncio.get_running_loop())
        return {"key": key}

    def send(to: str) -> None:
        sent.append(to)

    model = Scripted(
        steps=[
            "assert 'got' not in globals()\nimport asyncio\ngot = await asyncio.gather(rows(2), fetch('k'))",
            "got",
            "rows('many')",
            "send('ann'); send('eve')",
            "[rows(1) for _ in range(4)]",
        ]
    )
    python = PythonMiddleware(
        server=server,
        tools=[rows, fetch, send],
        max_calls=3,
        ask=["send"],
        approve=lambda call: call.arguments["to"] == "ann" or "Only to Ann.",
    )
    agent = create_deep_agent(model, middleware=[python], context_schema=dict)

    async def run():
        state = await agent.ainvoke(GO, context={"name": "x"})
        assert loops[-1] is asyncio.get_running_loop()
        return state

    for _ in range(2):
        state = asyncio.run(run()) if awaited else agent.invoke(GO, context={"name": "x"})
        _, got, invalid, denied, capped = results(state)
        assert got == "[['x', 'x'], {'key': 'k'}]" and not sessions()
        assert "valid integer" in invalid and "Only to Ann." in denied and "may make 3 tool calls" in capped
    assert sent == ["ann", "ann"]
    assert "def rows(count: int)" in python.tools[0].description and "60 s" in model.prompts[0]


def test_variables_last_while_a_run_waits_for_approval(server, sessions, monkeypatch):
    model = Scripted(steps=["n = 21", "n * 2"])
    with PythonMiddleware(server=server) as python:
        stack = [python, HumanInTheLoopMiddleware({"python": True})]
        agent = create_agent(model, middleware=stack, checkpointer=InMemorySaver())
        agent.invoke(GO, THREAD)
        agent.invoke(APPROVE, THREAD)
        gc.collect()
        assert results(agent.invoke(APPROVE, THREAD))[1] == "42" and not sessions()

        late = {"configurable": {"thread_id": "late"}}
        agent.invoke(GO, late)
        agent.invoke(APPROVE, late)
        [waiting] = sessions()
        monkeypatch.setattr(middleware, "_RESUME_SECONDS", 0)
        agent.invoke(GO, {"configurable": {"thread_id": "abandoned"}})
        gc.collect()
        eventually(lambda: waiting.id not in [each.id for each in sessions()])
        assert results(agent.invoke(APPROVE, late))[1].startswith("[This is a new sandbox.")
    assert not sessions()


def test_a_run_that_fails_leaves_no_session(server, sessions):
    agent = create_agent(
        Scripted(steps=["1", ZeroDivisionError]), middleware=[PythonMiddleware(server=server)]
    )
    with pytest.raises(ZeroDivisionError):
        agent.invoke(GO)
    gc.collect()
    eventually(lambda: not sessions())


async def test_a_cancelled_run_leaves_no_session(server, sessions):
    begun = threading.Event()
    python = PythonMiddleware(server=server, timeout=600, on_output=lambda _: begun.set())
    model = Scripted(steps=["print('begun', flush=True); import time; time.sleep(600)"])
    agent = create_agent(model, middleware=[python], checkpointer=InMemorySaver())
    running = asyncio.create_task(agent.ainvoke(GO, THREAD))
    assert await asyncio.to_thread(begun.wait, 60)
    running.cancel()
    await asyncio.to_thread(eventually, lambda: not sessions())


def test_mistakes_in_the_middlewares_options_are_refused_at_once(shared):
    with pytest.raises(errors.ConfigurationError, match="Give packages to the SandgateSandbox"):
        PythonMiddleware(shared, packages=["pandas"])
    with pytest.raises(errors.ConfigurationError, match="'snd', which matches none"):
        PythonMiddleware(tools=[results], ask=["snd"], approve=bool)
