"""`sandgate repl`."""

import re

import pexpect
import pytest

from sandgate.cli.prompt.repl import is_complete
from tests.cli.command import on_terminal, refused, sandgate

pytestmark = pytest.mark.slow


def test_at_a_terminal(each):
    with on_terminal("repl", *each) as terminal:

        def enter(line, prompt=">>> "):
            terminal.sendline(line)
            terminal.expect_exact(f"\n{prompt}")
            return terminal.before.splitlines()[1:]

        terminal.expect_exact(">>> ")
        enter("def double(n):", "... ")
        enter("    return 2 * n", "... ")
        enter("")
        assert enter("x = double(21)") == []
        terminal.sendline("print('spin' + 'ning'); exec('while True: pass')")
        terminal.expect_exact("spinning")
        terminal.sendintr()
        terminal.expect("(?s)interrupted.*>>> ")
        enter("[", "... ")
        terminal.sendintr()
        terminal.expect("(?s)KeyboardInterrupt.*>>> ")
        assert enter("x") == ["42"]
        assert enter("type('T', (), {'__repr__': lambda _: chr(27) + 'c'})()") == [r"\x1bc"]
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0


def test_piped_input_goes_on_after_an_error_and_a_crash(wasm, tmp_path):
    (tmp_path / "in.txt").write_text("given")
    lines = ["x = 'é'", "x", "None", "1 / 0", "import os; os._exit(1)", "'x' in dir()"]
    lines += ["for line in open('in.txt'):", "    print(line)"]
    done = sandgate("repl", *wasm, "-f", tmp_path / "in.txt", stdin="\r\n".join(lines).encode("utf-8-sig"))
    assert (done.returncode, done.out) == (1, "'é'\nFalse\ngiven\n"), done.err
    assert "ZeroDivisionError" in done.err and "replaced" in done.err


@pytest.mark.long
def test_keeping_a_session_and_attaching_to_it(wasm, client):
    kept = sandgate("repl", *wasm, "--keep", stdin=b"x = 41")
    session_id = re.search(r"--session (\S+)", kept.err)[1]
    try:
        done = sandgate("repl", *wasm, "--session", session_id, stdin=b"x + 1\nexit(3)\nprint('never')")
        assert (done.returncode, done.out, done.err) == (3, "42\n", "")
        assert client.get_session(session_id).last_step == 3
    finally:
        client.delete_session(session_id)
    refused(sandgate("repl", *wasm, "--session", session_id), 1, session_id)


def test_attaching_needs_a_server_and_cannot_change_the_session(wasm):
    refused(sandgate("repl", "--session", "s"), 2, "--server")
    refused(sandgate("repl", *wasm, "--session", "s", "--no-network"), 2, "fixed")


@pytest.mark.parametrize(
    "lines",
    [
        ["x = 1"],
        ["await f()"],
        ["%pip install six"],
        ["1 +* 2"],
        ["x = [", "", "1]"],
        ["'''a", "", "b'''"],
        ["if x:", "    a", "else:", "    b", ""],
        ["@cache", "def f():", "    pass", ""],
        ["async with a:", "    await b", ""],
        ["match x:", "    case 1: pass", ""],
        ["for x in y:", "    !echo {x}", "    a", ""],
        ["def f():", "    pass", "f()"],
        ["%%bash", "echo", ""],
    ],
)
def test_a_statement_ends_with_its_last_line(lines):
    verdicts = [is_complete(lines[: end + 1]) for end in range(len(lines))]
    assert verdicts == [False] * (len(lines) - 1) + [True]


def test_undo_save_and_load(wasm, tmp_path):
    saved = tmp_path / "my state"
    lines = ["%undo", "x = [1]", "x.append(2)", "%undo", "x", "g = (n for n in x)", f"%save '{saved}'"]
    lines += ["del x", f"%load {tmp_path / 'absent'}", f"%load {saved}", "x + [3]", "%save"]
    done = sandgate("repl", *wasm, stdin="\n".join(lines).encode())
    assert (done.returncode, done.out) == (1, "[1]\n[1, 3]\n"), done.err
    for said in ("nothing to undo", "Undid: x.append(2)", "Left out: g.", "absent", "Loaded", "%save FILE"):
        assert said in done.err
