"""A step's result, as frameworks and their models expect it."""

from __future__ import annotations

import ast
import json
from typing import Any

from pydantic_core import to_jsonable_python

from executor_api.codec import Record, describe

from ..results import Display, StepResult
from ..sandbox.source.parsing import parse_or_empty

# For a model whose conversation has outlived its sandbox.
NEW_SANDBOX = "[This is a new sandbox. Variables and files from earlier code are gone.]"


def shows_value(code: str) -> bool:
    """A step that ends in `rows = fetch()` has a value too, which its author did not ask to see.

    Code that only the sandbox can parse, such as with a `!pip install` line, may have asked.
    """
    body = parse_or_empty(code).body
    return not body or isinstance(body[-1], ast.Expr)


def pictures(result: StepResult) -> list[Display]:
    """What the step showed, in the formats that every model takes."""
    return [each for each in result.displays if each.mime_type in ("image/png", "image/jpeg")]


def plain(value: object) -> Any:
    """The value with dicts for records and lists for arrays, which is what pydantic can validate."""
    if isinstance(value, Record):
        return plain(value.value if value._kind == "enum" else value._asdict())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item) for item in value]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return value.tolist()
    return value


def as_json(value: object) -> Any:
    """The value as JSON's types. What has no such form becomes its text."""
    try:
        converted = to_jsonable_python(plain(value), fallback=str)
        json.dumps(converted, ensure_ascii=False).encode()
    except (ValueError, TypeError):  # Such as binary data, a lone surrogate, or an int too long to print.
        return describe(value).encode(errors="backslashreplace").decode()
    return converted
