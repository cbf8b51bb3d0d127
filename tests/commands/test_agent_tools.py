"""The ready-made smolagents tools."""

import pytest
from smolagents import CodeAgent, ToolCallingAgent

from sandgate import SandboxExecutor, errors, workspace_tools
from sandgate_conformance.scripted import ScriptedModel
from tests.dropin.calling_model import CallingModel


@pytest.fixture
def tools(box):
    return {tool.name: tool for tool in workspace_tools(box)}


def test_a_code_agent_calls_them_in_mid_step(server, tmp_path):
    code = """
write_file("app.sh", "echo old\\nexit 2\\n")
edit_file("app.sh", "old", "new")
final_answer([open("app.sh").read(), read_file("app.sh", first_line=2), run_command("sh app.sh | tee out")])
"""
    with SandboxExecutor(
        "process", server=server.address, output_dir=tmp_path, sandbox_tools="*"
    ) as executor:
        agent = CodeAgent(
            workspace_tools(executor), ScriptedModel(code), executor=executor, verbosity_level=-1
        )
        assert agent.run("Go.") == ["echo new\nexit 2\n", "exit 2\n", "new"]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["app.sh", "out"]


def test_a_tool_calling_agent_calls_them(tools):
    model = CallingModel(
        ("write_file", {"path": "tell.sh", "content": "printf 'old\\033]0;title\\007' >&2\nexit 2\n"}),
        ("edit_file", {"path": "tell.sh", "old": "old", "new": "new"}),
        ("run_command", {"command": "sh tell.sh"}),
        ("read_file", {"path": "missing.txt"}),
        ("final_answer", {"answer": "done"}),
    )
    agent = ToolCallingAgent(list(tools.values()), model, verbosity_level=-1)
    assert agent.run("Go.") == "done"
    ran, missing = agent.memory.steps[3:5]
    assert ran.observations.startswith("new") and ran.observations.endswith("\n[exit status 2]")
    assert "\x1b" not in ran.observations and "missing.txt" in str(missing.error)


def test_an_edit_changes_what_it_names_and_no_more(box, tools):
    edit = tools["edit_file"]
    box.write_file("dos.bat", b"\xef\xbb\xbfa\r\nb\r\nb\r\n")
    for old, words in (("c", "is not in"), ("b", "2 times"), ("", "must not be empty")):
        with pytest.raises(errors.InvalidRequestError, match=words):
            edit("dos.bat", old, "x")
    edit("dos.bat", "a\nb", "é\nb")
    edit("dos.bat", "b", "c", replace_all=True)
    assert box.read_file("dos.bat") == "\ufeffé\r\nc\r\nc\r\n".encode()

    box.exec("echo 'exit 1' > run.sh; chmod +x run.sh; ln -s run.sh link.sh; printf '\\377' > binary")
    edit("link.sh", "1", "777")
    with pytest.raises(errors.InvalidRequestError, match="2 times"):
        edit("run.sh", "77", "7")
    edit("run.sh", "777", "7")
    assert box.exec("test -L link.sh && ./run.sh").exit_code == 7
    with pytest.raises(errors.InvalidRequestError, match="not UTF-8"):
        edit("binary", "a", "b")


def test_write_file_never_reads_a_file_of_the_hosts(tools, tmp_path):
    (private := tmp_path / "private").write_text("private")
    with pytest.raises(errors.InvalidRequestError, match="must be a str"):
        tools["write_file"]("copy", private)


def test_a_long_file_comes_in_whole_lines_and_says_how_to_go_on(box, tools):
    box.write_file("long.txt", "".join(f"{number:09}\n" for number in range(1, 6001)))
    assert tools["read_file"]("long.txt", sanitize_inputs_outputs=True).endswith(
        "000005000\n[The file has 6,000 lines. Read on with first_line=5001.]"
    )
    with pytest.raises(errors.InvalidRequestError, match="whole numbers"):
        tools["read_file"]("long.txt", "5")
    assert len(tools["read_file"]("long.txt")) == 60_000
    assert tools["read_file"]("long.txt", 5001, 2) == "000005001\n000005002\n"
