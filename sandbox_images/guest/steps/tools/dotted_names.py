"""The modules that hold tools whose names have a dot, such as `github.create_issue`."""

from __future__ import annotations

import sys
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    LookUp = Callable[[str, str], Any]


class ToolModule(ModuleType):
    def __init__(self, name: str, look_up: LookUp) -> None:
        super().__init__(name)
        self.__all__: list[str] = []
        self.__look_up__ = look_up

    def __getattr__(self, name: str) -> Any:
        # Libraries probe every module for private names, and those are never tools.
        if name.startswith("_"):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        if (found := self.__look_up__(self.__name__, name)) is not None:
            return found
        from difflib import get_close_matches

        close = get_close_matches(name, self.__all__, 3)
        nearest = f" The nearest: {', '.join(close)}." if close else ""
        raise AttributeError(f"There is no tool '{self.__name__}.{name}'.{nearest}")


def gather_modules(tools: dict[str, Any], earlier: dict[str, Any], look_up: LookUp) -> dict[str, Any]:
    """What the code finds under each name. A module stays the same object, since the code may hold it."""
    from importlib.util import find_spec

    old = {name: each for name, each in earlier.items() if type(each) is ToolModule}
    for name, module in old.items():
        while module.__all__:
            vars(module).pop(module.__all__.pop(), None)
        if sys.modules.get(name) is module:
            del sys.modules[name]
    found: dict[str, Any] = {}
    for dotted, tool in tools.items():
        name, _, attribute = dotted.partition(".")
        if not attribute:
            found[name] = tool
            continue
        if name not in found:
            found[name] = old.get(name) or ToolModule(name, look_up)
            # A real package keeps its place, for the libraries that import it. A mere folder is none.
            if name not in sys.modules and not getattr(find_spec(name), "origin", None):
                sys.modules[name] = found[name]
        if attribute != "*":
            vars(found[name])[attribute] = tool
            found[name].__all__.append(attribute)
    return found
