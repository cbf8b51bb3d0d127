"""What a model reads when its code fails."""

import re

import pytest
from smolagents.utils import AgentError


@pytest.fixture
def error_of(shared):
    def run(code):
        with pytest.raises(AgentError) as caught:
            shared(code)
        text = str(caught.value)
        assert "\x1b" not in text and "sandgate_guest" not in text and "__sandgate" not in text
        assert shared("1").output == 1
        return re.sub(r"<step \d+>", "<step>", text)

    return run


@pytest.mark.transport
def test_traceback_has_the_models_lines_and_no_others(shared, error_of):
    shared("import json\n\ndef parse(text):\n    return json.loads(text)")
    assert error_of("x = 1\nparse('{')").startswith(
        "Traceback (most recent call last):\n"
        "  File \"<step>\", line 2\n    parse('{')\n"
        '  File "<step>", line 4, in parse\n    return json.loads(text)\n'
        "JSONDecodeError: Expecting property name"
    )


def test_lines_of_a_module_in_the_workspace_are_shown(shared, error_of):
    shared("with open('mine.py', 'w') as f:\n    f.write('def fail():\\n    return [][0]')")
    assert '"mine.py", line 2, in fail\n    return [][0]' in error_of("import mine\nmine.fail()")


@pytest.mark.parametrize(
    ("code", "pattern"),
    [
        ("x = 1\ny = (2 +* 3)", r"line 2\n    y = \(2 \+\* 3\)\n +\^\nSyntaxError"),
        ("if True:\nx = 1", "IndentationError"),
        ("x = 1\nreturn x", "line 2\n    return x\n.*\nSyntaxError: 'return' outside"),
        ("x = '\0'", "null bytes"),
        ("s = '\u2028\x0c'\n1 / 0", "line 2\n    1 / 0\n"),
        ("d = {}\nfor k in 'a':\n    d[k] += 1", r"line 3\n    d\[k\] \+= 1\nKeyError: 'a'"),
        ("import asyncio\nawait asyncio.sleep(0)\n1 / 0", "line 3\n    1 / 0\nZeroDivisionError"),
        (
            "try:\n    {}['k']\nexcept KeyError as e:\n    raise ValueError('v') from e",
            "(?s)KeyError.*caused.*ValueError: v",
        ),
        ("try:\n    {}['k']\nexcept KeyError:\n    1 / 0", "(?s)KeyError.*handled.*ZeroDivisionError"),
        (
            "a, b = ValueError('a'), ValueError('b')\na.__cause__ = b\nb.__cause__ = a\nraise a",
            "ValueError: a$",
        ),
        ("raise ValueError('\\x1b[31mred\\x1b[0m')", "ValueError: red$"),
        ("raise ValueError('\\ud800')", r"ValueError: \\ud800"),
        ("class Odd(Exception):\n    def __str__(self): raise TypeError\nraise Odd", "Odd"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt$"),
        ("raise GeneratorExit", "GeneratorExit$"),
        ("import sys\nsys.exit(3)", "SystemExit: 3\nHint: .*final_answer"),
        ("exit()", "SystemExit"),
        ("input('Name? ')", r"input\(\) cannot be used"),
        ("import no_such_thing", "ModuleNotFoundError.*\nHint: no_such_thing is not installed.*packages="),
        ("tally = 1\ntaly", "Did you mean 'tally'"),
        (
            "raise OSError(__import__('errno').ENOSPC, 'No space')",
            "is full.*Delete files",
        ),
        ("import asyncio\nasync def f(): asyncio.run(None)\nasyncio.run(f())", "Hint: .*`await f"),
    ],
)
def test_error_says(error_of, code, pattern):
    assert re.search(pattern, error_of(code))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def f(): f()\nf()", "RecursionError"),
        ("def f(): g()\ndef g(): f()\nf()", "RecursionError"),
        ("raise ValueError('x' * 5_000_000)", "ValueError"),
        ("x = [" + "1, " * 50_000 + "1 / 0]", "ZeroDivisionError"),
        ("x = [" + "1, " * 50_000 + "1 1]", "SyntaxError"),
        (
            "e = None\nfor n in range(500):\n    e, c = KeyError(n), e\n    e.__cause__ = c\nraise e",
            "KeyError: 499",
        ),
    ],
    ids=["recursion", "mutual recursion", "message", "line", "syntax", "chain"],
)
def test_error_is_short(error_of, code, name):
    text = error_of(code)
    assert name in text and len(text) < 5000


def test_members_of_a_group_are_shown(shared, error_of):
    if shared("import sys\nsys.version_info < (3, 11)").output:
        pytest.skip("this sandbox's Python has no exception groups")
    text = error_of("e = KeyError(1)\ne.add_note('a note')\nraise ExceptionGroup('g', [e] + [OSError()] * 9)")
    assert "| KeyError: 1\n  | a note" in text and "7 more" in text


@pytest.mark.parametrize(
    ("code", "advice"),
    [
        ("import subprocess\nsubprocess.run(['true'])", "cannot start processes"),
        ("!true", "cannot start processes"),
        ("import multiprocessing\nwith multiprocessing.Pool(1): pass", "cannot start processes"),
        ("import threading\nthreading.Thread().start()", "no threads"),
    ],
)
def test_processes_and_threads_work_or_get_advice(shared, error_of, code, advice):
    if shared("import sys\nsys.platform").output == "emscripten":
        assert advice in error_of(code)
    else:
        assert shared(code).logs == ""
