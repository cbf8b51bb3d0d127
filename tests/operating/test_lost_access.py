"""Tokens that are revoked or expire, tenants that are suspended, and a tokens file that goes wrong."""

import datetime
import json
import queue

import psutil
import pytest
from typer.testing import CliRunner

from executor_api.v1 import command_pb2, files_pb2, step_pb2
from executor_server.app.admin import app
from executor_server.auth.tokens import TokenFile, hash_of
from tests.operating.conftest import CONFIG
from tests.server.wire import PROCESS, Wire, refused
from tests.services import ROOT, eventually

WAIT = "kept = 1\nprint('begun', flush=True)\nimport time\ntime.sleep(1000)"


def operate(config, *words):
    return CliRunner().invoke(app, [*words, "--config", str(config)])


def begin_step(wire, session):
    stream = wire.attach(session)
    stream.step(WAIT, stream_output=True, timeout_seconds=1000).until("output")
    return stream


def outcome(wire, session):
    return wire.attach(session).send(rejoin=step_pb2.Rejoin()).until("result").error


@pytest.fixture(scope="module")
def session(hosted):
    wire = hosted.wire("red")
    session = wire.create()
    yield session
    wire.delete(session)


def test_revoking_a_token_ends_its_step_and_its_command(hosted, session):
    wire, colleague = hosted.wire("red"), hosted.wire("red")
    command = command_pb2.Command(argv=["sh", "-c", "echo $$; exec sleep 1000"], background=True)
    start = command_pb2.RunCommandRequest(session_id=session.id, command_id="a", start=command)
    (reply,) = wire.call("RunCommand", iter([start]))
    process = psutil.Process(int(reply.stdout))
    stream = begin_step(wire, session)
    hosted.tokens.revoke(wire.token_id)
    with refused("UNAUTHENTICATED", "revoked"):
        stream.until("result")
    assert "lost access" in outcome(colleague, session).message
    eventually(lambda: not process.is_running())
    assert colleague.value(session, "kept") == 1


def test_revoking_a_token_ends_its_upload(hosted, session):
    wire, colleague, requests = hosted.wire("red"), hosted.wire("red"), queue.SimpleQueue()
    requests.put(files_pb2.WriteFileRequest(session_id=session.id, path="upload", data=b"half"))
    upload = wire.stub.WriteFile.future(iter(requests.get, None), metadata=wire.metadata, timeout=120)
    # Calls on one connection are admitted in order.
    wire.ids()
    hosted.tokens.revoke(wire.token_id)
    with refused("UNAUTHENTICATED", "revoked"):
        upload.result()
    requests.put(None)
    assert colleague.value(session, "import os\nos.path.exists('upload')") is False


def test_a_token_expires_in_mid_step_even_if_its_client_has_left(hosted, session):
    wire = hosted.wire("red", expires=datetime.datetime(2999, 1, 1, tzinfo=datetime.UTC))
    begin_step(wire, session).events.cancel()
    with hosted.tokens._editing() as stored:
        stored.tokens[-1].expires = datetime.datetime.now(datetime.UTC).isoformat()
    assert "lost access" in outcome(hosted.wire("red"), session).message
    with refused("UNAUTHENTICATED", "expired"):
        wire.ids()
    line = next(line for line in hosted.log.splitlines() if "call_refused" in line and wire.token_id in line)
    assert json.loads(line)["tenant"] == "red" and "127.0.0.1" in json.loads(line)["peer"]


def test_a_suspended_tenant_loses_its_work_and_gets_its_sessions_back(hosted, session):
    wire = hosted.wire("red")
    stream = begin_step(wire, session)
    assert operate(hosted.config, "tenant", "suspend", "Red").exit_code == 0
    with refused("NOT_ALLOWED", "suspended"):
        stream.until("result")
    with refused("NOT_ALLOWED", "suspended"):
        hosted.wire("red").ids()
    assert hosted.wire("blue").ids() == []
    assert "\tsuspended\t" in operate(hosted.config, "token", "list").stdout
    assert operate(hosted.config, "tenant", "resume", "red").exit_code == 0
    assert "lost access" in outcome(wire, session).message
    assert wire.value(session, "kept") == 1


def test_the_configuration_can_suspend_a_tenant(hosted):
    wire = hosted.wire("blue")
    hosted.reload(CONFIG.replace("[tenants.blue]", "[tenants.blue]\nsuspended = true"))
    with refused("NOT_ALLOWED", "suspended"):
        wire.ids()
    hosted.reload()
    assert wire.ids() == []


def test_a_deleted_tokens_file_is_logged_and_unhealthy_and_ends_no_step(hosted, session):
    wire = hosted.wire("red")
    stream = begin_step(wire, session)
    away = hosted.tokens.path.rename(hosted.folder / "away")
    eventually(lambda: Wire(hosted.address).health() == "NOT_SERVING")
    assert Wire(hosted.address).health("liveness") == "SERVING"
    assert "tokens.json is gone" in hosted.log
    assert 'last_reload_ok{what="tokens"} 0' in hosted.metrics()
    with refused("UNAUTHENTICATED", "cannot read its tokens file"):
        wire.ids()
    away.rename(hosted.tokens.path)
    eventually(lambda: Wire(hosted.address).health() == "SERVING")
    assert 'last_reload_ok{what="tokens"} 1' in hosted.metrics()
    stream.send(interrupt=step_pb2.Interrupt())
    assert "was interrupted" in stream.until("result").error.message


def test_a_reload_refuses_a_mistyped_path_and_warns_when_no_tenant_is_left(hosted):
    wire = hosted.wire("blue")
    hosted.reload(CONFIG.replace("tokens.json", "tokns.json"))
    assert "not reloaded: tokens_file: " in hosted.log and wire.ids() == []
    eventually(lambda: 'last_reload_ok{what="config"} 0' in hosted.metrics())
    hosted.reload(f'tokens_file = "tokens.json"\n{PROCESS}')
    assert "every token is accepted, with no rules. To shut out red, blue, capped" in hosted.log
    hosted.reload()


@pytest.fixture
def config(tmp_path):
    (tmp_path / "sandgate.toml").write_text(CONFIG)
    return tmp_path / "sandgate.toml"


def write_token(folder, **keys):
    token = {"id": "a", "sha256": hash_of("secret"), "tenant": "red", **keys}
    (folder / "tokens.json").write_text(json.dumps({"version": 1, "tokens": [token]}))
    return TokenFile(folder / "tokens.json")


@pytest.mark.parametrize(
    ("keys", "state", "doubt"),
    [
        ({"revoked": True}, "revoked", ""),
        ({"revoked": "on Monday"}, "revoked", ""),
        ({"revoked": False}, "active", ""),
        ({"revoked": "false"}, "active", ""),
        ({"expires": "2001-01-01"}, "expired", ""),
        ({"expires": "2999-01-01 12:00z"}, "active", ""),
        ({"expires": "soon"}, "expired", "is not a time"),
        ({"disabled": True}, "active", "'disabled' of the token 'a' means nothing"),
    ],
)
def test_keys_added_by_hand_are_honoured_or_get_a_warning(tmp_path, keys, state, doubt):
    file = write_token(tmp_path, **keys)
    file.add("blue", admin=False, note="")
    stored = file.read()
    assert stored.tokens[0].state == state
    assert [doubt in one for one in stored.doubts()] == ([True] if doubt else [])


def test_the_file_stays_at_version_1_until_it_needs_version_2(tmp_path):
    file = write_token(tmp_path)
    file.suspend("red")
    assert file.read().version == 2
    file.resume("red")
    written = json.loads(file.path.read_text())
    assert written["version"] == 1 and list(written) == ["version", "tokens"]


def test_the_second_tokens_format_opens():
    file = TokenFile(ROOT / "tests/released/tokens_v2.json")
    file.refresh()
    states = {secret: file.by_hash[hash_of(secret)].state for secret in ("one", "two", "three")}
    assert states == {"one": "active", "two": "expired", "three": "revoked"}
    assert file.suspended == {"blue"}


@pytest.mark.parametrize(("when", "days"), [("30d", 30), ("2 weeks", 14), ("36H", 1.5)])
def test_a_new_token_expires_after_a_time(config, when, days):
    assert operate(config, "token", "new", "red", "--expires", when).exit_code == 0
    (entry,) = json.loads(operate(config, "token", "list", "--json").stdout)
    life = datetime.datetime.fromisoformat(entry["expires"]) - datetime.datetime.now(datetime.UTC)
    assert life / datetime.timedelta(days=1) == pytest.approx(days, abs=0.01)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("token new red --expires 30", "Write 30d"),
        ("token new red --expires 999999999999y", "Write 30d"),
        ("token new red --expires 2001-01-01", "not in the future"),
        ("tenant suspend green", "There are: blue, capped, red"),
        ("tenant resume red", "is not suspended"),
    ],
)
def test_the_commands_explain_their_refusals(config, words, said):
    done = operate(config, *words.split())
    assert done.exit_code == 2 and said in done.output
    assert not config.with_name("tokens.json").exists()
