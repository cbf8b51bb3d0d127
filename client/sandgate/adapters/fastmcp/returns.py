"""FastMCP tells the model to end its code with `return`, which Python allows only in a function."""

from __future__ import annotations

import ast

from executor_api.limits import FINAL_ANSWER, MAX_CODE_BYTES

from ...sandbox.source.parsing import parse_or_empty


def as_step(code: str) -> str:
    """Each `return` outside a function becomes an answer. Every line keeps its number."""
    if len(code) > MAX_CODE_BYTES:
        return code
    waiting: list[ast.AST] = [parse_or_empty(code)]
    found = []
    while waiting:
        if isinstance(node := waiting.pop(), ast.Return):
            found.append(node)
        elif not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            waiting.extend(ast.iter_child_nodes(node))
    if not found:
        return code
    # The tree's columns count bytes. Going backwards leaves those of earlier statements true.
    lines = code.encode().splitlines(keepends=True)
    for node in sorted(found, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        first, start = node.lineno - 1, node.col_offset
        last, end = (node.end_lineno or 0) - 1, node.end_col_offset
        lines[last] = lines[last][:end] + (b"))" if node.value else b"None))") + lines[last][end:]
        lines[first] = (
            lines[first][:start] + f"{FINAL_ANSWER}((".encode() + lines[first][start + len("return") :]
        )
    return b"".join(lines).decode()
