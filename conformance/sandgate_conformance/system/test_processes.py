"""Subprocesses, threads and multiprocessing, on the backends that have them."""

import pytest
from smolagents.utils import AgentError

pytestmark = pytest.mark.needs("processes")

# Each test sleeps for a time of its own, by which its processes are found.
COUNT_SLEEPERS = """
def sleepers(seconds):
    import glob
    count = 0
    for path in glob.glob('/proc/[0-9]*/cmdline'):
        try:
            with open(path) as file:
                count += file.read() == f'sleep\\0{seconds}\\0'
        except OSError:
            pass
    return count
"""


@pytest.mark.parametrize(
    ("code", "logs"),
    [
        ("import os\nprint('a')\nos.system('echo b')\nprint('c')\nos.system('echo d >&2')", "a\nb\nc\nd\n"),
        (
            "import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'print(1)'], stdout=sys.stdout)",
            "1\n",
        ),
        ("import subprocess\nsubprocess.run(['echo', 'kept'], capture_output=True)", ""),
        ("import subprocess\nsubprocess.run(['cat'])", ""),
        ("import ctypes\nctypes.CDLL(None).puts(b'from C')", "from C\n"),
        ("!echo one | tr a-z A-Z", "ONE\n"),
        ("for word in 'ab':\n    !echo {word}", "a\nb\n"),
        ("lines = !printf 'a\\nb\\n'\nprint(list(lines))", "['a', 'b']\n"),
        ("%%bash\necho a\necho b", "a\nb\n"),
    ],
)
def test_output_of_processes(shared, code, logs):
    assert shared(code).logs.replace("\r", "") == logs


@pytest.mark.transport
def test_flood_from_a_process(shared):
    logs = shared("import os\nos.system('seq 1000000')").logs
    assert logs.startswith("1\n2\n") and logs.endswith("999999\n1000000\n")


def test_exit_status_is_reported(shared):
    assert shared("import subprocess\nsubprocess.run('exit 3', shell=True).returncode").output == 3


@pytest.mark.slow
def test_processes_stop_with_their_step_and_earlier_ones_stay(make):
    executor = make(timeout=1)
    executor(COUNT_SLEEPERS + "import os, subprocess\nserver = subprocess.Popen(['sleep', '700'])")
    for code in (
        "subprocess.run(['sleep', '701'])",
        "os.system('sleep 701; sleep 701')",
        "os.system('trap \"\" INT; while true; do sleep 701; done')",
        "subprocess.Popen(['sleep', '701'], start_new_session=True)\ntime.sleep(100)",
        "os.system('sleep 701 &')\ntime.sleep(100)",
    ):
        with pytest.raises(AgentError, match=r"(?i)time"):
            executor(code)
        assert executor("sleepers(701), server.poll()").output == (0, None), code


@pytest.mark.transport
def test_process_outlives_a_step_that_ends_well(shared):
    shared(
        "import subprocess\ncat = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE)"
    )
    assert shared("cat.communicate(b'still here')[0]").output == b"still here"


@pytest.mark.transport
def test_multiprocessing_runs_the_steps_functions(shared):
    shared("def square(n):\n    print('worker', n)\n    return n * n")
    result = shared(
        "import multiprocessing\n"
        "with multiprocessing.Pool(2) as pool:\n    got = pool.map(square, range(4))\ngot"
    )
    assert result.output == [0, 1, 4, 9]
    assert sorted(result.logs.splitlines()) == [f"worker {n}" for n in range(4)]
    shared("import concurrent.futures as f")
    code = "with f.ProcessPoolExecutor(2) as pool:\n    got = list(pool.map(square, [3]))\ngot"
    assert shared(code).output == [9]


@pytest.mark.slow
def test_pools_stop_at_the_timeout_and_variables_stay(make):
    executor = make(timeout=2)
    executor("import concurrent.futures as f, multiprocessing\nspins = 0")
    executor("def spin(_):\n    global spins\n    while 1:\n        spins += 1; time.sleep(0.01)")
    for code in (
        "with f.ThreadPoolExecutor(2) as pool:\n"
        "    [job.result() for job in [pool.submit(spin, n) for n in range(4)]]",
        "with f.ProcessPoolExecutor(2) as pool:\n    list(pool.map(spin, range(4)))",
        "with multiprocessing.Pool(2) as pool:\n    pool.map(spin, [1])",
        "pool = multiprocessing.Pool(2)\npool.map(spin, [1])",
    ):
        with pytest.raises(AgentError, match=r"(?i)time"):
            executor(code)
        check = "pool = None\ntime.sleep(0.1)\nbefore = spins\ntime.sleep(0.1)\nspins == before > 0"
        assert executor(check).output is True, code


def test_forked_copy_ends_with_the_code(shared):
    result = shared(
        "import os\npid = os.fork()\nif pid:\n    os.waitpid(pid, 0)[1]\nelse:\n    print('child')"
    )
    assert result.output == 0 and result.logs.endswith("child\n")
    assert shared("pid > 0").output is True


def test_tools_from_many_threads(bare):
    executor = bare()
    executor.send_tools({"twice": lambda n: n * 2})
    executor("import concurrent.futures as f")
    code = "with f.ThreadPoolExecutor(16) as pool:\n    got = list(pool.map(twice, range(300)))\ngot"
    assert executor(code).output == [n * 2 for n in range(300)]


def test_tool_in_a_child_process_gets_advice(bare):
    executor = bare()
    executor.send_tools({"twice": lambda n: n * 2})
    executor("import multiprocessing\ndef work(n): return twice(n)")
    for function in ("work", "twice"):
        with pytest.raises(AgentError, match="threads"):
            executor(f"with multiprocessing.Pool(1) as pool:\n    pool.map({function}, [1])")


def test_lines_from_threads_are_all_kept(shared):
    code = (
        "import sys, concurrent.futures as f\nwith f.ThreadPoolExecutor(8) as pool:\n"
        "    for n in range(2000): pool.submit(sys.stdout.write, f'{n}\\n')"
    )
    assert sorted(map(int, shared(code).logs.split())) == list(range(2000))


def test_background_thread_lasts_between_steps(shared):
    shared("import threading\ngo, box = threading.Event(), []")
    shared("thread = threading.Thread(target=lambda: box.append(go.wait(60)))\nthread.start()")
    assert shared("go.set()\nthread.join()\nbox").output == [True]
