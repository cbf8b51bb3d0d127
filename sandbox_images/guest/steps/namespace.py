"""The module that steps run in, and the names that are there without an import."""

from __future__ import annotations

import builtins
import math
import re
import sys
from operator import is_

from ..imports import after_import
from .stdin import read_line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MATH = (
    "ceil",
    "floor",
    "log",
    "exp",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "atan2",
    "degrees",
    "radians",
    "sqrt",
)
# What smolagents' remote executors import ahead of any code.
_mentions = re.compile(
    r"\b(?:collections|datetime|itertools|math|queue|random|re|stat|statistics|time|unicodedata|Any)\b"
).findall


# Code has reasons to wrap these. Replacing any other builtin would break every library.
_WRAPPABLE = ("print", "open", "input", "exit", "quit", "__import__")
_builtins = {name: value for name, value in vars(builtins).items() if callable(value)}


def create() -> dict[str, Any]:
    main = type(sys)("__main__")
    vars(main).update({name: getattr(math, name) for name in _MATH}, __builtins__=builtins)
    # The boot loader is the old `__main__`, and must outlive its place in sys.modules.
    sys.modules["__sandgate_boot__"] = sys.modules["__main__"]
    sys.modules["__main__"] = main
    _builtins.update(input=read_line, exit=sys.exit, quit=sys.exit)
    vars(builtins).update(_builtins)
    after_import("asyncio", _hide_stopped_tasks)
    return vars(main)


def repair_builtins() -> None:
    current = vars(builtins)
    if not all(map(is_, _builtins.values(), map(current.get, _builtins))):
        for name, original in _builtins.items():
            if name not in _WRAPPABLE or not callable(current.get(name)):
                current[name] = original


def forget_running_loop() -> None:
    """None runs once a step has ended, but a signal handler that raised can leave one marked as running."""
    events: Any = sys.modules.get("asyncio.events")
    if hasattr(events, "_set_running_loop") and (loop := events._get_running_loop()):
        loop._thread_id, loop._stopping = None, False
        events._set_running_loop(None)


def import_mentioned(source: str, namespace: dict[str, Any]) -> None:
    """Import those of the expected modules that `source` names. All of them would slow the start."""
    for name in _mentions(source):
        if name not in namespace:
            namespace[name] = __import__("typing").Any if name == "Any" else __import__(name)


def is_provided(name: str, value: object) -> bool:
    """Whether the guest made this variable, as it does for tools, and the code did not."""
    if name in _MATH and value is getattr(math, name):
        return True
    # A module of tools is known by its class.
    made = type(value) if issubclass(type(value), type(sys)) else value
    return callable(made) and str(getattr(made, "__module__", "")).startswith("sandgate_")


def _hide_stopped_tasks(_: object) -> None:
    """A task that was stopped on purpose would be logged as an exception that nobody retrieved."""
    import logging

    def is_unexpected(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], (SystemExit, KeyboardInterrupt)))

    logging.getLogger("asyncio").addFilter(is_unexpected)
