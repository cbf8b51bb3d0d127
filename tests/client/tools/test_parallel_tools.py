"""Host tools that run side by side: their threads, their limit, and each way that their step can end."""

import asyncio
import contextlib
import contextvars
import signal
import sys
import threading
import time

import pytest

from sandgate import AsyncSandbox, Client, Sandbox, SandboxExecutor, errors
from sandgate_conformance.tools.test_tools import Lazy
from tests.client.agents.members import host_tool, member
from tests.client.relay import Relay
from tests.client.tools.test_callbacks import Echo
from tests.services import eventually

USER = contextvars.ContextVar("user")


@pytest.fixture(scope="module")
def box(server):
    with Sandbox("process", server=server.address, tool_concurrency=3) as made:
        made.run("import asyncio, threading")
        yield made


def gather(call, count):
    return f"import asyncio\nawait asyncio.gather(*[{call} for n in range({count})])"


def test_only_concurrent_calls_leave_the_callers_thread_and_they_keep_its_context(box):
    caller = threading.get_ident()
    box.send_tools({"where": lambda: (threading.get_ident() == caller, USER.get())})
    USER.set("ada")
    result = box.run("where(), await where(), *await asyncio.gather(where(), where()), where()")
    assert result.value == tuple((here, "ada") for here in (True, True, False, False, True))


@pytest.mark.parametrize(
    "mistake",
    ["asyncio.gather([asyncio.Future()])", "(n for n in ())", "concurrent.futures.Future()"],
)
def test_unfinished_work_is_not_taken_for_a_tools_value(box, mistake):
    box.send_tools({"one": lambda: 1})
    assert box.run(f"import concurrent.futures\nawait {mistake}").error.type == "TypeError"


def test_no_more_than_the_limit_run_at_once(box):
    barrier, running, counts = threading.Barrier(3, timeout=60), set(), []

    def work(n):
        running.add(n)
        barrier.wait()
        counts.append(len(running))
        barrier.wait()
        running.remove(n)

    box.send_tools({"work": work})
    assert box.run(gather("work(n)", 12)).error is None and counts == [3] * 12


def test_a_smolagents_tool_is_set_up_once(box):
    class Slow(Lazy):
        def setup(self):
            time.sleep(0.1)
            super().setup()

    box.send_tools({"lazy": Slow(2)})
    assert box.run(gather("lazy(n)", 3)).value == [[0, 1], [2, 1], [4, 1]]


def test_the_released_classes_take_turns_on_the_callers_thread_and_say_so_once(server, caplog):
    with SandboxExecutor("process", server=server.address, tools={"thread": threading.get_ident}) as executor:
        executor("thread(), await thread()")
        assert not caplog.records
        assert executor(gather("thread()", 50)).output == [threading.get_ident()] * 50
    assert ["tool_concurrency" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize("limit", [0, 65, 2.0, True, None])
def test_a_bad_limit_is_refused(client, limit):
    for make in (Sandbox, client.create_session):
        with pytest.raises(errors.ConfigurationError, match="tool_concurrency"):
            make("process", tool_concurrency=limit)


def test_calls_under_way_run_once_through_a_reconnection(server):
    calls, barrier = [], threading.Barrier(4, timeout=60)

    def work(n):
        calls.append(n)
        barrier.wait()
        return n

    # The last call is made only after the cut, so the new stream repeats three calls that are still running.
    code = (
        "import asyncio\nasync def last():\n    await cut()\n    return await work(3)\n"
        "await asyncio.gather(work(0), work(1), work(2), last())"
    )
    with (
        contextlib.closing(Relay(server.address)) as relay,
        Client(relay.address, retry_seconds=60) as client,
        client.create_session("process", tool_concurrency=4) as session,
    ):
        session.send_tools({"work": work, "cut": relay.cut})
        assert session.run(code).value == [0, 1, 2, 3]
    assert sorted(calls) == [0, 1, 2, 3] and relay.cuts >= 1


def test_an_interrupt_waits_for_the_running_calls_and_starts_no_more(box, client):
    barrier, ended = threading.Barrier(3, action=box.interrupt, timeout=60), []

    def work(n):
        barrier.wait()
        eventually(lambda: not client.get_session(box.session_id).running)
        ended.append(n)

    box.send_tools({"work": work})
    assert box.run(gather("work(n)", 6)).error.kind == "interrupted"
    assert sorted(ended) == [0, 1, 2]


def test_the_model_is_told_of_calls_that_the_end_of_the_step_dropped(box):
    started = []

    def work(n):
        started.append(n)
        eventually(lambda: box._calls.session._stream._pool._closed)

    box.send_tools({"work": work})
    code = (
        "tasks = [asyncio.create_task(work(n)) for n in range(5)]\n"
        "await asyncio.sleep(0)\nprint('sent', flush=True)\n"
        "while not os.path.exists(flag): time.sleep(0.01)\n"
        "1 / 0"
    )
    flag = f"{box.info.workspace}/flag"
    result = box.run(f"import os\nflag = {flag!r}\n{code}", on_output=lambda text: open(flag, "w").close())
    assert sorted(started) == [0, 1, 2] and "before 2 of its tool calls began" in result.logs
    assert "step ended before work() answered" in box.run("await tasks[4]").error.message


def test_ctrl_c_cancels_gathered_async_tools(box):
    waiting, cancelled = [], []

    async def wait(n):
        waiting.append(n)
        if len(waiting) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        try:
            await asyncio.sleep(100)
        finally:
            cancelled.append(n)

    box.send_tools({"wait": wait})
    with pytest.raises(KeyboardInterrupt):
        box.run(gather("wait(n)", 2))
    eventually(lambda: len(cancelled) == 2)
    assert box.run("1").value == 1


def test_a_tools_exit_reaches_the_caller(box):
    box.send_tools({"leave": sys.exit})
    with pytest.raises(SystemExit):
        box.run(gather("leave(n)", 2))
    assert box.run("1").value == 1


def test_a_tool_on_the_pool_cannot_use_its_own_sandbox(box):
    def again(from_a_thread):
        if from_a_thread:
            got = []
            thread = threading.Thread(target=lambda: got.append(again(False)))
            thread.start()
            thread.join(100)
            return got[0]
        try:
            return box.run("1").value
        except errors.ReentryError:
            return "refused"

    box.send_tools({"again": again})
    assert box.run(gather("again(n)", 2)).value == ["refused"] * 2


def test_the_first_of_two_answers_stands(box):
    answers = []
    box.send_tools({"final_answer": lambda answer: answers.append(answer) or answer})
    result = box.run(
        "threads = [threading.Thread(target=final_answer, args=(n,)) for n in (1, 2)]\n"
        "[thread.start() for thread in threads]; [thread.join() for thread in threads]"
    )
    assert result.is_final_answer and answers == [result.value]


def test_gathered_async_tools_overlap_on_the_loop_that_has_their_connection(box):
    echo, barrier, turn = Echo(), asyncio.Barrier(3), asyncio.Lock()

    async def ask(n):
        await asyncio.wait_for(barrier.wait(), 60)
        async with turn:
            return await echo(n)

    box.send_tools({"echo": echo, "ask": ask, "close": echo.close})
    assert box.run("echo('first')").value == "first"
    assert box.run(gather("ask(n)", 3)).value == ["0", "1", "2"]
    assert box.run("close()").error is None


async def test_an_async_sandbox_uses_its_own_loop_and_cancels_its_tools(server):
    loop, threads, arrived, cancelled = (
        asyncio.get_running_loop(),
        threading.Barrier(2),
        asyncio.Barrier(3),
        [],
    )

    async def hang():
        try:
            await arrived.wait()
            await asyncio.sleep(100)
        finally:
            cancelled.append(asyncio.get_running_loop() is loop)

    tools = {"hang": hang, "block": lambda: threads.wait(60)}
    async with AsyncSandbox("process", server=server.address, tools=tools) as box:
        assert sorted((await box.run(gather("block()", 2))).value) == [0, 1]
        step = asyncio.create_task(box.run(gather("hang()", 2)))
        await asyncio.wait_for(arrived.wait(), 60)
        step.cancel()
        await asyncio.wait([step])
        assert (await box.run("1")).value == 1 and cancelled == [True, True]


def test_two_agents_work_at_once_and_one_agent_takes_its_calls_in_turn(server):
    barrier, tasks = threading.Barrier(2, timeout=60), []

    def note():
        tasks.append(len(first.memory.steps))
        return first.task

    tools = [host_tool("meet", barrier.wait), host_tool("note", note)]
    first = member("final_answer(meet())", *["final_answer(note())"] * 2, name="first", tools=tools)
    second = member("final_answer(meet())", name="second", tools=tools)
    with SandboxExecutor("process", server=server.address, tool_concurrency=4) as executor:
        executor.send_tools({"first": first, "second": second})
        both = executor("import asyncio\nawait asyncio.gather(first(task='a'), second(task='b'))").output
        assert sorted(text[-1] for text in both) == ["0", "1"]
        twice = executor(gather("first(task=f'<{n}>')", 2)).output
        assert "<0>" in twice[0] and "<1>" in twice[1] and tasks == [1, 1]
