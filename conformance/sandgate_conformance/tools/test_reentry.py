"""A tool that uses its own executor from another thread, and the callers that must not be taken for one."""

import concurrent.futures as futures
import queue
import threading
import time

import pytest

from sandgate import errors
from sandgate.client import deadlocks

pytestmark = pytest.mark.client


def attempt(executor):
    try:
        return executor("1").output
    except errors.ReentryError:
        return "refused"


def joined(job):
    results = []
    thread = threading.Thread(target=lambda: results.append(job()), daemon=True)
    thread.start()
    thread.join(100)
    return results[0]


def pooled(job):
    return futures.ThreadPoolExecutor(1).submit(job).result(100)


def completed(job):
    return next(futures.as_completed([futures.ThreadPoolExecutor(1).submit(job)], 100)).result()


@pytest.mark.parametrize("elsewhere", [joined, pooled, completed])
def test_a_thread_that_the_tool_waits_for_is_refused(shared, elsewhere):
    shared.send_tools({"again": lambda: elsewhere(lambda: attempt(shared))})
    assert shared("again()").output == "refused"


def test_a_thread_that_the_tool_only_starts_takes_its_turn(shared, monkeypatch):
    monkeypatch.setattr(deadlocks, "OVERDUE_SECONDS", 0)
    jobs = []

    def start():
        jobs.append(pool.submit(attempt, shared))
        time.sleep(5 * deadlocks.LOOK_SECONDS)

    with futures.ThreadPoolExecutor(1) as pool:
        shared.send_tools({"start": start})
        shared("start()")
    assert jobs[0].result() == 1


def test_any_other_wait_ends_after_the_step(shared, monkeypatch):
    monkeypatch.setattr(deadlocks, "OVERDUE_SECONDS", 0)
    results, seen = queue.Queue(), []

    def again():
        threading.Thread(target=lambda: results.put(attempt(shared)), daemon=True).start()
        shared.interrupt()
        seen.append(results.get(timeout=100))

    shared.send_tools({"again": again})
    with pytest.raises(errors.SandgateError, match="interrupt"):
        shared("again()")
    assert seen == ["refused"] and shared("2").output == 2
