"""What a tenant or its guest can make the server hold, in memory and on disk."""

import json
import os
import sys
import time

import psutil
import pytest

from executor_api.v1 import step_pb2 as pb
from executor_api.v1.namespace_pb2 import Tool
from tests.server.wire import PROCESS, Wire
from tests.services import ROOT, eventually

ROGUE = json.dumps([sys.executable, str(ROOT / "tests/faults/rogue_guest.py")])
MEGABYTE = "x" * 1_000_000


def test_a_guest_that_reads_no_replies_loses_its_sandbox(serve, tmp_path):
    wire = Wire(serve(f"{PROCESS}settings.command = {ROGUE}").address)
    session = wire.create()
    wire.send_tools(session, Tool(name="big"))
    answered = tmp_path / "answered"
    answered.touch()
    code = f"""
import time
for n in range(200):
    arguments = {{"json": 2, "binary": 0}}
    send({{"op": "tool_call", "id": n, "step": step, "name": "big", "arguments": arguments}}, b"{{}}")
    while os.path.getsize({str(answered)!r}) < n - 8:
        time.sleep(0.001)
result(None)
"""
    stream = wire.attach(session).step(code)
    for event in stream.events:
        if event.HasField("result"):
            break
        stream.reply(event.tool_call, MEGABYTE)
        os.truncate(answered, event.tool_call.call_id)
    assert event.result.error.kind == pb.STEP_ERROR_KIND_SANDBOX_LOST
    assert "does not read" in event.result.error.message


@pytest.mark.slow
def test_calls_that_are_answered_unread_are_not_kept(serve, tmp_path):
    server = serve(PROCESS)
    wire = Wire(server.address)
    session = wire.create()
    wire.send_tools(session, Tool(name="take"))
    count = tmp_path / "count"
    code = f"for _ in range(80):\n    take('x' * 1_000_000)\n    open({str(count)!r}, 'a').write('.')"
    memory = psutil.Process(server.process.pid).memory_info
    before = memory().rss
    stream = wire.attach(session).step(code + "\ntake()")
    first = stream.until("tool_call")
    stream.reply(first, None)
    # The client reads no further, and guesses the ids.
    while (done := count.stat().st_size if count.exists() else 0) < 80:
        stream.reply(pb.ToolCall(step=1, call_id=first.call_id + done), None)
        time.sleep(0.002)
    grown = memory().rss - before
    wire.delete(session)
    assert grown < 60 << 20


def test_the_cache_limit_covers_wheels_and_their_wasm_packs(serve, tmp_path):
    def entry(path, marker, age):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(300_000))
        marker.touch()
        os.utime(marker, (1_000_000 - age,) * 2)

    packs = [tmp_path / f"wasm/{release}/packs/a.pack" for release in ("new", "old", "older")]
    wheels = [tmp_path / f"packages/wheels/index/{name}/a.whl" for name in ("new", "old", "older")]
    for age, (pack, wheel) in enumerate(zip(packs, wheels, strict=True)):
        entry(pack, pack.with_suffix(".pack.seal"), age)
        entry(wheel, wheel.parent, age)
    serve(f"cache_dir = '{tmp_path}'\ncache_limit_mb = 1\n{PROCESS}")
    eventually(lambda: [path for path in packs + wheels if path.exists()] == packs[:1] + wheels[:2], 20)
