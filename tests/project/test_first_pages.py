"""The Python on the pages that a newcomer reads first runs, and prints what they show."""

import re
import subprocess
import sys

import pytest
import smolagents

from sandgate_conformance.scripted import ScriptedModel
from tests.backends import native
from tests.services import ROOT

# A block of Python, and the block of text that follows it directly, if there is one.
EXAMPLE = re.compile(r"(?ms)^```python\n(.*?)^```(?:\s*```text\n(.*?)```)?")
# The first examples of these are for a shell, or for an MCP client.
NOT_PYTHON = {"cli", "code-mode", "mcp"}
# The first examples of these call a host on the internet.
ONLINE = {"network", "secrets"}
FIRST = {
    page.stem: EXAMPLE.search(page.read_text(encoding="utf-8"))[1]
    for page in sorted((ROOT / "docs/agents").glob("*.md"))
    if page.stem not in NOT_PYTHON
}


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_the_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    model = ScriptedModel("import sys\nfinal_answer(sys.platform)")
    monkeypatch.setattr(smolagents, "InferenceClientModel", lambda: model)
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, shown in EXAMPLE.findall((ROOT / page).read_text(encoding="utf-8")):
        exec(code, names)
        printed = capsys.readouterr().out
        if "print(" in code:
            assert printed.strip() == (shown.strip() or re.search(r"print\(.*# (.*)", code)[1]), code
    # The last example is an agent, whose code must have run on Wasm.
    assert names["agent"].memory.steps[-1].action_output == "emscripten"


def test_each_first_example_defines_the_names_that_it_uses(tmp_path):
    for folder in ("agents", "frameworks", "operators"):
        for page in (ROOT / "docs" / folder).glob("*.md"):
            if page.stem not in NOT_PYTHON and (first := EXAMPLE.search(page.read_text(encoding="utf-8"))):
                (tmp_path / f"{folder}_{page.stem}.py").write_text(first[1], encoding="utf-8")
    assert len(list(tmp_path.iterdir())) > len(FIRST)
    subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path],
        check=True,
    )


@pytest.mark.long
@pytest.mark.parametrize("page", sorted(FIRST.keys() - ONLINE))
def test_each_first_example_runs_in_an_empty_folder(page, tmp_path, monkeypatch, capsys):
    code = FIRST[page]
    if 'Sandbox("native"' in code:
        native.require()
    model = ScriptedModel("import sys\nfinal_answer(sys.platform)")
    monkeypatch.setattr(smolagents, "InferenceClientModel", lambda: model)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code, names)
    if "agent" in names:
        assert names["agent"].memory.steps[-1].action_output == "emscripten"
    else:
        shown = re.findall(r"print\(.*  # (.*)", code)
        assert shown and capsys.readouterr().out.splitlines() == shown
