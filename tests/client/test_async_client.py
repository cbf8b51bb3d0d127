import asyncio
import threading

import pytest

from sandgate import AsyncClient, AsyncSession, Client, Session, errors


@pytest.fixture
async def session(server):
    async with AsyncClient(server.address) as client, await client.create_session("process") as made:
        yield made


@pytest.mark.parametrize("pair", [(Client, AsyncClient), (Session, AsyncSession)])
def test_both_clients_offer_the_same_calls(pair):
    blocking, asynchronous = ({name for name in dir(kind) if not name.startswith("_")} for kind in pair)
    assert blocking == asynchronous


async def test_values_files_and_tools_of_both_kinds(session):
    async def slow(n):
        await asyncio.sleep(0)
        return n + 1

    printed, data = [], bytes(range(256)) * 10_000
    await session.send_tools({"slow": slow, "thread": threading.get_ident})
    await session.send_variables({"data": data})
    await session.write_file("f", data)
    result = await session.run("print('p', end='')\nslow(1), thread()", on_output=printed.append)
    assert (result.value, printed) == ((2, threading.get_ident()), ["p"])
    assert await session.get_variable("data") == await session.read_file("f") == data


async def test_an_async_listener_of_events_is_awaited(server, session):
    batches = asyncio.Queue()
    async with AsyncClient(server.address) as client:
        await client.watch_events(batches.put, session.id)
    assert batches.get_nowait().events


async def test_the_loop_runs_during_a_step_and_cancelling_stops_it(session):
    started = asyncio.Event()
    step = asyncio.create_task(
        session.run("x = 1\nprint()\nwhile True: pass", on_output=lambda _: started.set())
    )
    await started.wait()
    cancelled, queued = (asyncio.create_task(session.run(code)) for code in ("x = 'never'", "x + 1"))
    await asyncio.sleep(0)
    cancelled.cancel()
    step.cancel()
    assert (await queued).value == 2
    assert step.cancelled() and cancelled.cancelled()


async def test_cancelling_at_any_stage_leaves_the_session_usable(session):
    await session.send_tools({"tool": lambda: asyncio.sleep(0.002)})
    await session.run("n = 0")
    for stage in range(30):
        step = asyncio.create_task(session.run("n += 1\nwhile True: tool()"))
        await asyncio.sleep(stage / 5000)
        for _ in range(1 + stage % 3):
            step.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([step])
        assert (await session.run("n")).value <= stage + 1


async def test_cancelling_a_unary_step_stops_it(session):
    step = asyncio.create_task(session.run_unary("while True: pass"))
    while not (await session.refresh()).running:
        await asyncio.sleep(0.01)
    step.cancel()
    assert (await session.run("1")).value == 1


async def test_tasks_take_turns_in_order_and_a_tool_cannot_reenter(session):
    await session.send_tools({"again": lambda: session.run("1")})
    await session.run("seen = []")
    await asyncio.gather(*(session.run(f"seen.append({n})") for n in range(20)))
    assert await session.get_variable("seen") == list(range(20))
    assert (await session.run("again()")).error.type == errors.ReentryError.__name__
