"""`recover` and `rollback_on_error`."""

import asyncio
import errno
import gc
import os
import subprocess
import sys
import tempfile
import threading

import pytest

from sandgate import AsyncSandbox, Sandbox, errors
from sandgate.client.session.checkpoints import CheckpointCalls, StateRequests
from sandgate.sandbox.state import keeper
from tests.checkpoints.conftest import contents_of
from tests.services import eventually
from tests.steps import CRASH, VANISH, crash, value

# Saving it makes the file `saving` in GATE, and goes on until the file `open` is there.
SLOW_TO_SAVE = """
import os, time
class Slow:
    def __reduce__(self):
        open(GATE + "/saving", "w").close()
        while not os.path.exists(GATE + "/open"):
            time.sleep(0.01)
        return int, ()
slow = Slow()
"""


def keepers():
    return [thread for thread in threading.enumerate() if thread.name == "sandgate-keep"]


@pytest.fixture
def spools(monkeypatch):
    """Every temporary file that the test makes."""
    made, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **how: made.append(make(**how)) or made[-1])
    return made


def test_a_crash_goes_back_to_the_last_step_that_ended(start, tmp_path):
    (tmp_path / "input").write_text("given")
    box = start(
        recover=True, files=[tmp_path / "input"], output_dir=tmp_path / "out", tools={"one": lambda: 1}
    )
    box.send_variables({"rows": [1]})
    value(box, "rows.append(2)\nnumbers = (n for n in rows)\nopen('report', 'w').write('first')")
    failed = box.run("rows.append(3)\n1 / 0").error
    assert not failed.rolled_back
    error = box.run(f"rows.append(4)\nopen('report', 'w').write('second')\none()\n{CRASH}").error
    assert (error.kind, error.sandbox_replaced, error.rolled_back) == ("sandbox_lost", True, True)
    for said in ("after the last step that ended", "numbers (", "already called one"):
        assert said in error.message
    assert "are gone" not in error.message
    result = box.run("rows, one(), open('report').read()")
    assert (result.value, result.logs) == (([1, 2, 3], 1, "first"), "")
    assert contents_of(tmp_path / "out") == {"report": "first"}


@pytest.mark.parametrize(("option", "ending"), [("recover", CRASH), ("rollback_on_error", "1 / 0")])
def test_what_is_done_between_steps_is_not_undone(start, tmp_path, option, ending):
    (tmp_path / "uploaded").write_text("up")
    box = start(**{option: True})
    value(box, "import os\nopen('deleted', 'w').close()")
    rows = [1]
    box.send_variables({"rows": rows})
    rows.clear()
    box.write_file("written", "text")
    box.upload(tmp_path / "uploaded")
    box.exec("echo > by-command")
    box.delete_file("deleted")
    assert box.run(ending, variables={"given": 2}).error.rolled_back
    assert value(box, "rows, given, sorted(os.listdir())") == ([1], 2, ["by-command", "uploaded", "written"])


@pytest.mark.slow
def test_what_a_background_command_wrote_before_a_failed_step_stays(start, tmp_path):
    box = start(rollback_on_error=True)
    box.spawn(f"until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo > late; echo > {tmp_path}/done")
    value(box, "import os")
    box.take_notice()
    (tmp_path / "go").touch()
    eventually((tmp_path / "done").exists)
    assert box.run("1 / 0").error.rolled_back
    assert value(box, "os.listdir()") == ["late"]


@pytest.mark.slow
def test_a_loss_between_steps_is_recovered_and_told(start, client):
    box = start(recover=True)
    value(box, "x = 1")
    assert box.take_notice() is None
    crash(client, box.session_id)
    result = box.run("x")
    assert result.value == 1
    assert "after the last step that ended" in result.logs
    box.take_notice()
    box.discard()
    assert "went back" in box.take_notice()
    assert box.get_variable("x") == 1
    box.reset()
    assert box.run("x").error.type == "NameError"


def test_a_failed_step_is_undone_and_its_files_are_not_delivered(start, tmp_path):
    box = start("two", rollback_on_error=True, output_dir=tmp_path)
    own = box.checkpoint()
    for number in range(2):
        value(box, f"x = {number}\nopen('report', 'w').write('good')")
        result = box.run(
            "x = 9\nopen('report', 'w').write('bad')\nopen('junk', 'w').close()\nprint('ran')\n1 / 0"
        )
        assert (result.error.type, result.error.rolled_back) == ("ZeroDivisionError", True)
        assert (result.logs, box.get_variable("x")) == ("ran\n", number)
        assert "was undone" in result.error.message
        assert contents_of(tmp_path) == {"report": "good"}
    error = box.run("x = 9\nwhile True: pass", timeout=0.05).error
    assert (error.kind, error.rolled_back, "are kept" in error.message) == ("timeout", True, False)
    other = start("two", session_id=box.detach())
    other.checkpoint()  # The one for rolling back has given its place up.
    other.restore(own.id)


def test_a_failure_to_save_is_told_and_so_is_the_older_state(start, monkeypatch, caplog):
    def full(**_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    box = start(recover=True)
    value(box, "x = 1")
    box.take_notice()
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    # Saves that only continue the copy need no new file, until it has doubled.
    value(box, "big = bytes(range(256)) * 100")
    value(box, "x = 2")
    assert "could not be saved for recovery" in box.run("x").logs
    assert "No space left" in caplog.text
    assert "Later changes to them are gone" in box.run(CRASH).error.message
    assert box.get_variable("x") == 1


@pytest.mark.slow
def test_a_state_that_ends_the_sandbox_which_loads_it_is_given_up(start, tmp_path):
    box = start(recover=True)
    box.send_variables({"FATAL": str(tmp_path / "fatal")})
    code = "__import__('os').path.exists(%r) and __import__('os')._exit(1)"
    value(box, f"class Bomb:\n    def __reduce__(self): return eval, ({code!r} % FATAL,)\nbomb = Bomb()")
    box.take_notice()
    (tmp_path / "fatal").touch()
    error = box.run(CRASH).error
    assert not error.rolled_back
    assert "could not be loaded. Each sandbox that tried was lost" in error.message
    assert value(box, "'FATAL' in globals(), 'bomb' in globals()") == (True, False)


def test_a_state_is_not_blamed_for_losses_from_outside(start, client, monkeypatch):
    box, load, left = start(recover=True), CheckpointCalls.load_state, [VANISH] * 2
    value(box, "x = 1")

    def load_in_a_dying_sandbox(*arguments, **options):
        if left:
            crash(client, box.session_id, left.pop())
        return load(*arguments, **options)

    monkeypatch.setattr(CheckpointCalls, "load_state", load_in_a_dying_sandbox)
    assert box.run(CRASH).error.rolled_back and not left
    assert value(box, "x") == 1


@pytest.mark.parametrize("ending", ["close", "collect"])
def test_saving_goes_on_after_the_step_and_ends_with_the_sandbox(server, tmp_path, spools, ending):
    box = Sandbox("process", server=server.address, recover=True)
    assert box.run(SLOW_TO_SAVE, variables={"GATE": str(tmp_path)}).error is None
    eventually((tmp_path / "saving").exists)
    assert keepers()
    if ending == "close":
        box.close()
        assert not keepers()
    del box
    eventually(lambda: [gc.collect()] and not keepers() and all(file.closed for file in spools))
    assert spools


@pytest.mark.slow
def test_a_program_exits_quietly_while_it_saves(server, tmp_path):
    program = (
        "import sandgate\n"
        f"box = sandgate.Sandbox('process', server={server.address!r}, recover=True, progress=False)\n"
        f"box.run({SLOW_TO_SAVE!r}, variables={{'GATE': {str(tmp_path)!r}}})"
    )
    (spool := tmp_path / "spool").mkdir()
    env = {**os.environ, "TMPDIR": str(spool)}
    ended = subprocess.run(
        [sys.executable, "-W", "error", "-c", program], env=env, capture_output=True, check=True
    )
    assert (ended.stderr, list(spool.iterdir())) == (b"", [])


async def test_cancelling_loses_no_save_and_undoes_the_step(server, tmp_path):
    async with AsyncSandbox("process", server=server.address, rollback_on_error=True) as box:
        await box.run(f"x = 1\n{SLOW_TO_SAVE}", variables={"GATE": str(tmp_path)})
        await asyncio.to_thread(eventually, (tmp_path / "saving").exists)
        waiting = asyncio.ensure_future(box.run("x = 2"))
        await asyncio.sleep(0)
        waiting.cancel()
        (tmp_path / "open").touch()
        started = asyncio.Event()
        step = asyncio.ensure_future(
            box.run("x = 3\nprint(flush=True)\ntime.sleep(600)", on_output=lambda _: started.set())
        )
        await started.wait()
        step.cancel()
        result = await box.run("x")
        assert result.value == 1
        assert "was undone" in result.logs
        assert (await box.run(CRASH)).error.rolled_back
    assert not keepers()


def test_an_old_server_refuses_to_run_steps_that_it_cannot_recover(start, monkeypatch):
    def outdated(*_):
        raise errors.ServerOutdatedError("Upgrade the server.")

    monkeypatch.setattr("sandgate.client.session.checkpoints.receive", outdated)
    with pytest.raises(errors.UnenforceableError, match="Upgrade"):
        start(recover=True).run("1")


def test_a_step_that_was_broken_off_is_undone_before_its_client_leaves(start):
    def leave(_):
        raise KeyboardInterrupt

    box = start(rollback_on_error=True)
    value(box, "import time\nx = 1")
    with pytest.raises(KeyboardInterrupt):
        box.run("x = 2\nprint(flush=True)\ntime.sleep(600)", on_output=leave)
    assert start(session_id=box.detach()).get_variable("x") == 1


def test_the_earlier_checkpoint_makes_room_for_the_next(start, monkeypatch):
    held, take, release = set(), StateRequests.checkpoint, StateRequests.release

    async def take_the_only_one(requests):
        if held:
            raise errors.StateError("Too little memory.")
        held.add((taken := await take(requests)).id)
        return taken

    monkeypatch.setattr(StateRequests, "checkpoint", take_the_only_one)
    monkeypatch.setattr(StateRequests, "release", lambda self, name: held.remove(name) or release(self, name))
    box = start(rollback_on_error=True)
    value(box, "numbers = (n for n in range(5))")
    assert box.run("next(numbers) / 0").logs == ""
    assert value(box, "next(numbers)") == 0


def test_a_state_that_is_too_large_to_load_gives_way_to_an_earlier_one(start, monkeypatch, spools):
    load = CheckpointCalls.load_state

    def load_a_small_one(session, state):
        if state.size > 1 << 20:
            raise errors.StateError("Too little memory.")
        return load(session, state)

    monkeypatch.setattr(CheckpointCalls, "load_state", load_a_small_one)
    monkeypatch.setattr(keeper, "_SMALL_SHARE", 1 / 512)
    box = start(recover=True, memory_mb=512)
    for code in ("x = 1", "x, junk = 2, bytes(2 << 20)", "x = 3"):
        value(box, code)
    error = box.run(CRASH).error
    assert error.rolled_back and "Later changes to them are gone" in error.message
    assert value(box, "x, 'junk' in globals()") == (1, False)
    box.close()
    assert all(file.closed for file in spools)
