"""Sandbox and AsyncSandbox. Each case runs on both, through one awaitable face."""

import asyncio
import contextlib
import inspect
import subprocess
import sys
import threading

import pytest

from sandgate import AsyncSandbox, Sandbox, SandboxExecutor, Stop, ToolSource, errors
from tests.services import eventually
from tests.steps import CRASH, crash


class Awaited:
    """Lets a test await the calls of a blocking Sandbox."""

    def __init__(self, box):
        self.box = box

    def __getattr__(self, name):
        value = getattr(self.box, name)
        if not callable(value):
            return value

        async def call(*args, **kwargs):
            return value(*args, **kwargs)

        return call


@pytest.fixture(params=["blocking", "async"])
async def start(request, server):
    async with contextlib.AsyncExitStack() as stack:

        async def make(**options):
            if request.param == "async":
                return await stack.enter_async_context(
                    AsyncSandbox("process", server=server.address, **options)
                )
            return Awaited(stack.enter_context(Sandbox("process", server=server.address, **options)))

        yield make


def session_ids(client):
    return {info.id for info in client.list_sessions()}


async def test_steps_share_variables_and_tools_and_a_failure_is_a_result(start):
    box = await start(tools={"search": lambda word: [word] * 3})
    assert (await box.run("rows = search('tea')\nlen(rows)")).value == 3
    failed = await box.run("print(rows[0])\nrows[9]")
    assert (failed.logs, failed.error.type) == ("tea\n", "IndexError")
    assert await box.get_variable("rows") == ["tea"] * 3


async def test_a_steps_own_variables_timeout_and_listeners_hold_for_that_step(start):
    everything, out, err = [], [], []
    box = await start(on_output=everything.append, timeout=50)
    assert [(await box.run("n += 1\nn", variables={"n": 1})).value for _ in range(2)] == [2, 2]
    assert (await box.run("while True: pass", timeout=0.2)).error.kind == "timeout"
    code = "import sys; print('a', end=''); print('b', end='', file=sys.stderr)"
    await box.run(code, on_output=out.append, on_stderr=err.append)
    await box.run("print('c', end='')")
    assert (out, err, everything) == (["a"], ["b"], ["c"])
    assert "50 seconds" in box.instructions


async def test_a_new_sandbox_is_filled_again(start, tmp_path):
    (tmp_path / "given").write_text("file")
    tools = {"outer": lambda: 1, "inner": lambda: 2, "written": ToolSource("def f(): return 3", "f")}
    box = await start(tools=tools, sandbox_tools=["inner"], files=[tmp_path / "given"])
    await box.send_variables({"given": [4]})
    lost = (await box.run(f"made = 1; given.append(5); {CRASH}")).error
    assert lost.sandbox_replaced and "Still there" in lost.message
    result = await box.run("outer(), inner(), written(), given, open('given').read(), 'made' in dir()")
    assert (result.value, result.logs) == ((1, 2, 3, [4], "file", False), "")


async def test_a_loss_between_steps_is_told_once(start, client):
    calls = []
    box = await start(tools={"pay": lambda: calls.append(1)})
    await box.run("x = 1")
    crash(client, box.session_id)
    refused = await box.run("pay()", variables={"y": 2})
    assert refused.error.message.startswith("This code did not run") and calls == []
    assert (await box.run("y")).logs == ""

    crash(client, box.session_id)
    assert await box.get_variable("y") == 2
    told = await box.run("y")
    assert told.value == 2 and told.logs.startswith("[The sandbox was replaced")

    crash(client, box.session_id)
    assert await box.list_files() == []
    assert "are gone" in await box.take_notice() and await box.take_notice() is None
    assert (await box.run("y")).logs == ""


async def test_the_loss_of_a_sandbox_that_held_no_work_is_no_news(start, client):
    box = await start(tools={"one": lambda: 1})
    crash(client, box.session_id)
    result = await box.run("one()")
    assert (result.value, result.logs) == (1, "")


async def test_files_go_in_and_come_out(start, tmp_path):
    given, out = tmp_path / "given", tmp_path / "out"
    given.write_text("first")
    box = await start(output_dir=out)
    await box.add_files([given])
    assert [entry.path for entry in await box.list_files()] == ["given"]
    given.write_text("second")
    assert await box.read_file("given") == b"second"
    await box.write_file("input", "not an output")
    assert await box.write_output("report", "an output") == ()
    result = await box.run("open('made', 'w').close(); open('bad\\n', 'w').close()")
    assert sorted(path.name for path in out.iterdir()) == ["made", "report"]
    assert len(result.undelivered) == 1 and "Not copied" in result.logs
    await box.delete_file("made")
    with pytest.raises(errors.SandboxFileNotFoundError):
        await box.read_file("made")


async def test_reset_discard_detach_and_close(start, client):
    box = await start(tools={"one": lambda: 1})
    first = box.session_id
    await box.run("x = y", variables={"y": 2})
    await box.discard()
    assert first not in session_ids(client)
    result = await box.run("one(), y, 'x' in dir()")
    assert result.value == (1, 2, False) and "are gone" in result.logs
    await box.reset()
    result = await box.run("z = one()\nz, 'y' in dir()")
    assert (result.value, result.logs) == ((1, False), "")

    kept = await box.detach()
    with pytest.raises(errors.ClosedError):
        await box.run("1")
    again = await start(session_id=kept, tools={"two": lambda: 2})
    assert (await again.run("z + two()")).value == 3
    await again.close()
    assert again.closed and kept in session_ids(client)
    client.delete_session(kept)


async def test_a_lazy_sandbox_starts_at_its_first_use(start, client):
    before = session_ids(client)
    box = await start(lazy=True, tools={"one": lambda: 1})
    assert box.session_id == "" and session_ids(client) <= before
    assert (await box.run("one()")).value == 1
    await box.close()
    assert box.session_id and box.session_id not in session_ids(client)


async def test_a_start_that_fails_leaves_no_session(start, client):
    before = session_ids(client)
    with pytest.raises(errors.ToolRejectedError, match="ZeroDivisionError"):
        await start(tools={"broken": ToolSource("1 / 0", "f")})
    assert session_ids(client) <= before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [print]}, "dict of functions"),
        ({"tools": {"a b": print}}, "identifier"),
        ({"tools": {"shell": print}, "sandbox_tools": ["shel"]}, "Correct the name"),
        ({"timeout": 0}, "above 0"),
    ],
)
async def test_a_wrong_option_is_refused_before_any_start(start, options, words):
    with pytest.raises(errors.SandgateError, match=words):
        await start(lazy=True, **options)


async def test_a_tool_that_cannot_be_loaded_can_be_replaced(start):
    box = await start(lazy=True, tools={"broken": ToolSource("1 / 0", "f")})
    with pytest.raises(errors.ToolRejectedError):
        await box.run("1")
    await box.send_tools({"one": lambda: 1})
    assert (await box.run("one()")).value == 1


async def test_detach_names_only_a_session_that_it_leaves(start, session):
    assert await (await start(lazy=True, session_id=session.id)).detach() == session.id
    box = await start()
    await box.discard()
    assert await box.detach() == ""


async def test_destroy_ends_a_session_whoever_made_it(start, client):
    session_id = await (await start()).detach()
    box = await start(session_id=session_id)
    await box.destroy()
    assert box.closed and session_id not in session_ids(client)
    await box.destroy()


async def test_an_output_can_be_written_through_a_link(start, tmp_path):
    box = await start(output_dir=tmp_path)
    await box.run("import os; open('real', 'w').close(); os.symlink('real', 'link')")
    await box.write_output("link", "text", in_place=True)
    assert (tmp_path / "real").read_text() == "text"


async def test_a_wrong_argument_is_refused_before_the_code_runs(start):
    box = await start()
    for name, value in {
        "on_output": True,
        "on_stderr": 1,
        "stop": threading.Event(),
        "variables": ["a"],
    }.items():
        with pytest.raises(errors.SandgateError, match=f"{name} must be"):
            await box.run("ran = True", **{name: value})
    assert (await box.run("'ran' in dir()")).value is False


async def test_a_tool_cannot_use_its_own_sandbox(start):
    box = await start(tools={"again": lambda: box.run("1")})
    assert (await box.run("again()")).error.type == "ReentryError"


async def test_interrupt_and_stop_keep_the_variables(start):
    box = await start(on_output=lambda text: box.interrupt())
    assert await box.interrupt() is False
    assert (await box.run("x = 1; print(x)\nwhile True: pass")).error.kind == "interrupted"
    stop = Stop()
    stop.pull()
    assert (await box.run("x = 2", stop=stop)).error.kind == "interrupted"
    assert await box.get_variable("x") == 1


async def test_async_calls_queue_and_a_cancelled_one_stops_its_step(server):
    box = AsyncSandbox("process", server=server.address)
    with pytest.raises(errors.NotStartedError, match="async with"):
        _ = box.instructions
    try:
        results = await asyncio.gather(*(box.run("n", variables={"n": n}) for n in range(10)))
        assert [result.value for result in results] == list(range(10))
        running = asyncio.Event()
        task = asyncio.create_task(box.run("print(n)\nwhile True: pass", on_output=lambda _: running.set()))
        await running.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await box.run("n")).value == 9
    finally:
        await box.close()


def test_an_executor_and_its_sandbox_have_one_queue_and_one_session(server):
    with SandboxExecutor("process", server=server.address, tools={"one": lambda: 1}) as executor:
        executor.send_tools({"again": lambda: executor.sandbox.run("1")})
        assert executor.sandbox.run("x = one()").error is None and executor("x").output == 1
        with pytest.raises(errors.SandgateError, match="ReentryError"):
            executor("again()")
    assert executor.sandbox.closed


def test_the_three_classes_take_the_same_options():
    assert inspect.signature(Sandbox).parameters == inspect.signature(AsyncSandbox).parameters
    own = [*inspect.signature(Sandbox).parameters, "share_files"]
    assert own == list(inspect.signature(SandboxExecutor).parameters)
    assert {name for name in dir(Sandbox) if name[0] != "_"} == {n for n in dir(AsyncSandbox) if n[0] != "_"}


def test_options_make_another_sandbox_and_a_forgotten_one_is_freed(server, client):
    with Sandbox("process", server=server.address, timeout=7, labels={"a": "b"}) as box:
        other = Sandbox(**box.options)
    assert (other.info.limits.timeout_seconds, dict(other.info.labels)) == (7, {"a": "b"})
    session_id = other.session_id
    del other
    eventually(lambda: session_id not in session_ids(client))


def test_close_from_another_thread_ends_the_step(server):
    box = Sandbox("process", server=server.address)
    with pytest.raises(errors.ClosedError):
        box.run("print(1)\nwhile True: pass", on_output=lambda _: threading.Thread(target=box.close).start())


def test_it_works_where_no_agent_framework_can_be_imported(server, tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys\n"
        "sys.modules['smolagents'] = None\n"
        "from sandgate import AsyncSandbox, Sandbox\n"
        "def pid():\n"
        "    import os\n"
        "    return os.getpid()\n"
        "tools = {'inner': pid, 'outer': pid}\n"
        "with Sandbox('process', server=sys.argv[1], tools=tools, sandbox_tools=['inner']) as box:\n"
        "    print(box.run('inner() != outer()').value, *{'PIL', 'pydantic', 'rich'} & set(sys.modules))\n"
    )
    command = [sys.executable, tmp_path / "program.py", server.address]
    assert subprocess.check_output(command, text=True) == "True\n"
