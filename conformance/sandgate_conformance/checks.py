"""What many cases ask of a sandbox, and how they wait for it."""

import time


def value(box, code):
    result = box.run(code)
    assert result.error is None, result.error.message
    return result.value


def eventually(condition, seconds=60):
    """Return the first true result of `condition`."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause := min(2 * pause, 0.05))
    return result


def first_line(process):
    eventually(lambda: b"\n" in process.output().stdout)
    return process.output().stdout
