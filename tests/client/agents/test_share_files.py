"""With share_files, a manager and its managed agents see each other's files."""

import threading

import pytest
import smolagents

from sandgate import CodeAgent, SandboxExecutor
from sandgate_conformance.scripted import ScriptedModel
from tests.client.agents.members import member

pytestmark = pytest.mark.filterwarnings("ignore:Function .* has decorators")

LIST = "import os\nfinal_answer(' '.join(sorted(os.listdir())))"


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_files_cross_both_ways_and_at_any_depth_only_if_asked(manager, shared, tmp_path):
    inner = member("open('inner', 'w').close()\n" + LIST, name="inner")
    code = "import os\nopen('middle', 'w').close()\nif os.path.exists('old'): os.remove('old')\n"
    middle = member(code + "final_answer(inner(task='go'))", name="middle", managed_agents=[inner])
    executor = manager(middle, share_files=shared, output_dir=tmp_path)
    executor("open('old', 'w').close()")
    said, here = executor(
        "import os\nopen('top', 'w').close()\nmiddle(task='go').splitlines()[-1], sorted(os.listdir())"
    ).output
    assert (said, here) == (
        ("inner middle top", ["inner", "middle", "top"]) if shared else ("inner", ["old", "top"])
    )
    assert {path.name for path in tmp_path.iterdir()} >= {"inner", "middle", "top"}


def test_agents_that_work_at_once_all_hand_back_their_files(manager):
    together = threading.Barrier(2, timeout=120)

    @smolagents.tool
    def meet() -> int:
        """Waits for the other agent."""
        return together.wait()

    members = [
        member(f"meet()\nopen('{name}', 'w').write('{name}')", "meet()", LIST, name=name, tools=[meet])
        for name in "ab"
    ]
    executor = manager(*members, share_files=True, tool_concurrency=2)
    code = "import asyncio\nsaid = await asyncio.gather(a(task='go'), b(task='go'))\n"
    said, here = executor(code + "said, open('a').read() + open('b').read()").output
    assert [text.splitlines()[-1] for text in said] == ["a b", "a b"] and here == "ab"


def test_an_agent_with_its_own_sandbox_shares_and_a_tools_private_sandbox_does_not(server):
    options = {"executor_kwargs": {"backend": "process", "server": server.address}}
    with SandboxExecutor("process", server=server.address) as private:

        @smolagents.tool
        def peek() -> str:
            """Lists the files of a sandbox of its own."""
            return str(private("import os\nos.listdir()").output)

        code = "final_answer(open('top').read() + peek())"
        own = member(code, name="own", kind=CodeAgent, tools=[peek], **options)
        model = ScriptedModel("open('top', 'w').write('seen')\nfinal_answer(own(task='go'))")
        with CodeAgent(
            [], model, managed_agents=[own], share_files=True, verbosity_level=-1, **options
        ) as top:
            assert top.run("go").endswith("seen[]")
            assert top.executor_kwargs["share_files"] is True
