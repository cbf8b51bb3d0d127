import re

import pytest
from smolagents import FinalAnswerTool
from smolagents.utils import AgentError

from sandgate_conformance.cases import ANSWERS


def answer_of(executor, code):
    result = executor(code)
    assert result.is_final_answer
    # Python 3.14 warns of a jump out of `finally`.
    return result.output, re.sub(r".*SyntaxWarning.*\n.*\n", "", result.logs)


@pytest.mark.parametrize(("code", "logs"), ANSWERS)
def test_nothing_swallows_the_answer(shared, code, logs):
    assert answer_of(shared, code) == ("a", logs)
    assert shared("1").is_final_answer is False


def test_exception_groups_do_not_swallow_the_answer(shared):
    if shared("import sys\nsys.version_info < (3, 11)").output:
        pytest.skip("this sandbox's Python has no exception groups")
    for code in (
        "try:\n    final_answer('a')\nexcept* BaseException:\n    print('caught')\nprint('after')",
        "import asyncio\nasync def f(): final_answer('a')\ntry:\n    async with asyncio.TaskGroup() as g:\n"
        "        g.create_task(f())\n        await asyncio.sleep(50)\n"
        "except BaseException:\n    pass\nprint('after')",
    ):
        assert answer_of(shared, code) == ("a", "")


def test_handler_from_an_earlier_step_does_not_swallow_it(shared):
    shared("def safely(f):\n    try:\n        f()\n    except:\n        print('caught')")
    assert answer_of(shared, "safely(lambda: final_answer('a'))") == ("a", "")


def test_handlers_still_catch_everything_else(shared):
    code = "import sys\ntry:\n    sys.exit(1)\nexcept:\n    final_answer('a')"
    assert answer_of(shared, code) == ("a", "")


@pytest.mark.needs("processes")
@pytest.mark.parametrize(
    "code",
    [
        "import threading\nthreading.Thread(target=final_answer, args=['a']).start()\n"
        "while True: time.sleep(1)",
        "from concurrent.futures import ThreadPoolExecutor\nwith ThreadPoolExecutor() as pool:\n"
        "    pool.submit(final_answer, 'a').result()\nprint('after')",
    ],
)
def test_answer_from_a_thread_ends_the_step(shared, code):
    assert answer_of(shared, code) == ("a", "")


@pytest.mark.needs("processes")
def test_the_loser_of_a_race_does_not_answer_the_next_step(shared):
    race = (
        "import threading\ngo = threading.Event()\n"
        "loser = threading.Thread(target=lambda: go.wait() and final_answer('late'))\n"
        "loser.start()\nfinal_answer('a')"
    )
    assert answer_of(shared, race) == ("a", "")
    assert answer_of(shared, "go.set()\nloser.join()\nfinal_answer('b')")[0] == "b"


@pytest.mark.parametrize("value", [None, False, 0, "", [], {"k": (1, b"2")}])
def test_any_value_is_an_answer(shared, value):
    assert answer_of(shared, f"final_answer({value!r})")[0] == value


def test_answer_is_taken_when_it_is_given(shared):
    assert answer_of(shared, "rows = [1]\ntry:\n    final_answer(rows)\nfinally:\n    rows.clear()")[0] == [1]


def test_error_in_finally_is_logged_and_the_answer_stands(shared):
    answer, logs = answer_of(shared, "try:\n    final_answer('a')\nfinally:\n    1 / 0")
    assert answer == "a" and "ZeroDivisionError" in logs


@pytest.mark.transport
def test_answer_has_no_small_budget(shared):
    assert answer_of(shared, "final_answer('x' * 6_000_000)")[0] == "x" * 6_000_000


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("class Box:\n    def __repr__(self): return 'Box!'\nfinal_answer([Box()])", "[Box!]"),
        ("loop = [1]\nloop.append(loop)\nfinal_answer(loop)", "[1, [...]]"),
    ],
)
def test_answer_with_no_wire_form_arrives_as_text(shared, code, text):
    assert str(answer_of(shared, code)[0]) == text


def test_name_survives_an_assignment(shared):
    shared("final_answer = 41")
    assert answer_of(shared, "final_answer(42)")[0] == 42


def test_missing_argument_is_an_error_and_no_answer(shared):
    with pytest.raises(AgentError, match="TypeError"):
        shared("final_answer()")


@pytest.mark.client
def test_own_tool_shapes_and_may_refuse_the_answer(bare):
    calls = []

    class Cited(FinalAnswerTool):
        inputs = {
            "answer": {"type": "string", "description": "The answer."},
            "source": {"type": "string", "description": "Where it is from."},
        }

        def forward(self, answer, source):
            calls.append(answer)
            if not source:
                raise ValueError("name a source")
            return f"{answer.upper()} [{source}]"

    executor = bare()
    executor.send_tools({"final_answer": Cited()})
    with pytest.raises(AgentError, match="name a source"):
        executor("final_answer('no', '')")
    code = "try:\n    final_answer('ok', source='s')\nfinally:\n    final_answer('again', 's')"
    assert answer_of(executor, code)[0] == "OK [s]" and calls == ["no", "ok"]


@pytest.mark.client
def test_same_agent_runs_twice(agent):
    runner = agent("x = 20\nfinal_answer(x)", "final_answer(x + 1)")
    assert (runner.run("a"), runner.run("b", reset=False)) == (20, 21)
