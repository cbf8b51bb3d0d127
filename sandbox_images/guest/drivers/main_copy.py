"""Copies the functions and classes of steps to a new interpreter, with the globals that they use.

`pickle` sends those by name, and a new interpreter has no file in which to find a step's names.
"""

from __future__ import annotations

import dis
import functools
import io
import marshal
import pickle
import sys
from abc import ABCMeta
from collections.abc import Iterator
from importlib import import_module
from types import CellType, CodeType, FunctionType, MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

from ..errors import refuse_in_child
from ..steps.rewrite import HOOKS

_GUEST = __name__.partition(".")[0]
_CACHED = type(functools.lru_cache(len))
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__dict__", "__doc__", "__module__", "__qualname__")
# A new class makes the first three for itself. The others only serve to compute annotations.
_NOT_COPIED = ("__dict__", "__weakref__", "_abc_impl", "__annotate_func__", "__annotations_cache__")


def dump() -> bytes:
    """Raises if any of it cannot be copied faithfully."""
    defined = {
        name: value
        for name, value in list(_main().items())
        if callable(value) and _is_from_main(value) and hasattr(value, "__qualname__")
    }
    file = io.BytesIO()
    _Copier(file, pickle.HIGHEST_PROTOCOL).dump(defined)
    return file.getvalue()


def load(data: bytes) -> None:
    _main().update(pickle.loads(data))


def _main() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _is_from_main(value: object) -> bool:
    return getattr(value, "__module__", None) == "__main__"


class _Copier(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, ModuleType):
            return import_module, (_importable(value.__name__),)
        if kind is FunctionType and (_is_from_main(value) or "<" in value.__qualname__):
            return _reduce_function(value)
        if isinstance(value, type) and _is_from_main(value):
            return _reduce_class(value)
        if kind is _CACHED and _is_from_main(value):
            return _cached, (value.__wrapped__, value.cache_parameters())
        if kind in (staticmethod, classmethod):
            return kind, (value.__func__,)
        if kind is property:
            return kind, (value.fget, value.fset, value.fdel, value.__doc__)
        if kind is MappingProxyType:
            return _read_only, (dict(value),)
        if kind.__module__ == "dataclasses":
            # That module tells its markers apart by identity.
            for name, marker in vars(sys.modules["dataclasses"]).items():
                if marker is value:
                    return getattr, (sys.modules["dataclasses"], name)
        if kind is FunctionType or isinstance(value, type):
            _importable(value.__module__)
        elif _is_from_main(value) and isinstance(value.__reduce_ex__(pickle.HIGHEST_PROTOCOL), str):
            raise pickle.PicklingError(f"{kind.__name__} objects are pickled by name")
        return NotImplemented


def _importable(name: str) -> str:
    if name != "__main__" and getattr(sys.modules.get(name), "__spec__", None) is None:
        raise pickle.PicklingError(f"the module {name} exists only in this process")
    return name


def _reduce_function(function: FunctionType) -> tuple[Any, ...]:
    """Make it empty and then fill it, since it may refer to itself."""
    scope = function.__globals__
    module = sys.modules.get(scope.get("__name__", ""))
    home = module if getattr(module, "__dict__", None) is scope else scope
    cells = function.__closure__ or ()
    state = (
        {name: getattr(function, name) for name in (*_FUNCTION_FIELDS, "__name__")},
        [cell.cell_contents for cell in cells],
        *(_needs(function.__code__) if scope is _main() else ({}, [])),
    )
    return _new_function, (marshal.dumps(function.__code__), home), state, None, None, _fill_function


def _needs(code: CodeType) -> tuple[dict[str, Any], list[ModuleType]]:
    """The globals that the code reads, and the submodules that it reaches through them."""
    steps = list(_instructions(code))
    read = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    if read & {"globals", "eval", "exec"}:
        raise pickle.PicklingError("the code may read any global")
    used = {name: _main()[name] for name in read & _main().keys()}
    for name, value in used.items():
        if name != HOOKS and callable(value) and str(getattr(value, "__module__", "")).startswith(_GUEST):
            used[name] = functools.partial(refuse_in_child, name)
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    modules = [value for value in used.values() if isinstance(value, ModuleType)]
    for module in modules:
        names = (f"{module.__name__}.{attribute}" for attribute in attributes)
        modules += [sys.modules[name] for name in names if sys.modules.get(name) not in (None, *modules)]
    return used, modules


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _new_function(marshalled: bytes, home: ModuleType | dict[str, Any]) -> FunctionType:
    code = marshal.loads(marshalled)
    scope = home if isinstance(home, dict) else vars(home)
    return FunctionType(code, scope, closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, state: tuple[Any, ...]) -> None:
    fields, contents, used, _ = state
    _fill(function, fields)
    for cell, content in zip(function.__closure__ or (), contents):
        cell.cell_contents = content
    function.__globals__.update(used)


def _reduce_class(kind: type) -> tuple[Any, ...]:
    hooked = any("__init_subclass__" in vars(base) for base in kind.__mro__[1:-1])
    if hooked or type(kind) not in (type, ABCMeta):
        raise pickle.PicklingError(f"making the class {kind.__name__} runs code that needs its body")
    members = {
        name: member
        for name, member in vars(kind).items()
        if name not in _NOT_COPIED and not isinstance(member, MemberDescriptorType)
    }
    body: dict[str, Any] = {
        name: members.pop(name) for name in ("__module__", "__slots__") if name in members
    }
    body["__qualname__"] = kind.__qualname__
    return type(kind), (kind.__name__, kind.__bases__, body), members, None, None, _fill


def _fill(target: object, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(target, name, value)


def _cached(function: FunctionType, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _read_only(mapping: dict[Any, Any]) -> object:
    return MappingProxyType(mapping)
