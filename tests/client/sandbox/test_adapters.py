"""What all adapters share. Each one's own tests are in tests/frameworks."""

import importlib
import sys

import pytest

from sandgate.adapters.recipe import Recipe
from sandgate.errors import ConfigurationError, InvalidRequestError, UnknownOptionError

FRAMEWORKS = {
    "adk": "google.adk",
    "deepagents": "deepagents",
    "dspy": "dspy",
    "fastmcp": "fastmcp",
    "inspect_ai": "inspect_ai",
    "openai_agents": "agents",
    "pydantic_ai": "pydantic_ai",
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_an_adapter_without_its_framework_names_the_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, FRAMEWORKS[name], None)
    with pytest.raises(ImportError, match=rf"{name.replace('_', '-')}\]`, run: pip install"):
        importlib.import_module(f"sandgate.adapters.{name}")


def test_the_default_is_auto_or_else_the_shared_servers_own(monkeypatch):
    recipe = Recipe()
    assert recipe.blocking().options["backend"] == "auto"
    assert Recipe("wasm").asynchronous().options["backend"] == "wasm"
    assert Recipe(server="127.0.0.1:1").blocking().options["backend"] is None
    monkeypatch.setenv("SANDGATE_SERVER", "127.0.0.1:1")
    assert recipe.blocking().options["backend"] is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pakages": ["numpy"]}, UnknownOptionError, "Did you mean 'packages'"),
        ({"tools": {}, "without": ["tools"]}, UnknownOptionError, "does not take Sandbox's option 'tools'"),
        ({"timeout": -1}, InvalidRequestError, "timeout"),
        ({"token": "made-up"}, ConfigurationError, "need a server"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_starts(options, error, message):
    with pytest.raises(error, match=message):
        Recipe(**options)


def test_each_sandbox_gets_all_of_an_iterator():
    recipe = Recipe(packages=iter(["numpy"]))
    assert [recipe.blocking().options["packages"] for _ in range(2)] == [("numpy",), ("numpy",)]


def test_attaching_leaves_out_what_the_session_has_already():
    box = Recipe(memory_mb=256, timeout=5).blocking(session_id="some")
    assert (box.options["memory_mb"], box.options["timeout"]) == (None, 5)
