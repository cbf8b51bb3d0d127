"""The `sandgate` command, and what each entry point imports."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

import sandgate
from tests.client.conftest import PROCESS

COMMAND = Path(sys.executable).with_name("sandgate")


def test_version_help_and_a_wrong_option():
    assert (
        subprocess.check_output([COMMAND, "--version"], text=True)
        == f"sandgate {metadata.version('sandgate')}\n"
    )
    assert "--listen ADDRESS" in subprocess.check_output([COMMAND, "serve", "--help"], text=True)
    assert subprocess.run([COMMAND, "serve", "--nothing"], capture_output=True).returncode == 2


def test_serve(tmp_path):
    config = tmp_path / "sandgate.toml"
    command = [COMMAND, "serve", "--listen", "127.0.0.1:0", "--config", config]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode != 0 and "sandgate.toml" in failed.stderr and "Traceback" not in failed.stderr
    config.write_text(PROCESS)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            with sandgate.Client(server.stdout.readline().split()[2]) as client:
                assert client.create_session("process").run("6 * 7").value == 42
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import sandgate.cli", {"grpc", "smolagents", "rich", "executor_server"}),
        (
            "import sandgate; sandgate.AsyncClient; sandgate.Client().list_profiles()",
            {"smolagents", "pydantic", "rich", "typer", "PIL", "opentelemetry", "executor_server"},
        ),
        ("from sandgate import *", {"executor_server"}),
    ],
    ids=["command", "client", "everything"],
)
def test_only_what_is_needed_is_imported(code, absent):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}\nimport sys\nprint(*sys.modules)"], text=True
    )
    assert not absent & set(loaded.split())
