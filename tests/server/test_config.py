"""Configuration files, their errors, and reloading."""

import subprocess
import sys
import time

import pytest

from executor_api.v1.session_pb2 import ListSessionsRequest
from executor_server.app.shared import checked_config, offline_catalog
from executor_server.config.file import ConfigError
from sandgate import Client
from tests.server.wire import PROCESS, Wire, refused
from tests.services import eventually, reload


def load(tmp_path, text, listen=None):
    path = tmp_path / "sandgate.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    config = checked_config(path, listen)
    offline_catalog(config)
    return config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[profiles.a", "not valid TOML"),
        (b"# caf\xe9", "Save it as UTF-8"),
        ("[profile.a]", "profile: no such key (did you mean 'profiles'?)"),
        ("[profiles.a]", "profiles.a.backend: Field required"),
        ('[profiles.a]\nbackend = "vm"', "profiles.a.backend: there is no backend 'vm'"),
        ('[profiles.a_b]\nbackend = "wasm"', "profiles.a_b: a name has"),
        (PROCESS + '[profiles.Process]\nbackend = "wasm"', "only in case"),
        (
            PROCESS + "settings.pyton = 'x'",
            "profiles.process.settings.pyton: no such key (did you mean 'python'?)",
        ),
        (PROCESS + "defaults.memory_mb = 'lots'", "profiles.process.defaults.memory_mb: write a whole"),
        (PROCESS + "ceilings.memory_mb = 512", "defaults.memory_mb (1024) is over ceilings.memory_mb (512)"),
        (PROCESS + "defaults.network = 'a.com'", "profiles.process.defaults.network: write false, true, or"),
        (PROCESS + "defaults.network = true\nceilings.network = false", "allows more than"),
        (PROCESS + "packages = ['-e .']", "profiles.process.packages"),
        (PROCESS + "private_addresses = ['db']", "profiles.process.private_addresses.0"),
        (
            PROCESS + "settings.python.from_env = 'UNSET_VAR'",
            "settings.python: the environment variable UNSET_VAR",
        ),
        (PROCESS + "settings.python.from_file = 'gone'", "profiles.process.settings.python: Cannot read"),
        ('default_profile = "x"', "default_profile: there is no profile 'x'"),
        ('tokens_file = "t"\n[tenants.a]\nprofiles = ["x"]', "tenants.a.profiles: there is no profile 'x'"),
        ("[tenants.a]", "tenants: nothing tells them apart"),
        ("[caps]\nsessions = 0", "caps.sessions"),
        ('[[listeners]]\naddress = "50051"', "listeners.0.address: '50051' is not an address"),
        ('[[listeners]]\ntls = { certificate = "a", key = "b" }', "listeners.0.tls: cannot use"),
        ('[telemetry]\nmetrics_address = "x"', "telemetry.metrics_address"),
    ],
)
def test_an_error_names_its_key(tmp_path, text, message):
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, text)
    assert message in str(caught.value)


@pytest.mark.parametrize("address", ["0.0.0.0:1", "[::]:1", ":1", "192.0.2.1:1", "example.com:1"])
def test_listening_beyond_loopback_needs_authentication_or_consent(tmp_path, address):
    with pytest.raises(ConfigError, match="allow_anonymous"):
        load(tmp_path, "", address)
    assert load(tmp_path, 'tokens_file = "t"', address).listeners[0].address == address
    assert load(tmp_path, "allow_anonymous = true", address).listeners[0].address == address


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    text = 'default_profile = "FAST" # é\n[profiles.Fast]\nbackend = "Wasm"\n'.replace("\n", newline)
    config = load(tmp_path, text.encode(encoding))
    assert (config.default_profile, list(config.profiles)) == ("fast", ["fast"])


def test_secrets_come_from_files_and_the_environment_and_stay_out_of_errors(tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "hunter2")
    (tmp_path / "secret").write_text("swordfish\r\n")
    config = load(
        tmp_path, PROCESS + "settings.command = [{ from_env = 'A_SECRET' }, { from_file = 'secret' }]"
    )
    assert config.profiles["process"].settings["command"] == ["hunter2", "swordfish"]
    assert "hunter2" not in repr(config)
    for key in ("pool_size", "defaults.memory_mb", "settings.other"):
        with pytest.raises(ConfigError) as caught:
            load(tmp_path, f"{PROCESS}{key}.from_env = 'A_SECRET'")
        assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "status", "said"), [(PROCESS, 0, "Profiles: process"), ("x = 1", 2, "x: no such")]
)
def test_config_check(tmp_path, text, status, said):
    (tmp_path / "sandgate.toml").write_text(text)
    command = [sys.executable, "-m", "executor_server.app.admin", "config", "check"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == status and said in done.stdout + done.stderr


@pytest.mark.long
def test_a_shorter_lease_spares_what_was_granted_and_the_client_adopts_it(serve):
    server = serve(f"lifetimes.lease_seconds = 12\n{PROCESS}")
    wire = Wire(server.address)

    def expiries():
        listed = wire.call("ListSessions", ListSessionsRequest()).sessions
        return {one.id: one.expire_time.ToMilliseconds() / 1000 for one in listed}

    with Client(server.address) as client, client.create_session() as thinking:
        idle, told, working = wire.create(), wire.create(), wire.create()
        promised = expiries()
        reload(server, f"lifetimes.lease_seconds = 2\n{PROCESS}")
        time.sleep(3)
        assert wire.get(told).lease_seconds == 2
        # A step's result tells of no lease, so it earns the old one.
        wire.run(working, "1")
        now = expiries()
        assert now[working.id] > promised[working.id] + 2
        for session in (idle, told):
            assert now[session.id] == pytest.approx(promised[session.id], abs=0.1)
        eventually(lambda: wire.ids() == [thinking.id])
        # At its old pace of one renewal in 4 s, the client would now lose the session.
        assert expiries()[thinking.id] < time.time() + 2.1
        time.sleep(4.5)
        assert wire.ids() == [thinking.id]


def test_sighup_reloads_and_a_bad_file_changes_nothing(serve):
    server = serve(PROCESS)
    wire = Wire(server.address)
    old = wire.create()
    wire.run(old, "x = 1")

    reload(server, '[profiles.new]\nbackend = "process"\ndefaults.timeout_seconds = 5')
    reload(server, '[profiles.newer]\nbackend = "nope"', "no backend 'nope'")
    reload(server, f'server_id = "other"\n{PROCESS}', "server_id: a change here needs a restart")
    assert wire.create(profile="new").limits.timeout_seconds == 5
    with refused("PROFILE_NOT_FOUND"):
        wire.create(profile="process")
    assert wire.value(old, "x") == 1
