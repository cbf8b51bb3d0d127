"""Tools that are awaited or run side by side, their signatures, and the objects that they return."""

import asyncio
import dataclasses
import enum
import functools
import threading

import pytest
from smolagents import tool

from sandgate import Sandbox
from sandgate_conformance.checks import value


@pytest.fixture(scope="module")
def box(backend, arguments_for):
    with Sandbox(**arguments_for(backend), sandbox_tools=["inner", "plain_inner"]) as made:
        made.send_tools({"inner": inner, "plain_inner": plain_inner})
        made.run("import asyncio, concurrent.futures as futures, inspect")
        yield made


def value_of(box, code, **tools):
    box.send_tools(tools, elsewhere=["inner", "plain_inner"])
    return value(box, code)


async def inner(n: int, *, by=2):
    """Multiplies."""
    await asyncio.sleep(0)
    return n * by


def plain_inner(n):
    return n * 2


AWAITED = [
    "await double(1)",
    "asyncio.run(double(1))",
    "await double.aio(1)",
    "await asyncio.wait_for(double(1), 100)",
    "task = asyncio.create_task(double(1))\nawait task",
    "async def main():\n    return double(1)\nasyncio.run(main())",
    "early = double(1)\nassert type(early) is int\nawait early",
    "def hidden():\n    return double(1)\n(await asyncio.gather(hidden()))[0]",
    "await asyncio.sleep(0)\ndouble(1)",
]


def test_each_way_to_await_a_host_tool_gives_its_value_and_runs_it_once(box):
    calls = []
    for code in AWAITED:
        assert value_of(box, code, double=lambda n: calls.append(n) or 2 * n) == 2, code
        assert calls == [1], code
        calls.clear()


@pytest.mark.parametrize("name", ["inner", "plain_inner"])
def test_so_does_each_way_to_await_a_tool_in_the_sandbox(box, name):
    for code in [*AWAITED, "double(1)", "max(await asyncio.gather(double(0), double(1)))"]:
        assert value_of(box, code.replace("double", name), **{name: globals()[name]}) == 2, code


OVERLAPPING = {
    "gather": "await asyncio.gather(*[meet(n) for n in range(3)])",
    "built first": "calls = []\nfor n in range(3):\n    calls.append(meet(n))\nawait asyncio.gather(*calls)",
    "in a function": (
        "async def one(n):\n    return await meet(n)\n"
        "async def main():\n    return await asyncio.gather(*map(one, range(3)))\nasyncio.run(main())"
    ),
    "as_completed": "sorted([await each for each in asyncio.as_completed([meet(n) for n in range(3)])])",
    "wait": "done, _ = await asyncio.wait([meet(n) for n in range(3)])\nsorted(t.result() for t in done)",
    "to_thread": "await asyncio.gather(*[asyncio.to_thread(meet, n) for n in range(3)])",
    "pool": "with futures.ThreadPoolExecutor(3) as pool:\n    got = list(pool.map(meet, range(3)))\ngot",
    "pool and step": (
        "with futures.ThreadPoolExecutor(2) as pool:\n"
        "    jobs = [pool.submit(meet, n) for n in (1, 2)]\n"
        "    got = [meet(0), *sorted(job.result() for job in futures.as_completed(jobs))]\ngot"
    ),
}


@pytest.mark.parametrize("form", OVERLAPPING)
def test_calls_overlap(box, form):
    barrier = threading.Barrier(3, timeout=60)
    assert value_of(box, OVERLAPPING[form], meet=lambda n: [barrier.wait(), n][1]) == [0, 1, 2]


@pytest.mark.transport
def test_many_gathered_calls_each_get_their_own_result(box):
    code = "await asyncio.gather(*[square(n) for n in range(150)], square('x'), return_exceptions=True)"
    *squares, error = value_of(box, code, square=lambda n: n * n)
    assert squares == [n * n for n in range(150)] and "TypeError" in repr(error)


def test_timers_run_while_a_call_is_open(box):
    released = threading.Event()
    code = (
        "try:\n    await asyncio.wait_for(asyncio.gather(hold()), 0.05)\n"
        "except asyncio.TimeoutError:\n    seen = release()\nseen"
    )
    tools = {"hold": lambda: released.wait(60), "release": lambda: released.set() or "timed out"}
    assert value_of(box, code, **tools) == "timed out"


def test_a_task_of_one_step_has_its_result_in_the_next(box):
    value_of(box, "left = asyncio.create_task(late())\nawait asyncio.sleep(0)", late=lambda: 5)
    assert box.run("await left").value == 5


@tool
def convert(amount: float, unit: str = "m") -> str:
    """Converts a length.

    Args:
        amount: How long it is.
        unit: Its unit.
    """
    return f"{amount}{unit}"


def every_kind(a, /, b: int = 1, *rest: str, c: list[int] = (1, "x"), api_key="hush", **more) -> bool:
    """Has them all."""


def test_a_tool_has_its_signature_and_docstring(box):
    tools = {"convert": convert, "kinds": every_kind, "inner": inner}
    tools["bound"] = functools.partial(convert.forward, unit="hush")
    code = "[str(inspect.signature(each)) for each in (convert, kinds, inner)]"
    assert value_of(box, code, **tools) == [
        "(amount: float, unit: str = 'm') -> str",
        "(a, /, b: int = 1, *rest: str, c: list[int] = (1, 'x'), api_key=..., **more) -> bool",
        "(n: int, *, by=2)",
    ]
    assert box.run("inspect.signature(convert).parameters['amount'].annotation is float").value is True
    logs = box.run("help(convert), help(inner), print(bound)").logs
    assert "convert(amount: float" in logs and "How long it is." in logs and "Multiplies." in logs
    assert "hush" not in logs


class Status(enum.Enum):
    OPEN = "open"


@dataclasses.dataclass
class Order:
    status: Status
    items: list


def test_a_result_comes_back_as_the_original_unless_the_code_changed_it(box):
    order, lock, got = Order(Status.OPEN, [Order(Status.OPEN, [])]), threading.Lock(), []
    code = "order, held = get()\ntake(order, order.status, held)\norder.items.append(1)\ntake(order)"
    value_of(box, code, get=lambda: (order, lock), take=lambda *given: got.extend(given))
    assert [id(each) for each in got[:3]] == [id(order), id(Status.OPEN), id(lock)]
    assert got[3] is not order and got[3].items[0] is order.items[0] and got[3].items[1:] == [1]


def test_the_code_installs_what_it_is_allowed_to(backend, arguments_for):
    with Sandbox(**arguments_for(backend), allow_install=["tabulate"]) as box:
        assert "`!pip install NAME`: tabulate" in box.run("import absent").error.message
        assert "not allowed" in box.run("%pip install tabulate absent").error.message
        result = box.run(
            "!pip install -q Tabulate\nimport tabulate\ntabulate.tabulate([[1]], tablefmt='plain')"
        )
        assert result.value == "1", result.error
