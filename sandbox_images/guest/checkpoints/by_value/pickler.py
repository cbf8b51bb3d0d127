"""Says how each kind of object is saved.

cloudpickle takes longer to import than a sandbox takes to start, so it is asked only for what needs it.
"""

from __future__ import annotations

import _io
import _thread
import builtins
import copyreg
import marshal
import re
import sys
from _frozen_importlib_external import MAGIC_NUMBER
from _pickle import Pickler, PicklingError
from functools import lru_cache
from importlib import import_module
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)

from ...steps.own_modules import own_modules
from ...steps.tool_functions import ToolFunction
from ...steps.tools.dotted_names import ToolModule
from . import rebuild

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..room import Room

# The server sends its own copy under this name, which leaves `cloudpickle` to the code.
CLOUDPICKLE = "sandgate_cloudpickle"
PROTOCOL = 5
_GUEST = __name__.partition(".")[0] + "."
# The modules of the types in cloudpickle's table.
_NEEDING_CLOUDPICKLE = ("builtins", "abc", "logging", "typing", "_weakrefset", "dataclasses")
_PLAIN = (BuiltinFunctionType, range, slice, complex)
_FILES = (_io.TextIOWrapper, _io.BufferedReader, _io.BufferedWriter, _io.BufferedRandom)
_LOCKS = (_thread.LockType, _thread.RLock)
_FUNCTION_PARTS = ("__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__")
_REDUCERS = ("__reduce__", "__reduce_ex__")
_CACHED = type(lru_cache(len))


def forget_classes() -> None:
    """cloudpickle would load a class by changing the live one, which keeps what was added to it since."""
    if CLOUDPICKLE in sys.modules:
        sys.modules[CLOUDPICKLE]._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
        sys.modules[CLOUDPICKLE]._DYNAMIC_CLASS_TRACKER_BY_CLASS.clear()


class Call:
    """Is loaded as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self.reduced = function, arguments


class VariablePickler(Pickler):
    def __init__(
        self,
        file: Any,
        namespace: dict[str, Any],
        final_answer: object,
        room: Room,
        on_own_class: Callable[[], None],
    ) -> None:
        super().__init__(file, PROTOCOL)
        # The loader puts the live namespace in this place, so it is never saved as a dict.
        self.memo = {id(namespace): (0, namespace)}
        self.filenames: set[str] = set()
        self._namespace = namespace
        self._final_answer = final_answer
        self._room = room
        self._on_own_class = on_own_class
        self._cloud: Any = None
        self._reducers: dict[type, Callable[[Any], Any] | None] = {
            **dict.fromkeys(_FILES, _file),
            **dict.fromkeys(_LOCKS, _lock),
            **dict.fromkeys(_PLAIN),
            Call: lambda call: call.reduced,
            FunctionType: self._function,
            MethodType: self._method,
            CodeType: self._code,
            CellType: _cell,
            re.Match: _match,
            _CACHED: _cached,
        }

    def reducer_override(self, value: Any) -> Any:
        try:
            reducer = self._reducers[type(value)]
        except KeyError:
            reducer = self._reducers[type(value)] = self._reducer_for(type(value))
        return NotImplemented if reducer is None else reducer(value)

    def _reducer_for(self, kind: Any) -> Callable[[Any], Any] | None:
        home = str(kind.__module__)
        is_own = home == "__main__" or home in own_modules.sources
        if is_own:
            self._on_own_class()
        if issubclass(kind, type):
            return self._class
        if issubclass(kind, (ToolFunction, ToolModule)):
            return lambda tool: (rebuild.tool, (tool.__name__,))
        if issubclass(kind, ModuleType):
            return self._module
        if issubclass(kind, BaseException):
            return _exception_reducer(kind)
        reducer: Callable[[Any], Any] | None = None
        if home.startswith(_GUEST) and not home.startswith(f"{_GUEST}steps.sandbox_tools"):
            reducer = _of_the_guest
        elif home in _NEEDING_CLOUDPICKLE:
            reducer = self._cloudpickler().dispatch_table.get(kind)
        elif home == "weakref" and kind.__name__ in ("WeakKeyDictionary", "WeakValueDictionary"):
            reducer = _weak_dictionary
        elif home == "numpy" and kind.__name__ == "ndarray":
            from .arrays import Arrays

            return Arrays(kind, list(self._namespace.values()), self._room).reduce
        elif not is_own and _cleans_up(kind):
            reducer = _refuse_owner
        if is_own or home == "builtins" or home not in sys.modules:
            return reducer
        # A library's own instance, such as os.environ or the generator behind `randint`, must not be copied.
        scope = vars(sys.modules[home]).copy()
        shared = {id(each): name for name, each in scope.items() if type(each) is kind}
        if not shared or hasattr(kind, "_member_map_"):
            return reducer

        def reduce(value: Any) -> Any:
            if id(value) in shared:
                return rebuild.instance, (kind, shared[id(value)])
            return reducer(value) if reducer else NotImplemented

        return reduce

    def _cloudpickler(self) -> Any:
        if self._cloud is None:
            self._cloud = import_module(CLOUDPICKLE).Pickler(_io.BytesIO(), PROTOCOL)
        return self._cloud

    def _module(self, module: ModuleType) -> Any:
        name = module.__name__
        if sys.modules.get(name) is not module:
            state = {key: value for key, value in vars(module).items() if key != "__builtins__"}
            return ModuleType, (name,), state, None, None, rebuild.set_attributes
        # `import xml.dom` makes only the variable `xml`.
        loaded = list(sys.modules) if "__path__" in vars(module) else []
        return rebuild.module, (
            name,
            [sub for sub in loaded if sub.startswith(name + ".") and "._" not in sub],
        )

    def _class(self, kind: Any) -> Any:
        if _has_address(kind):
            return NotImplemented
        if issubclass(kind, Exception) and _is_stand_in(kind):
            return rebuild.stand_in, (kind.__name__, list(kind.__bases__))
        if sys.version_info >= (3, 14):
            _annotations(kind)  # They are worked out on demand, and cloudpickle saves only the outcome.
        reduced = self._cloudpickler().reducer_override(kind)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        if hasattr(kind, "_member_map_"):
            return _enum(kind, make, arguments, state, fill)
        if any(type(base) is FunctionType for base in arguments[2]):
            return reduced  # NamedTuple and TypedDict take no more.
        # These two have their effect only while a class is made.
        arguments[3]["__qualname__"] = kind.__qualname__
        if "__slots__" in vars(kind):
            arguments[3]["__slots__"] = kind.__slots__
        if hooks := _own_hooks(kind):
            return rebuild.without_hooks, (hooks, make, *arguments), *reduced[2:]
        return reduced

    def _function(self, function: FunctionType) -> Any:
        if function is self._final_answer:
            return rebuild.tool, ("final_answer",)
        if _has_address(function):
            return NotImplemented
        home: Any = function.__globals__
        if home is not self._namespace:
            home = str(home.get("__name__"))
            if home.startswith(_GUEST):
                return _of_the_guest(function)
            if getattr(sys.modules.get(home), "__dict__", None) is not function.__globals__:
                return self._cloudpickler().reducer_override(function)
        state = {name: getattr(function, name) for name in _FUNCTION_PARTS}
        state.update(__dict__=vars(function), __annotations__=_annotations(function))
        arguments = function.__code__, home, function.__closure__
        return rebuild.function, arguments, state, None, None, rebuild.set_attributes

    def _method(self, method: MethodType) -> Any:
        owner = method.__self__
        if type(owner).__module__.startswith(_GUEST) and not isinstance(owner, ToolFunction):
            return _of_the_guest(method)
        return rebuild.method, (method.__func__, owner)

    def _code(self, code: CodeType) -> Any:
        self.filenames.add(code.co_filename)
        return rebuild.code, (rebuild.PYTHON, MAGIC_NUMBER, marshal.dumps(code))


def _has_address(value: Any) -> bool:
    """Whether an import gives this very function or class."""
    found = sys.modules.get(value.__module__) if value.__module__ != "__main__" else None
    for name in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is value


def _own_hooks(kind: type) -> list[tuple[type, str]]:
    """The methods of the code's own classes that ran when this one was made."""
    hooks = [(base, "__init_subclass__") for base in kind.__mro__[1:]]
    hooks += [(meta, name) for meta in type(kind).__mro__ for name in ("__new__", "__init__")]
    return [(owner, name) for owner, name in hooks if owner.__module__ == "__main__" and name in vars(owner)]


def _cleans_up(kind: Any) -> bool:
    """Whether its instances own something, such as a descriptor, and do not say how to be copied."""
    own = (
        getattr(kind, name, None) is not getattr(object, name, None) for name in (*_REDUCERS, "__getstate__")
    )
    finalises = (kind.__module__, kind.__name__) == ("weakref", "finalize")
    return finalises or (type(getattr(kind, "__del__", None)) is FunctionType and not any(own))


def _refuse_owner(value: object) -> Any:
    raise PicklingError(f"a {type(value).__name__} object owns something outside Python's memory")


def _annotations(value: Any) -> Any:
    try:
        return value.__annotations__
    except Exception:  # From Python 3.14 on, they can name what does not exist.
        return {}


def _of_the_guest(value: Any) -> Any:
    """What the guest has put in a module, such as `display` or `sys.stdout`. The rest cannot be copied."""
    for module in (builtins, sys):
        for name, each in vars(module).items():
            if each is value:
                return rebuild.attribute, (module.__name__, name)
    name = getattr(value, "__name__", "")
    for home, module in list(sys.modules.items()):
        if home != "__main__" and isinstance(module, ModuleType) and vars(module).get(name) is value:
            return rebuild.attribute, (home, name)
    raise PicklingError(f"a {type(value).__name__} belongs to this sandbox")


def _enum(kind: Any, make: Any, arguments: Any, state: Any, fill: Any) -> Any:
    """cloudpickle loses aliases, and the attributes that `__init__` gave to the members."""
    members = kind.__members__
    for name, member in members.items():
        arguments[3][name] = member._value_
        state[0].pop(name, None)
    own = {
        name: {key: value for key, value in vars(member).items() if not key.endswith("_")}
        for name, member in members.items()
    }
    return make, arguments, (fill, state, own), None, None, rebuild.fill_enum


def _cell(cell: CellType) -> Any:
    try:
        return rebuild.cell, (), {"cell_contents": cell.cell_contents}, None, None, rebuild.set_attributes
    except ValueError:
        return rebuild.cell, ()


def _cached(function: Any) -> Any:
    if _has_address(function):
        return NotImplemented
    state, options = dict(vars(function)), function.cache_parameters()
    del state["cache_parameters"]
    return rebuild.cached, (function.__wrapped__, options["maxsize"], options["typed"]), state


def _exception_reducer(kind: Any) -> Callable[[Any], Any] | None:
    if _is_stand_in(kind):
        return _tool_exception
    plain = all(getattr(kind, name) is getattr(BaseException, name) for name in _REDUCERS)
    if plain and type(kind.__init__) is FunctionType:
        return _exception
    return None if kind in copyreg.dispatch_table else _own_or_tool_exception


def _exception(error: BaseException) -> Any:
    return rebuild.exception, (type(error), error.args), vars(error)


def _is_stand_in(kind: type) -> bool:
    from ...steps.tools.exceptions import is_stand_in  # It would slow every first save.

    return is_stand_in(kind)


def _tool_exception(error: BaseException) -> Any:
    """It was made without a constructor, so nothing but its attributes can make it again."""
    members = (each for kind in type(error).__mro__ for each in vars(kind).items())
    slots = {name: getattr(error, name, None) for name, each in members if type(each) is MemberDescriptorType}
    filled = {name: value for name, value in slots.items() if value is not None}
    return *_exception(error)[:2], {**filled, **vars(error)}


def _own_or_tool_exception(error: BaseException) -> Any:
    try:
        return error.__reduce_ex__(PROTOCOL)
    except AttributeError:  # One that was too large to come from the host.
        return _tool_exception(error)


def _weak_dictionary(dictionary: Any) -> Any:
    return type(dictionary), (), None, None, iter(list(dictionary.items()))


def _lock(lock: Any) -> Any:
    reentrant = type(lock) is not _thread.LockType
    if (reentrant and lock._is_owned()) or not lock.acquire(False):
        raise PicklingError("a lock is held")
    lock.release()
    return rebuild.lock, (reentrant,)


def _file(file: Any) -> Any:
    for name in ("stdin", "stdout", "stderr"):
        if file is getattr(sys, name, None):
            return rebuild.attribute, ("sys", name)
    if file.closed:
        return rebuild.closed_file, (file.name, file.mode)
    # The workspace is saved next, and should have what the code has written.
    file.flush()
    raise PicklingError("a file is open")


def _match(match: Any) -> Any:
    for start in (match.pos, match.start()):
        for method in ("search", "fullmatch"):
            arguments = match.re, method, match.string, start, match.endpos
            if getattr(rebuild.match(*arguments), "regs", None) == match.regs:
                return rebuild.match, arguments
    return NotImplemented
