"""Caps, pools and lifetimes on a real server."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from executor_api.v1 import files_pb2, session_pb2, step_pb2
from executor_api.v1.namespace_pb2 import Tool
from executor_server.auth.tokens import TokenFile
from tests.server.wire import PROCESS, Wire, refused
from tests.services import eventually

pytestmark = pytest.mark.slow

PID = "import os\nos.getpid()"


def tenants(serve, config):
    server = serve(f'tokens_file = "tokens.json"\n{config}\n{PROCESS}')
    tokens = TokenFile(server.folder / "tokens.json")
    return [Wire(server.address, tokens.add(name, admin=False, note="")[1]) for name in ("red", "blue")]


def events(server, name):
    lines = (json.loads(line) for line in server.log.splitlines() if line.endswith("}"))
    return [line for line in lines if line.get("event") == name]


def children(server):
    with open(f"/proc/{server.process.pid}/task/{server.process.pid}/children") as file:
        return {int(pid) for pid in file.read().split()}


def test_session_caps_hold_under_a_race(serve):
    red, blue = tenants(serve, "caps.sessions = 3\ntenants.red.caps.sessions = 2\ntenants.blue = {}")

    def attempt(_):
        try:
            return red.create()
        except grpc.RpcError:
            return None

    with ThreadPoolExecutor(6) as threads:
        made = list(filter(None, threads.map(attempt, range(6))))
    assert len(made) == 2
    with refused("QUOTA_EXCEEDED", "'red' is at its cap of 2 sessions") as status:
        red.create()
    assert status.details.retry_after > 0
    blue.create()
    with refused("QUOTA_EXCEEDED", "The server is at its cap of 3"):
        blue.create()
    red.delete(made[0])
    assert blue.create().tenant == "blue"


def test_memory_and_rate_caps(serve):
    red, blue = tenants(
        serve, "tenants.red.caps.memory_mb = 1500\ntenants.blue.caps.creations_per_minute = 1"
    )
    red.create()
    with refused("QUOTA_EXCEEDED", "1500 MB"):
        red.create()
    with refused("LIMIT_EXCEEDED", "never fit"):
        red.create(limits=session_pb2.Limits(memory_mb=2000))
    red.create(limits=session_pb2.Limits(memory_mb=400))
    blue.delete(blue.create())
    with refused("RATE_LIMITED", "1 new sessions a minute") as status:
        blue.create()
    assert 1 < status.details.retry_after < 61


def test_a_reader_that_stalls_holds_up_only_its_own_sandbox(wire, server, tmp_path):
    """The flood stops far short of its end, so the server cannot be holding it."""
    other, flooder, reader = (Wire(server.address) for _ in range(3))
    count = tmp_path / "count"
    code = f"for i in range(5000):\n    open({str(count)!r}, 'a').write('.')\n    print('x' * 1_000_000)"
    flooding = flooder.create()
    stream = flooder.attach(flooding).step(code, stream_output=True)
    stream.until("output")
    big = reader.create()
    reader.run(big, "open('big', 'wb').truncate(500_000_000)")
    download = reader.call("ReadFile", files_pb2.ReadFileRequest(session_id=big.id, path="big"))
    next(download)
    session = other.create()
    assert [other.value(session, str(n)) for n in range(50)] == list(range(50))

    def stalled():
        before = count.stat().st_size
        time.sleep(1)
        return before == count.stat().st_size

    eventually(stalled)
    assert count.stat().st_size < 100
    download.cancel()
    stream.events.cancel()
    assert reader.value(big, "1") == 1
    # With no reader to hold it back, the flood would run on through the next tests.
    flooder.delete(flooding)


def test_a_pool_refills_and_never_takes_a_sandbox_back(serve):
    server = serve(PROCESS + "pool_size = 2")
    wire = Wire(server.address)
    pids = []

    def served_warm():
        session = wire.create()
        pids.append(wire.value(session, PID))
        wire.delete(session)
        return sum(line["how"] == "warm" for line in events(server, "session_started")) >= 4

    eventually(lambda: time.sleep(0.3) or served_warm())
    assert len(set(pids)) == len(pids)
    eventually(lambda: len(children(server)) == 2)
    assert not children(server) & set(pids)
    wire.create(limits=session_pb2.Limits(memory_mb=300))
    assert events(server, "session_started")[-1]["how"] == "cold"
    left = children(server)
    assert server.stop() == 0
    assert not any(os.path.exists(f"/proc/{pid}") for pid in left)


def test_a_pool_replaces_a_dead_spare(serve):
    server = serve(PROCESS + "pool_size = 1")
    (spare,) = eventually(lambda: children(server))
    os.kill(spare, signal.SIGKILL)
    eventually(lambda: children(server) - {spare})
    wire = Wire(server.address)
    assert wire.value(wire.create(), PID) != spare


def test_a_pool_backs_off_while_its_backend_is_down(serve, tmp_path):
    python = tmp_path / "python"
    server = serve(f"{PROCESS}pool_size = 1\nsettings.python = '{python}'")
    eventually(lambda: "again in 1 s" in server.log and "again in 2 s" in server.log)
    python.symlink_to(os.path.realpath(sys.executable))
    assert eventually(lambda: children(server))


def test_the_embedded_server_keeps_a_spare_after_three_like_sessions():
    command = [sys.executable, "-m", "executor_server.app.embedded", "--owner", str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        server = SimpleNamespace(process=process)
        announced = json.loads(process.stdout.readline())
        wire = Wire(announced["address"], announced["token"])

        def pid_of_new_session(**fields):
            return wire.value(wire.create(profile="process", **fields), PID)

        used = {pid_of_new_session() for _ in range(2)}
        time.sleep(0.3)
        assert children(server) == used
        used.add(pid_of_new_session())

        def served_by_a_spare():
            spares = eventually(lambda: children(server) - used)
            time.sleep(0.3)
            used.add(pid := pid_of_new_session())
            return pid in spares

        eventually(served_by_a_spare)
        eventually(lambda: children(server) - used)
        used.add(pid_of_new_session(limits=session_pb2.Limits(memory_mb=300)))
        eventually(lambda: children(server) == used)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in used)


def test_a_lease_lapses_unless_renewed_or_in_use(serve):
    wire = Wire(serve(f"lifetimes.lease_seconds = 3\n{PROCESS}").address)
    busy = wire.create()
    stream = wire.attach(busy).step("import time\ntime.sleep(60)")
    dropped = wire.create()
    pid = wire.value(dropped, PID)
    kept = wire.create()
    eventually(lambda: wire.get(kept) and dropped.id not in wire.ids())
    assert wire.ids() == [busy.id, kept.id] and not stream.events.done()
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    with refused("SESSION_NOT_FOUND", "lease lapsed"):
        wire.get(dropped)
    wire.delete(busy)


def test_a_step_that_nobody_follows_does_not_hold_the_lease(serve):
    wire = Wire(serve(f"lifetimes.lease_seconds = 2\n{PROCESS}").address)
    with ThreadPoolExecutor(1) as thread:
        awaited = wire.create()
        waiting = thread.submit(wire.run, awaited, "import time\ntime.sleep(50)")
        try:
            in_tool = wire.create()
            wire.send_tools(in_tool, Tool(name="wait"))
            stream = wire.attach(in_tool).step("wait()")
            stream.until("tool_call")
            stream.events.cancel()
            in_run = wire.create()
            request = step_pb2.RunRequest(session_id=in_run.id, step={"code": "while 1: pass", "number": 1})
            run = wire.stub.Run.future(request)
            eventually(lambda: wire.get(in_run).running)
            run.cancel()
            eventually(lambda: wire.ids() == [awaited.id], 30)
            assert not waiting.done()
        finally:
            wire.delete(awaited)


def test_a_transfer_whose_client_stalls_does_not_hold_the_lease(serve):
    wire, over = Wire(serve(f"lifetimes.lease_seconds = 3\n{PROCESS}").address), threading.Event()
    reading = wire.create()
    wire.run(reading, "open('big', 'wb').truncate(500_000_000)")
    download = wire.call("ReadFile", files_pb2.ReadFileRequest(session_id=reading.id, path="big"))
    next(download)
    writing = wire.create()

    def pieces():
        yield files_pb2.WriteFileRequest(session_id=writing.id, path="half", data=b"x")
        over.wait()

    try:
        with refused("SESSION_NOT_FOUND", "lease lapsed"):
            wire.call("WriteFile", pieces())
    finally:
        over.set()
    eventually(lambda: not wire.ids())
    with refused("SESSION_NOT_FOUND", "lease lapsed"):
        list(download)


def test_renewing_does_not_beat_the_idle_limit_nor_working_the_lifetime(serve):
    wire = Wire(serve(f"lifetimes = {{ idle_seconds = 2, max_seconds = 6 }}\n{PROCESS}").address)
    working = wire.create()
    stream = wire.attach(working).step("import time\ntime.sleep(60)")
    idle = wire.create()
    with refused("SESSION_NOT_FOUND", "idle"):
        eventually(lambda: not wire.get(idle))
    with refused("SESSION_NOT_FOUND", "longest life"):
        stream.until("result")


def test_pings_keep_an_idle_guest_from_ending_itself(serve):
    wire = Wire(serve(f"lifetimes.orphan_seconds = 2\n{PROCESS}").address)
    session = wire.create()
    wire.run(session, "x = 1")
    time.sleep(4)
    assert wire.value(session, "x") == 1


def test_sigterm_finishes_running_steps_and_starts_none(serve):
    server = serve(PROCESS)
    wire = Wire(server.address)
    busy, idle = wire.create(), wire.create()
    wire.send_tools(busy, Tool(name="wait"))
    stream = wire.attach(busy).step("wait() + 1")
    call = stream.until("tool_call")
    server.process.terminate()
    eventually(lambda: wire.health() == "NOT_SERVING")
    with refused("SHUTTING_DOWN"):
        wire.create()
    with refused("SHUTTING_DOWN"):
        wire.run(idle, "1")
    assert stream.reply(call, 1).until("result").text == "2"
    assert server.process.wait(60) == 0
    assert [line["why"] for line in events(server, "session_ended")] == ["shutdown"] * 2


def test_sigterm_does_not_wait_past_its_grace(serve):
    server = serve(f"lifetimes.shutdown_seconds = 0.5\ndefault_profile = 'process'\n{PROCESS}")
    wire = Wire(server.address)
    session = wire.create()
    pid = wire.value(session, PID)
    stream = wire.attach(session).step("print(1)\nwhile True: pass", stream_output=True, timeout_seconds=1000)
    stream.until("output")
    assert server.stop() == 0
    assert not os.path.exists(f"/proc/{pid}")
