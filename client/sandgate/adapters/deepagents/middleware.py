"""Gives an agent the tool `python`, whose code can call the host's tools."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import functools
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NotRequired, Self

from langchain.agents.middleware.types import (
    AgentMiddleware,
    AgentState,
    ModelRequest,
    ModelResponse,
    PrivateStateAttr,
    ToolCallRequest,
)
from langchain.tools import ToolRuntime
from langchain_core.messages import SystemMessage, ToolMessage
from langchain_core.messages.content import ContentBlock, create_image_block, create_text_block
from langchain_core.tools import StructuredTool
from langgraph.channels import UntrackedValue
from langgraph.config import get_config
from langgraph.runtime import Runtime
from langgraph.types import Command

from ...client.stop import Stop
from ...code_mode import Catalog
from ...code_mode.policy import Approve
from ...errors import ConfigurationError, InvalidRequestError
from ...sandbox.blocking import Sandbox
from ...transport.loop_waiting import LoopWaiting
from ...transport.waiting import Blocking
from ..recipe import Recipe, converted_tools
from ..values import NEW_SANDBOX, pictures
from .backend import SandgateSandbox, stoppable
from .host_tools import Caller, GivenTool, caller, for_code, on_agents_loop

_ABOUT = "Run Python code in a sandbox. The result has what it printed, and the value of its last line."
# How long a paused or failed run's sandbox is sure to wait for the run to be resumed.
_RESUME_SECONDS = 3600


@dataclass
class _Run:
    sandbox: Sandbox
    notice: str = ""
    used: float = field(default_factory=time.monotonic)


class PythonState(AgentState[Any]):
    sandgate_run_id: NotRequired[Annotated[str, PrivateStateAttr]]
    # LangChain has no hook for a run that fails. Its state is dropped then, and the sandbox goes with it.
    sandgate_run: NotRequired[Annotated[object, UntrackedValue, PrivateStateAttr]]


class PythonMiddleware(AgentMiddleware[PythonState, Any]):
    state_schema = PythonState

    def __init__(
        self,
        backend: str | SandgateSandbox | None = None,
        *,
        tools: Iterable[GivenTool] | Mapping[str, GivenTool] = (),
        max_calls: int | None = 100,
        ask: Iterable[str] = (),
        approve: Approve | None = None,
        **options: Any,
    ) -> None:
        """
        Args:
            backend: A backend's name, for a sandbox in each run. Or the agent's SandgateSandbox, to share it.
            tools: What the code can call. They run in this process.
            max_calls: How many tool calls one piece of code may make.
            ask, approve: Patterns of tools' names, and the function that decides each call to those.
            options: Sandbox's.
        """
        if isinstance(backend, SandgateSandbox) and options:
            raise ConfigurationError(
                f"Give {', '.join(options)} to the SandgateSandbox, which exists already."
            )
        self._source = (
            _Run(backend.sandbox)
            if isinstance(backend, SandgateSandbox)
            else Recipe(backend, without=("sandbox_tools", "host_tools"), **options)
        )
        self._catalog = Catalog(
            converted_tools(tools, for_code),
            max_calls=max_calls,
            ask=ask,
            approve=approve and on_agents_loop(approve),
        )
        if self._catalog.unmatched:  # The catalog lets pass a pattern that starts with a star.
            raise ConfigurationError(
                f"`ask` has {self._catalog.unmatched[0]!r}, which matches none of `tools`."
            )
        self._runs = weakref.WeakValueDictionary[str, _Run]()
        self._resumable: dict[str, _Run] = {}

        def python(code: str, runtime: ToolRuntime[Any, Any]) -> ToolMessage:
            return self._step(code, runtime, None, None)

        async def apython(code: str, runtime: ToolRuntime[Any, Any]) -> ToolMessage:
            loop = LoopWaiting().for_workers()
            try:
                return await stoppable(functools.partial(self._step, code, runtime, loop))
            finally:
                loop.cancel()

        about = f"{_ABOUT} {self._catalog.instructions}" if self._catalog.names else _ABOUT
        self.tools = [StructuredTool.from_function(python, apython, description=about)]

    def close(self) -> None:
        """End the sandboxes of all runs, paused ones too. A SandgateSandbox is left to its owner."""
        for run_id in list(self._runs):
            self._end(run_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def before_agent(self, state: PythonState, runtime: Runtime[Any]) -> dict[str, Any]:
        for run_id, run in list(self._resumable.items()):
            if time.monotonic() - run.used > _RESUME_SECONDS:
                self._resumable.pop(run_id, None)  # If it is still running, its state holds it.
        run_id = uuid.uuid4().hex
        return {"sandgate_run_id": run_id, "sandgate_run": self._run(run_id, notice="")}

    def after_agent(self, state: PythonState, runtime: Runtime[Any]) -> None:
        self._end(state["sandgate_run_id"])

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        with self._ending_if_cancelled(request.state):
            return handler(self._instructed(request))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        with self._ending_if_cancelled(request.state):
            return await handler(await stoppable(lambda _: self._instructed(request)))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolMessage | Command[Any]]
    ) -> ToolMessage | Command[Any]:
        with self._ending_if_cancelled(request.state):
            return handler(request)

    async def awrap_tool_call(
        self,
        request: ToolCallRequest,
        handler: Callable[[ToolCallRequest], Awaitable[ToolMessage | Command[Any]]],
    ) -> ToolMessage | Command[Any]:
        with self._ending_if_cancelled(request.state):
            return await handler(request)

    def _run(self, run_id: str, notice: str = f"{NEW_SANDBOX}\n") -> _Run:
        """A run that was resumed too late, or in another process, gets a new sandbox."""
        if isinstance(self._source, _Run):
            return self._source
        run = self._runs.get(run_id) or self._runs.setdefault(run_id, _Run(self._source.blocking(), notice))
        run.used = time.monotonic()
        # A sandbox that replaces another is in no state, so it is held here too.
        if run.notice or get_config().get("configurable", {}).get("thread_id") is not None:
            self._resumable[run_id] = run
        return run

    def _end(self, run_id: str) -> None:
        if run := self._runs.pop(run_id, None):
            self._resumable.pop(run_id, None)
            run.sandbox.close()

    @contextlib.contextmanager
    def _ending_if_cancelled(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Not on other errors, which another middleware may yet retry."""
        try:
            yield
        except KeyboardInterrupt:
            self._end(state["sandgate_run_id"])
            raise
        except asyncio.CancelledError:
            asyncio.get_running_loop().run_in_executor(None, self._end, state["sandgate_run_id"])
            raise

    def _instructed(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        state: Mapping[str, Any] = request.state
        lasting = "" if isinstance(self._source, _Run) else ", until you give your answer"
        text = (
            f"\n\n## The tool `python`\n\nVariables last from call to call{lasting}. "
            f"{self._run(state['sandgate_run_id']).sandbox.instructions}"
        )
        earlier = request.system_message.content_blocks if request.system_message else []
        blocks: list[ContentBlock] = [*earlier, {"type": "text", "text": text}]
        return request.override(system_message=SystemMessage(content_blocks=blocks))

    def _step(
        self, code: str, runtime: ToolRuntime[Any, Any], loop: Blocking | None, stop: Stop | None
    ) -> ToolMessage:
        reply = functools.partial(ToolMessage, name="python", tool_call_id=runtime.tool_call_id)
        run = self._run(runtime.state["sandgate_run_id"])
        token = caller.set(Caller(runtime, loop))
        try:
            result = self._catalog.run(run.sandbox, code, stop=stop)
        except InvalidRequestError as error:
            return reply(str(error), status="error")
        finally:
            caller.reset(token)
        text, run.notice = run.notice + result.report(), ""
        images = [
            create_image_block(base64=base64.b64encode(each.data).decode(), mime_type=each.mime_type)
            for each in pictures(result)
        ]
        status = "error" if result.error else "success"
        if images:
            return reply(content_blocks=[create_text_block(text), *images], status=status)
        return reply(text, status=status)
