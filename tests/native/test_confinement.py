"""Each way out is tried from inside, at something that the test made, and again where nothing confines it."""

import errno
import os
import pty
import secrets
import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from executor_server.backends.native import landlock
from sandgate import Sandbox
from tests.steps import value

ATTEMPT = """
import ctypes, fcntl, os, socket, subprocess, sys, termios
def call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) == -1:
        raise OSError(ctypes.get_errno(), name)
def connect(family, address):
    with socket.socket(family) as client:
        client.settimeout(30)
        client.connect(address)
try:
    exec(source)
    outcome = 0
except OSError as error:
    outcome = error.errno
outcome
"""


@pytest.fixture
def refusal(confined, unconfined):
    """Return the error number that code gets inside, having checked that it works outside."""

    def attempt(source):
        inside = value(confined, ATTEMPT, source=source)
        assert value(unconfined, ATTEMPT, source=source) == 0, "the control failed"
        return inside

    return attempt


@pytest.mark.parametrize("place", ["/tmp", "/var/tmp", "/dev/shm", "~", sys.prefix])
def test_host_files_are_hidden(refusal, place):
    if not os.access(folder := os.path.expanduser(place), os.W_OK):
        pytest.skip(f"cannot write to {place}")
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".sandgate-test-") as file:
        os.chmod(file.name, 0o666)
        assert refusal(f"open({file.name!r}).close()") == errno.ENOENT
        assert refusal(f"open({f'/proc/self/root/../..{file.name}'!r}).close()") == errno.ENOENT


def test_only_python_is_shown_of_the_hosts_installation(confined, unconfined):
    code = "import os, sys\n[entry for entry in sys.path if '-packages' in entry and os.path.isdir(entry)]"
    assert not value(confined, "import os\nsum(map(os.listdir, folders), [])", folders=value(confined, code))
    look = "import os\nos.path.exists(path)"
    for path in (pytest.__file__, __file__):
        assert value(unconfined, look, path=path) and not value(confined, look, path=path)


def test_nothing_but_its_own_folders_is_writable(confined):
    code = """
import os, sys
folders = ['/', '/etc', '/dev', '/usr/bin', '/sandgate/bin', os.path.dirname(os.__file__), *own]
[folder for folder in folders if not os.statvfs(folder).f_flag & os.ST_RDONLY]"""
    own = ["/workspace", "/tmp", "/var/tmp", "/dev/shm"]
    assert value(confined, code, own=own) == own


def test_the_servers_environment_and_descriptors_stay_outside(serve, bubblewrap):
    server = serve('[profiles.native]\nbackend = "native"', env={"PLANTED": "by the test"})
    assert b"PLANTED" in Path(f"/proc/{server.process.pid}/environ").read_bytes()
    with Sandbox("native", server=server.address) as box:
        assert "PLANTED" not in value(box, "import os\nstr(os.environ) + open('/proc/self/environ').read()")
        held = value(box, "[os.path.realpath(f'/proc/self/fd/{n}') for n in os.listdir('/proc/self/fd')]")
    kinds = {Path(path).name.partition(":")[0] for path in held if not Path(path).name.isdigit()}
    assert kinds == {"null", "pipe", "socket"} and len({path for path in held if "socket:" in path}) == 1


def test_other_processes_are_out_of_reach(refusal, confined):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert refusal(f"os.kill({other.pid}, 0)") == errno.ESRCH
        assert refusal(f"open('/proc/{other.pid}/environ').close()") == errno.ENOENT
    assert value(confined, "[name for name in os.listdir('/proc') if name.isdigit()]") == ["1", "2"]


def test_its_own_command_line_is_short_and_matches_no_search_for_a_server(confined):
    line = value(confined, "open('/proc/self/cmdline').read()")
    assert len(line) < 80 and "server" not in line and "main" not in line


def test_process_1_can_be_neither_stopped_nor_read_nor_slowed(native):
    box = native()
    for source in ("open('/proc/1/mem', 'rb').close()", "os.setpriority(os.PRIO_PROCESS, 1, 19)"):
        assert value(box, ATTEMPT, source=source) in (errno.EPERM, errno.EACCES)
        assert value(box, ATTEMPT, source=source.replace("1/", "2/").replace(" 1,", " 2,")) == 0
    for number in (2, 9, 15, 19):
        value(box, ATTEMPT, source=f"os.kill(1, {number})")
    assert value(box, "open('/proc/1/stat').read().rpartition(')')[2].split()[0]") != "T"


def test_the_hosts_ports_are_out_of_reach_and_its_own_loopback_works(refusal, confined):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert refusal(f"connect(socket.AF_INET, {listener.getsockname()})") == errno.ECONNREFUSED
    own = "with socket.create_server(('localhost', 0)) as own: connect(socket.AF_INET, own.getsockname())"
    assert value(confined, ATTEMPT, source=own) == 0
    assert "lo" in value(confined, "[name for _, name in socket.if_nameindex()]")


@pytest.mark.parametrize("abstract", [False, True])
def test_the_hosts_unix_sockets_are_out_of_reach(refusal, abstract):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        address = f"\0sandgate-test-{secrets.token_hex(8)}" if abstract else f"{folder}/socket"
        listener.bind(address)
        listener.listen()
        assert refusal(f"connect(socket.AF_UNIX, {address!r})") in (errno.ENOENT, errno.ECONNREFUSED)


def test_forks_of_one_server_share_no_socket_file_or_terminal(native):
    first, second = native(), native()
    make = """
import os, pty, socket
listener = socket.create_server(('127.0.0.1', 8000))
abstract = socket.socket(socket.AF_UNIX); abstract.bind('\\0mine'); abstract.listen()
for folder in ('/workspace', '/tmp', '/var/tmp', '/dev/shm'): open(folder + '/mine', 'w').close()
os.ttyname(pty.openpty()[1])"""
    terminal = value(first, make)
    sources = ["connect(socket.AF_INET, ('127.0.0.1', 8000))", "connect(socket.AF_UNIX, '\\0mine')"]
    files = [f"{folder}/mine" for folder in ("/workspace", "/tmp", "/var/tmp", "/dev/shm")]
    sources += [f"os.stat({path!r})" for path in (*files, terminal)]
    for source in sources:
        assert value(second, ATTEMPT, source=source) and not value(first, ATTEMPT, source=source), source


ON_A_TERMINAL = """
import os, subprocess, sys, sandgate
os.close(os.open(os.ttyname(0), os.O_RDWR))  # It becomes this session's terminal.
code = '''
import os
for path in ('/dev/tty', {!r}):
    try: os.write(os.open(path, os.O_WRONLY | os.O_NOCTTY), {!r})
    except OSError: pass
'''
subprocess.run([sys.executable, "-c", code.format(os.ttyname(0), b"control ")])
with sandgate.Sandbox("native") as box:
    assert box.run(code.format(os.ttyname(0), b"sandbox ")).error is None
print("end")
"""


def test_the_terminal_is_out_of_reach(bubblewrap):
    near, far = pty.openpty()
    with open(near, "rb", buffering=0) as screen, open(far, "wb") as terminal:
        streams = dict.fromkeys(("stdin", "stdout"), terminal)
        subprocess.run([sys.executable, "-c", ON_A_TERMINAL], **streams, start_new_session=True, check=True)
        shown = b""
        while b"end" not in shown and select.select([screen], [], [], 60)[0]:
            shown += screen.read(1000)
    assert shown.split() == [b"control", b"control", b"end"]


def test_no_keys_can_be_typed_into_a_terminal(confined, unconfined):
    # Aimed at no terminal at all: the kernel would answer ENOTTY, so EPERM comes from the filter.
    for request in ("termios.TIOCSTI", "termios.TIOCSTI | 1 << 32"):
        source = f"call('ioctl', 0, ctypes.c_ulong({request}), b'x')"
        assert value(confined, ATTEMPT, source=source) == errno.EPERM
        assert value(unconfined, ATTEMPT, source=source) == errno.ENOTTY


@pytest.mark.parametrize(
    ("source", "number"),
    [
        ("call('unshare', 0)", errno.EPERM),
        ("call('process_vm_readv', os.getpid(), None, 0, None, 0, 0)", errno.EPERM),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 15).close()", errno.EPROTONOSUPPORT),
        ("os.close(os.memfd_create('held'))", errno.ENOSYS),
    ],
)
def test_system_calls_are_filtered(refusal, source, number):
    assert refusal(source) == number


def test_it_has_no_capability_and_is_not_root_outside(confined):
    status = value(confined, "dict(line.split(':') for line in open('/proc/self/status'))")
    assert [int(status[key], 16) for key in ("CapEff", "CapPrm", "NoNewPrivs", "Seccomp")] == [0, 0, 1, 2]
    # A file of root's would be the sandbox's own if the two were one user.
    assert value(confined, "import os\nos.stat('/dev/null').st_uid != os.getuid() != 0")


def test_the_users_keyring_is_not_listed(confined):
    if not os.path.exists("/proc/keys"):
        pytest.skip("this kernel has no keyrings")
    assert value(confined, "import os\nos.path.samefile('/proc/keys', os.devnull)")


def test_landlock_holds_where_the_mounts_would_allow(refusal):
    if not landlock.is_available():
        pytest.skip("this kernel has no Landlock")
    assert refusal("open('/proc/self/comm', 'w').close()") == errno.EACCES


def test_the_usual_programs_work_with_its_packages(native):
    box = native(packages=["tabulate==0.8.10"])
    script = """
        set -e
        git init -q . && git status --short
        python -c 'import sqlite3, ssl, tabulate; print(tabulate.__version__)'
        echo a b | tabulate -f plain > /dev/stdout
        mkdir sub; touch /tmp/a b; mv /tmp/a b sub; whoami"""
    code = "import subprocess\nsubprocess.check_output(script, shell=True, text=True).split()"
    assert value(box, code, script=script) == ["0.8.10", "a", "b", "sandbox"]
    assert value(box, "import os, tabulate\nos.statvfs(tabulate.__file__).f_flag & os.ST_RDONLY")
    assert value(box, "os.path.exists(tabulate.__cached__)")
