"""Reads a tool's result, and knows it again when the code passes it to a tool."""

from __future__ import annotations

import re

from executor_api.codec import Returned

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...link import Link
    from ...slots import WireValue

# The tags of each package's values, until one of them has been read.
_unread = {b"numpy", b"pandas", b"image"}
_KNOWN_RESULTS = 256
_HELD_BYTES = 16 * 1024
# Python shares equal values of these types, so their identity says nothing.
_SHARED = frozenset((str, bytes, int, float, bool, tuple, frozenset, type(None)))


class ReturnedObjects:
    """The latest results, by identity. Records and handles need no place here, since they name themselves."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, type, object]] = {}

    def note(self, value: object, call: int, size: int) -> None:
        if type(value) in _SHARED or hasattr(type(value), "_origin"):
            return
        # A small value is held, or an equal one that the code makes could get its address. A large one must
        # be free to go. The client compares the contents in either case.
        self._known[id(value)] = call, type(value), value if size <= _HELD_BYTES else None
        if len(self._known) > 2 * _KNOWN_RESULTS:
            self._known = dict(list(self._known.items())[-_KNOWN_RESULTS:])

    def mark(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if not self._known:
            return args, kwargs
        return tuple(map(self._marked, args)), {name: self._marked(value) for name, value in kwargs.items()}

    def _marked(self, value: object) -> object:
        known = self._known.get(id(value))
        return Returned(known[0], value) if known and known[1] is type(value) else value


def read_result(link: Link, result: WireValue) -> object:
    """The step is not charged for the first import of a package that the result needs."""
    json = memoryview(result.pieces[0])[: result.description["json"]]
    pattern = rb'"\$t": ?"(%s)' % b"|".join(sorted(_unread))
    needed = set(re.findall(pattern, json)) if _unread else ()
    if not needed:
        return result.decode()
    link.notify("importing", {})
    try:
        value = result.decode()
    finally:
        link.notify("importing", {"done": True})
    _unread.difference_update(needed)
    return value
