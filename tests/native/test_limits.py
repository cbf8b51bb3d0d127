"""Memory, processes and disk. The control for each is the same code under a higher limit."""

import errno

import pytest

from tests.steps import value

START = """
import mmap, os, subprocess, threading, time
MB = 1 << 20
def in_child(work):
    done, tell = os.pipe()
    if not os.fork():
        held = work()
        os.write(tell, b'.')
        time.sleep(600)
    os.read(done, 1)
def fill(path, mb):
    with open(path, 'wb', buffering=0) as file:
        for _ in range(mb): file.write(bytes(MB))
"""
# Each takes about 100 MB in all.
HOGS = {
    "heap": "held = b'x' * 100 * MB",
    "children": "for _ in range(4): in_child(lambda: b'x' * 25 * MB)",
    "shared mapping": "held = mmap.mmap(-1, 100 * MB)\nfor _ in range(100): held.write(bytes(MB))",
    "shared mapping out of the page tables": (
        "held = mmap.mmap(-1, 100 * MB)\n"
        "for _ in range(100): held.write(bytes(MB)); held.madvise(mmap.MADV_DONTNEED)"
    ),
    "files": "for folder in ('/workspace', '/tmp', '/dev/shm'): fill(folder + '/a', 30)",
    "deleted files": (
        "held = []\nfor folder in ('/workspace', '/tmp', '/dev/shm'):\n"
        "    fill(folder + '/a', 30); held.append(open(folder + '/a')); os.remove(folder + '/a')"
    ),
    "a process whose first thread has exited": (
        "import ctypes\ndone, tell = os.pipe()\n"
        "def hog(): time.sleep(0.1); held = b'x' * 100 * MB; os.write(tell, b'.'); time.sleep(600)\n"
        "if not os.fork(): threading.Thread(target=hog).start(); ctypes.CDLL(None).syscall(EXIT, 0)\n"
        "os.read(done, 1)"
    ).replace("EXIT", "{'x86_64': 60, 'aarch64': 93}[os.uname().machine]"),
}
# Longer than the watch leaves any of a few sandboxes unmeasured.
MEASURED = "time.sleep(1)"


@pytest.mark.parametrize("name", HOGS)
def test_memory_is_held(native, name):
    error = native(memory_mb=64).run(f"{START}{HOGS[name]}\ntime.sleep(50)").error
    assert (error.kind, error.sandbox_replaced) == ("out_of_memory", True) and "64 MB" in error.message
    assert native(memory_mb=256).run(START + HOGS[name]).error is None


def test_pages_that_forks_share_count_once(native):
    box = native(memory_mb=100)
    parked = "held, both = b'x' * 40 * MB, mmap.mmap(-1, 20 * MB)\nfor _ in range(4): in_child(int)"
    assert value(box, f"{START}{parked}\n{MEASURED}\nlen(held)") == 40 << 20


def test_a_child_that_borrows_its_parents_memory_counts_nothing(native):
    # The child of `posix_spawn` waits to open a pipe, and until then it has not left its parent's memory.
    code = """
held = b'x' * 60 * MB
os.mkfifo('pipe')
subprocess.Popen('sleep 1; echo > pipe', shell=True)
os.posix_spawn('/bin/true', ['true'], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, 'pipe', os.O_RDONLY, 0)])"""
    assert value(native(memory_mb=100), START + code) > 0


def test_memory_that_no_watch_could_count_is_refused(confined, unconfined):
    # With a size of 0, the kernel itself would refuse each, and make nothing.
    code = "import ctypes\nctypes.CDLL(None, use_errno=True).shmget(0, 0, 0o600)\nctypes.get_errno()"
    assert (value(confined, code), value(unconfined, code)) == (errno.ENOSYS, errno.EINVAL)
    code = (
        "from multiprocessing.shared_memory import SharedMemory\n"
        "block = SharedMemory(create=True, size=10); block.buf[0] = 7; block.unlink(); block.buf[0]"
    )
    assert value(confined, code) == 7


def test_processes_are_limited_for_each_sandbox(native):
    code = """
import subprocess
started = []
try:
    while len(started) < 40: started.append(subprocess.Popen(['sleep', '600']))
except BlockingIOError: pass
len(started)"""
    counts = [value(native(pids=24), code) for _ in range(2)]
    assert all(12 < count < 24 for count in counts), counts
    assert value(native(), code) == 40


def test_the_disk_is_limited(native):
    small, large = native(workspace_mb=2), native()
    for code in ("fill('a', 3)", "os.remove('a')\nfor n in range(1000): open(str(n), 'w').close()"):
        assert "No space left" in small.run(START + code).error.message
        assert large.run(START + code).error is None
    assert "No space left" in native(memory_mb=64).run(START + "fill('/tmp/a', 33)").error.message
