"""Checkpoints, forks, saved files, and going back after a failure."""

import pytest

from sandgate import Sandbox, errors
from sandgate_conformance.checks import value

SET_UP = """
import math, pathlib
rows = alias = [1, 2]
def total():
    return sum(rows) + math.floor(twice(0.5))
pathlib.Path("kept.txt").write_text("first")
"""
CHANGE = """
rows.append(30)
later = 1
pathlib.Path("kept.txt").write_text("second")
pathlib.Path("later.txt").write_text("later")
"""
LOOK = """
[total(), rows is alias, "later" in globals(), {p.name: p.read_text() for p in pathlib.Path().glob("*.txt")}]
"""
FIRST = [4, True, False, {"kept.txt": "first"}]
SECOND = [34, True, True, {"kept.txt": "second", "later.txt": "later"}]
TOOLS = {"twice": lambda number: 2 * number}


@pytest.fixture(scope="module")
def kept(backend, arguments_for):
    with Sandbox(**arguments_for(backend), tools=TOOLS) as made:
        value(made, SET_UP)
        yield made


@pytest.fixture
def box(kept):
    with kept.checkpoint() as before:
        yield kept
        kept.restore(before)
        kept.take_notice()


def test_checkpoints_are_restored_in_any_order_and_any_number_of_times(box):
    with box.checkpoint() as first:
        value(box, CHANGE)
        with box.checkpoint() as second:
            for checkpoint, expected in [(first, FIRST), (second, SECOND), (first, FIRST), (first, FIRST)]:
                assert box.restore(checkpoint) == []
                result = box.run(LOOK)
                assert result.value == expected
                assert "went back to a checkpoint" in result.logs
                value(box, "rows.clear()")
    with pytest.raises(errors.CheckpointNotFoundError, match="released"):
        box.restore(first)


def test_a_generator_is_either_kept_or_named(box):
    value(box, "numbers = (n for n in range(5))\nnext(numbers)")
    with box.checkpoint() as checkpoint:
        value(box, "next(numbers)")
        assert box.restore(checkpoint) == checkpoint.left_out
    if checkpoint.exact:
        assert (checkpoint.left_out, value(box, "next(numbers)")) == ([], 1)
    else:
        assert checkpoint.left_out == ["numbers"]
        assert checkpoint.why_by_value
        assert "numbers (" in box.take_notice()
        assert box.run("numbers").error.type == "NameError"


def test_a_fork_and_a_loaded_file_each_go_their_own_way(box, backend, arguments_for, tmp_path):
    value(box, "numbers = (n for n in range(5))")
    assert box.save(tmp_path / "saved") == ["numbers"]
    with box.fork() as fork:
        value(fork, CHANGE)
        assert (value(fork, LOOK), value(box, LOOK)) == (SECOND, FIRST)
    options = {name: given for name, given in arguments_for(backend).items() if name != "backend"}
    with Sandbox.load(tmp_path / "saved", tools=TOOLS, **options) as loaded:
        result = loaded.run(LOOK)
    assert result.value == FIRST
    assert "numbers (" in result.logs


@pytest.mark.transport
def test_a_failed_step_and_a_lost_sandbox_both_go_back(backend, arguments_for):
    with Sandbox(**arguments_for(backend), tools=TOOLS, rollback_on_error=True) as box:
        # Several pieces of state, which do not compress.
        value(box, f"{SET_UP}\nimport os\nnoise = os.urandom(2_500_000)\nends = noise[:9] + noise[-9:]")
        for ending, replaced in [("1 / 0", False), ("os._exit(1)", True)]:
            error = box.run(f"{CHANGE}\n{ending}").error
            assert (error.rolled_back, error.sandbox_replaced) == (True, replaced), error.message
            assert value(box, LOOK) == FIRST
            assert value(box, "ends == noise[:9] + noise[-9:]")
