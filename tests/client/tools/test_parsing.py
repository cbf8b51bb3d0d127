"""Sending, saving and loading a tool parse its source, while a finalizer may parse something else."""

import ast
import contextlib
import gc

import pytest
from smolagents import Tool

from sandgate import CodeAgent, SandboxExecutor
from sandgate.adapters.values import shows_value
from sandgate.sandbox.source.parsing import collector_paused
from sandgate_conformance.scripted import ScriptedModel


class Twice(Tool):
    name, description, output_type = "twice", "Doubles.", "integer"
    inputs = {"n": {"type": "integer", "description": "A number."}}

    def forward(self, n):
        return 2 * n


@contextlib.contextmanager
def every_collection_parses():
    # Formatting a traceback does this too. The depth of the stack matters, so it is a call of its own.
    def parse(phase, info):
        (lambda: ast.parse("1"))()

    thresholds = gc.get_threshold()
    gc.set_threshold(5, 10**6, 10**6)
    gc.callbacks.append(parse)
    try:
        yield
    finally:
        gc.callbacks.remove(parse)
        gc.set_threshold(*thresholds)


def test_a_tool_is_sent(server):
    with SandboxExecutor("process", server=server.address, sandbox_tools="*") as executor:
        with every_collection_parses():
            executor.send_tools({"twice": Twice()})
        assert executor("twice(21)").output == 42


def test_an_agent_is_saved_and_loaded(server, tmp_path):
    options = {"backend": "process", "server": server.address}
    with CodeAgent([Twice()], ScriptedModel(), executor_kwargs=options) as agent, every_collection_parses():
        agent.save(tmp_path)
        with CodeAgent.from_folder(tmp_path, model=ScriptedModel()) as loaded:
            assert loaded.tools["twice"](21) == 42


def test_an_adapter_reads_a_steps_last_line():
    with every_collection_parses():
        assert shows_value("rows = fetch()\nrows") and not shows_value("rows = fetch()")
        assert shows_value("!pip install six\nimport six\nsix.__name__")


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(SyntaxError), collector_paused():
            with collector_paused():
                pass
            assert not gc.isenabled()
            ast.parse("(")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
