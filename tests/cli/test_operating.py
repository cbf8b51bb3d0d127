"""Help, listings, `doctor`, the ways to reach a server, and the server's own programs."""

import json
import os
import subprocess
import sys

import pytest
import trustme

from tests.cli.command import refused, sandgate, started
from tests.cli.test_help import COMMANDS

pytestmark = pytest.mark.slow

HOSTILE = "\x1b]0;owned\x07\x9b2J\n\x7f"


def test_help_loads_nothing_heavy():
    commands = ["", *COMMANDS]
    program = (
        "import contextlib, sys; from sandgate.cli import main\n"
        f"for name in {commands}:\n"
        "    sys.argv[1:] = [*name.split(), '--help']\n"
        "    with contextlib.suppress(SystemExit): main()\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert [name for name in commands if f"Usage: sandgate {name}" not in done.stdout] == []
    heavy = {"grpc", "google", "smolagents", "pydantic", "rich", "mcp", "asyncio", "executor_server"}
    assert heavy & {name.split(".")[0] for name in done.stderr.split()} == set()


def test_a_mistyped_command():
    refused(sandgate("rnu"), 2, "rnu", "sandgate --help")


def test_ls_and_rm(wasm, address, client):
    with client.create_session(labels={"note": HOSTILE}) as one, client.create_session(timeout=5) as two:
        first, second = json.loads(sandgate("ls", "--json", env={"SANDGATE_SERVER": address}).out)
        assert (first["id"], first["labels"], first["running"]) == (one.id, {"note": HOSTILE}, False)
        assert second["limits"] == {"timeout_seconds": 5, "memory_mb": 1024, "network": False}
        lines = sandgate("ls", *wasm).out.splitlines()
        assert [line.split()[0] for line in lines] == ["ID", one.id, two.id]
        assert lines[1].endswith(r"note=\x1b]0;owned\x07\x9b2J\n\x7f")
        assert sandgate("ls", *wasm, "-q", "--label", f"note={HOSTILE}").out == f"{one.id}\n"

        done = sandgate("rm", *wasm, "absent", one.id)
        assert (done.returncode, done.out) == (1, f"{one.id}\n") and "'absent'" in done.err
        assert [session.id for session in client.list_sessions()] == [two.id]
        assert sandgate("rm", *wasm, two.id).returncode == 0


@pytest.mark.parametrize("command", [["ls"], ["logs"], ["usage"], ["rm", "s"]])
def test_sessions_are_only_on_a_shared_server(command):
    refused(sandgate(*command), 2, "SANDGATE_SERVER")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_reported(wasm):
    with open("/dev/full", "wb") as full:
        refused(sandgate("profiles", *wasm, stdout=full), 1, "No space left")


def test_profiles_from_a_file_that_windows_saved(tmp_path):
    config = tmp_path / "sandgate.toml"
    lines = ['default_profile = "SMALL"', "[profiles.Small]", 'backend = "wasm"', "ceilings.memory_mb = 2048"]
    config.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    small, *others = json.loads(sandgate("profiles", "--json", "--config", config).out)
    assert (small["name"], small["default"], small["ceilings"]["memory_mb"]) == ("small", True, 2048)
    assert {"wasm", "docker"} <= {profile["name"] for profile in others if not profile["default"]}
    table = sandgate("profiles", env={"SANDGATE_CONFIG": str(config)}).out.splitlines()
    assert " ".join(table[1].split()) == "small wasm 60 s 1024 MB (max 2048) closed default"


def test_doctor_gives_a_remedy_for_each_backend_that_is_not_ready(tmp_path):
    from tests.clouds.seal import REAL

    if REAL:
        pytest.skip("the clouds are not sealed")
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/absent"}
    done = sandgate("doctor", "--json", env=no_engine)
    found = {entry["name"]: entry for entry in json.loads(done.out)}
    assert (done.returncode, found["wasm"]["ready"], found["wasm"]["problem"]) == (0, True, None)
    for name, remedy in {"docker": "DOCKER_HOST", "e2b": "E2B_API_KEY", "modal": "modal"}.items():
        problem = found[name]["problem"]
        assert not found[name]["ready"] and (remedy in problem or "pip install" in problem), problem


def test_doctor_fails_for_a_named_profile_that_cannot_start(serve):
    config = '[profiles.good]\nbackend = "wasm"\n[profiles.bad]\nbackend = "wasm"\ndefaults.memory_mb = 32'
    server = ["--server", serve(config).address]
    done = sandgate("doctor", *server, "Bad", "--start")
    [_, row] = done.out.splitlines()
    assert done.returncode == 1 and "not ready" in row and "at least" in row
    refused(sandgate("doctor", *server, "ugly"), 2, "good, bad")


def test_doctor_starts_a_sandbox(profile, address_of):
    done = sandgate("doctor", "--server", address_of(profile), "--start")
    assert (done.returncode, done.out.splitlines()[1].split()) == (0, [profile, profile, "ready"])


def test_serving_with_a_token_and_tls(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("sandgate.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "tls.pem")
    config = tmp_path / "sandgate.toml"
    config.write_text(
        'tokens_file = "tokens.json"\n'
        '[[listeners]]\naddress = "127.0.0.1:0"\ntls = { certificate = "tls.pem", key = "tls.pem" }\n'
        '[profiles.only]\nbackend = "wasm"'
    )
    token = sandgate("token", "new", "team", "--config", config).out
    (tmp_path / "token").write_bytes(token.replace("\n", "\r\n").encode("utf-16"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDGATE_CONFIG", str(config))
        with started("serve") as server:
            address = server.stdout.readline().split()[2].decode()
            reach = ["profiles", "--server", address, "--tls-ca", tmp_path / "ca.pem"]
            env = {"SANDGATE_TLS_SERVER_NAME": "sandgate.test"}
            assert "only" in sandgate(*reach, "--token-file", tmp_path / "token", env=env).out
            assert "only" in sandgate(*reach, env=env | {"SANDGATE_TOKEN": token}).out
            refused(sandgate(*reach, "--token", "wrong", env=env), 1, "token")
            server.terminate()
            assert server.wait(60) == 0


def test_the_servers_programs_have_their_own_help_and_statuses(tmp_path):
    assert "--package" in sandgate("prepare", "--help", env={"NO_COLOR": "1", "TERM": "dumb"}).out
    refused(sandgate("config", "check", "--", tmp_path / "absent.toml"), 2, "absent.toml")
