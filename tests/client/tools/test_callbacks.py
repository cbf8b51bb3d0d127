"""What a caller's tools, listeners and Stops may do to a step, and what they may not."""

import asyncio
import concurrent.futures
import contextvars
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

from sandgate import Sandbox, SandboxExecutor, Stop, errors
from tests.steps import crash

COUNT = "import builtins; builtins.runs = getattr(builtins, 'runs', 0) + 1; print('go', flush=True)"


@pytest.fixture
def replaced(client):
    """Another session, whose next call finds that its sandbox was replaced."""
    with client.create_session("process") as made:
        crash(client, made.id)
        yield made


def test_another_sessions_loss_does_not_run_a_step_again(server, replaced):
    with SandboxExecutor("process", server=server.address) as executor:
        executor.on_output = lambda text: replaced.write_file("log", text)
        with pytest.raises(errors.SandboxReplacedError):
            executor(COUNT)
        result = executor("builtins.runs")
        assert (result.output, result.logs) == (1, "")


def test_another_sessions_loss_does_not_change_this_ones_generation(session, replaced):
    generation = session.generation
    with pytest.raises(errors.SandboxReplacedError):
        session.run(COUNT, on_output=lambda text: replaced.write_file("log", text))
    assert (session.generation, session.run("builtins.runs").value) == (generation, 1)


def test_a_step_that_lost_its_own_sandbox_too_does_not_run_again(server):
    calls = []

    def fail(text):
        raise errors.SandboxReplacedError("someone else's")

    code = "try:\n    pay(); print('go')\n    while True: pass\nfinally:\n    import os; os._exit(1)"
    with Sandbox("process", server=server.address, tools={"pay": lambda: calls.append(1)}) as box:
        with pytest.raises(errors.SandboxReplacedError, match="someone"):
            box.run(code, on_output=fail)
        assert calls == [1] and "are gone" in box.run("1").logs


def test_a_stop_whose_step_never_started_spares_the_next_step(session):
    stop = Stop()
    stop.pull()
    assert "before it started" in session.run("1", stop=stop).error.message
    session.send_tools({"pull": stop.pull})
    assert session.run("pull()\nimport time; time.sleep(0.3)\n2").value == 2


def test_the_first_of_two_final_answers_stands(session):
    answers = []

    def final_answer(answer):
        answers.append(answer)
        time.sleep(0.3)
        return answer

    session.send_tools({"final_answer": final_answer})
    code = (
        "import threading\n"
        "threads = [threading.Thread(target=final_answer, args=(n,)) for n in (1, 2)]\n"
        "[thread.start() for thread in threads]; [thread.join() for thread in threads]"
    )
    result = session.run(code)
    assert result.is_final_answer and answers == [result.value]


class Echo:
    """An async tool that keeps a connection, which only the loop that made it can use."""

    streams = None

    async def __call__(self, text):
        if self.streams is None:
            self.server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
            self.streams = await asyncio.open_connection(*self.server.sockets[0].getsockname())
        self.streams[1].write(f"{text}\n".encode())
        return (await self.streams[0].readline()).decode().strip()

    async def _serve(self, reader, writer):
        async for line in reader:
            writer.write(line)
        writer.close()

    async def close(self):
        self.streams[1].write_eof()
        await self.streams[0].read()
        self.streams[1].close()
        self.server.close()
        await self.streams[1].wait_closed()


def test_an_async_tool_keeps_its_connection_across_steps_loops_threads_and_sessions(client, session):
    echo = Echo()

    def ask(asked, word):
        asked.send_tools({"echo": echo, "close": echo.close})
        return asked.run(f"echo({word!r})").value

    async def inside_a_loop():
        return ask(session, "loop")

    assert (ask(session, "first"), asyncio.run(inside_a_loop())) == ("first", "loop")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(ask, session, "thread").result() == "thread"
    with client.create_session("process") as other:
        assert ask(other, "other") == "other"
    assert session.run("close()").error is None


def test_async_tools_that_block_do_not_hold_each_other_up(client, session):
    both = threading.Barrier(2, timeout=60)

    async def meet(wait):
        return wait and both.wait()

    with client.create_session("process") as other, concurrent.futures.ThreadPoolExecutor(2) as pool:
        for each in (session, other):
            each.send_tools({"meet": meet})
            each.run("meet(False)")
        assert {result.value for result in pool.map(lambda s: s.run("meet(True)"), (session, other))} == {
            0,
            1,
        }


def test_an_async_tool_has_its_callers_thread_and_context(session):
    database, user = sqlite3.connect(":memory:"), contextvars.ContextVar("user")
    user.set("ada")

    async def query():
        return database.execute("select ?", [user.get()]).fetchone()

    session.send_tools({"query": query})
    assert session.run("query()").value == ("ada",)
    database.close()


def test_an_async_tool_can_block_on_another_session_with_async_tools(client, session):
    async def inner():
        await asyncio.sleep(0)
        return 1

    async def outer():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return other.run("inner()").value + pool.submit(other.run, "inner()").result(60).value

    with client.create_session("process") as other:
        other.send_tools({"inner": inner})
        session.send_tools({"outer": outer})
        assert session.run("outer()").value == 2


def test_ctrl_c_cancels_an_async_tool_and_its_exit_reaches_the_caller(session):
    ended = []

    async def wait():
        try:
            threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
            await asyncio.sleep(60)
        finally:
            ended.append(True)

    async def leave():
        sys.exit(3)

    session.send_tools({"wait": wait, "leave": leave})
    with pytest.raises(KeyboardInterrupt):
        session.run("x = 1; wait()")
    assert ended == [True]
    with pytest.raises(SystemExit):
        session.run("leave()")
    assert session.run("x").value == 1


def test_a_fork_and_the_exit_leave_the_tools_loop_in_order():
    program = """
import asyncio, os, sys
from sandgate.transport.tool_loop import ToolLoop

def run_to_end(awaitable):
    return ToolLoop.of_this_thread().run(awaitable)

async def linger():
    try:
        await asyncio.sleep(60)
    finally:
        print("cancelled")

async def tool():
    tool.task = asyncio.create_task(linger())

async def woken():
    loop = asyncio.get_running_loop()
    return await asyncio.wait_for(loop.run_in_executor(None, __import__("time").sleep, 0.1), 20)

run_to_end(asyncio.sleep(0))
if not (pid := os.fork()):
    sys.exit(run_to_end(asyncio.sleep(0, 7)))
print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), run_to_end(woken()))
run_to_end(tool())
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("7 None\ncancelled\n", "")
