"""Saves all variables in one pickle, which keeps their aliases, and loads them into the live namespace."""

from __future__ import annotations

import builtins
import gc
import sys
from _operator import setitem
from _pickle import PickleError, Unpickler
from _weakref import ref
from importlib import import_module
from types import FunctionType, ModuleType

from executor_api.codec import describe

from ...errors import RequestError
from ...steps.rewrite import HOOKS
from ..room import Room
from . import rebuild
from .outlets import Counter, Metered
from .pickler import Call, VariablePickler, forget_classes
from .watchdog import Stuck, Watchdog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any, BinaryIO

    from executor_api.framing import Header

    from ...environment import Environment
    from ...steps.run import Steps

# Opcodes that make the loader's namespace the first object in the memo, where the pickler has it.
_PREFIX = b"NQ\x940"
_OF_THE_GUEST = ("__builtins__", "__name__", "__loader__", "__spec__", "__package__", HOOKS)
_OF_PYODIDE = ("_pyodide_core",)
_OF_JUPYTER = ("get_ipython", "In", "Out", "_ih", "_oh", "_dh")
# Loading an instance can run its class's code, which finds the variables that were loaded before it.
_FIRST = (ModuleType, FunctionType, type, str, bytes, int, float)
# The figures that pyplot has open go as one more variable. Loading one opens it again.
_FIGURES = "__sandgate_figures__"
_NO_MEMORY = "there is too little memory"
_REASON_CHARS = 200
# Pickling recurses in C, where the stack would end before a limit that the code has raised.
_RECURSION_LIMITS = {True: 4000, False: 1000}


class Variables:
    def __init__(self, environment: Environment, steps: Steps) -> None:
        self._steps = steps
        self._environment = environment
        self._namespace = steps.state.namespace
        self._watchdog = Watchdog(steps.sources.is_own, environment.threaded)
        self._spared = {
            *_OF_THE_GUEST,
            *_OF_PYODIDE,
            *(_OF_JUPYTER if hasattr(builtins, "get_ipython") else ()),
        }
        self._suspects: list[str] = []

    def save(self, file: Any) -> Header:
        """Write the pickle to `file`, which needs `write` and `clear`. The result is for `load`."""
        tools = self._steps.tools.by_name()
        values = {
            name: value
            for name, value in self._namespace.copy().items()
            if type(name) is str and name not in self._spared and tools.get(name, tools) is not value
        }
        if _pyplots_figures():
            values[_FIGURES] = [manager.canvas.figure for manager in _pyplots_figures().values()]
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(_RECURSION_LIMITS[self._environment.threaded])
        forget_classes()
        try:
            with self._watchdog:
                # What failed last time would most likely cost a whole pass again.
                left_out = self._try_each({name: values[name] for name in self._suspects if name in values})
                self._suspects = list(left_out)
                left_out.update(self._too_long(values))
                try:
                    return self._write(file, values, left_out)
                except BaseException as error:
                    if file.failed:
                        raise
                    self._explain(error)
                file.clear()
                found = self._try_each({name: values[name] for name in values if name not in left_out})
                self._suspects += found
                left_out.update(found)
                try:
                    return self._write(file, values, left_out)
                except (Exception, Stuck) as error:
                    if file.failed or isinstance(error, MemoryError):
                        raise
                    message = f"The variables cannot be saved together: {self._explain(error)}."
                    raise RequestError("state", f"{message} Stop threads that change them.") from None
        finally:
            sys.setrecursionlimit(limit)

    def _write(self, file: Any, values: dict[str, Any], left_out: dict[str, str]) -> Header:
        names = [name for name in values if name not in left_out]
        order = sorted(names, key=lambda name: not issubclass(type(values[name]), _FIRST))
        file.write(_PREFIX)
        pickler = self._pickler(file)
        pickler.dump(tuple(Call(setitem, self._namespace, name, values[name]) for name in order))
        return {
            "python": rebuild.PYTHON,
            "names": names,
            "order": order,
            "left_out": {name: why for name, why in left_out.items() if not name.startswith("__")},
            "steps": self._steps.sources.of(pickler.filenames),
        }

    def _too_long(self, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
        """The pickler copies a string, and nothing can stop it once it has begun."""
        room = Room(self._environment)
        for name, value in values.items():
            try:
                room.claim(sys.getsizeof(value) if type(value) is str else 0)
            except MemoryError as error:
                yield name, f"it cannot be saved: {self._explain(error)}"

    def _pickler(self, file: Any, with_memo: bool = True) -> VariablePickler:
        final_answer, room = self._steps.tools.final_answer, Room(self._environment)
        metered = Metered(file, room)
        outlet = metered if with_memo else file
        pickler = VariablePickler(outlet, self._namespace, final_answer, room, self._watchdog.expect_code)
        metered.user, pickler.fast = ref(pickler), not with_memo
        return pickler

    def _try_each(self, values: dict[str, Any]) -> dict[str, str]:
        left_out, pickler = {}, None
        for name, value in values.items():
            pickler = pickler or self._pickler(Counter())
            try:
                pickler.dump((value,))
            except BaseException as error:
                # Its memo now has objects that were begun and not ended.
                left_out[name], pickler = f"it cannot be saved: {self._explain(error)}", None
        return left_out

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, KeyboardInterrupt):
            raise error
        self._watchdog.resume()
        if isinstance(error, MemoryError):
            return _NO_MEMORY
        if isinstance(error, RecursionError):
            return "it is nested too deeply"
        text = describe(error, _REASON_CHARS).rstrip(".")
        return text if isinstance(error, (PickleError, Stuck)) else f"{type(error).__name__}: {text}"

    def take_more_than(self, size: int) -> bool:
        """Whether the pickle of the present variables would be longer than this."""
        counter = Counter(size)
        with self._watchdog:
            for value in list(self._namespace.values()):
                try:
                    if type(value) is str:  # The pickler would copy it.
                        counter.write(value)
                    else:
                        self._pickler(counter, with_memo=False).dump((value,))
                except MemoryError:
                    return True
                except BaseException as error:
                    self._explain(error)
        return False

    def load(self, file: Any, saved: Header, foreign: str, what_fits: bool) -> dict[str, str]:
        """Replace the variables, and give the names that were left out. The caller keeps the old ones.

        `foreign` names the sandbox that saved them, unless that is this one. With `what_fits`, running out of
        memory leaves out the remaining names.
        """
        sources = self._steps.sources
        rebuild.tools = self._steps.tools.by_name()
        rebuild.filenames = {
            name: sources.adopt(name, foreign, source) for name, source in saved["steps"].items() if foreign
        }
        collecting = gc.isenabled()
        gc.disable()  # It would walk the new objects again and again.
        try:
            with self._watchdog:
                if saved["steps"] or saved["modules"]:
                    self._watchdog.expect_code()
                failed = self._load(file, saved["order"])
        except MemoryError:
            if not what_fits:
                raise
            missing = (name for name in saved["order"] if name not in self._namespace)
            failed = dict.fromkeys(missing, f"it cannot be loaded: {_NO_MEMORY}")
        finally:
            if collecting:
                gc.enable()
        for name, why in failed.items():
            self._namespace.pop(name, None)
            if (python := saved.get("python", rebuild.PYTHON)) != rebuild.PYTHON and python not in why:
                failed[name] = f"{why}. It was saved by Python {python}, and this is Python {rebuild.PYTHON}"
        for figure in self._namespace.pop(_FIGURES, ()):
            from ...steps.rich_output.figures import settle

            settle(figure)  # It was shown by the step that drew it.
        for name in saved["names"]:
            if name in self._namespace:
                self._namespace[name] = self._namespace.pop(name)
        return {
            **saved["left_out"],
            **{name: why for name, why in failed.items() if not name.startswith("__")},
        }

    def _load(self, file: BinaryIO, order: list[str]) -> dict[str, str]:
        room = Room(self._environment)
        try:
            self._begin(file)
            _Loader(Metered(file, room), self._namespace).load()
            return {}
        except MemoryError:
            raise
        except BaseException as error:
            self._explain(error)
        self._begin(file)
        return dict(self._salvage(Metered(file, room), order))

    def _begin(self, file: BinaryIO) -> None:
        file.seek(0)
        forget_classes()
        self.clear()
        self._steps.tools.bind()

    def clear(self) -> None:
        for name in self._namespace.keys() - self._spared:
            del self._namespace[name]
        _pyplots_figures().clear()

    def hold(self) -> list[dict[Any, Any]]:
        """The present variables and open figures, for `put_back`."""
        return [self._namespace.copy(), _pyplots_figures().copy()]

    def put_back(self, held: list[dict[Any, Any]]) -> None:
        self.clear()
        if held:
            self._namespace.update(held[0])
            _pyplots_figures().update(held[1])

    def _salvage(self, file: Metered, order: list[str]) -> Iterator[tuple[str, str]]:
        from .salvage import Salvager

        def explain(error: BaseException) -> str:
            if isinstance(error, MemoryError):
                raise error
            return self._explain(error)

        salvager = Salvager(file, self._namespace, explain)
        for name, outcome in zip(order, salvager.load()):
            if reason := salvager.reason(outcome):
                yield name, f"it cannot be loaded: {reason}"


def _pyplots_figures() -> dict[int, Any]:
    registry = sys.modules.get("matplotlib._pylab_helpers")
    return registry.Gcf.figs if registry else {}


class _Loader(Unpickler):
    def __init__(self, file: Any, namespace: object) -> None:
        super().__init__(file)
        file.user = ref(self)
        self._namespace = namespace

    def persistent_load(self, _: object) -> object:
        return self._namespace

    def find_class(self, module: str, name: str) -> Any:
        # Left to itself, it would import as the guest does, which has its own `json`.
        import_module(module)
        return super().find_class(module, name)
