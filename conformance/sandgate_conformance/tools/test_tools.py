"""Tools on the host, and tools sent into the sandbox."""

import collections
import dataclasses
import decimal
import enum
import functools
import json
import os
import re
import sqlite3
import threading
import xml.etree.ElementTree
from pathlib import Path
from textwrap import shorten

import pytest
from smolagents import FinalAnswerTool, LocalPythonExecutor, Tool, tool
from smolagents.utils import AgentError

from sandgate import errors

pytestmark = pytest.mark.filterwarnings("ignore:The tool .* runs inside the sandbox")

RATE = decimal.Decimal("1.5")
WORD = re.compile(r"[a-z]+")
CALLS = collections.Counter()
LOCK = threading.Lock()


@pytest.fixture
def using(shared):
    def equip(**tools):
        shared.send_tools({"final_answer": FinalAnswerTool(), **tools})
        return shared

    return equip


class Lazy(Tool):
    name, description, output_type = "lazy", "Multiplies.", "integer"
    inputs = {"n": {"type": "integer", "description": "A number."}}

    def __init__(self, factor):
        super().__init__()
        self.factor, self.setups = factor, 0

    def setup(self):
        self.setups += 1
        self.is_initialized = True

    def forward(self, n):
        return [n * self.factor, self.setups]


def test_a_tool_gets_exactly_the_call_that_was_made(using):
    executor = using(echo=echo)
    assert executor("echo()").output == ((), {})
    assert executor("echo(1, (2,), self=3, name=None)").output == ((1, (2,)), {"self": 3, "name": None})


def echo(*args, **kwargs):
    return args, kwargs


def test_a_tool_object_is_set_up_once_and_unpacks_a_lone_dict(using):
    executor = using(lazy=Lazy(7))
    assert executor("lazy(1), lazy(n=2), lazy({'n': 3})").output == ([7, 1], [14, 1], [21, 1])


def test_the_code_cannot_make_smolagents_open_a_host_path(using):
    with pytest.raises(AgentError, match="unexpected keyword"):
        using(lazy=Lazy(1))("lazy(1, sanitize_inputs_outputs=True)")


def test_tools_run_on_the_calling_thread_with_live_objects(using):
    database = sqlite3.connect(":memory:")  # It refuses any other thread.
    database.row_factory = sqlite3.Row
    executor = using(sql=lambda query: database.execute(query).fetchall())
    assert executor("row = sql('select 6 * 7 as n')[0]\nrow['n'], row[0]").output == (42, 42)
    database.close()


def test_an_async_function_can_be_a_tool(using):
    async def later(n):
        return n + 1

    assert using(later=later)("later(1)").output == 2


class QuotaError(LookupError):
    pass


@pytest.mark.parametrize(
    ("error", "caught"),
    [
        (ValueError("bad"), "ValueError"),
        (KeyError("key"), "KeyError"),
        (KeyError(3), "KeyError"),
        (KeyError("it's"), "KeyError"),
        (FileNotFoundError(2, "No such file", "a.txt"), "FileNotFoundError"),
        (StopIteration("done"), "StopIteration"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "no"), "UnicodeDecodeError"),
        (json.JSONDecodeError("no", "", 0), "ValueError"),
        (QuotaError("spent"), "LookupError"),
    ],
    ids=repr,
)
def test_an_exception_keeps_its_type_and_text(using, error, caught):
    def fail():
        raise error

    code = f"try:\n    fail()\nexcept {caught} as e:\n    seen = type(e).__name__, str(e)\nseen"
    assert using(fail=fail)(code).output == (type(error).__name__, str(error))


def test_an_exception_with_odd_text_still_arrives(using):
    def fail():
        raise ValueError("\ud800" + "x" * 5_000_000)

    with pytest.raises(AgentError, match="ValueError") as caught:
        using(fail=fail)("fail()")
    assert len(str(caught.value)) < 30_000


def test_a_result_with_no_wire_form_says_that_the_tool_ran(using):
    ran = []
    with pytest.raises(AgentError, match=r"(?s)opaque did run.*allow_pickle"):
        using(opaque=lambda: ran.append(1) or object())("opaque()")
    assert ran == [1]


def test_an_argument_with_no_wire_form_stops_the_call(using):
    ran = []
    with pytest.raises(AgentError, match="TypeError"):
        using(take=ran.append)("take({'deep': [object()]})")
    assert ran == []


def test_a_generator_result_becomes_a_list(using):
    assert using(count=lambda: (n for n in range(3)))("count()").output == [0, 1, 2]


@pytest.mark.transport
def test_large_arguments_and_results(using):
    executor = using(flip=lambda data: data[::-1])
    assert executor("data = bytes(range(251)) * 20_000\nflip(data) == data[::-1]").output is True


def test_sending_tools_replaces_the_old_ones(using):
    using(old=lambda: 1)("kept = old")
    executor = using(new=lambda: 2)
    assert executor("new()").output == 2
    for code in ("old()", "kept()"):
        with pytest.raises(AgentError, match="old"):
            executor(code)


def test_the_final_answer_tool_may_return_anything(shared):
    token = object()
    shared.send_tools({"final_answer": lambda answer, note="": (token, answer, note)})
    result = shared("final_answer(1, note='n')")
    assert (result.is_final_answer, result.output) == (True, (token, 1, "n"))


@pytest.mark.parametrize(
    "arguments", ["{}", "answer={}", "{'answer': 3}", "{'answer': 3, 'b': 4}", "{'b': 4}"]
)
def test_a_lone_dict_answers_as_on_the_local_executor(using, arguments):
    def outcome(executor):
        try:
            return executor(f"final_answer({arguments})").output
        except Exception as error:
            return "missing" if "missing 1 required positional argument" in str(error) else error

    local = LocalPythonExecutor([])
    local.send_tools({"final_answer": FinalAnswerTool()})
    assert outcome(using()) == outcome(local)


def test_a_final_answer_tool_can_refuse(shared):
    shared.send_tools({"final_answer": lambda answer: int(answer)})
    with pytest.raises(AgentError, match="ValueError"):
        shared("final_answer('many')")
    assert shared("final_answer('3')").output == 3


def test_a_tool_that_uses_its_own_executor_fails_at_once(using):
    executor = using()
    for again in (lambda: executor("1"), lambda: executor.read_file("x"), executor.reset):
        with pytest.raises(AgentError, match="ReentryError"):
            using(again=again)("again()")
    assert executor("2").output == 2


@pytest.mark.parametrize("tools", [{"not a name": len}, {"number": 3}], ids=["name", "uncallable"])
def test_a_bad_tool_is_refused_and_the_old_ones_stay(using, tools):
    executor = using(one=lambda: 1)
    with pytest.raises(errors.ToolRejectedError):
        executor.send_tools(tools)
    assert executor("one()").output == 1


@pytest.mark.needs("processes")
def test_threads_call_tools_at_once(using):
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "with ThreadPoolExecutor(8) as pool:\n    squares = list(pool.map(square, range(100)))\nsquares"
    )
    assert using(square=lambda n: n * n)(code).output == [n * n for n in range(100)]


# In the sandbox


@pytest.fixture(scope="module")
def inside(backend, arguments_for):
    from sandgate import SandboxExecutor

    with SandboxExecutor(**arguments_for(backend), sandbox_tools="*", host_tools=["outside"]) as executor:

        def run(code, **tools):
            executor.send_tools(tools)
            return executor(code).output

        yield run


def words(text):
    return WORD.findall(text)


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
def length(text):
    return len(text)


class Unit(enum.Enum):
    METRE = 1
    KILOMETRE = 1000


@dataclasses.dataclass
class Distance:
    amount: float
    unit: Unit = Unit.METRE

    def metres(self):
        return self.amount * self.unit.value


@tool
def survey(text: str) -> dict:
    """Use much of this module.

    Args:
        text: Some text.
    """
    CALLS["survey"] += 1
    return {
        "price": RATE * len(words(text)),
        "short": shorten(text, 12),
        "tag": xml.etree.ElementTree.fromstring("<a/>").tag,
        "numbers": [fibonacci(30), length(text), Distance(2, Unit.KILOMETRE).metres()],
        "calls": CALLS["survey"],
    }


def test_a_sandbox_tool_brings_what_it_uses_from_its_module(inside):
    expected = {
        "price": decimal.Decimal("4.5"),
        "short": "one [...]",
        "tag": "a",
        "numbers": [832040, 26, 2000],
    }
    assert inside("survey('one two three')", survey=survey) == {**expected, "calls": 1}
    # Sent again unchanged, it keeps the state that it has built up.
    assert inside("survey(text='')['calls']", survey=survey) == 2
    assert not CALLS


class Planner(Lazy):
    def __init__(self, factor, leg, folder):
        super().__init__(factor)
        self.leg, self.folder, self.round = leg, folder, lambda x: round(x)

    def forward(self, n):
        return [*super().forward(n), self.round(self.leg.metres()), self.folder.name]


def test_a_sandbox_tool_keeps_its_constructor_values_and_base_class(inside):
    planner = Planner(10, Distance(1.5, Unit.KILOMETRE), Path("maps/north"))
    assert inside("plan(3)", plan=planner) == [30, 1, 1500, "north"]
    assert planner.setups == 0
    planner.factor = 11
    assert inside("plan(3)[0]", plan=planner) == 33


def test_closures_lambdas_and_partials_run_inside(inside):
    total, step = 100, 5

    def add(n, by=step):
        nonlocal total
        total += n * by
        return total

    tools = {
        "add": add,
        "up": lambda s: s.upper(),
        "low": lambda s: s.lower(),
        "bits": functools.partial(int, base=2),
    }
    assert inside("add(1), add(1), up('a'), low('B'), bits('11')", **tools) == (105, 110, "A", "b", 3)
    assert total == 100


class Guarded(Lazy):
    def __init__(self, factor=1):
        super().__init__(factor)
        self.lock = threading.Lock()

    def forward(self, n):
        with self.lock:
            return n * self.factor


def test_what_cannot_be_copied_is_made_again_by_the_constructor(inside):
    assert inside("guarded(2)", guarded=Guarded(factor=4)) == 8


def test_host_tools_are_exempt(inside):
    seen = []
    inside("inner(1), outside(2)", inner=lambda n: seen.append(n), outside=seen.append)
    assert seen == [2]


@pytest.mark.transport
@pytest.mark.needs("isolation")
def test_a_sandbox_tool_sees_none_of_the_hosts_files(inside, tmp_path):
    code = f"inner({str(tmp_path)!r}), outside({str(tmp_path)!r})"
    assert inside(code, inner=os.path.exists, outside=os.path.exists) == (False, True)


def test_a_custom_final_answer_tool_runs_inside(inside):
    class Loud(FinalAnswerTool):
        def forward(self, answer):
            return answer.upper()

    assert inside("final_answer('ok')", final_answer=Loud()) == "OK"


def test_a_sandbox_tools_imports_are_installed(inside):
    def table(rows):
        from tabulate import tabulate

        return tabulate(rows, tablefmt="plain")

    assert inside("table([[1, 2]])", table=table) == "1  2"


def locked():
    with LOCK:
        return 1


@pytest.mark.parametrize(
    ("unsendable", "cause"),
    [(locked, "LOCK"), (Lazy(threading.Lock()), "factor"), (eval("lambda: 1"), "source")],
    ids=["global", "attribute", "no source"],
)
def test_a_tool_that_cannot_be_sent_names_cause_and_remedy(inside, unsendable, cause):
    with pytest.raises(errors.ToolRejectedError, match=rf"'stuck'.*{cause}.*host_tools=\['stuck'\]"):
        inside("1", stuck=unsendable)


@pytest.mark.client
def test_a_misspelt_sandbox_tool_does_not_run_on_the_host(bare):
    with pytest.raises(errors.ToolRejectedError, match=r"'lasy'.*'lazy'"):
        bare(sandbox_tools=["lasy"]).send_tools({"lazy": Lazy(1)})
