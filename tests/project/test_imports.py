"""Client, server and guest import the contract, and never each other."""

import ast
import sys

import pytest

from tests.services import ROOT

PARTS = {
    "proto/executor_api": "executor_api",
    "client/sandgate": "sandgate",
    "executor_server": "executor_server",
    "sandbox_images": "sandbox_images",
}


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def crossings(folder):
    others = set(PARTS.values()) - {"executor_api", PARTS[folder]}
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    return {
        (path.relative_to(ROOT).as_posix(), name) for path in paths for name in others & set(imports_in(path))
    }


@pytest.mark.parametrize("folder", PARTS)
def test_imports_point_one_way(folder):
    allowed = {("client/sandgate/cli/serve.py", "executor_server")} if folder == "client/sandgate" else set()
    assert crossings(folder) == allowed


@pytest.mark.parametrize("name", ["__init__.py", "framing.py", "limits.py", "codec/__init__.py"])
def test_the_guests_part_of_the_contract_needs_only_the_standard_library(name):
    assert set(imports_in(ROOT / "proto/executor_api" / name)) <= sys.stdlib_module_names
