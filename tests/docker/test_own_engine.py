"""An engine that these tests may restart and empty, reached as a remote one is."""

import getpass
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import trustme

from executor_server.backends.docker.layers import REPOSITORY
from executor_server.progress import no_progress
from sandgate import Client, SandgateError
from sandgate.errors import BackendNotReadyError
from tests.backends.docker import SCRIPT, engine_variables
from tests.docker.steps import copies
from tests.services import eventually, free_port, missing
from tests.steps import value


class OwnEngine:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        variables = engine_variables(SANDGATE_ENGINE_DIR=str(folder))
        self.settings = {"host": variables["DOCKER_HOST"], "image": variables["SANDGATE_DOCKER_IMAGE"]}
        self.over_tls = {**self.settings, "host": f"tcp://127.0.0.1:{self.port}", "cert_path": str(folder)}
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        # One certificate serves both ends.
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / "cert.pem")
        issued.private_key_pem.write_to_path(folder / "key.pem")

    def script(self, *arguments):
        subprocess.run(
            [SCRIPT, *arguments], env={**os.environ, "SANDGATE_ENGINE_DIR": self.folder}, check=True
        )

    def start(self):
        files = {"--tlscacert": "ca.pem", "--tlscert": "cert.pem", "--tlskey": "key.pem"}
        tls = [f"{option}={self.folder / name}" for option, name in files.items()]
        self.script("start", f"--host=tcp://127.0.0.1:{self.port}", "--tlsverify", *tls)

    def list(self, *what):
        return subprocess.check_output(
            ["docker", "-H", self.settings["host"], *what, "-q"], text=True
        ).split()


@pytest.fixture(scope="module")
def own(engine):
    if os.getuid() or not shutil.which("dockerd"):
        missing("docker", "a second engine needs root and dockerd")
    # pytest's own folders are too deep for an engine's sockets.
    with tempfile.TemporaryDirectory(prefix="sg-", dir="/tmp") as folder:
        second = OwnEngine(Path(folder))
        try:
            second.start()
            yield second
        finally:
            second.script("stop")


def works(session):
    data = os.urandom(3 << 20)
    session.write_file("data", data)
    assert value(session, "kept = open('data', 'rb').read(); kept") == data
    assert session.run("import re; re.match('(a+)+$', 'a' * 60 + 'b')", timeout=0.3).error
    return value(session, "len(kept)") == len(data)


def test_over_tls(own, start):
    assert works(start(**own.over_tls))


def test_a_strangers_certificate_is_refused(own, start, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("cert.pem", "key.pem"):
        shutil.copy(own.folder / name, tmp_path)
    with pytest.raises(BackendNotReadyError, match=r"TLS with the Docker engine.*ca\.pem"):
        start(**{**own.over_tls, "cert_path": str(tmp_path)})


def test_over_ssh(own, serve, tmp_path):
    if not (sshd := shutil.which("sshd", path="/usr/sbin")):
        missing("sshd", "install openssh-server")
    key, port = tmp_path / "key", free_port()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {key.with_suffix('.pub').read_text()}")
    # The real ssh, kept away from the user's own keys and configuration.
    options = (
        f"-F none -i {key} -oIdentitiesOnly=yes -oIdentityAgent=none -oUserKnownHostsFile={tmp_path}/known"
    )
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\n"
        f"PidFile {tmp_path}/pid\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"ForceCommand docker -H {own.settings['host']} system dial-stdio\n"
    )
    os.makedirs("/run/sshd", exist_ok=True)
    environment = {"DOCKER_HOST": f"ssh://{getpass.getuser()}@127.0.0.1:{port}"}
    environment |= {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SANDGATE_DOCKER_IMAGE": own.settings["image"],
    }
    with Client(serve(env=environment).address) as client:
        with pytest.raises(BackendNotReadyError, match="Connection refused"):
            client.create_session("docker")
        with subprocess.Popen([sshd, "-D", "-f", tmp_path / "sshd_config"]) as daemon:
            try:
                eventually((tmp_path / "pid").exists)
                with client.create_session("docker") as session:
                    assert works(session)
                eventually(lambda: own.list("ps", "-a") == own.list("ps", "-f", "label=sandgate.role=lock"))
            finally:
                daemon.terminate()


@pytest.mark.long
async def test_the_least_recently_used_layer_goes_unless_it_is_in_use(own, backend_with, spec, index):
    backend = backend_with(index=index, package_sets=2, **own.settings)
    copied = [await copies(backend, name) for name in ("alpha", "beta", "alpha", "gamma", "alpha")]
    assert copied == [True, True, False, True, False]
    assert len(own.list("images", REPOSITORY)) == 2

    sandbox = await backend.create(spec(packages=("alpha",)), no_progress)
    assert await copies(backend_with(index=index, package_sets=1, **own.settings), "beta")
    assert len(own.list("images", REPOSITORY)) == 2 and not await copies(backend, "alpha")
    await sandbox.destroy()


def test_an_engine_restart(own, start):
    session = start(**own.settings)
    result = session.run(
        "import time; print(end='.'); time.sleep(50)", on_output=lambda _: own.script("stop")
    )
    assert "engine stopped, restarted" in result.error.message and "run again" in result.error.message
    with pytest.raises(SandgateError, match="No Docker engine answers"):
        session.run("1")
    own.start()
    assert value(session, "6 * 7") == 42
    session.close()
    eventually(lambda: not own.list("ps", "-a"))
