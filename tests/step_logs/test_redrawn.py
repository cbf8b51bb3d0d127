"""A step's logs keep the last state of a line that was redrawn."""

import itertools
import random
import sys

import pytest

from executor_api import logs
from executor_api.logs import CappedLog, StepLog

UP, ERASE = "\x1b[A", "\x1b[2K"


def logged(*writes, size=None, limit=10_000):
    """Each write is text for stdout, or a list that holds text for stderr."""
    log = StepLog(limit)
    for write in writes:
        text = "".join(write)
        for start in range(0, len(text), size or len(text)):
            log.append(text[start : start + (size or len(text))], isinstance(write, list))
    return str(log)


def redraws(form):
    return "".join(form.format(n) for n in range(1000, 2000))


@pytest.mark.parametrize("size", [None, 1, 7])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (redraws("\r{}") + "\n", "1999\n"),
        (redraws("{}\r") + "\n", "1999\r\n"),
        (redraws("{}\r") + "42\n", "42\n"),
        (redraws("\r\x1b[K{}") + "\n", "1999\n"),
        (redraws(ERASE + "\x1b[1G{}") + "\n", "1999\n"),
        (redraws("\r{}\x1b[K") + "\n", "1999\n"),
        (redraws("\r{}\x1b[0m") + "\r\x1b[?25h\n", "1999\x1b[0m\r\x1b[?25h\n"),
        ("at 0000" + redraws("\b\b\b\b{}") + "\n", "at 1999\n"),
        ("at 0000" + redraws("\x1b[4D{}") + "\n", "at 1999\n"),
        ("0\n" + redraws(UP + ERASE + "{}\n"), "1999\n"),
        ("0\n" + redraws("\x1b[F{}\n"), "1999\n"),
        ("0\n0\n" + redraws("\x1b[2A\x1b[Ja{0}\nb{0}\n"), "a1999\nb1999\n"),
        (redraws("\router {0}\n\rinner {0}" + UP) + "\n\n", "outer 1999\ninner 1999\n"),
        ("0\n0" + redraws("\r" + ERASE + "\x1b[1A" + ERASE + "a{0}\nb{0}") + "\n", "a1999\nb1999\n"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_line_keeps_its_last_state(text, expected, size):
    assert logged("before\n", text, "after\n", size=size) == f"before\n{expected}after\n"


def test_a_redraw_leaves_the_other_streams_text():
    assert logged("score ", ["\r1%"], "42", ["\r2%"], ["\r3%"], "\n") == "score 423%\n"
    assert logged("result\n", [UP + ERASE + "\n"]) == "result\n"


def test_a_bar_that_makes_way_for_a_line_is_gone():
    assert logged(["\r10%", "\r   \r"], "note\n", ["\r20%\n"]) == "note\n20%\n"


@pytest.mark.parametrize("limit", [1, 7, 100, 100_000])
def test_text_that_redraws_nothing_is_only_capped(limit):
    chance = random.Random(limit)
    parts = ["a", "bc", "\n", "\r\n", "\r\r\n", "\x1b[31m", "\x1b", "x" * 3000, "line\r\n" * 150]
    for _ in range(40):
        text = "".join(chance.choices(parts, k=chance.randrange(1, 30))) + chance.choice(["", "\r"])
        plain = CappedLog(limit)
        plain.append(text)
        assert logged(text, size=chance.choice([None, 3, 50, 5000]), limit=limit) == str(plain)


def test_reading_the_log_does_not_end_a_redraw():
    log = StepLog(100)
    log.append("one\r")
    assert str(log) == "one\r"
    log.append("two")
    assert str(log) == "two"


def test_an_exception_at_any_instruction_leaves_a_log_that_works(monkeypatch):
    """The code's own signal handler can raise while the guest adds to its log."""
    monkeypatch.setattr(logs, "_ROWS", 3)
    writes = ["a\n\n", f"{UP}{UP}\x1b[J", "\n" * 5, "\n" + UP + "x" * 5000]

    def write_until(instruction):
        log, counted = StepLog(100), itertools.count()

        def trace(frame, event, argument):
            frame.f_trace_opcodes = True
            if frame.f_code.co_filename == logs.__file__ and next(counted) == instruction:
                raise TimeoutError
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            for text in writes:
                log.append(text)
        except TimeoutError:
            return log
        finally:
            sys.settrace(earlier)

    for instruction in itertools.count():
        if (log := write_until(instruction)) is None:
            break
        log.append(f"x{UP}y\n\n\n\nend")
        assert str(log).endswith("end"), instruction
    assert instruction > 100
