"""Interrupts, and the code's own signal handlers, at the worst moments."""

import re
import signal

import pytest

from executor_api import framing


def test_idle_and_late_interrupts_are_ignored(fresh):
    request = fresh.start("1")
    fresh.finish(request)
    fresh.process.send_signal(signal.SIGINT)
    fresh.ask("installed")
    request, late = fresh.start("import time\ntime.sleep(0.2)\n2"), request
    fresh.notify("interrupt", request=late)
    assert fresh.finish(request)["value"] == 2


def test_notice_and_signal_together_interrupt_once(fresh):
    request = fresh.start(
        "import time\ntry:\n    print(1)\n    time.sleep(50)\n"
        "finally:\n    print(2)\n    time.sleep(0.3)\n    print(3)"
    )
    fresh.read_until(lambda: fresh.output)
    fresh.process.send_signal(signal.SIGINT)
    fresh.read_until(lambda: "2" in fresh.logs)
    fresh.notify("interrupt", request=request)
    fresh.process.send_signal(signal.SIGINT)
    assert fresh.finish(request)["failure"]["kind"] == "interrupted" and "3" in fresh.logs


def test_interrupt_that_arrives_with_its_request(guest):
    run = framing.pack({"op": "run", "id": 10**6, "step": 10**6, "options": {}}, b"while True: pass")
    guest.write(run + framing.pack({"op": "interrupt", "request": 10**6}))
    assert guest.finish(10**6)["failure"]["kind"] == "interrupted"


def test_interrupt_reaches_code_that_ignores_sigint(fresh):
    assert fresh.is_interrupted("import signal\nsignal.signal(2, signal.SIG_IGN)\nprint(1)\ntime.sleep(50)")


def test_interrupt_reaches_a_repr_that_never_returns(fresh):
    assert fresh.is_interrupted(
        "class C:\n    def __repr__(self):\n        print(1)\n        while 1: pass\nC()"
    )


def test_interrupts_and_alarms_never_tear_a_frame(fresh):
    fresh.declare(echo=lambda x: x)
    for size in (1, 300, 70_000, 900_000) * 5:
        assert fresh.is_interrupted(f"while True:\n    print('é' * {size})\n    echo(bytes({size}))")
    code = (
        "import signal\ndef ring(*_): raise TimeoutError\nsignal.signal(signal.SIGALRM, ring)\n"
        "for n in range(100):\n    try:\n        signal.setitimer(0, 0.0001 * (n + 1))\n"
        "        while True: print('x' * 5000)\n    except TimeoutError: pass\nsignal.alarm(1)\necho(7)"
    )
    assert fresh.value(code) == 7


# Runs `work` again and again. Each run calls `strike` at a new bytecode of the guest's output path.
AT_EACH_BYTECODE = """
import signal, sys

PARTS = (".output", ".link", ".interrupts", ".threaded", ".transports")

def at_each_bytecode(work, strike):
    def trace(frame, event, _):
        if not frame.f_globals["__name__"].endswith(PARTS):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and len(struck) < runs and (frame.f_code, frame.f_lasti) not in struck:
            struck.add((frame.f_code, frame.f_lasti))
            strike()
        return trace

    struck, runs, caught = set(), 0, 0
    sys._getframe().f_trace_opcodes = True  # Python 3.12 must know before the tracing begins.
    while len(struck) == runs:
        runs += 1
        print(f"<{runs}", end=">")
        try:
            sys.settrace(trace)
            work()
        except TimeoutError:
            caught += 1
        sys.settrace(None)
    return len(struck), caught

def throw(*_):
    raise TimeoutError

signal.signal(signal.SIGUSR1, throw)
"""


@pytest.fixture
def traced(fresh):
    fresh.declare(echo=lambda x: x)
    fresh.value(AT_EACH_BYTECODE)
    return fresh


def test_a_handler_that_raises_at_any_bytecode_loses_no_output(traced):
    strikes, caught = traced.value(
        "at_each_bytecode(lambda: (print('x'), echo(1)), lambda: signal.raise_signal(signal.SIGUSR1))"
    )
    assert strikes > 300 and caught > strikes // 2
    assert re.findall(r"<(\d+)>", traced.logs) == [str(run) for run in range(1, strikes + 2)]


def test_an_exception_at_any_bytecode_of_a_print_leaves_the_step_stoppable(traced):
    request = traced.start(
        "strikes, _ = at_each_bytecode(lambda: print('x' * 70_000), throw)\n"
        "echo(print('end'))\nwhile True: pass"
    )
    traced.read_until(lambda: traced.output and traced.output[-1][1].endswith("end\n"))
    traced.notify("interrupt", request=request)
    assert traced.finish(request)["failure"]["kind"] == "interrupted" and traced.value("strikes") > 300


@pytest.mark.slow
def test_a_print_from_within_any_bytecode_tears_no_frame(traced):
    strikes, _ = traced.value("at_each_bytecode(lambda: echo(1), lambda: print('y' * 70_000))")
    printed = traced.logs.count("y")
    assert strikes > 300 and printed == 70_000 * strikes


def test_a_handler_that_the_code_left_neither_repeats_nor_loses_a_step(fresh):
    fresh.value(
        "import os, signal, subprocess, sys\nruns = 0\n"
        "def throw(_, frame):\n"
        "    while frame and frame.f_code.co_name != 'allow': frame = frame.f_back\n"
        "    if not frame: raise TimeoutError\n"
        "signal.signal(signal.SIGUSR1, throw)\nassert signal.getsignal(signal.SIGUSR1) is throw"
    )
    for count in range(1, 300):
        request = fresh.start("runs += 1")
        for _ in range(count % 50):
            fresh.process.send_signal(signal.SIGUSR1)
        assert fresh.finish(request)["value"] == count


# Each step is interrupted at a new place in asyncio. Python handles signals as a call begins or returns.
AT_EACH_CALL_IN_ASYNCIO = """
import _signal, asyncio, sys

struck = set()

def strike(frame, event, _):
    place = frame.f_code, frame.f_lasti, event
    if frame.f_globals["__name__"].startswith("asyncio") and event != "c_call" and place not in struck:
        struck.add(place)
        sys.setprofile(None)
        land(frame)

def directly(frame):
    _signal.getsignal(_signal.SIGINT)(_signal.SIGINT, frame)

def during_other_work(frame):
    # As on Wasm, where a signal flushes the output, and the client answers that with an interrupt.
    interrupts = _signal.getsignal(_signal.SIGINT).__self__
    interrupts.pending = lambda: directly(sys._getframe())
    interrupts.deliver(frame)

def during_own_handler(frame):
    _signal.signal(_signal.SIGUSR2, lambda number, landed: directly(sys._getframe()))
    # The interpreter calls the handler that the guest has wrapped, which `getsignal` would hide.
    sys.modules[_signal.signal.__module__]._get_handler(_signal.SIGUSR2)(_signal.SIGUSR2, frame)

land = directly

async def turn():
    for _ in range(3):
        await asyncio.sleep(0)
    return 1

await turn()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "how"),
    [
        ("await turn()", "directly"),
        ("asyncio.run(turn())", "directly"),
        ("asyncio.run(turn())", "during_other_work"),
        ("asyncio.run(turn())", "during_own_handler"),
    ],
)
def test_an_interrupt_at_any_call_in_asyncio_spoils_no_later_step(fresh, code, how):
    fresh.value(AT_EACH_CALL_IN_ASYNCIO)
    fresh.value(f"land = {how}\nNone")
    strikes = -1
    while strikes < (strikes := fresh.value("sys.setprofile(None)\nlen(struck)")):
        fresh.value("sys.setprofile(strike)")
        result = fresh.run(f"try: ended = {code}\nexcept BaseException as error: ended = error; raise\nended")
        assert result.get("value") == 1 or result["failure"]["kind"] == "interrupted"
        assert not fresh.value("sys.setprofile(None)\nisinstance(ended, Exception) and repr(ended)")
        assert fresh.value("sys.setprofile(None)\nawait turn() + asyncio.run(turn())") == 2
    assert strikes > 40


ANSWER_FROM_A_THREAD = """
import _thread

def answer(given):
    try:
        final_answer(1)
    finally:
        given.release()

def land(frame):
    # The thread's signal is kept out, so that its handler can be called for this very frame.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, {wake})
    given = _thread.allocate_lock()
    given.acquire()
    _thread.start_new_thread(answer, (given,))
    given.acquire()
    while _signal.sigtimedwait({wake}, 0):
        pass
    _signal.pthread_sigmask(_signal.SIG_UNBLOCK, {wake})
    _signal.getsignal(wake)(wake, frame)

wake = next(n for n in range(1, 65) if getattr(_signal.getsignal(n), "__name__", "") == "_on_wake")
"""


@pytest.mark.slow
def test_a_threads_final_answer_at_any_call_in_asyncio_spoils_no_later_step(fresh):
    fresh.declare()
    fresh.value(AT_EACH_CALL_IN_ASYNCIO)
    fresh.value(ANSWER_FROM_A_THREAD)
    answers = 0
    while True:
        fresh.value("sys.setprofile(strike)")
        result = fresh.run("asyncio.run(turn())")
        assert result["value"] == 1
        assert fresh.value("sys.setprofile(None)\nawait turn() + asyncio.run(turn())") == 2
        if not result["final"]:
            break
        answers += 1
    assert answers > 40


def test_interrupt_reaches_a_loops_callback_that_blocks_in_c(fresh):
    assert fresh.is_interrupted(
        "import asyncio, os\nin_c = zip(map(os.write, [1], [b'1']), map(time.sleep, [500]))\n"
        "asyncio.get_running_loop().call_soon(list, in_c)\nawait asyncio.sleep(500)"
    )


def test_an_interrupt_is_not_held_back_in_asyncios_other_code(fresh):
    fresh.value(AT_EACH_CALL_IN_ASYNCIO)
    fresh.value("queue, went_on = asyncio.Queue(), False")
    result = fresh.run("sys.setprofile(strike)\nqueue.put_nowait(1)\nwent_on = True")
    assert result["failure"]["kind"] == "interrupted" and fresh.value("went_on") is False


@pytest.mark.parametrize("wait", ["await {}", "loop.run_until_complete({})"])
def test_an_interrupt_just_after_a_wait_has_ended_cuts_no_later_step_short(fresh, wait):
    fresh.value(
        "import asyncio\nloop = asyncio.get_running_loop()\nawait asyncio.sleep(0)\n"
        "def block(): print(1); time.sleep(500)\n"
        "async def leave(): loop.call_soon(block)"
    )
    assert fresh.is_interrupted(wait.format("leave()"))
    assert fresh.value("await asyncio.sleep(0.01, 2)") == 2


def test_a_step_that_is_slow_to_clean_up_leaves_no_task_for_the_next(fresh):
    assert fresh.is_interrupted(
        "import asyncio\nasyncio.get_running_loop().call_soon(print, 1)\n"
        "try: await asyncio.sleep(500)\nfinally: await asyncio.sleep(500)"
    )
    assert fresh.value("await asyncio.sleep(0)\nlen(asyncio.all_tasks())") == 1


def test_a_step_that_its_signal_handler_ends_leaves_no_task_for_the_next(fresh):
    assert "TimeoutError" in fresh.error(
        "import asyncio, signal\ndef ring(*_): raise TimeoutError\nsignal.signal(signal.SIGALRM, ring)\n"
        "signal.setitimer(0, 0.1)\nawait asyncio.sleep(500)"
    )
    assert fresh.value("await asyncio.sleep(0)\nlen(asyncio.all_tasks())") == 1


def test_a_threads_final_answer_ends_a_wait_that_missed_its_signal(fresh):
    # A signal that lands just before a wait begins does not end it. Here the code takes the signal away.
    fresh.declare()
    result = fresh.run(
        "import signal, threading\nwake = {signal.SIGRTMAX - 3}\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, wake)\n"
        "threading.Thread(target=final_answer, args=['a']).start()\nsignal.sigwait(wake)\n"
        "signal.pthread_sigmask(signal.SIG_UNBLOCK, wake)\nthreading.Event().wait()"
    )
    assert (result["value"], result["final"]) == ("a", True)
