"""Inspect's own checks of a sandbox, and evaluations with its mock model."""

import asyncio
import importlib.metadata

import inspect_ai
import pytest
from inspect_ai import Task
from inspect_ai.approval import ApprovalPolicy, auto_approver
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import ToolError, bash, python, tool
from inspect_ai.util import (
    SandboxEnvironmentSpec,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandbox,
    store,
)
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from sandgate import AsyncSandbox, Sandbox, errors
from sandgate.adapters.inspect_ai import SandgateConfig, SandgateEnvironment, python_session
from sandgate.adapters.inspect_ai.config import resolve

NEED_ROOT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture(scope="module")
def shared_session(server):
    with Sandbox("native", server=server) as box:
        yield box.session_id


@pytest.fixture
async def sandbox_env(request, server, shared_session):
    if request.node.originalname in NEED_ROOT:
        reason = "It adds an account as root, and a sandbox has one user."
        request.node.add_marker(pytest.mark.xfail(reason=reason, strict=True))
    async with AsyncSandbox(server=server, session_id=shared_session) as box:
        yield SandgateEnvironment(box)


@pytest.fixture(autouse=True)
def quiet(monkeypatch, tmp_path):
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def on_server(monkeypatch, server, sessions):
    monkeypatch.setenv("SANDGATE_SERVER", server)


def scripted(*calls, answer=lambda results: "done"):
    """Makes the calls in turn, in each sample."""

    def reply(messages, *_):
        results = [each.text for each in messages if each.role == "tool"]
        if len(results) < len(calls):
            output = ModelOutput.for_tool_call("mockllm", *calls[len(results)])
        else:
            output = ModelOutput.from_content("mockllm", answer(results))
        output.usage = ModelUsage()  # Otherwise Inspect fetches a tokenizer.
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)


def code(text):
    return "python_session", {"code": text}


def evaluate(tools, *calls, samples=None, sandbox="sandgate", **options):
    task = Task(samples or [Sample("Go.")], solver=[use_tools(tools), generate()], sandbox=sandbox)
    [log] = inspect_ai.eval(task, model=scripted(*calls), **options)
    return log


def results(sample):
    assert sample.error is None
    return [
        each.error.message if each.error else each.text for each in sample.messages if each.role == "tool"
    ]


@tool
def double():
    async def execute(number: int) -> int:
        """Double a number.

        Args:
            number: Any but 13.
        """
        if number == 13:
            raise ToolError("unlucky")
        if number == 0:
            raise RuntimeError("the tool is broken")
        store().set("calls", store().get("calls", 0) + 1)
        return 2 * number

    return execute


def test_inspect_finds_the_sandbox_by_its_entry_point():
    assert (
        importlib.metadata.entry_points(group="inspect_ai")["sandgate"].load().python_session
        is python_session
    )


def test_the_documented_program_runs_on_the_embedded_server(first_program, capsys):
    model = scripted(
        ("bash", {"command": "cp data.txt copy.txt"}),
        code("numbers = open('copy.txt').read().split()"),
        code("sum(map(int, numbers))"),
        answer=lambda results: results[-1],
    )
    exec(first_program("inspect-ai").replace('"openai/gpt-6.1-sol"', "model"), {"model": model})
    assert capsys.readouterr().out.strip() == "1.0"


def test_each_sample_has_its_own_files_variables_and_setup(on_server):
    samples = [Sample("Go.", setup=f"#!/bin/sh\necho {name} >> who.txt") for name in ("ann", "bob")]
    log = evaluate(
        [python(), python_session()],
        code("seen = [*globals().get('seen', []), open('who.txt').read().strip()]"),
        code("seen"),
        ("python", {"code": "print(open('who.txt').read().split())"}),
        samples=samples,
    )
    assert [[text.strip() for text in results(each)[1:]] for each in log.samples] == [
        ["['ann']"] * 2,
        ["['bob']"] * 2,
    ]


def test_calls_from_code_are_validated_approved_and_logged(on_server):
    def shout(text: str) -> str:
        return text.upper()

    approval = [ApprovalPolicy(auto_approver("reject"), "bash"), ApprovalPolicy(auto_approver(), "*")]
    [sample] = evaluate(
        [python_session([double(), bash(), shout], max_calls=3)],
        code("import asyncio\nsum(await asyncio.gather(double(1), double(2))), shout('a')"),
        code("double('two')"),
        code("double(13)"),
        code("bash('touch ran')"),
        code("import os; os.path.exists('ran')"),
        code("[shout('a') for _ in range(4)]"),
        approval=approval,
    ).samples
    summed, invalid, unlucky, _, ran, capped = results(sample)
    assert (summed, ran, sample.store["calls"]) == ("(6, 'A')", "False", 2)
    assert "validation error" in invalid and "unlucky" in unlucky and "may make 3 tool calls" in capped
    logged = [each for each in sample.events if each.event == "tool" and each.function != "python_session"]
    assert [each.error and each.error.type for each in logged] == [
        None,
        None,
        "parsing",
        "unknown",
        "approval",
    ]


def test_code_cannot_hide_an_error_that_fails_the_sample(on_server):
    log = evaluate([python_session({"twice": double()})], code("try: twice(0)\nexcept BaseException: pass"))
    assert "the tool is broken" in log.samples[0].error.message


def test_the_model_is_told_of_its_own_mistakes_and_goes_on(on_server):
    [sample] = evaluate(
        [bash(), python_session()],
        ("bash", {"command": "echo \0"}),
        code("import os; os._exit(1)"),
        ("bash", {"command": "echo alive"}),
    ).samples
    refused, lost, alive = results(sample)
    assert "NUL" in refused and "replaced" in lost and alive == "alive\n"


def test_options_reach_the_sandbox_and_the_log_but_the_token_does_not(server, sessions):
    printed = []
    config = SandgateConfig(
        "native",
        server=server,
        token="not-for-the-log",
        env={"REGION": "eu"},
        labels={},
        on_output=printed.append,
    )
    spec = SandboxEnvironmentSpec("sandgate", config)
    log = evaluate(
        [bash(), python_session()],
        ("bash", {"command": "echo $REGION"}),
        code("print(1)"),
        sandbox=spec,
        log_format="json",
    )
    assert results(log.samples[0]) == ["eu\n", "1"] and "".join(printed) == "1\n"
    with open(log.location) as file:
        assert "not-for-the-log" not in file.read() + repr(config)
    again = read_eval_log(log.location).eval.sandbox.config.recipe.options
    assert (again["backend"], again["env"], again["token"]) == ("native", {"REGION": "eu"}, None)


def test_a_backends_keys_stay_out_of_the_log_and_its_other_settings_go_in():
    settings = {
        "api_key": "hunter2",
        "image": "mine",
        "index": {"extra_index_urls": ["http://me:hunter2@own/a"]},
    }
    config = SandgateConfig(backend_options=settings)
    assert config.recipe.options["backend_options"] == settings and "hunter2" not in repr(config)
    again = SandgateEnvironment.config_deserialize(config.model_dump(mode="json"))
    assert again.recipe.options["backend_options"] == {
        "image": "mine",
        "index": {"extra_index_urls": ["http://own/a"]},
    }


async def test_cleaning_up_needs_a_server(monkeypatch):
    monkeypatch.delenv("SANDGATE_SERVER", raising=False)
    with pytest.raises(errors.ConfigurationError, match="Set SANDGATE_SERVER"):
        await SandgateEnvironment.cli_cleanup(None)


def test_a_wrong_option_is_refused_at_once_and_a_name_stays_a_name():
    with pytest.raises(errors.UnknownOptionError, match="Did you mean 'packages'"):
        SandgateConfig(package=["pandas"])
    with pytest.raises(errors.ConfigurationError, match="takes paths on this machine, not bytes"):
        SandgateConfig(files={"data.txt": b"10 20"})
    assert resolve("/home/me/task/docker").backend == "docker"


def test_python_alone_runs_on_wasm(on_server):
    log = evaluate([python_session()], code("import sys"), code("sys.platform"), sandbox=("sandgate", "wasm"))
    assert "emscripten" in results(log.samples[0])[1]


def test_a_cancelled_evaluation_leaves_no_session(on_server, sessions):
    async def cancel_in_mid_command():
        held = []

        @solver
        def wait():
            async def solve(state, generate):
                held.append(sandbox().as_type(SandgateEnvironment).sandbox)
                await sandbox().exec(["sleep", "600"], timeout=600)

            return solve

        task = Task([Sample("Go.")], solver=wait(), sandbox="sandgate")
        running = asyncio.create_task(inspect_ai.eval_async(task, model=scripted()))
        while not held and not running.done():
            await asyncio.sleep(0.05)
        running.cancel()
        await asyncio.wait([running])
        assert held[0].closed and not sessions()

    asyncio.run(cancel_in_mid_command())


def test_sessions_can_be_kept_and_then_cleaned_up(on_server, sessions, server):
    evaluate([bash()], ("bash", {"command": "echo kept > note"}), sandbox_cleanup=False)
    [kept] = sessions()
    with Sandbox(server=server, session_id=kept.id) as box:
        assert box.read_file("note") == b"kept\n"
    with Sandbox("native", server=server) as other:
        asyncio.run(SandgateEnvironment.cli_cleanup(None))
        assert [each.id for each in sessions()] == [other.session_id]


async def test_a_timeout_keeps_the_output_and_a_closed_sandbox_is_unavailable(sandbox_env):
    await sandbox_env.exec(["true"])
    with pytest.raises(SandboxTimeoutError) as caught:
        await sandbox_env.exec(["sh", "-c", "echo begun; sleep 600"], timeout=2)
    assert (caught.value.reason, caught.value.truncated_output) == ("command", "begun\n")
    own = (await sandbox_env.exec(["id", "-u"])).stdout.strip()
    assert (await sandbox_env.exec(["true"], user=own)).success
    await sandbox_env.sandbox.close()
    with pytest.raises(SandboxUnavailableError):
        await sandbox_env.exec(["true"])


def test_the_program_that_inspect_installs_in_the_sandbox_runs(on_server):
    @solver
    def remote():
        async def solve(state, generate):
            state.store.set("printed", (await sandbox().exec_remote(["echo", "ran"], stream=False)).stdout)
            return state

        return solve

    [log] = inspect_ai.eval(Task([Sample("Go.")], solver=remote(), sandbox="sandgate"), model=scripted())
    assert log.samples[0].store == {"printed": "ran\n"}
