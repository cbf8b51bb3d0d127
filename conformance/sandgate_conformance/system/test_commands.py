"""Commands and forwarded ports."""

import concurrent.futures
import hashlib
import os
import socket
import urllib.request

import pytest

from sandgate import Sandbox, errors
from sandgate_conformance.cases import ODD
from sandgate_conformance.checks import eventually, first_line

needs_processes = pytest.mark.needs("processes")
MIB = 1 << 20

# It answers only once the client has half-closed, with all that it was sent.
ECHO_SERVER = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    print(server.getsockname()[1], flush=True)
    while True:
        with server.accept()[0] as peer:
            peer.sendall(peer.makefile("rb").read())
"""
WEB_SERVER = """
import http.server, socketserver
server = socketserver.TCPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
print(server.server_address[1], flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def box(backend, arguments_for, require):
    require("processes")
    with Sandbox(**arguments_for(backend), env={"OWN": "own"}) as made:
        yield made


def wait_for(name):
    return f"until [ -e {name} ]; do sleep 0.02; done"


def alive(box, pid):
    """A killed process stays a zombie until it is reaped."""
    return box.exec(f"grep -q '^State:[^Z]*$' /proc/{int(pid)}/status").exit_code == 0


@pytest.mark.transport
def test_commands_and_ports_carry_bytes_exactly(box):
    data = os.urandom(3 * MIB)
    result = box.exec("cat; echo oops >&2; exit 3", stdin=data)
    assert (result.exit_code, result.stderr, result.timed_out, result.truncated) == (
        3,
        b"oops\n",
        False,
        False,
    )
    assert hashlib.sha256(result.stdout).digest() == hashlib.sha256(data).digest()

    with (
        box.spawn(["python", "-c", ECHO_SERVER]) as server,
        box.forward_port(int(first_line(server))) as address,
    ):
        host, port = address.split(":")
        assert host == "127.0.0.1"
        with socket.create_connection((host, int(port)), 120) as peer, peer.makefile("rb") as answer:
            peer.sendall(data)
            peer.shutdown(socket.SHUT_WR)
            assert hashlib.sha256(answer.read()).digest() == hashlib.sha256(data).digest()
    assert server.poll() == 137


def test_without_processes_the_error_names_the_backends_that_have_them(shared, backend, capabilities_of):
    if capabilities_of(backend).processes:
        pytest.skip(f"{backend} has processes")
    box = shared.sandbox
    for call in (lambda: box.exec("true"), lambda: box.spawn("true"), box.forward_port(8000).__enter__):
        with pytest.raises(errors.UnenforceableError, match="native, docker"):
            call()
    assert box.run("1").value == 1


def test_a_list_is_read_by_no_shell_and_a_command_has_the_sandboxs_environment(box):
    assert box.exec(["printf", "%s", ODD]).stdout.decode() == ODD
    assert box.exec('printf %s "$OWN$MORE"', env={"MORE": ODD}).stdout.decode() == f"own{ODD}"
    assert box.exec('printf %s "$MORE"; cat').stdout == b""
    box.run("import os\nos.makedirs('sub', exist_ok=True)\nos.chdir('sub')")
    assert box.exec(["pwd"]).stdout.decode() == f"{box.info.workspace}\n"
    assert box.exec(["pwd"], cwd="sub").stdout.decode() == f"{box.info.workspace}/sub\n"
    own = box.run("import sys\nos.chdir('..')\nf'{sys.prefix} {sys.version}\\n'").value
    for python in ("python", "python3"):
        assert box.exec([python, "-c", "import sys; print(sys.prefix, sys.version)"]).stdout.decode() == own


def test_a_command_that_cannot_start_is_a_result(box):
    box.write_file("plain.txt", "text")
    for result, code, words in [
        (box.exec(["no-such-program"]), 127, b"no-such-program: command not found"),
        (box.exec(["./plain.txt"]), 126, b"Permission denied"),
        (box.exec(["true"], cwd="nowhere"), 125, b"nowhere: cannot start in this folder"),
        (box.exec(["true", "x" * 200_000]), 126, b"on stdin or in a file"),
    ]:
        assert (result.exit_code, result.started) == (code, False)
        assert words in result.stderr
    killed = box.exec("kill -TERM $$")
    assert (killed.exit_code, killed.started, killed.timed_out) == (143, True, False)
    assert box.exec(["sh", "-c", "echo $#", "sh", *["x" * 65_536] * 17]).stdout == b"17\n"


def test_output_is_bounded_and_a_listener_gets_all_of_it(box):
    out, err = [], []
    command = f"head -c {3 * MIB} /dev/zero; echo end; echo oops >&2"
    result = box.exec(command, max_output_bytes=6, on_output=out.append, on_stderr=err.append)
    assert (result.stdout, result.stderr, result.truncated) == (b"\0\0end\n", b"oops\n", True)
    assert (sum(map(len, out)), err) == (3 * MIB + 4, [b"oops\n"])

    unread = box.spawn(f"{command}; touch printed")
    box.exec(wait_for("printed"))
    assert unread.wait() == 0
    output = unread.output()
    assert (len(output.stdout) // MIB, output.stdout[-4:], output.truncated) == (1, b"end\n", True)


def test_a_timeout_ends_the_tree_and_a_detached_child_lives_on(box):
    daemon = box.exec(f"({wait_for('go')}; echo late; touch wrote; sleep 600) & echo $!")
    assert daemon.exit_code == 0
    tree = "sleep 600 & echo $!; (sleep 600 & echo $!); setsid sleep 600 & echo $!; wait"
    seconds = 0.3
    while len((result := box.exec(tree, timeout=seconds)).stdout.split()) < 3:
        seconds *= 4
    assert (result.exit_code, result.timed_out) == (137, True)
    eventually(lambda: not any(alive(box, pid) for pid in result.stdout.split()))
    assert box.exec(f"touch go; {wait_for('wrote')}").exit_code == 0
    assert alive(box, daemon.stdout)


def test_commands_run_beside_a_step_and_each_other(box):
    box.exec("rm -f a b stepping")
    step = (
        "import os, time\nopen('stepping', 'w').close()\nwhile not os.path.exists('b'): time.sleep(0.02)\n7"
    )
    with concurrent.futures.ThreadPoolExecutor() as pool:
        stepping = pool.submit(box.run, step)
        second = pool.submit(box.exec, f"{wait_for('a')}; touch b")
        assert box.exec(f"{wait_for('stepping')}; touch a; {wait_for('b')}").exit_code == 0
        assert (second.result().exit_code, stepping.result().value) == (0, 7)


def test_a_step_cannot_disturb_a_command_by_accident(box):
    started = []
    box.send_tools({"start": lambda: started.append(box.spawn(f"{wait_for('finish')}; exit 5"))})
    code = "import signal, time\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\nstart()\ntime.sleep(600)"
    seconds = 0.3
    while not started:
        assert box.run(code, timeout=seconds).error.kind == "timeout"
        seconds *= 4
    (process,) = started
    with pytest.raises(TimeoutError):
        process.wait(0.01)
    assert box.exec("touch finish; exit 4").exit_code == 4
    assert process.wait() == 5
    reap = "import os\nsignal.signal(signal.SIGCHLD, signal.SIG_DFL)\nos.wait()"
    with box.spawn("sleep 600"):
        assert box.run(reap).error.type == "ChildProcessError"


def test_a_forwarded_port_serves_the_workspace(box):
    box.write_file("page.txt", "hello")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with box.spawn(["python", "-c", WEB_SERVER]) as server:
        port = int(first_line(server))
        with (
            box.forward_port(port) as address,
            direct.open(f"http://{address}/page.txt", timeout=120) as page,
        ):
            assert page.read() == b"hello"
        eventually(lambda: b"GET /page.txt" in server.output().stderr)


@needs_processes
@pytest.mark.client
def test_a_command_gets_current_inputs_and_its_files_are_delivered(backend, arguments_for, tmp_path):
    (source := tmp_path / "in.txt").write_text("first")
    with Sandbox(**arguments_for(backend), files=[source], output_dir=tmp_path / "out") as box:
        source.write_text("second")
        box.exec("cp in.txt copy.txt")
        assert box.spawn("echo late > late.txt").wait() == 0
    assert {file.name: file.read_text() for file in (tmp_path / "out").iterdir()} == {
        "copy.txt": "second",
        "late.txt": "late\n",
    }


@needs_processes
@pytest.mark.heavy_packages
def test_a_command_finds_the_sandboxs_packages_and_their_programs(backend, arguments_for):
    with Sandbox(**arguments_for(backend), packages=["tabulate==0.9.0"]) as box:
        assert box.exec(["tabulate", "-f", "plain"], stdin="a b").stdout == b"a  b\n"
        assert box.exec(["python", "-c", "import tabulate"]).exit_code == 0
