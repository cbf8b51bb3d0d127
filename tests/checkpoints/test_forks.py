"""Forks are sandboxes of their own."""

import contextlib

import pytest

from sandgate import AsyncSandbox, Client, Sandbox, errors
from tests.checkpoints.conftest import CONFIG, contents_of
from tests.client.relay import Relay
from tests.steps import crash, value


@pytest.mark.slow
def test_a_fork_has_its_own_tools_files_limits_and_lifetime(start, tmp_path):
    (tmp_path / "data").write_text("given")
    box = start(
        tools={"who": lambda: "first"}, files=[tmp_path / "data"], output_dir=tmp_path / "out", timeout=7
    )
    box.send_variables({"rows": [1]})
    value(box, "rows.append(2)\nopen('data', 'w').write('edited')")
    with box.fork(timeout=9) as fork, box.fork(output_dir=tmp_path / "own") as delivering:
        box.send_tools({"who": lambda: "second"})
        box.close()
        fork.send_variables({"rows": [1]})
        for each in (fork, delivering):
            result = each.run("open('made', 'w').write('new')\nwho(), rows, open('data').read()")
            assert (result.value, result.logs) == (("first", [1, 2], "edited"), "")
        assert [each.info.limits.timeout_seconds for each in (fork, delivering)] == [9, 7]
        (tmp_path / "data").write_text("newer")
        assert fork.read_file("data") == b"newer"
    assert contents_of(tmp_path / "out") == {"data": "edited"}
    assert contents_of(tmp_path / "own") == {"made": "new"}


async def test_several_forks_come_from_one_save(server):
    async with AsyncSandbox("process", server=server.address) as box:
        await box.run("rows = []\nnumbers = (n for n in [1])")
        forks = await box.fork_many(2)
        for number, fork in enumerate(forks):
            async with fork:
                result = await fork.run(f"rows.append({number})\nrows")
                assert result.value == [number]
                assert "numbers (" in result.logs
        assert sum(box.session_id in line and "state_saved" in line for line in server.log.splitlines()) == 1


@pytest.mark.slow
def test_forks_count_against_the_caps_and_a_failure_leaves_none(serve):
    address = serve(f"caps.sessions = 2\n{CONFIG}").address
    with Sandbox("process", server=address, retry_seconds=0) as box, Client(address) as client:
        with pytest.raises(errors.CapacityError):
            box.fork_many(2)
        assert [info.id for info in client.list_sessions()] == [box.session_id]


@pytest.mark.slow
def test_bad_arguments_and_a_lost_sandbox_are_refused(start, client, tmp_path):
    box = start()
    for call, match in [
        (lambda: box.fork_many(-1), "whole number"),
        (lambda: box.fork_many(2, output_dir=tmp_path), "share an output_dir"),
        (lambda: box.fork(session_id="other"), "session_id"),
    ]:
        with pytest.raises(ValueError, match=match):
            call()
    value(box, "x = 1")
    box.save(tmp_path / "saved")
    before = (tmp_path / "saved").read_bytes()
    crash(client, box.session_id)
    with pytest.raises(errors.SandboxReplacedError, match="Nothing was saved"):
        box.save(tmp_path / "saved")
    assert (tmp_path / "saved").read_bytes() == before


def test_a_fork_and_a_reset_wait_for_a_server_that_has_answered(start, server):
    with contextlib.closing(Relay(server.address)) as relay, start(server=relay.address) as box:
        value(box, "x = 1")
        # The profile's name is in the first request for a session.
        relay.cut_at(b"process")
        with box.fork() as fork:
            assert (value(fork, "x"), relay.cuts) == (1, 1)
        relay.cut_at(b"process")
        box.reset()
        assert (value(box, "2"), relay.cuts) == (2, 2)


def test_a_fork_does_not_wait_for_another_server(start, server):
    with contextlib.closing(Relay(server.address)) as relay:
        relay.cut_at(b"process")
        with pytest.raises(errors.ServerUnavailableError):
            start().fork(server=relay.address)


def test_an_exception_is_copied_as_copyreg_says(start):
    box = start()
    value(box, "import copyreg\ncopyreg.pickle(EOFError, lambda _: (EOFError, ('new',)))\nkept = EOFError()")
    with box.fork() as fork:
        assert value(fork, "kept.args") == ("new",)
