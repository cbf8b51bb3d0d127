import functools
import itertools
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.guest.peer import Peer
from tests.services import missing


@functools.cache
def find_python(version):
    from_pyenv = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    for candidate in filter(None, [*from_pyenv, shutil.which(f"python{version}")]):
        if subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return str(candidate)
    return None


@pytest.fixture(scope="module", params=["3.9", f"3.{max(13, sys.version_info.minor)}"])
def python(request):
    """The oldest Python and a new one, or else this one. The conformance suite runs those between."""
    found = find_python(request.param) or (request.param != "3.9" and sys.executable)
    return found or missing("python3.9", "put it on PATH, or install it with pyenv")


@pytest.fixture(scope="module")
def folders():
    # Not tmp_path, which can be too long for a socket's address.
    with tempfile.TemporaryDirectory() as root:
        yield (Path(tempfile.mkdtemp(dir=root)) for _ in itertools.count())


@pytest.fixture
def servers_socket(folders):
    with socket.socket(socket.AF_UNIX) as bound:
        bound.bind(str(next(folders) / "s"))
        yield bound


@pytest.fixture
def start(python, folders):
    peers = []

    def factory(**options):
        peers.append(Peer(next(folders), python, **options))
        return peers[-1]

    yield factory
    for peer in peers:
        peer.close()


@pytest.fixture
def fresh(start):
    return start()


@pytest.fixture(scope="module")
def guest(python, folders):
    """One guest for all of a module's tests that do it no harm."""
    peer = Peer(next(folders), python)
    yield peer
    peer.close()


@pytest.fixture(scope="module")
def inline(python, folders):
    """A guest with Pyodide's driver, which has no threads and no processes."""
    program = str(Path(__file__).with_name("inline_guest.py"))
    peer = Peer(next(folders), python, command=lambda boot: [boot[0], program, boot[3], boot[4]])
    yield peer
    peer.close()
