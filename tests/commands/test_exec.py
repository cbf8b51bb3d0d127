"""Commands through dropped connections, lost sandboxes, cancellation and wrong input."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import os
import pathlib

import pytest

from sandgate import AsyncSandbox, Client, Sandbox, Stop, errors
from tests.client.relay import Relay
from tests.processes import has_ended
from tests.services import eventually
from tests.steps import CRASH, crash

SLEEPER = "echo $$; exec sleep 600"


@pytest.fixture
def relay(server):
    with contextlib.closing(Relay(server.address)) as made:
        yield made


@pytest.mark.parametrize("marker", [b"in-the-request", b"IN-THE-REQUEST"], ids=["request", "response"])
def test_a_command_runs_once_through_a_dropped_connection(box, relay, tmp_path, marker):
    with Client(relay.address) as client, client.attach(box.session_id) as session:
        relay.cut_at(marker)
        result = session.exec("echo ran >> runs; echo in-the-request | tr a-z A-Z", cwd=tmp_path)
    assert (result.stdout, relay.cuts, (tmp_path / "runs").read_text()) == (b"IN-THE-REQUEST\n", 1, "ran\n")


def test_a_drop_in_mid_stream_loses_and_repeats_no_byte(box, relay):
    data, seen = os.urandom(4 << 20), []

    def on_output(piece):
        seen.append(piece)
        if len(seen) < 3:
            relay.cut()

    with Client(relay.address) as client, client.attach(box.session_id) as session:
        session.exec(["cat"], stdin=data, on_output=on_output)
    assert hashlib.sha256(b"".join(seen)).digest() == hashlib.sha256(data).digest()
    assert relay.cuts == 2


def test_50_mib_of_stdin_arrive_and_a_command_need_not_read_them(box):
    data = bytes(50 << 20)
    assert int(box.exec(["wc", "-c"], stdin=data).stdout) == len(data)
    assert box.exec("exec < /dev/null; echo done", stdin=data).stdout == b"done\n"


def test_an_exception_from_the_listener_kills_the_command(box):
    def interrupt(pid):
        raise KeyboardInterrupt(pid)

    with pytest.raises(KeyboardInterrupt) as caught:
        box.exec(SLEEPER, on_output=interrupt)
    eventually(lambda: has_ended(caught.value.args[0]))


def test_stop_kills_the_command_or_keeps_it_from_starting(box, tmp_path):
    stop = Stop()
    result = box.exec(SLEEPER, on_output=lambda _: stop.pull(), stop=stop)
    assert (result.exit_code, result.timed_out, has_ended(result.stdout)) == (137, False, True)
    assert not box.exec(["touch", tmp_path / "ran"], stop=stop).started
    assert not (tmp_path / "ran").exists()


async def test_async_commands_overlap_and_cancelling_one_kills_it(box, server, tmp_path):
    async with AsyncSandbox(server=server.address, session_id=box.session_id) as attached:
        meet = "touch $ME; until [ $(ls | wc -l) = 4 ]; do sleep 0.02; done; echo $ME"
        results = await asyncio.gather(*(attached.exec(meet, cwd=tmp_path, env={"ME": me}) for me in "abcd"))
        assert [result.stdout for result in results] == [b"a\n", b"b\n", b"c\n", b"d\n"]

        pids = asyncio.Queue()
        task = asyncio.create_task(attached.exec(SLEEPER, on_output=pids.put))
        pid = await pids.get()
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(eventually, lambda: has_ended(pid))

        async with await attached.spawn("sleep 600") as process:
            assert await process.poll() is None
        assert await process.wait() == 137


def test_kill_also_ends_what_an_ended_command_left_behind(box):
    process = box.spawn("sleep 600 & echo $!")
    assert process.wait() == 0
    assert not has_ended(process.output().stdout)
    process.kill()
    eventually(lambda: has_ended(process.output().stdout))


def test_a_commands_timeout_leaves_a_step_alone(box, tmp_path):
    code = f"import os\nos.system('cd {tmp_path}; touch a; until [ -e b ]; do sleep 0.02; done')"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        step = pool.submit(box.run, code)
        eventually((tmp_path / "a").exists)
        assert box.exec("sleep 600", timeout=0.01).timed_out
        (tmp_path / "b").touch()
        assert step.result().value == 0


def test_a_command_is_not_repeated_when_its_runner_is_killed(box, tmp_path):
    with pytest.raises(errors.CommandNotFoundError, match="may have run"):
        box.exec("echo ran >> runs; kill -KILL $PPID", cwd=tmp_path)
    assert box.exec(["cat", "runs"], cwd=tmp_path).stdout == b"ran\n"


def test_a_lost_sandbox_takes_its_commands_along_and_both_caller_and_model_are_told(server, tmp_path):
    with Sandbox("process", server=server.address, env={"OWN": "own"}) as box:
        guest = box.run("import os; os.getpid()").value
        daemon = box.exec("setsid sleep 600 & echo $!").stdout
        process = box.spawn("sleep 600")
        with pytest.raises(errors.CommandNotFoundError, match="may have run"):
            box.exec(f"echo ran >> runs; kill -KILL {guest}; sleep 600", cwd=tmp_path)
        with pytest.raises(errors.CommandNotFoundError, match="may have run"):
            process.wait()
        eventually(lambda: has_ended(daemon))
        assert box.exec("echo $OWN; cat runs", cwd=tmp_path).stdout == b"own\nran\n"
        assert "was replaced" in box.run("1").logs


def test_a_command_does_not_run_in_silence_once_an_earlier_ones_files_are_gone(server, client):
    def lose(box, command):
        crash(client, box.session_id)
        return box.exec(command)

    with Sandbox("process", server=server.address) as box:
        assert lose(box, "echo work > file").exit_code == 0
        with pytest.raises(errors.SandboxReplacedError, match="did not run"):
            lose(box, "touch ran")
        assert box.exec("ls").stdout == b""


def test_a_profile_caps_the_timeout_and_the_commands_at_once(client):
    with client.create_session("capped") as session:
        for call in (session.exec, session.spawn):
            with pytest.raises(errors.LimitExceededError, match="ceiling"):
                call("true", timeout=101)
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            count = "touch $$.on; sleep 0.05; ls *.on | wc -l; rm $$.on"
            assert max(int(result.stdout) for result in pool.map(session.exec, [count] * 4)) <= 2
        first, _ = session.spawn("sleep 600"), session.spawn("sleep 600")
        with pytest.raises(errors.CapacityError, match=r"did not start.*2 commands at once"):
            session.exec("touch ran")
        first.kill()
        assert session.exec("ls").stdout == b""
    with client.create_session("brief") as session:
        process = session.spawn("sleep 600")
        assert (session.exec("sleep 600").timed_out, process.wait(), process.timed_out) == (True, 137, True)


def test_a_guest_of_the_first_release_says_what_it_cannot_do(client):
    with client.create_session("released") as session:
        for call in (lambda: session.exec("true"), session.forward_port(8000).__enter__):
            with pytest.raises(errors.UnenforceableError, match=r"earlier release.*new session"):
                call()
        assert session.run("result(1)").value == 1


@pytest.mark.parametrize(
    ("command", "options", "words"),
    [
        ([], {}, "empty"),
        (b"true", {}, "a str or a list"),
        (["echo", 1], {}, "must be str"),
        ("echo secret\0", {}, "NUL"),
        ("echo \ud800", {}, "valid Unicode"),
        ("true", {"cwd": "a\0"}, "NUL"),
        ("true", {"env": {"A": "secret\0"}}, "NUL"),
        ("true", {"env": {"A=secret": ""}}, "`=`"),
        ("true", {"stdin": pathlib.Path("secret")}, "stdin must be"),
        ("true", {"timeout": 0}, "timeout"),
        ("true", {"max_output_bytes": -1}, "max_output_bytes"),
        (["echo", *["secret" * 1000] * 1000], {}, "2 MiB"),
        (["echo", *["a"] * 300_000], {}, "2 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_a_wrong_command_is_refused_without_showing_a_value(box, command, options, words):
    with pytest.raises(errors.InvalidRequestError, match=words) as caught:
        box.exec(command, **options)
    assert "secret" not in str(caught.value) and "may have run" not in str(caught.value)


def test_a_process_keeps_its_output_when_its_sandbox_goes(server):
    with Sandbox("process", server=server.address) as box:
        for lose, error, text in (
            (box.reset, errors.ClosedError, "closed or reset"),
            (lambda: box.run(CRASH), errors.CommandNotFoundError, "may have run"),
        ):
            process = box.spawn("echo last words; exec sleep 600")
            eventually(lambda process=process: process.output().stdout)
            lose()
            with pytest.raises(error, match=text):
                process.poll()
            assert (process.output().stdout, process.output().truncated) == (b"last words\n", True)
