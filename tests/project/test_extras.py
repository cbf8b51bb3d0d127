"""The command that an error gives for a missing extra."""

import shlex
import tomllib
from importlib import metadata

from packaging.requirements import Requirement

from executor_api.extras import how_to_install
from tests.services import ROOT


def test_the_command_names_the_extras_libraries_and_never_sandgate():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    del extras["all"]
    for extra, declared in extras.items():
        named = shlex.split(how_to_install(extra).partition("run: pip install ")[2])
        assert set(map(Requirement, named)) == set(map(Requirement, declared)), extra


def test_without_that_extra_in_the_metadata_it_points_to_a_clone(monkeypatch):
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    assert how_to_install("mcp").endswith('in a clone of Sandgate: pip install ".[mcp]"')
