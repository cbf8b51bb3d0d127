import pytest

from tests.faults import fault_run
from tests.faults.history import violations


@pytest.mark.timeout(600)
def test_a_short_run_breaks_no_promise(tmp_path):
    summary, found = fault_run.run(tmp_path, faults=24, seed=1)
    assert found == []
    assert set(summary["faults"]) == set(fault_run.WEIGHTS) and summary["steps"]["ok"] > 50


def history():
    events = {
        "begin": {"kind": "step", "session": "s", "size": 0, "raced": False},
        "mark": {"session": "s"},
        "streamed": {"text": "t\nt\n"},
        "end": {
            "outcome": "ok",
            "seconds": 1,
            "logs": "t\nt\n",
            "output": ["t", "s", "t", 1, 0],
            "message": "",
        },
        "holdings": {"threads": 1, "descriptors": 5},
    }
    return {name: {"event": name, "worker": "w", "token": "t", **fields} for name, fields in events.items()}


@pytest.mark.parametrize(
    ("event", "change", "keep_original", "complaint"),
    [
        ("mark", {}, True, "ran 2 times"),
        ("mark", {"session": "other"}, False, "another session"),
        ("streamed", {"text": "u\n"}, False, "was streamed"),
        ("end", {"logs": "u\n"}, False, "has the logs"),
        ("end", {"output": ["t", "s", "t", 1, 1]}, False, "gave"),
        ("end", {"outcome": "untyped"}, False, "ended with untyped"),
        ("end", {"outcome": "interrupted"}, False, "ended with interrupted"),
        ("end", {"seconds": 999}, False, "took 999"),
        ("end", {"token": "u"}, False, "never ended"),
        ("holdings", {"descriptors": 50}, True, "leaked descriptors"),
    ],
)
def test_the_judge_notices(event, change, keep_original, complaint):
    events = history()
    assert list(violations(events.values(), set())) == []
    events["extra" if keep_original else event] = events[event] | change
    assert complaint in " ".join(violations(events.values(), set()))
