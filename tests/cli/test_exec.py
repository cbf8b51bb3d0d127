"""`sandgate exec`, and the MCP server's `run_command`."""

import signal

import pytest

from sandgate import Client
from tests.cli.command import on_terminal, refused, sandgate, started
from tests.cli.test_mcp import connected
from tests.services import eventually


@pytest.fixture
def process(address_of):
    return ["--server", address_of("process")]


@pytest.mark.slow
def test_bytes_options_and_the_status_pass_through(process, tmp_path):
    line = 'cat > "$1"; od -An -tx1 "$1"; printf "$WORD\\n" >&2; exit 3'
    options = [*process, "-i", "-e", "WORD=word", "-o", tmp_path]
    done = sandgate("exec", *options, "sh", "-c", line, "--timeout", "raw", stdin=b"\xff\0")
    assert (done.returncode, done.out.split(), done.err) == (3, ["ff", "00"], "word\n")
    assert (tmp_path / "raw").read_bytes() == b"\xff\0"


@pytest.mark.slow
def test_a_timeout_and_a_wrong_command_line(process):
    refused(sandgate("exec", *process, "--timeout", 0.05, "-c", "sleep 600"), 124, "--timeout")
    refused(sandgate("exec", *process), 2, "-c LINE")


def test_ctrl_c_ends_the_command_and_leaves_an_attached_session(process):
    with Client(process[1]) as client, client.create_session() as session:
        line = "printf '\\377%-9s' $$; exec sleep 600"
        with started("exec", *process, "--session", session.id, "-e", "PASSING=1", "-c", line) as command:
            first = command.stdout.read(10)
            command.send_signal(signal.SIGINT)
            assert (command.wait(60), first[:1]) == (130, b"\xff")
        eventually(lambda: session.exec(f"kill -0 {int(first[1:])}").exit_code)
        assert session.exec("echo $PASSING").stdout == b"\n"


@pytest.mark.slow
def test_a_terminal_gets_no_control_codes(process):
    with on_terminal("exec", *process, "printf", "a\\033]0;title\\007\\377") as terminal:
        shown = terminal.read()
    assert shown.startswith("a") and "\x1b" not in shown and "\ufffd" in shown


@pytest.mark.slow
async def test_the_mcp_server_runs_commands(process):
    async with connected(*process, "--max-output-chars", 500) as tools:
        assert await tools.text("run_command", command="echo é | tee note") == "é"
        assert await tools.text("run_command", True, command="echo no >&2; exit 3") == "no\n[exit status 3]"
        assert len(await tools.text("run_command", command="seq 100000")) < 700
        guest = await tools.run("import os; assert os.path.exists('note'); os.getpid()")
        assert "may have run" in await tools.text("run_command", True, command=f"kill -9 {guest}; sleep 600")
        assert "printed nothing" in await tools.text("run_command", command="ls")
