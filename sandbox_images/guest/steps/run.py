"""Runs one step and makes its reply."""

from __future__ import annotations

import builtins
import os
import sys
from functools import partial
from sys import exc_info, getrecursionlimit, setrecursionlimit
from types import CoroutineType

from executor_api.codec import EncodeError, stand_in

from ..environment import INSTALL_HINT
from ..errors import FinalAnswer
from ..imports import after_import
from . import namespace, stdin
from .own_modules import own_modules
from .rewrite import HOOKS, SCRATCH, VALUE, compile_step, execute, parse
from .rich_output.ipython_finder import IPythonFinder
from .state import StepState, may_hold_charts
from .tool_functions import ToolFunction
from .tools import Tools
from .tracebacks import Sources, describe_failure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from executor_api.framing import Frame, Header

    from ..driver import Driver
    from ..environment import Environment
    from ..interrupts import Interrupts, Job
    from ..link import Link
    from ..output import Output
    from .state import Result

# Callers seldom use a step's last value, so a large one must not cost time.
# `get_variable` has the full limits.
LAST_VALUE_BYTES = 4 << 20
LAST_VALUE_NODES = 100_000
# Freed when memory runs out, so that the guest can still report that and compile the `del` that follows.
_RESERVE_BYTES = 6 << 20
_MIN_RECURSION_LIMIT = 1000
_SHOWING_MODULES = (
    "matplotlib.figure",
    "matplotlib.pyplot",
    "PIL.Image",
    "plotly.io._renderers",
    "altair",
    "bokeh.io.showing",
    "IPython.display",
)


class Steps:
    def __init__(
        self, driver: Driver, link: Link, output: Output, interrupts: Interrupts, environment: Environment
    ) -> None:
        self.state = StepState(driver, link, interrupts)
        self.tools = Tools(link, self.state, driver.threaded, interrupts.on_main_thread)
        self.sources = Sources(environment.workspace)
        # Each rewrites a step's source before it is compiled, and should keep its lines in place.
        self.transformers: list[Callable[[str], str]] = []
        # Each is called when a step's code has ended, and may still print and display.
        self.finishers: list[Callable[[], None]] = []
        self._driver = driver
        self._link = link
        self._output = output
        self._interrupts = interrupts
        self._environment = environment
        self._hooks = Hooks(self.state, self.tools, environment)
        self._reserve: bytes | None = None
        ipython = IPythonFinder()
        sys.meta_path.append(ipython)
        self.finishers.append(ipython.withdraw)
        own_modules.watch()
        self.transformers.append(own_modules.before_step)
        self.finishers.append(own_modules.after_step)
        vars(builtins).update({HOOKS: self._hooks, "display": self._display})
        for name in _SHOWING_MODULES:
            after_import(name, self._patch_for_displays)

    def _display(self, *objects: object, **options: object) -> None:
        """Show images and figures to the user, and print anything else."""
        from .rich_output.displays import display

        display(self._link, objects)

    def _patch_for_displays(self, module: Any) -> None:
        from .rich_output.displays import patch

        patch(self._link, module)

    def _hint(self, error: BaseException) -> str:
        from .hints import hint

        return hint(error, self._environment, self.state.namespace)

    def free_reserve(self) -> None:
        self._reserve = None

    def run(self, job: Job) -> Frame:
        number = job.header["step"]
        self.state.begin(job.header.get("options") or {})
        self._environment.install_hint = job.header.get("install_hint") or INSTALL_HINT
        self._driver.begin_step(job)
        self._output.begin(number, job.header.get("terms", {}).get("log_chars", 0))
        self._link.step = number
        try:
            outcome = self._attempt(job)
        finally:
            self._link.release_stray_lock()
            self._link.end_step()
            self._driver.end_step(job)
            self._interrupts.listen()
            self._output.end()
            self._output.attach()
        if isinstance(outcome, dict):
            return {"failure": outcome}, b""
        return {"value": outcome[0], "text": outcome[1], "final": outcome is self.state.answer}, b""

    def _attempt(self, job: Job) -> Result | Header:
        state = self.state
        try:
            return self._interrupts.allow(self._evaluate, job)
        except BaseException as error:
            self.free_reserve()
            self._interrupts.pending = self._interrupts.ending = None
            self._tidy(error)
            if state.answer and (_is_answer(error) or job.interrupted):
                return state.answer
            failure = describe_failure(error, job, self.sources, self._interrupts, self._hint)
            if not state.answer:
                return failure
            self._output.streams[1].write(f"After the final answer:\n{failure['message']}\n")
            return state.answer
        finally:
            for name in SCRATCH:
                self.state.namespace.pop(name, None)

    def _evaluate(self, job: Job) -> Result:
        source = job.payload.decode("utf-8", "replace")
        filename = self.sources.add(job.header["step"], source)
        for transform in self.transformers:
            source = transform(source)
        code = compile_step(source, filename, parse_step)
        scope = self.state.namespace
        scope.update(dict.fromkeys(SCRATCH), __name__="__main__", __builtins__=builtins)
        scope[HOOKS] = self._hooks
        self.tools.bind()
        stdin.begin_step()
        namespace.import_mentioned(source, scope)
        try:
            self._reserve = self._reserve or bytes(_RESERVE_BYTES)
        except MemoryError:
            self._reserve = None
        try:
            execute(code, scope)
            self._tidy(None)
            self._link.await_unblocked_calls()
        except MemoryError:
            self.free_reserve()
            raise
        finally:
            self._finish()
            self._show_leftovers(job, scope.get(VALUE), source)
        return self.state.answer or self._last_value(scope.get(VALUE))

    def _finish(self) -> None:
        for finish in self.finishers:
            finish()
        for stream in (getattr(sys, "stdout", None), getattr(sys, "stderr", None)):
            if stream not in self._output.streams:
                try:  # noqa: SIM105 - contextlib would slow the start
                    stream.flush()  # type: ignore[union-attr]
                except Exception:
                    pass

    def _show_leftovers(self, job: Job, value: object, source: str) -> None:
        # Code that was stopped, or ran out of memory, must end at once.
        if may_hold_charts(value) and not job.interrupted and not isinstance(exc_info()[1], MemoryError):
            from .rich_output.displays import show_leftovers

            show_leftovers(self._link, value, source)

    def _tidy(self, error: BaseException | None) -> None:
        if self._link.in_child_process():
            # The code forked, and this copy of it has reached its end.
            self._output.flush_or_batch()
            code = error.code if isinstance(error, SystemExit) else error
            os._exit(code if isinstance(code, int) else int(code is not None))
        namespace.repair_builtins()
        if error is not None:
            namespace.forget_running_loop()
        if getrecursionlimit() < _MIN_RECURSION_LIMIT:
            setrecursionlimit(_MIN_RECURSION_LIMIT)

    def _last_value(self, value: object) -> Result:
        if may_hold_charts(value):
            from .rich_output.displays import as_last_value

            value = as_last_value(value)
        try:
            return self.state.result_of(
                value, max_bytes=LAST_VALUE_BYTES, max_nodes=LAST_VALUE_NODES, drain_iterators=False
            )
        except EncodeError:
            return self.state.result_of(stand_in(value))


class Hooks:
    """The object behind the calls that `rewrite` and `notebook` add to a step."""

    def __init__(self, state: StepState, tools: Tools, environment: Environment) -> None:
        self.resumed = state.stop_if_answered
        self.final_answer = tools.final_answer
        self._tools = tools
        self._environment = environment

    def aio(self, function: Any) -> Any:
        """The form of `function` whose result can be awaited."""
        if isinstance(function, partial) and isinstance(function.func, ToolFunction):
            return partial(function.func.aio, *function.args, **function.keywords)
        return function.aio if isinstance(function, ToolFunction) else function

    def ready(self, value: Any) -> Any:
        # Most awaits pass through here, and an import costs many times as much as one.
        if type(value) is CoroutineType or not self._tools.exist():
            return value
        from .event_loop import ready

        return ready(value)

    def all_ready(self, values: Any) -> Any:
        return (
            list(map(self.ready, values))
            if self._tools.exist() and not hasattr(values, "__await__")
            else values
        )

    def all_tasks(self, values: Any) -> Any:
        """For `asyncio.wait`, which refuses coroutines."""
        import asyncio

        if self._tools.exist() and asyncio._get_running_loop() and not hasattr(values, "__await__"):
            return list(map(asyncio.ensure_future, self.all_ready(values)))
        return values

    def caught(self) -> None:
        """Called first in an `except` block, so that the block cannot swallow a final answer."""
        error = exc_info()[1]
        if error is not None and _is_answer(error):
            raise FinalAnswer

    def command(self, line: str, capture: bool) -> object:
        from .notebook.lines import run

        return run(line, capture, self._environment, sys._getframe(1))

    def __reduce__(self) -> tuple[Any, ...]:
        # joblib pickles a function with its globals, for a process that has no guest.
        from typing import cast

        unchanged = dict.fromkeys(("aio", "ready", "all_ready", "all_tasks"), partial(cast, None))
        return type(sys.implementation), (), {"caught": int, "resumed": int, **unchanged}


def parse_step(source: str, filename: str) -> Any:
    """Parse Python that may have notebook lines, such as `!ls`, in it."""
    try:
        return parse(source, filename)
    except SyntaxError:
        if "!" not in source and "%" not in source:
            raise
    from .notebook.lines import parse_with_commands

    return parse_with_commands(source, filename)


def _is_answer(error: BaseException) -> bool:
    if isinstance(error, Exception):
        return False
    return isinstance(error, FinalAnswer) or any(map(_is_answer, getattr(error, "exceptions", ())))
