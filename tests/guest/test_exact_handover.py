"""After an exact restore, another process is the guest. Nothing outside it may be able to tell."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from executor_api import framing
from tests.guest.peer import PATIENCE, Peer, Refused
from tests.guest.test_exact_checkpoints import checkpoint, restore
from tests.processes import has_ended
from tests.services import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python():
    return sys.executable


def processes_of(peer):
    """Those that work in its workspace."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if (folder / "cwd").readlink() == peer.workspace.resolve():
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def start_command(peer, name, script):
    words = b"\0".join([b"", b"sh", b"-c", script.encode()])
    terms = {"size": len(words), "argc": 3, "timeout": 0, "background": True, "at_once": 8}
    peer.ask("command_exchange", words, name=name, start=terms, input=[0, True], wait=0)


@pytest.mark.parametrize("kind", ["stdio", "text", "socket", "dialled"])
def test_the_connection_goes_on_from_any_byte(start, servers_socket, kind):
    servers_socket.listen()
    peer = start(
        text=kind == "text", listen=kind == "socket", dial=servers_socket if kind == "dialled" else None
    )
    peer.declare(ask=None)
    peer.value("x = 1")
    name = checkpoint(peer)

    def call_id():
        step = peer.start("print('out'); import os; os.write(2, b'err'); ask(x)")
        peer.read_until(lambda: peer.requests)
        call, payload = peer.requests.pop()
        peer.answer(call, peer.decode(call["arguments"], payload)["x"])
        assert (peer.finish(step)["value"], peer.logs) == (1, "out\nerr")
        return call["id"]

    ids = [call_id()]
    for _ in range(2):
        # Behind the restore come a staged value, a whole request, and half of another.
        slot = peer.stage(b"def f(): pass")
        frames = [
            {"op": "restore", "id": -1, "name": name},
            {"op": "add_tool", "id": -2, "name": "f", "entry": "f", "code_slot": slot},
            {"op": "installed", "id": -3},
        ]
        data = b"".join(map(framing.to_text if peer.text else bytes, map(framing.pack, frames)))
        os.write(peer._out, data[:-9])
        peer.reply_to(-1), peer.reply_to(-2)
        os.write(peer._out, data[-9:])
        peer.reply_to(-3)
        ids.append(call_id())
        restore(peer, name)
        hello = peer.reconnect()
        assert (hello["step"], hello["running"], hello["tools"]) == (peer.step, False, ["ask"])
        assert peer.finish(peer.send("rejoin", step=peer.step))["value"] == 1
    assert ids == sorted(set(ids))


def test_both_kinds_of_interrupt_reach_the_restored_guest(fresh):
    name = checkpoint(fresh)
    for by_signal in (True, False, True):
        restore(fresh, name)
        step = fresh.start(
            "import subprocess\np = subprocess.Popen(['sleep', '600'])\nprint(p.pid)\nwhile True: pass"
        )
        fresh.read_until(lambda: fresh.logs.endswith("\n"))
        if by_signal:
            fresh.process.send_signal(signal.SIGINT)
        else:
            fresh.notify("interrupt", request=step)
        assert "failure" in fresh.finish(step)
        eventually(lambda: has_ended(fresh.logs))


@pytest.mark.parametrize(
    ("code", "status", "released"),
    [
        ("os._exit(7)", 7, False),
        ("os.kill(os.getpid(), 9)", -9, True),
        ("os.kill(os.getpid(), 11)", -11, False),
    ],
)
def test_the_first_process_ends_as_the_restored_guest_does(fresh, code, status, released):
    fresh.value("import os, signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)")
    name, _ = checkpoint(fresh), checkpoint(fresh)
    restore(fresh, name)
    restore(fresh, name)
    if released:
        fresh.ask("release_checkpoint", name=name)
    fresh.start(code)
    assert fresh.process.wait(PATIENCE) == status
    eventually(lambda: not processes_of(fresh))


@pytest.mark.parametrize("ending", ["the stream ends", "killed", "killed before a restore", "silence"])
def test_no_copy_outlives_the_sandbox(fresh, ending):
    name, _ = checkpoint(fresh), checkpoint(fresh)
    assert len(processes_of(fresh)) == 3
    if ending != "killed before a restore":
        restore(fresh, name)
    if ending == "the stream ends":
        fresh.process.stdin.close()
    elif ending == "silence":
        fresh.send("open", nonce="0", orphan_seconds=0.1)
    else:
        fresh.start("print(flush=True)\nsum(range(10**15))")
        fresh.read_until(lambda: fresh.logs)
        fresh.process.kill()
    fresh.process.wait(PATIENCE)
    eventually(lambda: not processes_of(fresh))


def test_a_copy_is_spared_for_memory_and_its_death_is_a_refusal(fresh):
    name = checkpoint(fresh)
    (copy,) = set(processes_of(fresh)) - {fresh.process.pid}
    guest = restore(fresh, name)["pid"]
    scores = {pid: int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in (copy, guest)}
    assert scores[copy] < scores[guest] == 1000
    fresh.value("x = 1\nopen('kept', 'w').close()")
    os.kill(copy, signal.SIGKILL)
    with pytest.raises(Refused, match="has been killed") as refusal:
        restore(fresh, name)
    assert refusal.value.code == "state"
    assert fresh.value("x") == 1 and (fresh.workspace / "kept").exists()


def test_a_released_copy_ends_even_if_the_code_has_forked(fresh):
    name = checkpoint(fresh)
    (copy,) = set(processes_of(fresh)) - {fresh.process.pid}
    fresh.value("import os, time\nif not os.fork(): time.sleep(600)")
    fresh.ask("release_checkpoint", name=name)
    eventually(lambda: has_ended(copy))


def test_commands_go_on_and_none_runs_twice(fresh):
    name = checkpoint(fresh)
    start_command(fresh, "cat", "cat")
    during = checkpoint(fresh)
    waiting = fresh.send("command_exchange", name="cat", output=[0, 0], wait=PATIENCE)
    for target in (name, during):
        restore(fresh, target)
    start_command(fresh, "cat", "echo again")
    fresh.ask("command_exchange", b"hello", name="cat", input=[0, False], wait=0)
    assert fresh.reply_to(waiting)[1] == b"hello"


def test_a_connection_through_the_proxy_goes_on(folders, monkeypatch):
    first_open = Peer.open
    monkeypatch.setattr(Peer, "open", lambda self: first_open(self, tunnel=True, network=True))
    with Peer(next(folders)) as peer:
        proxy = "127.0.0.1", int(peer.value("import os\nos.environ['http_proxy'].split(':')[2]"))
        name = checkpoint(peer)
        with (
            socket.create_server(("127.0.0.1", 0)) as server,
            socket.create_connection(proxy, PATIENCE) as client,
        ):
            server.settimeout(PATIENCE)
            client.sendall(b"CONNECT 127.0.0.1:%d HTTP/1.1\r\n\r\n" % server.getsockname()[1])
            with server.accept()[0] as far:
                far.settimeout(PATIENCE)
                assert b" 200 " in client.recv(1000)
                for target in (name, checkpoint(peer)):
                    restore(peer, target)
                    client.sendall(b"x")
                    assert far.recv(1) == b"x"
                far.close()
                assert client.recv(1) == b""
