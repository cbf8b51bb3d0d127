"""The layers are held by .importlinter. This checks what it cannot: that a module needs no package at all."""

import ast
import sys

from executor_server import guest_source

# The codec loads these only for a value that needs their library.
FOR_LIBRARIES = {
    f"executor_api.codec.types.{name}" for name in ("arrays", "frame_readers", "frame_writers", "images")
}


def imports_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def test_the_guests_part_of_the_contract_needs_only_the_standard_library():
    needing_more = {
        name
        for name, source in guest_source.modules().items()
        if name.startswith("executor_api.") and not set(imports_in(source)) <= sys.stdlib_module_names
    }
    assert needing_more == FOR_LIBRARIES
