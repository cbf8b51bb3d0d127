"""Whole programs: exit, forks, event loops and Ctrl-C. scripts/test-versions runs them on the lowest gRPC."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.processes import has_ended
from tests.services import eventually

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).parent / "programs/lives.py"


@pytest.mark.parametrize(
    "life", ["cleanup", "no_cleanup", "killed", "forks", "loops", "ctrl_c", "server_dies"]
)
def test_a_program_ends_in_silence_and_leaves_no_process(life, tmp_path):
    env = {k: v for k, v in os.environ.items() if k != "GRPC_VERBOSITY"}
    # The embedded server must not import from the user's folder.
    (tmp_path / "json.py").write_text("raise SystemExit('shadowed')")
    with (
        (tmp_path / "stderr").open("w") as stderr,
        subprocess.Popen(
            [sys.executable, "-W", "error::ResourceWarning", PROGRAM, life],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            env=env,
            cwd=tmp_path,
            start_new_session=True,
        ) as program,
    ):
        try:
            assert program.stdout.readline() == "ready\n", (tmp_path / "stderr").read_text()
            descendants = psutil.Process(program.pid).children(recursive=True)
            assert len(descendants) >= 2
            assert program.communicate("\n", timeout=90)[0] == ""
        finally:
            program.kill()
    assert (tmp_path / "stderr").read_text() == ""
    assert program.returncode == (-9 if life == "killed" else 0)
    eventually(lambda: all(has_ended(each.pid) for each in descendants))


def test_exit_deletes_an_executors_session_on_a_shared_server(server, client):
    program = (
        "import sandgate\nkept = sandgate.SandboxExecutor('process', progress=False)\nprint(kept.session_id)"
    )
    env = {**os.environ, "SANDGATE_SERVER": server.address}
    done = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True
    )
    assert done.stderr == "" and done.stdout.strip() in server.log
    assert done.stdout.strip() not in [info.id for info in client.list_sessions()]


def test_a_server_that_cannot_start_says_why(tmp_path):
    (tmp_path / "bad.toml").write_text("no_such_key = 1")
    env = {**os.environ, "SANDGATE_CONFIG": str(tmp_path / "bad.toml")}
    program = "import sandgate\nsandgate.Client().list_profiles()"
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert "ServerUnavailableError" in done.stderr and "no_such_key" in done.stderr
