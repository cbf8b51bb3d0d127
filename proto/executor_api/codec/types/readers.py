"""The table of tags, and the readers of the builtins and collections."""

from __future__ import annotations

import collections
import sys

from ..builtin_records import as_builtin
from ..errors import DecodeError, MissingError, past_limit, quoted
from ..inert import Handle, Record, Returned, StandIn
from ..scan import MAX_INT_BITS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..reader import Node, Read, Reader

_NUMPY = {"numpy.array": "ndarray", "numpy.masked": "ma.MaskedArray", "numpy.dtype": "dtype"}
_PANDAS = {
    "pandas.frame": "DataFrame",
    "pandas.series": "Series",
    "pandas.index": "Index",
    "pandas.array": "ExtensionArray",
    "pandas.scalar": "scalar",
}


def read_of(tag: str) -> Read:
    if tag in _READS:
        return _READS[tag]
    if tag == "pickle":
        from .fallbacks import read_pickle

        return read_pickle
    if tag in _NUMPY or tag == "numpy.scalar":
        try:
            from . import arrays
        except ImportError:
            if tag == "numpy.scalar":
                return _python_scalar
            raise MissingError("numpy", f"numpy.{_NUMPY[tag]}") from None
        return arrays.READS[tag]
    if tag in _PANDAS:
        try:
            from . import frame_readers
        except ImportError:
            raise MissingError("pandas", f"pandas.{_PANDAS[tag]}") from None
        return frame_readers.READS[tag]
    if tag == "image":
        try:
            from .images import read_image
        except ImportError:
            raise MissingError("pillow", "PIL.Image.Image") from None
        return read_image
    from .standard import READS

    if tag in READS:
        return READS[tag]
    raise DecodeError(
        f"the tag {quoted(tag)} is unknown. To send an object with a '$t' member, use the 'dict' tag"
    )


def _python_scalar(reader: Reader, node: Node) -> Any:
    return reader.get(node, "v", object, bool)


def _int(reader: Reader, node: Node) -> int:
    text = reader.get(node, "v", str)
    digits = text.removeprefix("-")
    if len(digits) * 4 > MAX_INT_BITS:
        raise past_limit(f"an int has more than {MAX_INT_BITS:,} bits")
    if not digits or digits.strip("0123456789abcdefABCDEF"):
        raise ValueError("'v' must be hexadecimal digits")
    return int(text, 16)


def _float(reader: Reader, node: Node) -> float:
    value = reader.get(node, "v", str, int, float)
    if type(value) is str and value not in ("nan", "inf", "-inf"):
        raise ValueError("'v' must be a number, 'nan', 'inf' or '-inf'")
    return float(value)


def _range(reader: Reader, node: Node) -> range:
    numbers = reader.several(node, "v", int, count=3)
    reader.spend_on_division(numbers)
    return range(*numbers)


def _mapping(reader: Reader, node: Node, target: Any) -> Any:
    from .keys import fill

    keys = reader.several(node, "keys")
    return fill(reader, target, keys, reader.several(node, "values", count=len(keys)))


def _set(reader: Reader, node: Node) -> Any:
    from .keys import fill

    return fill(reader, set(), reader.several(node, "v"), None)


def _default_dict(reader: Reader, node: Node) -> Any:
    from .writers import FACTORIES

    name = reader.optional(node, "factory", str)
    if name is not None and name not in FACTORIES:
        raise ValueError(f"'factory' must be one of {', '.join(FACTORIES)}")
    return _mapping(reader, node, collections.defaultdict(FACTORIES.get(name)))


def _deque(reader: Reader, node: Node) -> Any:
    items, maxlen = reader.several(node, "v"), reader.optional(node, "maxlen", int)
    if maxlen is not None and len(items) > maxlen:
        raise ValueError("it has more items than 'maxlen'")
    return collections.deque(items, None if maxlen is None else min(maxlen, sys.maxsize))


def _namespace(reader: Reader, node: Node) -> Any:
    names = reader.several(node, "keys", str)
    values = reader.several(node, "values", count=len(names))
    # These could be taken for protocols; see Record.__getattr__.
    if any(name.startswith("__") for name in names):
        return Record("namespace", names, values)
    return type(sys.implementation)(**dict(zip(names, values)))


def _record(reader: Reader, node: Node) -> Record:
    record = Record(
        reader.get(node, "type", str),
        reader.several(node, "fields", str),
        reader.several(node, "values"),
        reader.get(node, "kind", str),
        reader.optional(node, "text", str),
        _marks(reader, node) if "marks" in node else None,
    )
    record = as_builtin(record, trusted=reader.allow_pickle)
    if "origin" in node:
        object.__setattr__(record, "_origin", reader.get(node, "origin", str))
    return record


def _returned(reader: Reader, node: Node) -> Any:
    call, value = reader.get(node, "call", int), reader.get(node, "v", object, bool)
    return Returned(call, value) if reader.converts else value


def _marks(reader: Reader, node: Node) -> Node:
    from ..models import FIELD_MARKS

    given = reader.get(node, "marks", dict)
    marks: Node = {name: reader.several(given, name, str) for name in FIELD_MARKS if name in given}
    marks.update({name: True for name in ("root", "by_alias") if reader.optional(given, name, bool)})
    if aliases := reader.optional(given, "aliases", dict):
        marks["aliases"] = {name: reader.checked(alias, "aliases", str) for name, alias in aliases.items()}
    return marks


def _stand_in(reader: Reader, node: Node) -> StandIn:
    name, text = reader.get(node, "type", str), reader.get(node, "text", str)
    if "origin" in node:
        return Handle(name, text, reader.get(node, "origin", str))
    return StandIn(name, text, reader.optional(node, "str", str))


_READS: dict[str, Read] = {
    "int": _int,
    "float": _float,
    "complex": lambda reader, node: complex(*reader.several(node, "v", float, int, count=2)),
    "str": lambda reader, node: str(reader.buffer(node), "utf-8", "surrogatepass"),
    "bytes": lambda reader, node: bytes(reader.buffer(node)),
    "bytearray": lambda reader, node: bytearray(reader.buffer(node)),
    "ellipsis": lambda reader, node: ...,
    "tuple": lambda reader, node: tuple(reader.several(node, "v")),
    "set": _set,
    "frozenset": lambda reader, node: frozenset(_set(reader, node)),
    "range": _range,
    "slice": lambda reader, node: slice(*reader.several(node, "v", count=3)),
    "dict": lambda reader, node: _mapping(reader, node, {}),
    "ordereddict": lambda reader, node: collections.OrderedDict(_mapping(reader, node, {})),
    "counter": lambda reader, node: _mapping(reader, node, collections.Counter()),
    "defaultdict": _default_dict,
    "deque": _deque,
    "chainmap": lambda reader, node: collections.ChainMap(
        *reader.several(node, "v", dict, collections.ChainMap)
    ),
    "namespace": _namespace,
    "record": _record,
    "returned": _returned,
    "stand_in": _stand_in,
}
