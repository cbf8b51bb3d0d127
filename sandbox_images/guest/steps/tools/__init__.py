"""The functions through which the code calls its tools, `final_answer` among them.

A saved variable that holds `tool.aio` names `HostTool`, so that class cannot move.
"""

from __future__ import annotations

from functools import partial
from sys import modules

from executor_api.codec import DecodeError, EncodeError, describe, encode, stand_in
from executor_api.limits import FINAL_ANSWER, INSTALL_TOOL

from ...errors import StepEnded, refuse_in_child
from ...slots import WireValue
from ..state import may_hold_charts
from ..tool_functions import ToolFunction, build_signature, docstring
from .results import ReturnedObjects, read_result

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from inspect import Signature
    from typing import Any, NoReturn

    from executor_api.framing import Header

    from ...link import Call, Link
    from ..state import Result, StepState

_NOTHING = object()


class HostTool(ToolFunction):
    """A tool that runs in the agent's process."""

    def __init__(self, tools: Tools, header: Header) -> None:
        self.name = self.__name__ = self.__qualname__ = header["name"]
        self.description = header.get("description", "")
        self.__doc__ = docstring(self.description, header.get("signature"))
        self._parameters: list[str] = header.get("parameters") or []
        self._declared = header.get("signature")
        self._marks_returned = bool(header.get("mark_returned"))
        self._tools = tools

    @property
    def __signature__(self) -> Signature:
        return build_signature(self._declared, self._parameters)

    def __repr__(self) -> str:
        if self._declared is None:
            return f"<tool {self.name}({', '.join(self._parameters)})>"
        return f"<tool {self.name}{self.__signature__}>"

    @staticmethod
    def behind(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """The same call with a host tool as its function, if `partial` or a context is all that hides one."""
        inner, given, named = function, args, kwargs
        while isinstance(inner, partial):
            given, named = (*inner.args, *given), {**inner.keywords, **named}
            inner = inner.func
            if given and getattr(inner, "__qualname__", "") == "Context.run":  # As `to_thread` has it.
                inner, given = given[0], given[1:]
        return (inner, given, named) if isinstance(inner, HostTool) else (function, args, kwargs)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"The tool {self.name} cannot be sent to another process. Call it from threads instead."
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.end(self.begin(args, kwargs, False, None), blocked=True)

    async def aio(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the tool as a coroutine, which runs beside other tasks."""
        from asyncio import get_running_loop

        from ..event_loop import has_other_tasks

        loop, link = get_running_loop(), self._tools.link
        if not (self._tools.threaded or hasattr(loop, "reads_replies")):
            return self(*args, **kwargs)
        settled = loop.create_future()

        def wake() -> None:
            try:  # noqa: SIM105 - contextlib would slow the start
                loop.call_soon_threadsafe(lambda: None if settled.done() else settled.set_result(None))
            except RuntimeError:
                pass  # The loop has closed.

        call = self.begin(args, kwargs, has_other_tasks(), wake)
        try:
            await settled
        finally:
            link.withdraw(call)
        return self.end(call)

    def begin(
        self, args: Any, kwargs: dict[str, Any], concurrent: bool, on_settled: Callable[[], object] | None
    ) -> Call:
        """Send a call. Unless there is an `on_settled`, also wait for its reply."""
        if self._marks_returned:
            args, kwargs = self._tools.returned.mark(args, kwargs)
        return self._tools.call_host(self.name, self.by_name(args, kwargs), concurrent, on_settled)

    def end(self, call: Call, blocked: bool = False) -> Any:
        """The result of a call that has settled."""
        if isinstance(call.outcome, StepEnded) and not blocked:
            # As a SystemExit, it would end the later step that looks at this task or future.
            raise RuntimeError(f"The step ended before {self.name}() answered. The tool may have run.")
        reply = _reply_to(call)
        if reply is None:
            return None
        try:
            value = read_result(self._tools.link, reply)
        except DecodeError as error:
            raise ValueError(
                f"The tool {self.name} did run, but its result cannot be used here. {error}"
            ) from None
        if self._marks_returned:
            self._tools.returned.note(value, call.number, len(reply.pieces[0]))
        return value

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._parameters, args))
        for name in named.keys() & kwargs.keys():
            raise TypeError(f"{self.name}() got multiple values for argument {name!r}")
        if len(args) > len(named):
            named["*"] = list(args[len(named) :])
        return {**named, **kwargs}


class _LookedUp(HostTool):
    """Calls its module's tool `*`, with its own name as the first argument."""

    def __init__(self, tools: Tools, fallback: HostTool, attribute: str) -> None:
        super().__init__(tools, {"name": fallback.name[:-1] + attribute})
        self._fallback, self._attribute = fallback, attribute

    def begin(
        self, args: Any, kwargs: dict[str, Any], concurrent: bool, on_settled: Callable[[], object] | None
    ) -> Call:
        return self._fallback.begin((self._attribute, *args), kwargs, concurrent, on_settled)


class Tools:
    # Takes requirements, if the caller lets the code have packages installed. A process has one guest.
    installer: Callable[..., object] | None = None

    def __init__(
        self, link: Link, state: StepState, threaded: bool, on_main_thread: Callable[[], bool]
    ) -> None:
        self.link = link
        self.threaded = threaded
        self.returned = ReturnedObjects()
        self._on_main_thread = on_main_thread
        self._state = state
        self._tools: dict[str, Callable[..., Any]] = {}
        self._added: dict[str, Callable[..., Any]] = {}
        # The tools, but with a module in place of those that are in one.
        self._variables: dict[str, Any] = {}
        # What an earlier step assigned to the name `final_answer`.
        self._assigned_answer: object = _NOTHING

        def final_answer(*args: Any, **kwargs: Any) -> NoReturn:
            """Give the answer to the task, and end the step."""
            if len(args) == 1 and args[0] is final_answer and self._assigned_answer is not _NOTHING:
                args = (self._assigned_answer,)
            self._require_step(FINAL_ANSWER)
            state.late_answers.refuse()
            state.give_answer(state.answer or self._answer(args, kwargs))

        async def answer_when_awaited(*args: Any, **kwargs: Any) -> NoReturn:
            final_answer(*args, **kwargs)

        vars(final_answer)["aio"] = answer_when_awaited
        self.final_answer = final_answer

    def exist(self) -> bool:
        return len(self._tools) > (FINAL_ANSWER in self._tools) + (INSTALL_TOOL in self._tools)

    def by_name(self) -> dict[str, Callable[..., Any]]:
        """What the code finds under each tool's name."""
        return {**self._variables, FINAL_ANSWER: self.final_answer}

    def host_names(self) -> list[str]:
        return [name for name, tool in self._tools.items() if isinstance(tool, HostTool)]

    def add(self, header: Header, payload: bytes) -> None:
        if header.get("first"):
            self._added = {}
        name, slots = header["name"], self.link.slots
        if header.get("entry"):
            from ..sandbox_tools import load

            source = slots.take(header["code_slot"]).decode()
            state = slots.receive(header["state"], payload) if header.get("state") else None
            self._added[name] = load(name, source, header["entry"], state, self.threaded)
        else:
            self._added[name] = HostTool(self, header)

    def commit(self, empty: bool) -> None:
        namespace = self._state.namespace
        for name, tool in self._variables.items():
            if namespace.get(name) is tool:
                del namespace[name]
        earlier, self._tools, self._added = self._tools, {} if empty else self._added, {}
        if any("." in name for name in (*earlier, *self._tools)):
            from .dotted_names import gather_modules

            self._variables = gather_modules(self._tools, self._variables, self._looked_up)
        else:
            self._variables = self._tools
        Tools.installer = self._tools.get(INSTALL_TOOL)
        self.bind()

    def _looked_up(self, module: str, attribute: str) -> HostTool | None:
        fallback = self._tools.get(f"{module}.*")
        return _LookedUp(self, fallback, attribute) if isinstance(fallback, HostTool) else None

    def bind(self) -> None:
        """Give each tool its name back, whatever an earlier step assigned to it."""
        namespace = self._state.namespace
        if namespace.get(FINAL_ANSWER, self.final_answer) is not self.final_answer:
            self._assigned_answer = namespace[FINAL_ANSWER]
        namespace.update(self._variables)
        namespace.pop(INSTALL_TOOL, None)
        namespace[FINAL_ANSWER] = self.final_answer

    def _require_step(self, name: str) -> None:
        if self.link.in_child_process():
            refuse_in_child(name)
        if not self.link.step:
            raise RuntimeError(f"{name}() can be called only while a step is running.")

    def call_host(
        self,
        name: str,
        arguments: dict[str, Any],
        concurrent: bool = False,
        on_settled: Callable[[], object] | None = None,
    ) -> Call:
        self._require_step(name)
        if not isinstance(self._tools.get(name), HostTool):
            raise NameError(f"The tool {name} is no longer available.")
        try:
            try:
                encoded = WireValue.encode(arguments, self._state.options)
            except EncodeError as error:
                if name != FINAL_ANSWER or error.code != "cycle":
                    raise
                arguments = {key: _without_cycle(value, key) for key, value in arguments.items()}
                encoded = WireValue.encode(arguments, self._state.options)
        except EncodeError as error:
            raise ValueError(f"{name}() was not called. {error}") from None
        if encoded.stand_ins and name != FINAL_ANSWER:
            raise TypeError(
                f"{name}() was not called: it runs outside the sandbox, and a value of type "
                f"{', '.join(encoded.stand_ins[:5])} cannot be sent there. "
                "Pass plain data, such as a dict, list, string or number."
            )
        fields: Header = {"name": name}
        if concurrent or not self._on_main_thread():
            fields["concurrent"] = True
        elif self.threaded and "threading" in modules and modules["threading"].active_count() > 1:
            fields["accompanied"] = True
        return self.link.call_tool(fields, encoded, on_settled)

    def _answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        if any(map(may_hold_charts, (*args, *kwargs.values()))):
            from ..rich_output.displays import as_answer

            args = tuple(as_answer(self.link, value) for value in args)
            kwargs = {name: as_answer(self.link, value) for name, value in kwargs.items()}
        tool = self._tools.get(FINAL_ANSWER, _only_argument)
        if isinstance(tool, HostTool):
            reply = _reply_to(self.call_host(FINAL_ANSWER, tool.by_name(args, kwargs)))
            if reply is None:
                return self._state.result_of(None)
            if self._state.options.get("plain") and not reply.description.get("plain"):
                return self._state.result_of(reply.decode())
            # The reply goes back as it came, so it need not be something that this sandbox can hold.
            try:
                return reply, describe(reply.decode())
            except DecodeError:
                return reply, "<a value that the sandbox cannot read>"
        value = tool(*args, **kwargs)
        try:
            return self._state.result_of(value)
        except EncodeError as error:
            if error.code == "cycle":
                return self._state.result_of(stand_in(value))
            raise ValueError(f"The final answer was not given. {error}") from None


def _reply_to(call: Call) -> WireValue | None:
    reply, _, value = call.take()
    if "error" in reply:
        raise RuntimeError(reply["error"]["message"])
    if "raise" in reply:
        from .exceptions import rebuild

        raise rebuild(reply["raise"], value)
    return value


def _only_argument(answer: object) -> object:
    return answer


_only_argument.__qualname__ = _only_argument.__name__ = FINAL_ANSWER


def _without_cycle(value: Any, key: str = "") -> object:
    if key == "*":
        return [_without_cycle(item) for item in value]
    try:
        encode(value, fallback="stand_in", drain_iterators=False)
    except EncodeError as error:
        if error.code == "cycle":
            return stand_in(value)
    return value
