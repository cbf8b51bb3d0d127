"""Each kind of stream, and a guest that outlives its connection."""

import base64
import os
import platform
import shutil
import subprocess
import sys
import time
import zlib

import pytest

from executor_api import framing
from executor_server import guest_source
from tests.guest.peer import Peer, Refused
from tests.services import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(params=["stdio", "text", "socket", "dialled"])
def peer(request, start, servers_socket):
    servers_socket.listen()
    dial = servers_socket if request.param == "dialled" else None
    return start(text=request.param == "text", listen=request.param == "socket", dial=dial)


def test_reconnects_after_half_a_frame(peer):
    peer.declare(twice=lambda x: x * 2)
    peer.set("blob", b"\n" * 2_000_000)
    frame = framing.pack({"op": "run", "id": 999, "step": 999, "options": {}}, b"blob = None")
    for cut in (2, 6, 10, 20, len(frame) - 8, len(frame) - 2):
        peer.write(frame[:cut])
        assert peer.reconnect()["tools"] == ["twice"]
    assert peer.value("twice(blob)") == b"\n" * 4_000_000


def test_open_tool_call_is_sent_again_after_the_rejoin(peer):
    peer.declare(slow=None)
    peer.start("slow(bytes(2_000_000))")
    peer.read_until(lambda: peer.requests)
    first = peer.requests.pop()
    for _ in range(2):
        hello = peer.reconnect()
        assert (hello["step"], hello["running"]) == (peer.step, True)
    with pytest.raises(Refused):
        peer.ask("fetch", slot=0, offset=0)
    assert not peer.requests
    request = peer.send("rejoin", step=peer.step)
    peer.read_until(lambda: peer.requests)
    assert peer.requests == [first] and peer.decode(first[0]["arguments"], b"") == {"x": bytes(2_000_000)}
    peer.answer(first[0], "once")
    assert peer.finish(request)["value"] == "once"


def test_output_and_new_calls_wait_for_the_rejoin(peer):
    peer.declare(twice=lambda x: x * 2)
    peer.start(
        "import os\nprint('before')\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
        "print('meanwhile')\nos.remove('go')\ntwice(2)"
    )
    peer.read_until(lambda: peer.output)
    peer.reconnect()
    (peer.workspace / "go").touch()
    eventually(lambda: not (peer.workspace / "go").exists())
    with pytest.raises(Refused):
        peer.ask("fetch", slot=0, offset=0)
    assert peer.logs == "before\n"
    assert (peer.finish(peer.send("rejoin", step=peer.step))["value"], peer.logs) == (
        4,
        "before\nmeanwhile\n",
    )


def test_finished_step_is_rejoined_and_not_run_again(peer):
    peer.run("runs = 0")
    peer.reply_to(peer.start("runs += 1\nfinal_answer(bytes(2_000_000))"))
    assert peer.reconnect()["running"] is False
    result = peer.finish(peer.send("rejoin", step=peer.step))
    assert result["final"] and result["value"] == bytes(2_000_000) and peer.get("runs") == 1


def test_a_rejoin_gets_the_terms_and_the_log(peer):
    peer.step, terms = 7, {"log_chars": 4, "more": 1}
    peer.reply_to(peer.send("run", b"print('abcdef')", step=7, terms=terms))
    assert peer.reconnect()["terms"] == terms
    peer.finish(peer.send("rejoin", step=7))
    assert peer.log == [(0, "ab"), (3, "f\n")]


def test_rejoined_step_can_be_interrupted(peer):
    peer.start("print(1)\nwhile True: pass")
    peer.read_until(lambda: peer.output)
    peer.reconnect()
    request = peer.send("rejoin", step=peer.step)
    peer.notify("interrupt", request=request)
    assert peer.finish(request)["failure"]["kind"] == "interrupted"


def test_new_connection_frees_a_guest_that_nobody_reads(start):
    peer = start(listen=True)
    peer.start("for _ in range(200): print('x' * 100_000)\n'done'")
    peer.read_until(lambda: peer.output)
    peer.reconnect()
    assert peer.finish(peer.send("rejoin", step=peer.step))["value"] == "done"


def test_a_guest_that_cannot_dial_talks_on_stdio(start, servers_socket):
    assert start(dial=servers_socket).value("6 * 7") == 42


def test_a_guest_whose_socket_ends_says_so_on_stdout(start, servers_socket):
    servers_socket.listen()
    peer = start(dial=servers_socket)
    peer.start(
        "import os, signal\nsignal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
        "while not os.path.exists('go'): print(1); time.sleep(0.001)\n'done'"
    )
    peer.read_until(lambda: peer.output)
    peer.connections[0].close()
    assert os.read(peer.process.stdout.fileno(), 1)
    (peer.workspace / "go").touch()
    peer.reconnect()
    assert peer.finish(peer.send("rejoin", step=peer.step))["value"] == "done"


def test_new_connection_drops_a_half_written_file(peer):
    peer.ask("write_file", b"half", path="f", offset=0, last=False)
    peer.reconnect()
    assert not list(peer.workspace.iterdir())


def test_pings_keep_a_guest_and_silence_ends_it(start):
    peer = start(listen=True, orphan_seconds=1.5)
    for _ in range(20):
        peer.notify("ping")
        time.sleep(0.1)
    assert peer.value("1") == 1
    peer.start("while True: print('x' * 1000)")
    assert peer.process.wait(60) == 0


@pytest.mark.parametrize(
    ("orphan_seconds", "sent"), [(0.2, b""), (300, bytes(1000))], ids=["silence", "filler"]
)
def test_a_guest_whose_source_never_comes_exits(tmp_path, orphan_seconds, sent):
    command = guest_source.boot_command(
        sys.executable, workspace=str(tmp_path), orphan_seconds=orphan_seconds
    )
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(sent)
        assert process.wait(60) == 1 and b"went away" in process.stderr.read()


def test_bytecode_is_used_only_where_it_can_run(start, folders):
    bundle = guest_source.bundle_for(platform.python_version())
    assert guest_source.bundle_for("3.0.0") == guest_source.bundle() != bundle
    assert start(bundle=bundle).value("6 * 7") == 42
    bytecode = bundle.split(b" ")[1]
    compiled = ("sandgate_guest.core", "sandgate_guest.steps.stdin", "executor_api.codec.__init__")
    sources = guest_source.modules() | dict.fromkeys(compiled, "raise SystemExit")
    spoilt = "\0".join(part for module in sources.items() for part in module)
    needs_bytecode = base64.b64encode(zlib.compress(spoilt.encode())) + b" " + bytecode
    with Peer(next(folders), bundle=needs_bytecode) as peer:
        assert peer.value("6 * 7") == 42


def test_as_process_1_it_reaps_orphans_and_leaves_exit_statuses(start):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child", "setsid"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine cannot make a pid namespace")
    peer = start(command=lambda boot: [*unshare, *boot])
    assert (
        peer.value("import os, subprocess\nsubprocess.run('sleep 0.1 & exit 3', shell=True).returncode") == 3
    )
    eventually(lambda: peer.value("sum(name.isdigit() for name in os.listdir('/proc'))") == 2)
    peer.start("os._exit(9)")
    assert peer.process.wait(60) == 9
