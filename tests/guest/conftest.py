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

OLDEST, NEW = "3.9", f"3.{max(13, sys.version_info.minor)}"


@functools.cache
def find_python(version):
    from_pyenv = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    for candidate in filter(None, [*from_pyenv, shutil.which(f"python{version}")]):
        if subprocess.run([candidate, "-c", ""], capture_output=True).returncode == 0:
            return str(candidate)
    if version == OLDEST:
        missing(f"python{OLDEST}", "put it on PATH, or install it with pyenv")
    return sys.executable


@pytest.fixture(scope="module", params=[OLDEST, NEW])
def python(request):
    """The oldest Python and a new one, or else this one. The conformance suite runs those between."""
    return find_python(request.param)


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
    with Peer(next(folders), python) as peer:
        yield peer


@pytest.fixture(scope="module")
def inline(python, folders):
    """A guest with Pyodide's driver, which has no threads and no processes."""
    program = str(Path(__file__).with_name("inline_guest.py"))
    with Peer(next(folders), python, command=lambda boot: [boot[0], program, boot[3], boot[4]]) as peer:
        yield peer
