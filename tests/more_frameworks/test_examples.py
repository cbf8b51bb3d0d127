"""Each program in examples/frameworks, with the real framework and a scripted model."""

import os
import subprocess

import pytest

from tests.services import ROOT


@pytest.fixture
def play(python_in, tmp_path):
    return lambda framework: (
        subprocess.run(
            [python_in("examples"), "-m", f"tests.more_frameworks.scripted.play_{framework}"],
            env=os.environ | {"PYTHONPATH": str(ROOT), "XDG_DATA_HOME": str(tmp_path)},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    )


def test_llama_index_calls_host_tools_and_keeps_variables_through_an_error(play):
    printed = play("llama_index")
    assert "KeyError" in printed and "11.0" in printed


def test_autogen_runs_blocks_in_one_workspace_and_stops_at_a_failure(play):
    printed = play("autogen")
    assert "wc counts 158" in printed and "exit code: 3" in printed
    assert "ran after a failure" not in printed


def test_crewai_keeps_variables_and_runs_repeated_code_again(play):
    assert "the sum is 338350" in play("crewai")
