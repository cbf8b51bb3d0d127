"""Docker sessions through restarts of a real server, and clients that come and go."""

import signal
import subprocess
import sys
import threading

import pytest

from sandgate import Client, SandboxExecutor, errors
from tests.services import eventually, restart

pytestmark = pytest.mark.docker

HOW = pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["SIGTERM", "SIGKILL"])


@HOW
def test_variables_tools_and_owner_survive(host, how):
    server = host(after="pool_size = 1")
    eventually(server.containers)
    with SandboxExecutor("docker", labels={"run": "7"}, **server.red) as executor:
        executor.send_tools({"twice": lambda n: 2 * n})
        executor("x = 21")
        eventually(lambda: any("r1-" in one["Names"][0] for one in server.containers()))
        restart(server, how)
        assert executor("twice(x)").output == 42
        with Client(**server.red) as red, Client(**server.blue) as blue:
            (session,) = red.list_sessions()
            assert (session.id, session.generation, session.last_step) == (executor.session_id, 1, 2)
            assert dict(session.labels) == {"run": "7"}
            with pytest.raises(errors.SessionNotFoundError):
                blue.get_session(session.id)
    # The earlier server's spare is gone too, and only this one's is left.
    eventually(lambda: len(server.containers()) == 1)


@HOW
def test_a_step_caught_in_the_middle_reports_its_outcome_and_runs_once(host, how):
    server = host("lifetimes.shutdown_seconds = 0")
    restarting = threading.Thread(target=restart, args=(server, how))

    def on_output(text):
        if "running" in text:
            restarting.start()

    with SandboxExecutor("docker", on_output=on_output, **server.red) as executor:
        executor.send_tools({"twice": lambda n: 2 * n})
        executor("import time\nruns = 0")
        result = executor("runs += 1\nprint('running')\ntime.sleep(3)\nprint('on')\ntwice(runs)")
        assert (result.output, result.logs) == (2, "running\non\n")
        restarting.join()
        assert executor("runs").output == 1


def test_a_step_keeps_its_own_limits_through_a_restart(host):
    server = host()
    with Client(**server.red) as client, client.create_session("docker", timeout=0.5) as session:
        session.send_tools({"crash": lambda: restart(server, signal.SIGKILL)})
        code = "print('a' * 10 + '.' * 100)\ncrash()\ntime.sleep(1)\nprint('z' * 9)"
        result = session.run(code, timeout=60, max_output_chars=20)
        assert result.error is None
        assert result.logs == "aaaaaaaaaa\n[... 101 characters of output were cut here ...]\nzzzzzzzzz\n"
        # The next server cannot tell whether that step's end was logged, and must not count it again.
        restart(server, signal.SIGKILL)
        session.refresh()
        assert '"event": "step_resumed"' in server.log and '"event": "step",' not in server.log


def test_a_tool_caught_in_the_middle_is_not_run_again(host):
    server, calls = host(), []

    def crash():
        calls.append(1)
        restart(server, signal.SIGKILL)
        return "done"

    with SandboxExecutor("docker", **server.red) as executor:
        executor.send_tools({"crash": crash})
        assert (executor("crash()").output, calls) == ("done", [1])


def test_a_step_whose_container_went_with_the_server_is_not_run_again(host):
    server, calls = host(), []

    def lose_both():
        calls.append(1)
        server.stop(signal.SIGKILL)
        server.engine.api.kill(server.containers()[0]["Id"])
        server.start()

    with SandboxExecutor("docker", **server.red) as executor:
        executor.send_tools({"lose_both": lose_both})
        with pytest.raises(errors.SessionNotFoundError, match="unknown"):
            executor("lose_both()")
        assert calls == [1]


def test_another_process_attaches_and_a_killed_one_loses_its_lease(host):
    server = host("lifetimes.lease_seconds = 6")
    program = (
        "import sys, time, sandgate\n"
        f"session = sandgate.Client(**{server.red!r}).create_session('docker')\n"
        "session.run('x = 5')\n"
        "print(session.id, flush=True)\n"
        "time.sleep(200)"
    )
    with (
        subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as agent,
        Client(**server.red) as client,
    ):
        try:
            session_id = agent.stdout.readline().strip()
            with client.attach(session_id) as attached:
                assert attached.run("x").value == 5
                first_expiry = attached.refresh().expire_time.ToMilliseconds()
            # Listing renews nothing, so only the thinking agent can have moved the expiry this far.
            eventually(lambda: client.list_sessions()[0].expire_time.ToMilliseconds() > first_expiry + 6000)
        finally:
            agent.kill()
        eventually(lambda: not client.list_sessions() and not server.containers())


def test_the_client_waits_for_room_but_not_for_ever(host):
    server = host("caps.sessions = 1")
    with Client(**server.red) as patient, Client(**{**server.blue, "retry_seconds": 1}) as hasty:
        first = patient.create_session()
        with pytest.raises(errors.CapacityError, match="cap of 1"):
            hasty.create_session()
        threading.Timer(1.5, first.close).start()
        with patient.create_session() as second:
            assert second.run("1").value == 1


def test_commands_run_once_and_go_on_through_a_restart(host):
    server = host()
    with Client(**server.red) as client, client.create_session("docker") as session:
        waiting = session.spawn("echo early; until [ -e go ]; do sleep 0.02; done; echo late; exit 5")

        def on_output(data):
            if data == b"before\n":
                restart(server, signal.SIGKILL)
                session.exec("touch go")

        line = "echo ran >> runs; echo before; until [ -e go ]; do sleep 0.02; done; cat runs"
        assert session.exec(line, on_output=on_output, timeout=600).stdout == b"before\nran\n"
        assert (waiting.wait(), waiting.output().stdout) == (5, b"early\nlate\n")
