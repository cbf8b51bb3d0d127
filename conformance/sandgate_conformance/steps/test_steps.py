"""What a step is: its namespace, its value and the Python that it runs on."""

import hashlib
import json

import pytest
from smolagents.utils import AgentError

from executor_api.codec import StandIn
from sandgate_conformance.cases import SABOTAGE, VALUES


@pytest.mark.parametrize(("code", "expected"), VALUES)
def test_output_is_the_last_value(shared, code, expected):
    result = shared(code)
    assert (result.output, result.is_final_answer) == (expected, False)


def test_definitions_last_between_steps(shared):
    shared("import os.path as paths\ndef area(r): return r * r * factor\nclass Shape: sides = 4")
    shared("factor = 3")
    assert shared("area(2), Shape.sides, paths.basename('a/b')").output == (12, 4, "b")


def test_work_before_an_error_is_kept(shared):
    with pytest.raises(AgentError):
        shared("before = 1\n1 / 0\nbefore = 2")
    assert shared("before").output == 1


def test_own_names_come_before_those_that_need_no_import(make):
    executor = make()
    executor("from datetime import datetime\nlog = []\nqueue = [1]")
    assert executor("datetime(2024, 1, 2).day, log, queue").output == (2, [], [1])


def test_code_runs_before_any_tool_is_sent(bare):
    executor = bare()
    assert executor("1 + 1").output == 2
    result = executor("final_answer('alone')")
    assert (result.output, result.is_final_answer) == ("alone", True)


def test_awaitables_last_between_steps(shared):
    shared(
        "import asyncio\nawait asyncio.sleep(0)\ntask = asyncio.ensure_future(asyncio.sleep(0.05, 'later'))"
    )
    assert shared("asyncio.run(asyncio.sleep(0, 'between'))").output == "between"
    assert shared("await task").output == "later"


def test_modules_in_the_workspace_can_be_imported_at_once(shared):
    code = (
        "import importlib\nfound = []\nfor n in range(20):\n    with open(f'made{n}.py', 'w') as f:\n"
        "        f.write(f'n = {n}')\n    found.append(importlib.import_module(f'made{n}').n)\nfound"
    )
    assert shared(code).output == list(range(20))


def test_file_in_the_workspace_does_not_hide_the_standard_library(shared):
    shared("with open('colorsys.py', 'w') as f:\n    f.write('raise SystemError')")
    assert shared("import colorsys\ncolorsys.rgb_to_hsv(0, 0, 0)").output == (0, 0, 0)


@pytest.mark.parametrize(
    "code",
    [
        "'x' * 20_000_000",
        "list(range(1_000_000))",
        "loop = []\nloop.append(loop)\nloop",
        "x = [1]\nfor _ in range(100):\n    x = [x, x]",
        "x = []\nfor _ in range(5000):\n    x = [x]",
        "class Bad:\n    def __repr__(self): raise ValueError\nBad()",
        "itertools.count()",
        "lambda: 1",
    ],
)
def test_awkward_last_value_becomes_a_stand_in(shared, code):
    output = shared(code).output
    assert isinstance(output, StandIn) and 0 < len(output.text) <= 20_000


def test_last_value_is_not_used_up(shared):
    shared("numbers = (n for n in range(3))")
    assert shared("list(numbers)").output == [0, 1, 2]


def test_code_cannot_break_the_guest_by_accident(make):
    executor = make()
    executor.send_tools({"twice": lambda x: x * 2})
    for code in SABOTAGE:
        executor(code)
        result = executor("print('ok')\n{1: twice(b'a')}")
        assert (result.output, result.logs) == ({1: b"aa"}, "ok\n"), code
        with pytest.raises(AgentError, match="ZeroDivisionError"):
            executor("1 / 0")


def test_pip_line_names_the_remedy(shared):
    for line in (
        "!pip install -q no-such-thing",
        "%pip install no-such-thing>=1",
        "!python -m pip install no-such-thing",
    ):
        with pytest.raises(AgentError, match=r"no-such-thing cannot be installed.*packages="):
            shared(line)


def test_pip_line_for_what_is_there_is_harmless(make):
    result = make(packages=["tabulate"])("%pip install -U tabulate\nimport tabulate\ntabulate.__name__")
    assert result.output == "tabulate" and "Already installed: tabulate" in result.logs


def test_a_thread_pool_runs_its_jobs(shared):
    code = (
        "import concurrent.futures as cf\nready = []\n"
        "with cf.ThreadPoolExecutor(1, initializer=ready.append, initargs=[1]) as pool:\n"
        "    jobs = [pool.submit(divmod, 7, n) for n in range(2)]\n"
        "    sizes = list(pool.map(len, ['a', 'bc']))\n"
        "len(list(cf.as_completed(jobs))), type(jobs[0].exception()).__name__, jobs[1].result(), sizes, ready"
    )
    assert shared(code).output == (2, "ZeroDivisionError", (7, 0), [1, 2], [1])


@pytest.mark.parametrize("wait", ["select.select([], [], [], 0.1)", "select.poll().poll(100)"])
def test_select_waits_for_its_timeout(shared, wait):
    assert shared(f"import select\nbegan = time.monotonic()\n{wait}\ntime.monotonic() - began").output > 0.09


def test_keys_can_be_derived(shared):
    arguments = "sha256", b"password", b"salt", 50, 40
    assert shared(f"import hashlib\nhashlib.pbkdf2_hmac{arguments}").output == hashlib.pbkdf2_hmac(*arguments)


def test_a_tools_exception_is_caught_as_code_expects(make):
    executor = make()
    executor.send_tools({"parse": json.loads, "look": lambda key: {}[key]})
    code = (
        "import json\ntry:\n    parse('{')\nexcept json.JSONDecodeError:\n"
        "    try:\n        look((1, 'a'))\n    except KeyError as error:\n        key = error.args[0]\nkey"
    )
    assert executor(code).output == (1, "a")
