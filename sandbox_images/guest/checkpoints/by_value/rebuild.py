"""The functions that a pickle of variables calls as it loads.

Saved files name them, so none may move or change its parameters.
"""

from __future__ import annotations

import marshal
import os
import sys
from _frozen_importlib_external import MAGIC_NUMBER
from _pickle import UnpicklingError
from importlib import import_module
from types import CellType, CodeType, FunctionType, MethodType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PYTHON = "{}.{}".format(*sys.version_info)
# For the load that is under way: the tools, and new names for the steps of another sandbox.
tools: dict[str, Any] = {}
filenames: dict[str, str] = {}


def tool(name: str) -> Any:
    variable, _, attribute = name.partition(".")
    found = getattr(tools.get(variable), attribute, None) if attribute else tools.get(name)
    if found is None:
        raise UnpicklingError(f"this sandbox has no tool named {name}")
    return found


def module(name: str, submodules: list[str]) -> Any:
    found = import_module(name)
    for submodule in submodules:
        if submodule not in sys.modules:
            try:  # noqa: SIM105 - contextlib would slow a fork
                import_module(submodule)
            except Exception:
                pass  # The package may have made it without a file.
    return found


def attribute(module_name: str, name: str) -> Any:
    return getattr(import_module(module_name), name)


def instance(kind: type, name: str) -> Any:
    """An object that its class's module holds."""
    found = attribute(kind.__module__, name)
    if type(found) is not kind:
        raise UnpicklingError(f"{kind.__module__}.{name} is no longer a {kind.__name__}")
    return found


def view(owner: Any, offset: int, shape: Any, dtype: Any, strides: Any, writeable: bool) -> Any:
    array = type(owner)(shape, dtype, owner.ravel("K").view("u1"), offset, strides)
    array.flags.writeable = writeable
    return array


def code(python: str, magic: bytes, data: bytes) -> CodeType:
    if magic != MAGIC_NUMBER:
        raise UnpicklingError(f"its code was compiled by Python {python}, and this is Python {PYTHON}")
    return _renamed(marshal.loads(data))


def _renamed(old: CodeType) -> CodeType:
    if old.co_filename not in filenames:
        return old
    constants = tuple(_renamed(each) if type(each) is CodeType else each for each in old.co_consts)
    return old.replace(co_filename=filenames[old.co_filename], co_consts=constants)


def function(body: CodeType, home: Any, cells: tuple[CellType, ...] | None) -> FunctionType:
    """`home` is its globals, or the name of their module."""
    return FunctionType(body, vars(import_module(home)) if type(home) is str else home, None, None, cells)


def method(body: Any, owner: object) -> MethodType:
    return MethodType(body, owner)


def cell() -> CellType:
    return CellType()


def set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def cached(wrapped: Any, maxsize: int | None, typed: bool) -> Any:
    return import_module("functools").lru_cache(maxsize, typed)(wrapped)


def without_hooks(hooks: list[tuple[type, str]], make: Any, *arguments: Any) -> Any:
    """Make a class. What the hooks did, such as adding it to a list, was saved and must not be done twice."""
    held = [(owner, name, vars(owner)[name]) for owner, name in hooks if name in vars(owner)]
    try:
        for owner, name, _ in held:
            type.__delattr__(owner, name)
        return make(*arguments)
    finally:
        for owner, name, hook in held:
            type.__setattr__(owner, name, hook)


def fill_enum(kind: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    fill, class_state, members = state
    fill(kind, class_state)
    for name, attributes in members.items():
        vars(kind[name]).update(attributes)


def exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    """Without its `__init__`, which may take other arguments than the exception keeps."""
    error = kind.__new__(kind)
    error.args = arguments
    return error


def stand_in(name: str, bases: list[type[Exception]]) -> type[Exception]:
    """The class of a tool's exception, where the sandbox lacks the host's."""
    from ...steps.tools.exceptions import subclass  # It would slow every fork.

    return subclass(name, bases)


def lock(reentrant: bool) -> Any:
    threads = import_module("_thread")
    return threads.RLock() if reentrant else threads.allocate_lock()


def closed_file(name: object, mode: str) -> Any:
    with open(os.devnull, mode.replace("x", "w"), encoding=None if "b" in mode else "utf-8") as file:
        binary: Any = getattr(file, "buffer", file)
        binary.raw.name = name
    return file


def match(pattern: Any, method: str, text: Any, start: int, end: int) -> Any:
    return getattr(pattern, method)(text, start, end)
