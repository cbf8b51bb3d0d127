"""Loads a tool that was sent as source.

`import smolagents` takes seconds where it works at all, so such a tool gets the two names it needs from here.
Saved variables can name `Tool` and `SandboxTool`, so those classes cannot move.
"""

from __future__ import annotations

import builtins
import sys
from operator import itemgetter
from types import CoroutineType

from executor_api.codec import describe

from ..errors import RequestError
from .namespace import import_mentioned
from .tool_functions import ToolFunction, signature_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from inspect import Signature
    from typing import Any

    from ..slots import WireValue

_ADD_PACKAGE = " Add the package to `packages=`, or to a CodeAgent's `additional_authorized_imports=`."


class Tool:
    """Calls like `smolagents.Tool`."""

    inputs: dict[str, Any] = {}  # noqa: RUF012 - a subclass replaces it
    is_initialized = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.is_initialized = False

    def setup(self) -> None:
        self.is_initialized = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Write this method in your subclass of `Tool`.")

    def __call__(self, /, *args: Any, sanitize_inputs_outputs: bool = False, **kwargs: Any) -> Any:
        if not self.is_initialized:
            self.setup()
        lone = args[0] if len(args) == 1 and not kwargs else None
        if isinstance(lone, dict) and all(key in self.inputs for key in lone):
            return self.forward(**lone)
        return self.forward(*args, **kwargs)


def tool(function: Callable[..., Any]) -> Tool:
    """Stands in for the `smolagents.tool` decorator."""
    code = getattr(function, "__wrapped__", function).__code__
    made = Tool()
    vars(made).update(
        forward=function,
        inputs={name: {} for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]},
        name=function.__name__,
        description=function.__doc__,
        __name__=function.__name__,
        __doc__=function.__doc__,
    )
    return made


_smolagents = type(sys)("smolagents")
vars(_smolagents).update(Tool=Tool, tool=tool, tools=_smolagents)


def _import(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    if name in ("smolagents", "smolagents.tools") and not level and set(names or ()) <= {"Tool", "tool"}:
        return _smolagents
    return builtins.__import__(name, scope, local, names, level)


def _from_real_smolagents(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(builtins.__import__("smolagents"), name)


vars(_smolagents)["__getattr__"] = _from_real_smolagents


class SandboxTool(ToolFunction):
    """Gives a loaded tool's value whether or not it is async. Its attributes are those of that tool."""

    __wrapped__: Any
    _threaded: bool

    def __init__(self, name: str, loaded: Any, threaded: bool) -> None:
        described = getattr(loaded, "description", None)
        vars(self).update(
            __wrapped__=loaded,
            __name__=name,
            __qualname__=name,
            __module__=f"sandgate_tool_{name}",
            __doc__=described if isinstance(described, str) else loaded.__doc__,
            _threaded=threaded,
        )

    def _function(self) -> Any:
        return self.__wrapped__.forward if isinstance(self.__wrapped__, Tool) else self.__wrapped__

    @property
    def __signature__(self) -> Signature:
        return signature_of(self._function())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        if type(result) is not CoroutineType:
            return result
        from .event_loop import complete

        return complete(result)

    async def aio(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the tool as a coroutine, which runs beside other tasks."""
        from asyncio import to_thread
        from inspect import iscoroutinefunction

        from .event_loop import has_other_tasks

        function = self._function()
        is_async = iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)
        if self._threaded and not is_async and has_other_tasks():
            result = await to_thread(self.__wrapped__, *args, **kwargs)
        else:
            result = self.__wrapped__(*args, **kwargs)
        return await result if type(result) is CoroutineType else result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process gets the tool itself.
        return itemgetter(0), ([self.__wrapped__],)


def load(name: str, source: str, entry: str, state: WireValue | None, threaded: bool) -> SandboxTool:
    module = sys.modules[f"sandgate_tool_{name}"] = type(sys)(f"sandgate_tool_{name}")
    scope = vars(module)
    scope.update(Tool=Tool, tool=tool, __builtins__={**vars(builtins), "__import__": _import})
    try:
        import_mentioned(source, scope)
        exec(compile(source, f"<tool {name}>", "exec", dont_inherit=True), scope)
        if entry not in scope:
            raise NameError(f"its source defines no {entry!r}")
        loaded = scope[entry]
        if isinstance(loaded, type) and state is None:
            loaded = loaded()
        elif isinstance(loaded, type) and state is not None:
            loaded = object.__new__(loaded)
            for attribute, value in state.decode().items():  # type: ignore[attr-defined]
                object.__setattr__(loaded, attribute, value)
        if not callable(loaded):
            raise TypeError(f"{entry!r} cannot be called")
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        remedy = _ADD_PACKAGE if isinstance(error, ModuleNotFoundError) else ""
        problem = f"{type(error).__name__}: {describe(error, 2000).rstrip('.')}"
        raise RequestError(
            "tool", f"The tool {name} cannot be loaded in the sandbox: {problem}.{remedy}"
        ) from None
    return SandboxTool(name, loaded, threaded)
