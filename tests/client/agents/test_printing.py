"""No value that a step leaves ends an agent's run, though smolagents prints it and copies it into memory."""

import collections
import io
import json
import math
import sys
from fractions import Fraction

import pytest
import smolagents
from rich.console import Console
from smolagents.monitoring import AgentLogger, LogLevel

import sandgate
from sandgate_conformance.scripted import ScriptedModel

SET_UP = """
import collections, dataclasses, math, pathlib, types
from fractions import Fraction
big = math.factorial(2000)
Point = collections.namedtuple('Point', 'x y')
def nested(wrap, depth):
    value = big
    for _ in range(depth):
        value = wrap(value)
    return value
"""
EXACT = [
    "big",
    "-big ** 9",
    "[1, {'a': (big,)}]",
    "{big: 1}",
    "{frozenset({big})}",
    "collections.Counter({big: big})",
    "collections.deque([big])",
    "Point(big, Fraction(big + 1, big))",
    "types.SimpleNamespace(n=big)",
    "Fraction(1, big)",
    "[range(big)]",
    "range(big, big + 3)",
    "slice(big)",
    "nested(lambda inner: [inner], 190)",
    r"'a\ud800b'",
    r"'\udc00' * 30_000",
    r"{'\ud800': ['\ud800']}",
    r"pathlib.PurePosixPath('\udcff')",
    "'[/bold] [link=x'",
]
LAST_ONLY = [
    "nested(lambda inner: [inner], 5000)",
    "nested(lambda inner: collections.ChainMap({1: inner}), 90)",
    "type('Bad', (), {'__repr__': lambda self: 1 / 0})()",
    r"type('Odd', (), {'__str__': lambda self: '\ud800[/]'})()",
    "'[' + '1' * 5000 + ']'",
    "['[' * 5000 + ']' * 5000]",
]


@pytest.fixture(scope="module")
def executor():
    with sandgate.SandboxExecutor("process") as made:
        made(SET_UP)
        yield made


def build(kind, *steps, tools=(), encoding="utf-8", **options):
    terminal = Console(file=io.TextIOWrapper(io.BytesIO(), encoding))
    return kind(list(tools), ScriptedModel(*steps), logger=AgentLogger(LogLevel.INFO, terminal), **options)


def run(agent):
    result = agent.run("go", return_full_result=True)
    assert [step.get("error") for step in result.steps[1:]] == [None] * (len(result.steps) - 1)
    # As a model's client would send it.
    messages = [message.dict() for message in agent.write_memory_to_messages()]
    json.dumps(messages, ensure_ascii=False).encode()
    return result.output


@pytest.mark.parametrize("code", EXACT)
def test_a_last_value_and_an_answer_stay_equal(executor, code):
    scope, limit = {}, sys.get_int_max_str_digits()
    exec(SET_UP, scope)
    agent = build(smolagents.CodeAgent, code, f"final_answer({code})", executor=executor)
    agreed = [run(agent) == eval(code, scope), agent.memory.steps[1].action_output == eval(code, scope)]
    assert agreed == [True, True] and sys.get_int_max_str_digits() == limit


@pytest.mark.parametrize("code", LAST_ONLY)
def test_the_run_goes_on(executor, code):
    assert run(build(smolagents.CodeAgent, code, "final_answer(1)", executor=executor)) == 1


def test_the_model_reads_the_digits_and_the_caller_gets_numbers(executor):
    steps = "big", "final_answer([big, Fraction(1, big), collections.Counter(a=big)])"
    agent = build(sandgate.CodeAgent, *steps, executor=executor)
    assert list(map(isinstance, run(agent), (int, Fraction, collections.Counter))) == [True] * 3
    assert "snippet:\n33162750924506332411" in agent.memory.steps[1].observations
    agent.replay(detailed=True)


def test_a_direct_caller_gets_exact_types(executor):
    assert type(executor("big").output) is int
    assert executor.sandbox.run("Fraction(big, 1)").text.startswith("Fraction(331627")
    assert executor.sandbox.run("[range(big)]").text.startswith("[range(0, 331627")


def test_a_console_that_lacks_a_character(executor):
    agent = build(sandgate.CodeAgent, r"final_answer('\U0001f642')", executor=executor, encoding="cp1252")
    assert run(agent) == "\U0001f642"


def test_a_managed_agent_and_the_interpreter_tool(executor):
    code = "import math\nfinal_answer([math.factorial(2000)])"
    member = build(smolagents.CodeAgent, code, name="member", description="Counts.")
    step = "final_answer([member('go'), python_interpreter('import math; math.factorial(2000)')])"
    tools = [smolagents.PythonInterpreterTool()]
    reports = run(build(smolagents.CodeAgent, step, tools=tools, managed_agents=[member], executor=executor))
    assert [str(math.factorial(2000) // 10**5700) in report for report in reports] == [True, True]


def test_frames_and_arrays_keep_their_types():
    import numpy as np
    import pandas as pd

    from sandgate.adapters.smolagents.printing import printable

    numbers = np.array([1, math.factorial(2000)], dtype=object)
    series = pd.Series(numbers, dtype=object)
    for value in (numbers, series, series.to_frame(), pd.DataFrame({"a": [1.5]})):
        got = printable(value, is_answer=True)
        assert type(got) is type(value) and np.all(got == value) and "1" in str(got)
