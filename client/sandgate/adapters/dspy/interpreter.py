"""DSPy's CodeInterpreter, on a Sandbox."""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from typing import Any, Self

from dspy.primitives.code_interpreter import CodeExecutionError, CodeInterpreterError, FinalOutput
from dspy.primitives.facade import BOOTSTRAP
from dspy.utils.callback import with_callbacks

from executor_api.limits import FINAL_ANSWER

from ... import errors
from ...protocol.arguments import check_code
from ...results import StepResult
from ...sandbox.source.parsing import parse_or_empty
from ..recipe import Recipe, recovers
from ..values import as_json, plain, shows_value

# DSPy's tools are closures over its models and their keys, so none may be copied into a sandbox.
_REFUSED = ("sandbox_tools", "host_tools")
_SYNTAX_ERRORS = ("SyntaxError", "IndentationError", "TabError")
# DSPy sets its inputs anew for each step. The large ones are text, which the code cannot change in place,
# so that crosses once and is only given its name again.
_TEXTS = "_dspy_texts"
_PREPARE = f"globals().update({_TEXTS}, SUBMIT={FINAL_ANSWER})"


class SandgateInterpreter:
    """Takes Sandbox's options, and starts at its first use.

    The class itself is an `interpreter_factory`. `factory` makes one with options.
    """

    execution_instructions = (
        "Python runs in a sandbox. Variables and files last between executions. "
        "The standard library is available."
    )

    def __init__(
        self,
        backend: str | None = None,
        *,
        tools: Mapping[str, Callable[..., Any]] | None = None,
        output_fields: list[dict[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        self.sandbox = Recipe(backend, without=_REFUSED, **options).blocking()
        # DSPy changes both of these after it has made the interpreter.
        self.tools = dict(tools or {})
        self.output_fields = output_fields
        self._sent_tools: dict[str, Callable[..., Any]] | None = None
        self._has_dspy = False

    @classmethod
    def factory(cls, backend: str | None = None, **options: Any) -> Callable[[], Self]:
        """An `interpreter_factory` whose interpreters have these options."""
        tools = options.pop("tools", None)
        checked = Recipe(backend, without=_REFUSED, **options).options
        make = functools.partial(cls, tools=tools, **{k: v for k, v in checked.items() if k not in _REFUSED})
        vars(make)["execution_instructions"] = " ".join([cls.execution_instructions, *_describe(checked)])
        return make

    @with_callbacks  # type: ignore[type-var]
    def start(self) -> None:
        with self._failures():
            self.sandbox.start()
            self._check_not_lost()

    @with_callbacks  # type: ignore[type-var]
    def execute(self, code: str, variables: Mapping[str, Any] | None = None) -> Any:
        """A FinalOutput after SUBMIT. Otherwise the last expression's value, the printed text, or None."""
        variables = variables or {}
        if taken := sorted(variables.keys() & {"SUBMIT", FINAL_ANSWER, *self.tools}):
            raise CodeInterpreterError(f"{taken[0]!r} is a function in the sandbox. Rename the variable.")
        try:
            check_code(code)
        except errors.InvalidRequestError as error:
            raise CodeExecutionError(str(error)) from error
        texts = {name: value for name, value in variables.items() if isinstance(value, str)}
        others = {name: value for name, value in variables.items() if name not in texts}
        with self._failures():
            self._send_tools()
            self._install_dspy_for(code)
            self.sandbox.send_variables({_TEXTS: texts})
            notice = self._check_not_lost() + self._checked(self.sandbox.run(_PREPARE)).logs
            result = self._checked(self.sandbox.run(code, variables=others or None), notice)
        if result.is_final_answer:
            return FinalOutput(result.value)
        if result.value is None or not shows_value(code):
            return (notice + result.logs).rstrip("\n") or None
        return notice + result.report() if notice else as_json(result.value)

    @with_callbacks  # type: ignore[type-var]
    def shutdown(self) -> None:
        self.sandbox.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _send_tools(self) -> None:
        if self.tools != self._sent_tools:
            self.sandbox.send_tools({**self.tools, FINAL_ANSWER: self._submit})
            self._sent_tools = dict(self.tools)

    def _submit(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Give the outputs, and end the execution."""
        names = [field["name"] for field in self.output_fields or [{"name": "output"}]]
        values = dict(zip(names, args, strict=False)) | kwargs
        if (args and kwargs) or len(args) > len(names) or values.keys() != set(names):
            raise TypeError(f"Call SUBMIT({', '.join(names)}) with all of these, by position or all by name.")
        return {name: plain(values[name]) for name in names}

    def _install_dspy_for(self, code: str) -> None:
        """Sub-agents, Flex and DSPy's own types need it. Most runs do not, and should not wait for it."""
        if self._has_dspy or code == BOOTSTRAP or not _uses_dspy(code):
            return
        try:
            self.sandbox.install_packages([f"dspy=={version('dspy')}"])
        except (errors.PackageUnavailableError, errors.NotAllowedError, errors.UnenforceableError) as error:
            raise CodeExecutionError(
                f"This code did not run: the sandbox cannot have dspy. {error}"
            ) from error
        self._has_dspy = True

    def _check_not_lost(self) -> str:
        """DSPy asks that a lost session is not replaced. Return what `recover` has to tell the model."""
        if not (notice := self.sandbox.take_notice()):
            return ""
        if not recovers(self.sandbox.options):
            raise self._end("The sandbox was lost since the last execution.")
        return f"[{notice}]\n"

    def _checked(self, result: StepResult, notice: str = "") -> StepResult:
        if (error := result.error) is None:
            return result
        if error.sandbox_replaced and not error.rolled_back:
            raise self._end(error.summary or error.message)
        kind = SyntaxError if error.type in _SYNTAX_ERRORS else CodeExecutionError
        raise kind(notice + result.report())

    def _end(self, reason: str) -> CodeInterpreterError:
        self.sandbox.close()
        return CodeInterpreterError(
            f"{reason} This interpreter has ended. To go on after such a loss, pass recover=True."
        )

    @contextlib.contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except errors.SandgateError as error:
            raise CodeInterpreterError(str(error)) from error


def _uses_dspy(code: str) -> bool:
    def names(node: ast.AST) -> str:
        match node:
            case ast.Name(id=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                return name.partition(".")[0]
        return ""

    return "dspy" in map(names, ast.walk(parse_or_empty(code)))


def _describe(options: Mapping[str, Any]) -> Iterator[str]:
    """DSPy writes its prompt before there is a sandbox to ask."""
    if packages := options["packages"]:
        yield f"So are these packages: {', '.join(packages)}."
    if options["allow_install"]:
        yield "The line `!pip install NAME` adds a package."
    if files := options["files"]:
        yield f"The working directory holds: {', '.join(map(repr, files))}."
    if network := options["network"]:
        yield f"The code can reach {'the internet' if network is True else ', '.join(network)}."
