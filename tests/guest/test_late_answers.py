"""Which task a thread's final answer belongs to."""

import pytest

SET_UP = """
import asyncio, threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
go, done, refusals = threading.Event(), threading.Event(), []
def answer():
    go.wait()
    try:
        final_answer('thread')
    except RuntimeError as error:
        refusals.append(str(error))
    finally:
        done.set()
class Worker(threading.Thread):
    def run(self): answer()
def hand_on():
    go.wait()
    threading.Thread(target=answer).start()
"""
LET_IT_ANSWER = "go.set()\ndone.wait()\n'step'"
WORK = {
    "thread": "threading.Thread(target=answer).start()",
    "subclass": "Worker().start()",
    "timer": "threading.Timer(0, answer).start()",
    "thread of a thread": "threading.Thread(target=hand_on).start()",
    "job": "pool = ThreadPoolExecutor(1)\npool.submit(answer)",
    "queued job": "pool = ThreadPoolExecutor(1)\npool.submit(go.wait)\npool.submit(answer)",
    "to_thread": "task = asyncio.create_task(asyncio.to_thread(answer))\nawait asyncio.sleep(0)",
}


@pytest.fixture
def guest(fresh):
    fresh.declare()
    fresh.value(SET_UP)
    return fresh


def outcome(guest, code):
    result = guest.run(code)
    return result["value"], result["final"]


@pytest.mark.parametrize("work", WORK)
def test_work_that_outlasts_an_answer_cannot_answer_a_later_step(guest, work):
    assert outcome(guest, f"{WORK[work]}\nfinal_answer('first')") == ("first", True)
    assert outcome(guest, LET_IT_ANSWER) == ("step", False)
    assert "began before the last final answer" in guest.value("refusals[0]")


def test_a_timer_whose_function_is_final_answer_cannot_answer_the_next_task(guest):
    guest.value("timer = threading.Timer(0, final_answer, ['late'])\nfinal_answer('first')")
    assert outcome(guest, "timer.start()\ntimer.join()\n'step'") == ("step", False)


def test_an_answer_that_is_still_being_made_cannot_answer_the_next_task(guest):
    guest.value(
        "class Slow:\n    def __repr__(self):\n        done.set()\n        go.wait()\n        return 'late'\n"
        "thread = threading.Thread(target=final_answer, args=[Slow()])\n"
        "thread.start()\ndone.wait()\nfinal_answer('first')"
    )
    assert outcome(guest, "go.set()\nthread.join()\n'step'") == ("step", False)


@pytest.mark.parametrize("work", ["thread", "queued job"])
def test_work_can_answer_a_later_step_of_its_own_task(guest, work):
    guest.value("final_answer('an earlier task')")
    guest.value(f"{WORK[work]}\nNone")
    assert outcome(guest, LET_IT_ANSWER) == ("thread", True)


@pytest.mark.parametrize(
    "use",
    ["pool.submit({}).result()", "await asyncio.to_thread({})", "other_pool.apply({})"],
)
def test_a_pool_that_outlasts_an_answer_can_answer_with_a_new_job(guest, use):
    pools = "pool, other_pool = ThreadPoolExecutor(1), ThreadPool(1)"
    guest.value(f"{pools}\n{use.format('go.set')}\nfinal_answer('first')")
    assert outcome(guest, use.format("answer")) == ("thread", True)


def test_a_thread_that_threading_did_not_start_can_answer(guest):
    code = "import _thread\n_thread.start_new_thread(lambda: (threading.current_thread(), answer()), ())"
    assert outcome(guest, f"{code}\n{LET_IT_ANSWER}") == ("thread", True)
