"""What an exact checkpoint brings back, and what makes one go by value."""

import itertools
import re

import pytest

from tests.guest.peer import Refused
from tests.guest.test_files_and_wheels import install
from tests.processes import has_ended
from tests.services import eventually

_numbers = itertools.count()


def checkpoint(peer):
    name = f"cp-{next(_numbers)}"
    reply, _ = peer.ask("checkpoint", name=name)
    assert reply["exact"], reply["why_by_value"]
    return name


def restore(peer, name):
    return peer.ask("restore", name=name)[0]


@pytest.fixture
def clean(guest):
    """The shared guest, which is put back afterwards."""
    name = checkpoint(guest)
    yield guest
    restore(guest, name)
    guest.ask("release_checkpoint", name=name)


def test_restores_go_in_any_order_and_to_abandoned_branches(clean):
    clean.value("import string\nnumbers = (n for n in range(9))\nstring.branch = 'root'")
    root = checkpoint(clean)
    clean.value("next(numbers)\nstring.branch = 'left'")
    left = checkpoint(clean)
    restore(clean, root)
    clean.value("next(numbers), next(numbers)\nstring.branch = 'right'")
    right = checkpoint(clean)
    expected = {root: [0, "root"], left: [1, "left"], right: [2, "right"]}
    for name in (left, right, root, root, right, left):
        pid = restore(clean, name)["pid"]
        assert clean.value("import os\n[next(numbers), string.branch, os.getpid()]") == [*expected[name], pid]


def test_a_checkpoint_by_value_outlasts_an_exact_restore(clean):
    root = checkpoint(clean)
    clean.value("import socket\nx, s = 1, socket.socket()")
    assert not clean.ask("checkpoint", name="by-value")[0]["exact"]
    restore(clean, root)
    assert list(restore(clean, "by-value")["left_out"]) == ["s"]
    assert clean.value("x") == 1


def test_a_name_is_taken_once_and_within_the_limit(fresh):
    fresh.value("x = 1")
    first = fresh.ask("checkpoint", name="a", limit=1)[0]
    fresh.value("x = 2")
    assert fresh.ask("checkpoint", name="a", limit=1)[0]["exact"] is first["exact"] is True
    with pytest.raises(Refused, match="already holds 1") as refusal:
        fresh.ask("checkpoint", name="b", limit=1)
    assert refusal.value.code == "limit"
    restore(fresh, "a")
    fresh.ask("release_checkpoint", name="a")
    with pytest.raises(Refused) as refusal:
        restore(fresh, "a")
    assert (refusal.value.code, fresh.value("x")) == ("not_found", 1)


def test_random_numbers_repeat(clean):
    clean.value("import random\nown = random.Random()\nrandom.gauss(0, 1)")
    name, draw = checkpoint(clean), "[random.random(), random.gauss(0, 1), own.random()]"
    drawn = clean.value(draw)
    for _ in range(2):
        restore(clean, name)
        assert clean.value(draw) == drawn


def test_open_files_go_on_from_where_they_were(clean):
    clean.value(
        "import os\nos.mkdir('d'); os.chdir('d')\n"
        "with open('in', 'w') as f: f.write('abcdef')\n"
        "source, out, log = open('in', 'rb', buffering=0), open('out', 'w'), open('log', 'a')\n"
        "outside = open(os.__file__, 'rb', buffering=0)\n"
        "source.read(2), out.write('one '), log.write('one '), outside.read(5)"
    )
    name = checkpoint(clean)
    for _ in range(2):
        clean.value("source.read(), outside.read(), out.write('bad ' * 9), log.write('bad '), out.close()")
        clean.value("import shutil\nos.chdir('..'); shutil.rmtree('d')")
        restore(clean, name)
    clean.value("for f in out, log: f.write('two'); f.flush()")
    found = clean.value("[source.read(), outside.tell(), open('out').read(), open('log').read()]")
    assert found == [b"cdef", 5, "one two", "one two"]


def test_event_loops_work_after_the_abandoned_copy_closed_them(clean):
    clean.value(
        "import asyncio, threading\nqueue, own = asyncio.Queue(), asyncio.new_event_loop()\n"
        "task = asyncio.ensure_future(queue.get())\nawait asyncio.sleep(0)\nloop = asyncio.get_running_loop()"
    )
    name = checkpoint(clean)
    clean.value("loop.close(); own.close()")
    restore(clean, name)
    assert clean.value("asyncio.get_event_loop() is loop")
    # Only the loop's own descriptors can wake it from another thread.
    clean.value("threading.Timer(0.02, loop.call_soon_threadsafe, (queue.put_nowait, 7)).start()")
    assert clean.value("await task") == 7
    clean.value("import time\nown.run_until_complete(own.run_in_executor(None, time.sleep, 0.02))")


OBSTACLES = {
    "threads.*holder": "import threading\nlock = threading.Lock(); lock.acquire()\n"
    "threading.Thread(target=lock.acquire, name='holder').start()",
    "threads.*ThreadPoolExecutor": "from concurrent.futures import ThreadPoolExecutor\n"
    "pool = ThreadPoolExecutor(); pool.submit(int).result()",
    "library has threads": "import ctypes\nc = ctypes.CDLL(None)\n"
    "c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
    "child processes.*(sleep|python)": "import subprocess\np = subprocess.Popen(['sleep', '600'])",
    "child processes.*(sleep|sh)": "import os\nos.system('sleep 600 &')",
    "nothing has waited for": "import os, subprocess\np = subprocess.Popen('exit 7', shell=True)\n"
    "os.waitid(os.P_PID, p.pid, os.WEXITED | os.WNOWAIT); None",
    "open socket": "import socket\npair = socket.socketpair()",
    "open pipe": "import os\nends = os.pipe()",
    "SQLite.*new": "import sqlite3\ndb = sqlite3.connect('new.db')",
    "SQLite.*used": "import sqlite3\ndb = sqlite3.connect('used.db'); db.execute('create table t(a)'); None",
    "shared memory": "import mmap\nm = mmap.mmap(-1, 4096)",
    "data mapped": "import mmap\nwith open('data', 'w+b', 0) as f:\n"
    "    f.write(b'x'); m = mmap.mmap(f.fileno(), 1, access=mmap.ACCESS_READ)",
    "a lock": "import fcntl\nf = open('lock', 'w'); fcntl.flock(f, fcntl.LOCK_EX)",
    "checkpoints leave alone": "import tempfile\nf = tempfile.TemporaryFile()",
}


@pytest.mark.parametrize("why", OBSTACLES)
def test_what_a_fork_would_break_makes_a_checkpoint_go_by_value(clean, why):
    clean.value(OBSTACLES[why])
    reply, _ = clean.ask("checkpoint", name="obstructed")
    clean.ask("release_checkpoint", name="obstructed")
    assert not reply["exact"] and re.search(why, reply["why_by_value"]), reply


def test_a_file_being_written_in_a_mounted_workspace_is_an_obstacle(clean):
    clean.value("f = open('shared', 'w')")
    clean.open(mounts=[str(clean.workspace.resolve())])
    reply, _ = clean.ask("checkpoint", name="mounted")
    clean.ask("release_checkpoint", name="mounted")
    clean.open()
    assert "checkpoints leave alone" in reply["why_by_value"]


def test_what_has_ended_or_is_in_memory_is_no_obstacle(clean):
    clean.value(
        "import os, socket, sqlite3, subprocess\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "with ThreadPoolExecutor() as pool: pool.submit(int)\n"
        "subprocess.run('true'); null, copy = open(os.devnull, 'w'), os.dup(1)\n"
        "cycle = [socket.socket()]; cycle.append(cycle); del cycle\n"
        "db = sqlite3.connect(':memory:'); db.execute('create table t as select 5'); None"
    )
    name = checkpoint(clean)
    clean.value("db.execute('drop table t'); None")
    restore(clean, name)
    assert clean.value("db.execute('select * from t').fetchone()[0]") == 5
    assert "ChildProcessError" in clean.error("os.wait()")


def test_later_threads_and_children_end_and_leave_no_writes(clean):
    name = checkpoint(clean)
    child = clean.value(
        "import itertools, os, subprocess, threading\n"
        "def scribble():\n    for n in itertools.count():\n"
        "        try: open(f't{n % 5}', 'w').close(); os.remove(f't{(n + 2) % 5}')\n"
        "        except OSError: pass\n"
        "threading.Thread(target=scribble).start()\n"
        "subprocess.Popen('while :; do : > child; done', shell=True).pid"
    )
    eventually((clean.workspace / "child").exists)
    restore(clean, name)
    assert has_ended(child)
    assert clean.value("import os, threading\n[os.listdir(), threading.active_count()]") == [[], 1]


def test_the_latest_tools_and_environment_stay(clean):
    clean.declare(old=lambda x: x)
    name = checkpoint(clean)
    clean.tools = {"new": lambda x: x + 1}
    clean.ask("add_tool", first=True, name="new", parameters=["x"])
    clean.ask("add_tool", name="inside", entry="f", code_slot=clean.stage(b"def f(): return 4"))
    clean.ask("commit_tools")
    clean.ask("set_environment", b'{"LATER": "yes"}')
    for _ in range(2):
        assert restore(clean, name)["left_out"] == {}
        assert clean.value("import os\n[new(1), inside(), os.environ['LATER']]") == [2, 4, "yes"]
        assert "NameError" in clean.error("old(1)")


def test_packages_stay_and_two_versions_never_mix(fresh):
    before = checkpoint(fresh)
    install(fresh, "1", {"demo.py": "version = 1"})
    assert restore(fresh, before)["installed"]["my-demo"] == "1"
    assert fresh.value("import demo\ndemo.version") == 1
    imported = checkpoint(fresh)
    install(fresh, "2", {"demo.py": "version = 2"})
    fresh.value("x = 1\nopen('kept', 'w').close()")
    with pytest.raises(Refused, match="Install my-demo==1 first"):
        restore(fresh, imported)
    assert fresh.value("x") == 1 and (fresh.workspace / "kept").exists()
    restore(fresh, before)
    assert fresh.value("import demo\ndemo.version") == 2
