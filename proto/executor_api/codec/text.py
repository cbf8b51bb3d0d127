"""The text of a value, built only as far as it will be shown.

Containers are opened here, since their own repr would finish the whole before any of it could be
cut. A class with a repr of its own is trusted to return.
"""

from __future__ import annotations

import sys

from .errors import type_name
from .fields import Fields

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    # What opens a container, each child with the text before it, and what closes it.
    Layout = tuple[str, Iterable[tuple[str, Any]], str]

CUT = "... [cut]"
# Decimal conversion is quadratic, and Python itself refuses it from 4,300 digits.
_MAX_PRINTED_BITS = 70_000
# A program can lower Python's limit to 640 digits.
_LONG_BITS = 2000
_REPEATS: dict[type, str] = {list: "[...]", dict: "{...}", tuple: "(...)"}
_VIEWS = ("dict_keys", "dict_values", "dict_items", "odict_keys", "odict_values", "odict_items")


def render(value: Any, limit: int, *, as_repr: bool) -> str:
    limit = max(limit, 0)
    try:
        text = _render(value, limit, as_repr)
    except Exception as error:
        text = _unprintable(value, error)
    text = str.__str__(text)[: limit + 1]
    if not text.isascii():
        text = text.encode("utf-8", "backslashreplace").decode()
    return text if len(text) <= limit else (text[: max(limit - len(CUT), 0)] + CUT)[:limit]


def _unprintable(value: object, error: Exception) -> str:
    return f"<{type_name(value)} that cannot be printed: {type(error).__name__}>"


def _kind(value: object) -> Any:
    kind = type(value)
    return Fields if issubclass(kind, Fields) else kind


def _render(value: Any, limit: int, as_repr: bool) -> str:
    kind = _kind(value)
    if not as_repr:
        if kind is str:
            return str(value)
        if kind is Fields and value._text is not None:
            return str(value._text)
        if kind is Fields and value._kind == "model":
            return _unfold(("", _named(zip(value._fields, value._values), " "), ""), value, limit)[0]
        if kind.__str__ is BaseException.__str__ and value.args:
            return _render(value.args[0] if len(value.args) == 1 else value.args, limit, False)
    layout = _layout(value)
    if layout is None:
        own_str = not as_repr and kind.__str__ is not object.__str__ and kind not in (bytes, bytearray, int)
        return str(value) if own_str else _leaf(value, limit)
    text, exact = _unfold(layout, value, limit)
    if len(text) > limit or (exact and (as_repr or kind is Fields or kind.__str__ is object.__str__)):
        return text
    # It proved small, so Python's own wording is affordable.
    try:
        return text if kind is Fields else repr(value) if as_repr else str(value)
    except Exception:
        return text


def _unfold(layout: Layout, root: object, limit: int) -> tuple[str, bool]:
    """The text up to just past `limit`, and whether it is certain to be what Python would write."""
    parts = [layout[0]]
    size = len(layout[0])
    stack = [(root, iter(layout[1]), layout[2])]
    inside = {id(root)}
    exact = _kind(root) in (list, tuple, dict, set, Fields)
    while stack and size <= limit:
        entry = next(stack[-1][1], None)
        if entry is None:
            finished, _, part = stack.pop()
            inside.discard(id(finished))
        else:
            part, child = entry
            inner = _layout(child)
            if inner is None:
                part += _leaf(child, limit - size)
            elif id(child) in inside:
                part += _REPEATS.get(type(child), "...")
            else:
                exact = exact and _kind(child) in (list, tuple, dict, set, Fields)
                part += inner[0]
                inside.add(id(child))
                stack.append((child, iter(inner[1]), inner[2]))
        parts.append(part)
        size += len(part)
    return "".join(parts), exact


def _leaf(value: Any, room: int) -> str:
    kind = type(value)
    try:
        if kind in (str, bytes, bytearray):
            return repr(value[: room + 1])
        if kind is int and value.bit_length() > _LONG_BITS:
            return _long(value)
        return repr(value)[: room + 1]
    except Exception as error:
        return _unprintable(value, error)


def _has_long(*numbers: int) -> bool:
    return any(number.bit_length() > _LONG_BITS for number in numbers)


def _long(value: int) -> str:
    if value.bit_length() > _MAX_PRINTED_BITS:
        return f"<int of {value.bit_length():,} bits>"
    rest, groups, unit = abs(value), [], 10**500
    while rest:
        rest, group = divmod(rest, unit)
        groups.append(f"{group:0500d}")
    return "-" * (value < 0) + "".join(reversed(groups)).lstrip("0")


def _listed(items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for position, item in enumerate(items):
        yield ", " if position else "", item


def _paired(pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    for position, (key, item) in enumerate(pairs):
        yield ", " if position else "", key
        yield ": ", item


def _named(pairs: Iterable[tuple[str, Any]], separator: str = ", ") -> Iterator[tuple[str, Any]]:
    for position, (name, item) in enumerate(pairs):
        yield f"{separator if position else ''}{name}=", item


def _layout(value: Any) -> Layout | None:
    kind: Any = type(value)
    if kind is str or kind is int or kind is float or value is None:
        return None
    kind = _kind(value)
    shows, name = kind.__repr__, kind.__name__
    if shows is list.__repr__:
        return "[", _listed(list.__iter__(value)), "]"
    if shows is tuple.__repr__:
        return "(", _listed(tuple.__iter__(value)), ",)" if len(value) == 1 else ")"
    if shows is dict.__repr__:
        return "{", _paired(dict.items(value)), "}"
    if shows is set.__repr__ or shows is frozenset.__repr__:
        if not value:
            return None
        return ("{", _listed(value), "}") if kind is set else (name + "({", _listed(value), "})")
    if kind is Fields:
        if value._kind == "enum":
            return (
                f"<{value._type_name}.{render(value._values[0], 200, as_repr=False)}: ",
                [("", value._values[1])],
                ">",
            )
        return value._type_name + "(", _named(zip(value._fields, value._values)), ")"
    if kind is slice:
        return "slice(", _listed((value.start, value.stop, value.step)), ")"
    if kind is range and _has_long(value.start, value.stop, value.step):
        return "range(", _listed((value.start, value.stop, value.step)[: 2 + (value.step != 1)]), ")"
    if name == "Fraction" and kind.__module__ == "fractions" and _has_long(*value.as_integer_ratio()):
        return "Fraction(", _listed(value.as_integer_ratio()), ")"
    if shows is BaseException.__repr__:
        return name + "(", _listed(value.args), ")"
    return _library_layout(value, kind, name)


def _library_layout(value: Any, kind: Any, name: str) -> Layout | None:
    shows = kind.__repr__
    home = getattr(getattr(shows, "__objclass__", shows), "__module__", None)
    if home == "builtins" and name in _VIEWS:
        return name + "([", _listed(value), "])"
    if home == "collections" or name == "mappingproxy":
        if isinstance(value, tuple):
            return name + "(", _named(zip(kind._fields, value)), ")"
        if hasattr(value, "maps"):
            return name + "(", _listed(value.maps), ")"
        if hasattr(value, "data"):
            return "", [("", value.data)], ""
        if hasattr(value, "items"):
            return name + "({", _paired(value.items()), "})"
        return name + "([", _listed(value), "])"
    if shows is type(sys.implementation).__repr__:
        return "namespace(", _named(vars(value).items()), ")"
    # The generated repr is wrapped.
    if hasattr(kind, "__dataclass_fields__") and hasattr(shows, "__wrapped__"):
        names = [field.name for field in sys.modules["dataclasses"].fields(value) if field.repr]
        return kind.__qualname__ + "(", _named((field, getattr(value, field, None)) for field in names), ")"
    if home in ("pydantic.main", "pydantic._internal._repr") and hasattr(kind, "__repr_args__"):
        return name + "(", _named(value.__repr_args__()), ")"
    if home == "numpy" and name == "ndarray" and value.dtype.kind == "O" and value.size <= 1000:
        return "array([", _listed(value.flat), "], dtype=object)"  # NumPy abridges larger ones itself.
    return None
