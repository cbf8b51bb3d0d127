"""Rebuilds the exception that a tool raised on the host, from the classes that this sandbox has."""

from __future__ import annotations

import contextlib
import sys
from importlib import import_module

from executor_api.codec import DecodeError

from ...errors import BUILTIN_EXCEPTIONS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from executor_api.framing import Header

    from ...slots import WireValue

# If the client names no classes, these modules are searched for the exception's name.
_LIBRARIES = ("json", "sqlite3", "subprocess", "decimal", "zipfile", "requests.exceptions")
_MESSAGE = "_host_message"
_made: dict[tuple[str, tuple[type, ...]], type[Exception]] = {}


def rebuild(raised: Header, sent: WireValue | None) -> Exception:
    """An instance of the class itself if that gives the same text, or else of a subclass of the same name."""
    name, message = raised.get("type") or "Exception", raised.get("message", "")
    attributes = {"args": _arguments(name, message), **_attributes(sent)}
    builtin = _find("builtins", name) or _find("builtins", raised.get("base", "")) or Exception
    places = [entry.partition(":")[::2] for entry in raised.get("classes", ())]
    if not places and name not in BUILTIN_EXCEPTIONS and name != "Error":
        places = [(library, name) for library in _LIBRARIES]
    found = [kind for place in places if (kind := _find(*place))]
    nearest = found[0] if found else builtin
    # A library's class may refuse to be made without its constructor, or to be a base.
    with contextlib.suppress(Exception):
        if nearest.__name__ == name and not hasattr(nearest, "__getattr__"):
            error = _instance(nearest, attributes)
            if str(error) == message:
                return error
    with contextlib.suppress(Exception):
        return _instance(subclass(name, [*found, builtin]), {**attributes, _MESSAGE: message})
    return _instance(subclass(name, [builtin]), {**attributes, _MESSAGE: message})


def _attributes(sent: WireValue | None) -> dict[str, Any]:
    try:
        attributes = sent and sent.decode()
    except DecodeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _arguments(name: str, message: str) -> tuple[object, ...]:
    """A KeyError's text is the repr of its key."""
    if name == "KeyError":
        from ast import literal_eval

        with contextlib.suppress(Exception):
            return (literal_eval(message),)
    return (message,)


def _find(module: str, name: str) -> type[Exception] | None:
    """Code that catches a library's class has imported it. The standard library is cheap to import now."""
    if module.partition(".")[0] in getattr(sys, "stdlib_module_names", ()):
        with contextlib.suppress(ImportError):
            import_module(module)
    # The host's `__main__` is another program.
    kind = getattr(sys.modules.get(module), name, None) if module != "__main__" else None
    # A group cannot be made without its members.
    usable = isinstance(kind, type) and issubclass(kind, Exception) and name != "ExceptionGroup"
    return kind if usable else None


def _instance(kind: type[Exception], attributes: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError, TypeError):
            setattr(error, name, value)
    return error


def subclass(name: str, kinds: list[type[Exception]]) -> type[Exception]:
    unique = list(dict.fromkeys(kinds))
    bases = tuple(k for k in unique if not any(other is not k and issubclass(other, k) for other in unique))
    if (name, bases) not in _made:
        members = {
            "__init__": Exception.__init__,
            "__str__": lambda error: vars(error).get(_MESSAGE) or Exception.__str__(error),
            "__repr__": Exception.__repr__,
            # urllib's HTTPError would look for a missing attribute on a file that it does not have.
            "__getattr__": object.__getattribute__,
            "__module__": "builtins",
        }
        _made[name, bases] = type(name.replace("\0", ""), bases, members)
    return _made[name, bases]


def is_stand_in(kind: type) -> bool:
    """Whether `subclass` made it."""
    return kind in _made.values()
