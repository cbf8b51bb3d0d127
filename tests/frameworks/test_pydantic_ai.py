"""CodeMode and the workspace under the real Agent with a scripted model, and Pydantic AI's own suite."""

import asyncio
import datetime

import pydantic
import pytest
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    ModelResponse,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    ToolDenied,
    ToolReturn,
    UsageLimits,
    models,
)
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from sandgate import errors
from sandgate.adapters.pydantic_ai import CodeMode, SandgateWorkspace, SandgateWorkspaceBackend


class Script(FunctionModel):
    """Makes these calls in turn, where a string is code to run, and then repeats the last result."""

    def __init__(self, *calls):
        super().__init__(self.reply)
        self.calls, self.results = list(calls), []

    async def reply(self, messages, info):
        self.offered = {tool.name: tool.description for tool in info.function_tools}
        self.results += [part for part in messages[-1].parts if getattr(part, "tool_name", None)]
        if not self.calls:
            return ModelResponse([TextPart(str(self.results[-1].content))])
        call = self.calls.pop(0)
        return ModelResponse(
            [ToolCallPart(*(("run_code", {"code": call}) if isinstance(call, str) else call))]
        )

    @property
    def seen(self):
        return [part.content for part in self.results]


class Order(pydantic.BaseModel):
    item: str
    count: pydantic.PositiveInt
    day: datetime.date = datetime.date(2024, 2, 29)


@pytest.fixture
def code_mode(server, sessions):
    return lambda *args, **options: CodeMode(*args, server=server, **options)


@pytest.fixture
def deleted():
    return []


@pytest.fixture
def delete(deleted):
    def delete(name: str) -> str:
        deleted.append(name)
        return "deleted"

    return delete


def test_the_program_in_the_docs(first_program, monkeypatch, capsys):
    model = Script("2 * price('tea') + price(item='cake')")
    monkeypatch.setattr(models, "infer_model", lambda *args, **kwargs: model)
    with asyncio.Runner():  # `run_sync` would leave a loop of its own open.
        exec(first_program("pydantic_ai"), {})
    assert capsys.readouterr().out == "9.0\n"


@pytest.mark.parametrize("profile", ["native", "wasm"])
async def test_tools_are_typed_functions_whose_arguments_are_validated(code_mode, profile):
    orders = []

    def place(ctx: RunContext[str], order: Order, note: bytes = b"") -> Order:
        """Place an order."""
        orders.append((ctx.deps, order, note))
        return order

    model = Script(
        "placed = place({'item': 'tea', 'count': '2'}, b'\\xff')",
        "place(placed); place({'item': 'tea', 'count': -1})",
        "print('kept'); placed['day']",
    )
    result = await Agent(model, tools=[place], capabilities=[code_mode(profile)]).run("Go.", deps="ann")
    assert list(model.offered) == ["run_code"]
    for described in ("def place(order: ", "Place an order.", "no network access"):
        assert described in model.offered["run_code"]
    assert orders == [("ann", Order(item="tea", count=2), note) for note in (b"\xff", b"")]
    assert model.seen[0] == {}
    assert "greater than 0" in model.seen[1] and "not undone: place (1)" in model.seen[1]
    assert model.seen[2] == {"output": "kept\n", "result": "2024-02-29"}
    [returned] = model.results[0].metadata["tool_returns"].values()
    assert returned.content["count"] == 2
    assert ModelMessagesTypeAdapter.validate_json(result.all_messages_json())


async def test_gathered_calls_overlap_but_a_sequential_tool_runs_alone(code_mode):
    barrier, running, most = asyncio.Barrier(3), [], []

    async def meet() -> int:
        async with asyncio.timeout(60):
            return await barrier.wait()

    async def beside() -> None:
        running.append(1)
        await asyncio.sleep(0.03)
        running.pop()

    async def alone() -> None:
        running.append(1)
        at_first = len(running)
        await asyncio.sleep(0.03)
        most.append(max(at_first, len(running)))
        running.pop()

    model = Script(
        "import asyncio\nsorted(await asyncio.gather(meet(), meet(), meet()))",
        "await asyncio.gather(beside(), alone(), alone(), alone(), beside())",
    )
    tools = [meet, beside, Tool(alone, sequential=True)]
    await Agent(model, tools=tools, capabilities=[code_mode()]).run("Go.")
    assert model.seen == [[0, 1, 2], [None] * 5] and most == [1, 1, 1]


async def test_a_tool_that_needs_approval_pauses_the_run_and_the_next_is_told_of_its_sandbox(
    code_mode, delete, deleted
):
    model = Script("x = 1; delete('a')", "x = 1", ("delete", {"name": "b"}), "'x' in globals()")
    agent = Agent(
        model,
        tools=[Tool(delete, requires_approval=True)],
        capabilities=[code_mode()],
        output_type=[str, DeferredToolRequests],
    )
    paused = await agent.run("Go.")
    assert "NameError" in model.seen[0] and not deleted
    approved = DeferredToolResults(approvals={paused.output.approvals[0].tool_call_id: True})
    await agent.run(message_history=paused.all_messages(), deferred_tool_results=approved)
    assert deleted == ["b"]
    assert "are gone" in model.seen[-1]["output"] and model.seen[-1]["result"] is False


async def test_a_handler_decides_each_call_while_the_code_waits(code_mode, delete, deleted):
    def decide(ctx, requests):
        verdicts = {
            c.tool_call_id: c.args["name"] == "a" or ToolDenied("Not that.") for c in requests.approvals
        }
        return DeferredToolResults(approvals=verdicts)

    model = Script("print(delete('a'))\ntry:\n    delete('b')\nexcept PermissionError as e:\n    print(e)")
    capabilities = [code_mode(tools=["delete"]), HandleDeferredToolCalls(decide)]
    await Agent(model, tools=[Tool(delete, requires_approval=True)], capabilities=capabilities).run("Go.")
    assert deleted == ["a"]
    assert model.seen == [{"output": "deleted\ndelete() did not run. Not that.\n"}]


async def test_another_capabilitys_guard_holds_for_code(code_mode, delete, deleted):
    class Guard(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return toolset.approval_required(lambda ctx, tool, arguments: tool.name == "delete")

    model = Script("delete('a')")
    await Agent(model, tools=[delete], capabilities=[Guard(), code_mode()]).run("Go.")
    assert not deleted and "HandleDeferredToolCalls" in model.seen[0]


async def test_code_can_pass_neither_its_cap_nor_the_runs_limit(code_mode, delete, deleted):
    code = (
        "for n in range(9):\n    try:\n        delete(str(n))\n    except Exception as e:\n        print(e)"
    )
    model = Script(code, code)
    await Agent(model, tools=[delete], capabilities=[code_mode(max_tool_calls=2)]).run("Go.")
    assert deleted == ["0", "1", "0", "1"] and "may make 2" in model.seen[0]["output"]
    deleted.clear()
    agent = Agent(Script(code), tools=[delete], capabilities=[code_mode()])
    with pytest.raises(UsageLimitExceeded):
        await agent.run("Go.", usage_limits=UsageLimits(tool_calls_limit=4))
    assert deleted == ["0", "1", "2"]


async def test_the_functions_follow_the_tools_of_each_step(code_mode, delete):
    async def only_later(ctx, definition):
        return definition if ctx.run_step > 1 else None

    def native() -> int:
        return 7

    model = Script("'delete' in globals()", "delete('a')", ("native", {}))
    tools = [Tool(delete, prepare=only_later), native]
    await Agent(model, tools=tools, capabilities=[code_mode(tools=["delete"])]).run("Go.")
    assert model.seen == [False, "deleted", 7]


async def test_pictures_reach_the_model(code_mode):
    picture = BinaryContent(b"\x89PNG\r\n\x1a\n", media_type="image/png")

    def photo():
        return ToolReturn(picture, content="Taken today.")

    model = Script(
        "photo()\n"
        "class Plot:\n    def _repr_png_(self): return b'\\x89PNG\\r\\n\\x1a\\nplot'\ndisplay(Plot())"
    )
    result = await Agent(model, tools=[photo], capabilities=[code_mode()]).run("Go.")
    assert model.seen[0][1].data.endswith(b"plot")
    told, shown = result.all_messages()[2].parts[-1].content
    assert (told, shown.data) == ("Taken today.", picture.data)


async def test_the_model_goes_on_after_a_restart_a_crash_and_awkward_values(code_mode):
    model = Script(
        "x = 1",
        ("run_code", {"code": "'x' in globals()", "restart": True}),
        "import os; os._exit(1)",
        "'a' * 5000",
        "object",
        "10**5000",
        "print('\\ud800'); ['\\ud800']",
    )
    result = await Agent(model, capabilities=[code_mode(max_output_chars=1000)]).run("Go.")
    assert model.seen[1] is False and "gone" in model.seen[2]
    assert len(model.seen[3]) < 1100 and "5,002 characters" in model.seen[3]
    assert model.seen[4] == "<class 'object'>"
    assert len(model.seen) == 7 and b"ud800" in result.all_messages_json()


async def test_each_run_has_a_sandbox_that_ends_when_it_is_cancelled(code_mode, sessions):
    barrier = asyncio.Barrier(3)

    async def started() -> None:
        await barrier.wait()

    agent = Agent(tools=[started], capabilities=[code_mode()])
    runs = [asyncio.create_task(agent.run("Go.", model=Script("started(); time.sleep(600)"))) for _ in "ab"]
    async with asyncio.timeout(60):
        await barrier.wait()
    assert len(sessions()) == 2
    for run in runs:
        run.cancel()
    await asyncio.wait(runs)
    assert not sessions()


async def test_a_lazy_run_with_no_code_starts_no_sandbox(code_mode, sessions):
    model = FunctionModel(lambda messages, info: ModelResponse([TextPart(str(len(sessions())))]))
    assert (await Agent(model, capabilities=[code_mode(lazy=True)]).run("Go.")).output == "0"


async def test_a_conversation_keeps_its_workspace_until_it_is_destroyed(server, sessions):
    async def shell(ctx: RunContext, line: str) -> str:
        return (await ctx.workspace.run(line, shell=True)).stdout

    def count():
        return Script(("shell", {"line": "printf x >> tally; cat tally"}))

    async with SandgateWorkspace(server=server) as workspaces:
        agent = Agent(tools=[shell], capabilities=[workspaces])
        first = await agent.run("Go.", model=count())
        assert (await agent.run("Go.", model=count(), message_history=first.all_messages())).output == "xx"
        assert (await agent.run("Go.", model=count())).output == "x"
        await workspaces.destroy(first.response.workspace_ref)
        assert len(sessions()) == 1
        with pytest.raises(WorkspaceUnavailableError):
            await agent.run("Go.", model=count(), message_history=first.all_messages())
        assert workspaces.get_workspace(None, ref=WorkspaceRef(provider="other", id="a")) is None
    assert not sessions()


@pytest.fixture
def fresh_backend(server, sessions):
    made = []

    def make(*args, **options):
        made.append(SandgateWorkspaceBackend(*args, server=server, **options))
        return made[-1]

    yield make
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        for backend in made:
            runner.run(backend.sandbox.close())


async def test_a_lost_workspace_is_never_passed_off_as_the_same(fresh_backend):
    backend = fresh_backend()
    await Workspace(backend).write_bytes("kept", b"1")
    await backend.sandbox.run("import os; os._exit(1)")
    for each in (backend, backend, fresh_backend(ref=backend.ref)):
        with pytest.raises(WorkspaceUnavailableError):
            await Workspace(each).exists("kept")


async def test_output_is_whole_or_an_error(fresh_backend):
    with pytest.raises(WorkspaceOutputLimitError):
        await fresh_backend().run(["head", "-c", "11M", "/dev/zero"])


async def test_a_workspace_refuses_wasm(fresh_backend, sessions):
    with pytest.raises(errors.UnenforceableError, match="no processes"):
        await fresh_backend("wasm").working_dir()
    assert not sessions()


class TestWorkspaceBackend(WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def anyio_backend(cls):
        return "asyncio"

    @pytest.fixture(scope="class")
    @classmethod
    def backend(cls, server):
        backend = SandgateWorkspaceBackend(server=server)
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            runner.run(backend.working_dir())
            yield backend
            runner.run(backend.destroy())

    @pytest.fixture
    def fresh_backend(self, fresh_backend):
        return fresh_backend

    @pytest.fixture
    def attach_backend(self, fresh_backend):
        return lambda ref: fresh_backend(ref=ref)

    @pytest.fixture
    def destroy_environment(self, attach_backend):
        return lambda backend: attach_backend(backend.ref).destroy()
