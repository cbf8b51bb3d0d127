"""Timeouts, interrupts, memory and crashes: what is kept, and what the model is told."""

import threading
import time

import pytest
from smolagents.utils import AgentError

STUBBORN = "while True:\n    try:\n        time.sleep(1)\n    except BaseException:\n        pass"
ENDLESS = [
    "while True: pass",
    "time.sleep(100)",
    "while True: print('x' * 1000)",
    "while True:\n    try:\n        time.sleep(1)\n    except Exception:\n        pass",
    "import asyncio\nawait asyncio.sleep(100)",
    "import asyncio\nasync def spin():\n    while True: pass\nasyncio.run(spin())",
    "class Slow:\n    def __repr__(self):\n        while True: pass\nSlow()",
    "class Slow(Exception):\n    def __str__(self):\n        while True: pass\nraise Slow",
]


def test_timeout_keeps_variables(make):
    executor = make(timeout=1)
    executor("import asyncio\nkept = 1")
    for code in ENDLESS:
        with pytest.raises(AgentError, match=r"(?i)time"):
            executor(code)
        assert executor("await asyncio.sleep(0)\nkept").output == 1, code


def test_timeout_shows_the_line_and_keeps_the_logs(make):
    executor = make(timeout=1)
    with pytest.raises(AgentError, match=r"time\.sleep\(100\)"):
        executor("try:\n    print('before')\n    time.sleep(100)\nfinally:\n    print('tidied')")
    assert str(executor.state["_print_outputs"]) == "before\ntidied\n"


def test_time_in_a_tool_does_not_count(bare):
    executor = bare(timeout=1)
    executor.send_tools({"slow": lambda: time.sleep(1.5) or "done"})
    assert executor("slow()").output == "done"


@pytest.mark.slow
@pytest.mark.transport
@pytest.mark.parametrize("code", [STUBBORN, "sum(range(10**12))"], ids=["handler", "loop in C"])
def test_step_that_will_not_stop_is_replaced_with_its_tools_and_sent_variables(bare, code):
    executor = bare(timeout=1)
    executor.send_tools({"twice": lambda n: n * 2})
    executor.send_variables({"sent": 2})
    with pytest.raises(AgentError, match=r"(?i)variables"):
        executor(f"own = 1\nprint('before')\n{code}")
    assert str(executor.state["_print_outputs"]) == "before\n"
    assert executor("twice(sent), 'own' in globals()").output == (4, False)


@pytest.mark.transport
def test_interrupt_from_another_thread(make):
    printed = threading.Event()
    executor = make(on_output=lambda text: printed.set())

    def interrupt():
        printed.wait(60)
        executor.interrupt()

    for code in ENDLESS[:3]:
        printed.clear()
        thread = threading.Thread(target=interrupt)
        thread.start()
        with pytest.raises(AgentError, match=r"(?i)interrupt"):
            executor(f"kept = 1\nprint('started')\n{code}")
        thread.join()
        assert executor("kept").output == 1


def test_interrupt_between_steps_does_nothing(shared):
    shared("1")
    shared.interrupt()
    assert shared("time.sleep(0.1)\n2").output == 2


@pytest.mark.slow
@pytest.mark.transport
@pytest.mark.needs("isolation", "memory_limit")
@pytest.mark.parametrize(
    "code",
    [
        "held = [bytes([i]) * 50_000_000 for i in range(40)]",
        "held = b'x' * 1_500_000_000",
        "held = []\nwhile True: held.append('x' * 1000 + str(len(held)))",
    ],
)
def test_memory_limit_is_named(make, code):
    executor = make(memory_mb=512)
    with pytest.raises(AgentError, match=r"(?i)memory"):
        executor(code)
    assert executor("held = None\nfinal_answer(1)").output == 1


@pytest.mark.transport
def test_crash_is_reported_and_the_session_goes_on(make):
    executor = make()
    with pytest.raises(AgentError, match=r"(?i)variables"):
        executor("import os\nprint('last words')\nos._exit(3)")
    assert str(executor.state["_print_outputs"]) == "last words\n"
    assert executor("final_answer(1)").output == 1


def test_code_over_the_limit_is_refused(shared):
    with pytest.raises(AgentError, match="1 MiB"):
        shared("#" * (1 << 20) + "\n1")
    assert shared("#" * ((1 << 20) - 2) + "\n1").output == 1


def test_two_sandboxes_share_no_state(make):
    first, second = make(), make()
    first("mine = open('mine.txt', 'w').close()")
    assert second("import os\n'mine' in globals(), os.path.exists('mine.txt')").output == (False, False)
    assert first("random.random()").output != second("random.random()").output


@pytest.mark.transport
@pytest.mark.needs("isolation")
def test_two_sandboxes_share_no_temporary_files(make):
    first, second = make(), make()
    first("open('/tmp/mine.txt', 'w').close()")
    assert second("import os\nos.path.exists('/tmp/mine.txt')").output is False
