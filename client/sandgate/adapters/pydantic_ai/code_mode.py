"""The capability that puts an agent's tools behind one tool, `run_code`."""

from __future__ import annotations

import functools
import json
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NotRequired, cast

import anyio
from pydantic import Field, TypeAdapter
from pydantic_ai import BinaryContent, ModelRetry, RunContext, ToolDefinition, ToolReturn, ToolReturnPart
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import UserError
from pydantic_ai.tools import AgentDepsT, ToolSelector, matches_tool_selector
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset
from pydantic_core import SchemaValidator
from typing_extensions import TypedDict

from ... import errors
from ...code_mode import Catalog, Tool
from ...protocol.arguments import check_code
from ...results import StepResult
from ...sandbox.asynchronous import AsyncSandbox
from ..recipe import Recipe
from ..values import NEW_SANDBOX, as_json, pictures, shows_value
from .nested_calls import NestedCalls

RUN_CODE = "run_code"
_PURPOSE = (
    "Run Python. You get what the code prints, and the value of its last line if that is an expression. "
    "Set `restart` to start again with no variables or files."
)


class _Arguments(TypedDict):
    code: Annotated[str, Field(description="The Python code to run.")]
    restart: NotRequired[bool]


_ARGUMENTS = TypeAdapter(_Arguments)


@dataclass(init=False)
class CodeMode(AbstractCapability[AgentDepsT]):
    """The model calls the agent's tools from Python, in a sandbox that lasts for one run."""

    recipe: Recipe = field(repr=False)
    tools: ToolSelector[AgentDepsT]
    max_retries: int
    max_tool_calls: int | None
    lazy: bool

    def __init__(
        self,
        backend: str | None = None,
        *,
        tools: ToolSelector[AgentDepsT] = "all",
        max_retries: int = 3,
        max_tool_calls: int | None = 100,
        **options: Any,
    ) -> None:
        """
        Args:
            tools: Which tools become functions. "all" leaves out those that always need approval.
            max_retries: How often in a row the code may fail.
            max_tool_calls: How many calls one piece of code may make.
            options: Those of Sandbox.
        """
        # The agent's tools need its RunContext, which cannot go into a sandbox.
        self.recipe = Recipe(backend, without=("sandbox_tools", "host_tools"), **options)
        self.tools, self.max_retries, self.max_tool_calls = tools, max_retries, max_tool_calls
        self.lazy = options.get("lazy", False)
        Catalog([], max_calls=max_tool_calls)  # Checks the number.

    def get_ordering(self) -> CapabilityOrdering:
        """A wrapper outside this one would see only `run_code`, and could not guard the tools behind it."""
        return CapabilityOrdering(position="outermost")

    @property
    def _moves_tools_behind_its_own(self) -> bool:
        """Otherwise a tool that the history has called directly would count as withdrawn."""
        return True

    def get_wrapper_toolset(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
        return _CodeToolset(toolset, self, _Run(self.recipe.asynchronous()))


@dataclass
class _Run:
    """Shared by the copies that Pydantic AI makes of a toolset in one run."""

    box: AsyncSandbox
    instructions: str = ""
    was_used: bool = False
    # Kept while the tools stay the same, since the sandbox is sent each new catalog.
    catalog: Catalog | None = None
    listed: list[ToolDefinition] = field(default_factory=list)
    calls: NestedCalls | None = None

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        assert self.calls is not None
        return await self.calls.call(name, arguments)


@dataclass(kw_only=True)
class _RunCodeTool(ToolsetTool[AgentDepsT]):
    catalog: Catalog
    behind: dict[str, ToolsetTool[AgentDepsT]]


@dataclass
class _CodeToolset(WrapperToolset[AgentDepsT]):
    mode: CodeMode[AgentDepsT]
    run: _Run

    async def __aexit__(self, *args: Any) -> bool | None:
        try:
            with anyio.CancelScope(shield=True):
                await self.run.box.discard()
        finally:
            suppress = await super().__aexit__(*args)
        return suppress

    async def get_tools(self, ctx: RunContext[AgentDepsT]) -> dict[str, ToolsetTool[AgentDepsT]]:
        tools, run = await self.wrapped.get_tools(ctx), self.run
        if RUN_CODE in tools:
            raise UserError(f"CodeMode needs the name {RUN_CODE!r}, which another tool has. Rename that one.")
        behind = {name: tool for name, tool in tools.items() if await self._takes(ctx, tool.tool_def)}
        listed = [tool.tool_def for tool in behind.values()]
        if run.catalog is None or listed != run.listed:
            functions = [
                Tool(
                    each.name,
                    functools.partial(run.call, each.name),
                    each.description,
                    each.parameters_json_schema,
                    each.return_schema,
                )
                for each in listed
            ]
            run.catalog, run.listed = Catalog(functions, max_calls=self.mode.max_tool_calls), listed
        # Read once, since a prompt that changes is not cached.
        if not (run.instructions or self.mode.lazy):
            await run.box.start()
            run.instructions = run.box.instructions
        described = _PURPOSE, run.instructions, run.catalog.instructions if listed else ""
        definition = ToolDefinition(
            name=RUN_CODE,
            description="\n\n".join(filter(None, described)),
            parameters_json_schema=_ARGUMENTS.json_schema(),
            metadata={"code_arg_name": "code", "code_arg_language": "python"},
            sequential=True,
        )
        run_code = _RunCodeTool(
            toolset=self,
            tool_def=definition,
            max_retries=self.mode.max_retries,
            args_validator=cast(SchemaValidator, _ARGUMENTS.validator),
            catalog=run.catalog,
            behind=behind,
        )
        return {name: tool for name, tool in tools.items() if name not in behind} | {RUN_CODE: run_code}

    async def _takes(self, ctx: RunContext[AgentDepsT], tool: ToolDefinition) -> bool:
        """The framework must offer some tools itself, to reveal, replace or gate them, or to pause."""
        if tool.defer_loading or tool.tool_kind or tool.unless_native or tool.with_native:
            return False
        if tool.description_authority != "operator" or "code_arg_name" in (tool.metadata or {}):
            return False
        kinds = ("function",) if self.mode.tools == "all" else ("function", "unapproved")
        return tool.kind in kinds and await matches_tool_selector(self.mode.tools, ctx, tool)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[AgentDepsT], tool: ToolsetTool[AgentDepsT]
    ) -> Any:
        if not isinstance(tool, _RunCodeTool):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        run = self.run
        try:
            code = check_code(tool_args["code"])
        except errors.InvalidRequestError as error:
            raise ModelRetry(str(error)) from error
        if tool_args.get("restart"):
            await run.box.reset()
        gone = not run.was_used and _ran_code_before(ctx)
        calls = run.calls = NestedCalls(self.wrapped, tool.behind, ctx)
        run.was_used = True
        result = await tool.catalog.arun(run.box, code, stop=calls.stop)
        if calls.fatal is not None:
            raise calls.fatal
        if gone:
            result = replace(result, logs=f"{NEW_SANDBOX}\n{result.logs}")
        if result.error is not None:
            raise ModelRetry(result.report() + calls.summary())
        shown = [BinaryContent(d.data, media_type=d.mime_type) for d in pictures(result)]
        value = _returned(result, code, run.box.options["max_output_chars"])
        return ToolReturn(
            [value, *shown] if shown else value,
            content=calls.content or None,
            metadata={"code_mode": True, "tool_calls": calls.made, "tool_returns": calls.returned},
        )


def _ran_code_before(ctx: RunContext[Any]) -> bool:
    parts = (part for message in ctx.messages for part in message.parts)
    return any(isinstance(part, ToolReturnPart) and part.tool_name == RUN_CODE for part in parts)


def _returned(result: StepResult, code: str, max_chars: int) -> Any:
    """In the shapes that Pydantic AI's own code modes return."""
    printed = {"output": result.logs} if result.logs else {}
    if result.value is None or not (result.is_final_answer or shows_value(code)):
        return printed
    value = as_json(result.value)
    if len(text := json.dumps(value, ensure_ascii=False)) > max_chars:
        value = f"{text[:max_chars]}\n[Cut: the value has {len(text):,} characters.]"
    return {**printed, "result": value} if printed else value
