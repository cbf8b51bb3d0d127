"""Checkpoints: their ids, their ceiling, and what the client knows of a sandbox that has gone back."""

import asyncio
import json
import sqlite3

import pytest

from executor_api.v1 import checkpoint_pb2 as pb
from sandgate import AsyncClient, errors
from sandgate.cli.prompt.history import History
from sandgate.client.session.calls import SessionCalls
from sandgate.sandbox.undo import UndoList
from tests.checkpoints.conftest import contents_of
from tests.client.relay import Relay
from tests.steps import CRASH, crash, value


@pytest.mark.slow
def test_the_ceiling_refuses_until_one_is_released(start):
    box = start("two")
    first, _ = box.checkpoint(), box.checkpoint()
    with pytest.raises(errors.LimitExceededError, match=r"2 checkpoints.*'two'.*Release one"):
        box.checkpoint()
    first.release()
    first.release()
    last = box.checkpoint()
    box.close()
    last.release()


def test_a_loss_just_after_going_back_says_that_it_went_back(start, client, tmp_path, monkeypatch):
    box = start(output_dir=tmp_path)
    value(box, "open('early', 'w').close()")
    checkpoint = box.checkpoint()
    value(box, "open('late', 'w').close()")
    go_back = SessionCalls.go_back

    async def go_back_and_die(session, name):
        left_out = await go_back(session, name)
        crash(client, box.session_id)
        return left_out

    monkeypatch.setattr(SessionCalls, "go_back", go_back_and_die)
    with pytest.raises(errors.SandboxReplacedError, match="went back to the checkpoint, and was then lost"):
        box.restore(checkpoint)
    result = box.run("import os\nos.listdir()")
    assert result.value == ["early"] and "was replaced" in result.logs
    assert contents_of(tmp_path).keys() == {"early", "late"}


def test_an_id_serves_only_its_own_sandbox(start, client):
    box = start()
    value(box, "x = 1")
    checkpoint = box.checkpoint()
    with client.create_session("process") as other:
        other.run("x = 2")
        other.checkpoint()
        for name in (checkpoint, checkpoint.id, "", "../" + checkpoint.id, "\ud800", "cp-" + "9" * 5000):
            with pytest.raises(errors.CheckpointNotFoundError, match="another session's"):
                other.restore(name)
            other.release_checkpoint(name)
        assert other.run("x").value == 2
    with pytest.raises(errors.InvalidRequestError, match="its id, not 1"):
        box.restore(1)
    for name in ("cp-1-" + "0" * 16, ""):
        with pytest.raises(errors.CheckpointNotFoundError):
            box.restore(name)
    assert box.take_notice() is None
    assert box.restore(checkpoint.id) == []
    box.run(CRASH)
    with pytest.raises(errors.CheckpointNotFoundError, match="ended with its sandbox"):
        box.restore(checkpoint)
    checkpoint.release()


def test_a_repeated_request_gives_the_same_checkpoint_and_all_are_audited(server, client, tmp_path):
    with client.create_session("two") as session:
        request = pb.CreateCheckpointRequest(session_id=session.id, request_id="once")
        taken = [client.connection.call_once("CreateCheckpoint", request, 60).checkpoint for _ in range(3)]
        assert taken[0] == taken[1] == taken[2]
        session.restore(taken[0].id)
        session.release_checkpoint(taken[0].id)
        session.save(tmp_path / "saved")
        session.load(tmp_path / "saved")
    lines = [json.loads(line) for line in server.log.splitlines() if session.id in line]
    assert [line["event"] for line in lines if line.get("outcome") == "ok"] == [
        *["checkpoint_created"] * 3,
        *("checkpoint_restored", "checkpoint_released", "state_saved", "state_loaded"),
    ]


@pytest.mark.slow
def test_the_calls_outlast_a_broken_connection(server, start, tmp_path):
    relay = Relay(server.address)
    try:
        box = start("two", server=relay.address)
        value(box, "x = 'marker of the state'")
        relay.cut_at(b"cp-1-")
        checkpoint = box.checkpoint()
        box.checkpoint()  # The repeat took no second place.
        value(box, "x = None")
        relay.cut_at(checkpoint.id.encode())
        box.restore(checkpoint)
        relay.cut_at(b"marker of the state")
        box.save(tmp_path / "saved")
        relay.cut_at(b"marker of the state")
        with type(box).load(tmp_path / "saved", server=relay.address) as loaded:
            assert value(loaded, "x") == "marker of the state"
        assert relay.cuts == 4
        box.close()
    finally:
        relay.close()


def test_variables_go_back_with_the_clients_record_of_them(start):
    box = start()
    box.send_variables({"rows": [1], "name": "old"})
    value(box, "rows.append(2)")
    checkpoint = box.checkpoint()
    box.send_variables({"name": "new", "extra": 1})
    box.write_file("note.txt", "later")
    box.restore(checkpoint)
    result = box.run("rows, name, 'extra' in globals()")
    assert result.value == ([1, 2], "old", False)
    assert "undone too: name, extra, note.txt." in result.logs
    assert "What tools did" in result.logs
    box.send_variables({"rows": [1], "name": "new"})
    result = box.run("rows, name")
    assert (result.value, result.logs) == (([1, 2], "new"), "")


def test_tools_stay_the_latest_and_handles_stay_good(start):
    connection = sqlite3.connect(":memory:")
    try:
        tools = {"connect": lambda: connection, "is_ours": lambda given: given is connection}
        box = start(tools=tools)
        value(box, "db = connect()")
        checkpoint = box.checkpoint()
        box.send_tools({**tools, "added": lambda: 5})
        box.restore(checkpoint)
        assert value(box, "is_ours(db), added()") == (True, 5)
        with box.fork() as fork:
            assert "not one that this session has" in fork.run("is_ours(db)").error.message
    finally:
        connection.close()


def test_inputs_are_sent_after_a_restore_only_if_the_host_has_changed_them(start, tmp_path):
    for name in ("edited", "newer"):
        (tmp_path / name).write_text("host")
    box = start(files={".": tmp_path})
    box.write_file("edited", "by the code")
    checkpoint = box.checkpoint()
    (tmp_path / "newer").write_text("host, later")
    value(box, "open('edited', 'w').write('undone')")
    assert box.download(".", tmp_path).changed == ["edited"]
    box.restore(checkpoint)
    assert (box.read_file("edited"), box.read_file("newer")) == (b"by the code", b"host, later")
    assert box.download(".", tmp_path).changed == ["edited"]
    assert contents_of(tmp_path) == {"edited": "by the code", "newer": "host, later"}


def test_a_download_after_a_restore_spares_what_the_host_has_sent_since(start, tmp_path):
    (tmp_path / "old").write_text("first")
    box = start()
    box.upload(tmp_path, "work")
    checkpoint = box.checkpoint()
    (tmp_path / "old").write_text("second")
    (tmp_path / "new").write_text("new")
    box.upload(tmp_path, "work")
    box.restore(checkpoint)
    changes = box.download("work", tmp_path, delete=True)
    assert (changes.conflicts, changes.changed, changes.deleted) == (["old"], [], [])
    assert contents_of(tmp_path) == {"old": "second", "new": "new"}


def test_the_output_folder_gets_the_restored_files_at_once(start, tmp_path):
    (tmp_path / "input").write_text("given")
    box = start(files=[tmp_path / "input"], output_dir=tmp_path / "out")
    value(box, "open('report', 'w').write('first')")
    checkpoint = box.checkpoint()
    value(
        box,
        "import os\nopen('report', 'w').write('second')\nopen('extra', 'w').write('x')\nos.remove('input')",
    )
    box.restore(checkpoint)
    assert contents_of(tmp_path / "out") == {"report": "first", "extra": "x"}
    assert "'extra': it was deleted, and deletions are not copied" in box.take_notice()
    box.run(CRASH)
    assert value(box, "import os\nsorted(os.listdir()), open('report').read()") == (
        ["input", "report"],
        "first",
    )


@pytest.mark.slow
def test_another_client_restores_by_id(start):
    box = start()
    value(box, "x = 1")
    checkpoint = box.checkpoint()
    other = start(session_id=box.detach())
    other.send_variables({"x": 2})
    other.restore(checkpoint.id)
    assert other.get_variable("x") == 1
    other.send_variables({"x": 2})
    assert other.get_variable("x") == 2


@pytest.mark.slow
async def test_an_async_session_goes_back_and_forks_even_after_a_cancelled_checkpoint(server):
    async with (
        AsyncClient(server.address) as client,
        await client.create_session("two", timeout=7) as session,
    ):
        await session.set_environment({"OWN": "own"})
        await session.send_tools({"twice": lambda n: 2 * n})
        await session.run("x = 1")
        abandoned = asyncio.ensure_future(session.checkpoint())
        await asyncio.sleep(0)
        abandoned.cancel()
        async with await session.checkpoint() as checkpoint, await session.checkpoint():
            await session.run("x = 2")
            assert await session.restore(checkpoint) == []
        async with await session.fork() as fork:
            assert (await fork.run("import os\ntwice(x), os.environ['OWN']")).value == (2, "own")
            assert fork.info.limits.timeout_seconds == 7


def test_a_restore_that_a_busy_session_refused_is_not_done_later(start, client):
    box = start()
    checkpoint = box.checkpoint()

    def restore(_):
        with pytest.raises(errors.SessionBusyError):
            box.restore(checkpoint)
        other.interrupt()

    with client.attach(box.session_id) as other:
        other.run("import time\nx = 1\nprint(end='.', flush=True)\ntime.sleep(600)", on_output=restore)
    assert box.get_variable("x") == 1


def test_an_undo_list_keeps_the_latest_that_fit_and_forgets_the_lost(start):
    box = start("two")
    undo = UndoList(box, 5)
    for number in range(3):
        value(box, f"x = {number}")
        undo.add(number)
    assert [label for label, _ in undo.entries] == [1, 2]
    undo.restore(0)
    assert box.get_variable("x") == 1
    box.run(CRASH)
    with pytest.raises(errors.CheckpointNotFoundError, match="replaced"):
        undo.restore(-1)
    assert undo.entries == []


def test_the_prompt_undoes_past_a_statement_that_has_no_checkpoint(start, monkeypatch):
    def refuse():
        raise errors.StateError("Too little memory.")

    box = start()
    history = History(box, 3, attached=False, own_backend=False)
    for source in ("x = 1", "y = 2"):
        history.before(source)
        value(box, source)
        monkeypatch.setattr(box, "checkpoint", refuse)
    with pytest.raises(errors.CheckpointNotFoundError, match=r"Too little memory\. Another %undo"):
        history.serve("%undo")
    history.serve("%undo")
    assert value(box, "'x' in globals(), 'y' in globals()") == (False, False)
