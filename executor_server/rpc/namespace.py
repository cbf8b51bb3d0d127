"""Sends tools, variables and environment variables to a session, and reads variables back."""

from __future__ import annotations

import contextlib
import json
import keyword
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

from executor_api.limits import (
    FINAL_ANSWER,
    MAX_CODE_BYTES,
    MAX_ENVIRONMENT_BYTES,
    MAX_PARAMETERS,
    MAX_SIGNATURE_BYTES,
    MAX_TEXT_CHARS,
    MAX_TOOLS,
)
from executor_api.v1 import namespace_pb2 as pb
from executor_api.v1.value_pb2 import Value

from ..errors import Reason, ServiceError
from ..guest import transfers
from ..guest.handle import Guest
from ..guest.link import ErrorReply
from ..sessions.limits.code_time import CodeTime
from ..sessions.session import Session

MAX_NAME_CHARS = 256
_MAX_SCHEMA_CHARS = 256 * 1024
# Loading a value or a tool's imports is not a step, but is the sandbox's work all the same.
_MIN_SECONDS = 120

Request = TypeVar("Request", pb.SendToolsRequest, pb.SendVariablesRequest)


async def send_tools(session: Session, generation: int, requests: AsyncIterator[pb.SendToolsRequest]) -> None:
    requests = session.lock.reading(requests)
    allowed = CodeTime(session.profile, session.record, _MIN_SECONDS)
    async with session.use(generation) as guest:
        on_host: dict[str, bool] = {}
        async for request in requests:
            if not _has_item(request, "tool"):
                continue
            tool = request.tool
            _check_tool(tool, on_host)
            await _add_tool(guest, tool, requests, allowed, first=not on_host)
            on_host[tool.name] = not tool.HasField("source")
        if both := {name.partition(".")[0] for name in on_host if "." in name} & {*on_host, FINAL_ANSWER}:
            message = f"{min(both)!r} is the name of both a tool and a module. Rename one."
            raise ServiceError(Reason.INVALID_ARGUMENT, message)
        await guest.ask("commit_tools", {"empty": not on_host})
        session.tools = frozenset(name for name, is_host in on_host.items() if is_host)


async def send_variables(
    session: Session, generation: int, requests: AsyncIterator[pb.SendVariablesRequest]
) -> None:
    requests = session.lock.reading(requests)
    allowed = CodeTime(session.profile, session.record, _MIN_SECONDS)
    async with session.use(generation) as guest:
        async for request in requests:
            if not _has_item(request, "variable"):
                continue
            name = _check_name(request.variable.name)
            upload = await _receive(guest, request.variable.value, requests)
            try:
                fields = {"name": name, "value": upload.description}
                await allowed.ask(guest, "set_variable", fields, upload.payload)
            except ErrorReply as error:
                message = f"The variable {name!r} could not be set. {error.message}"
                raise ServiceError(Reason.VALUE_REJECTED, message, name=name) from None


async def get_variable(
    session: Session,
    request: pb.GetVariableRequest,
    write: Callable[[pb.GetVariableResponse], Awaitable[None]],
) -> None:
    name = _check_name(request.name)
    fields = {"name": name, "options": transfers.options_for_guest(request.value_options)}
    write = session.lock.writing(write)
    allowed = CodeTime(session.profile, session.record, session.record.timeout_seconds + 10)
    async with session.use(request.generation) as guest:
        try:
            reply = await allowed.ask(guest, "get_variable", fields)
            value = reply.value("value")
            try:
                await write(
                    pb.GetVariableResponse(value=transfers.to_message(value), text=reply.text("text"))
                )
                async with contextlib.aclosing(transfers.download(guest, value)) as chunks:
                    async for chunk in chunks:
                        await write(pb.GetVariableResponse(chunk=chunk))
            finally:
                if value.slot is not None:
                    guest.link.post({"op": "release", "slot": value.slot})
        except ErrorReply as error:
            if error.code == "not_found":
                message = f"The sandbox has no variable {name!r}. Run code that sets it first."
                raise ServiceError(Reason.VARIABLE_NOT_FOUND, message, name=name) from None
            message = f"The variable {name!r} could not be read. {error.message}"
            raise ServiceError(Reason.VALUE_REJECTED, message, name=name) from None


async def set_environment(session: Session, request: pb.SetEnvironmentRequest) -> None:
    variables = dict(request.variables)
    if sum(len(f"{name}={value}\0".encode()) for name, value in variables.items()) > MAX_ENVIRONMENT_BYTES:
        message = "The environment variables are over the limit of 128 KiB. Pass large values as files."
        raise ServiceError(Reason.LIMIT_EXCEEDED, message)
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            # What follows an `=` may be a secret.
            raise ServiceError(
                Reason.INVALID_ARGUMENT,
                f"The environment variable {name.partition('=')[0][:100]!r} cannot be set. "
                "A name must not be empty or hold `=`, and neither it nor its value may hold NUL.",
            )
    async with session.use(request.generation) as guest:
        try:
            await guest.ask("set_environment", {}, json.dumps(variables).encode())
        except ErrorReply as error:
            if error.code != "protocol":
                raise
            message = "This sandbox is from an earlier release, which cannot set `env`. Start a new session."
            raise ServiceError(Reason.UNENFORCEABLE, message) from None


async def _add_tool(
    guest: Guest,
    tool: pb.Tool,
    requests: AsyncIterator[pb.SendToolsRequest],
    allowed: CodeTime,
    *,
    first: bool,
) -> None:
    fields: dict[str, Any] = {
        "first": first,
        "name": tool.name,
        "description": tool.description[:MAX_TEXT_CHARS],
        "parameters": _parameters(tool),
    }
    if tool.HasField("signature"):
        fields["signature"] = _signature(tool)
    if tool.mark_returned:
        fields["mark_returned"] = True
    payload = b""
    if tool.HasField("source"):
        if tool.source.HasField("state"):
            state = await _receive(guest, tool.source.state, requests)
            fields["state"], payload = state.description, state.payload
        fields["entry"], fields["code_slot"] = _check_name(tool.source.entry), next(guest.slots)
        await guest.stage(fields["code_slot"], tool.source.code.encode())
    try:
        await allowed.ask(guest, "add_tool", fields, payload)
    except ErrorReply as error:
        message = f"The tool {tool.name!r} did not load in the sandbox. {error.message}"
        raise ServiceError(Reason.TOOL_REJECTED, message, name=tool.name) from None


async def _receive(guest: Guest, value: Value, requests: AsyncIterator[Request]) -> transfers.Upload:
    upload = transfers.Upload(guest, value)
    try:
        while not upload.whole:
            request = await anext(requests, None)
            if request is None or not request.HasField("chunk"):
                raise ServiceError(
                    Reason.INVALID_ARGUMENT, "A value's chunks are shorter than its stated sizes."
                )
            await upload.add(request.chunk)
    except BaseException:
        upload.discard()
        raise
    return upload


def _has_item(request: pb.SendToolsRequest | pb.SendVariablesRequest, kind: str) -> bool:
    item = request.WhichOneof("item")
    if item == "chunk":
        raise ServiceError(Reason.INVALID_ARGUMENT, "A chunk came that no value announced.")
    return item == kind


def _check_name(name: str) -> str:
    if not 0 < len(name) <= MAX_NAME_CHARS:
        raise ServiceError(Reason.INVALID_ARGUMENT, f"A name must have 1 to {MAX_NAME_CHARS} characters.")
    return name


def _check_tool(tool: pb.Tool, earlier: dict[str, bool]) -> None:
    name = _check_name(tool.name)
    parts = [name.removesuffix(".*")] if name.endswith(".*") else name.split(".", 1)
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in parts):
        raise ServiceError(
            Reason.INVALID_ARGUMENT, f"Code cannot call a tool named {name!r}. Use an identifier."
        )
    if "." in name and tool.HasField("source"):
        raise ServiceError(
            Reason.INVALID_ARGUMENT, f"{name!r} runs in the sandbox, so it cannot be in a module."
        )
    if name in earlier:
        raise ServiceError(Reason.INVALID_ARGUMENT, f"Two tools are named {name!r}. Rename one.")
    if len(earlier) >= MAX_TOOLS:
        raise ServiceError(Reason.LIMIT_EXCEEDED, f"A session has a limit of {MAX_TOOLS:,} tools.")
    if len(tool.source.code.encode()) > MAX_CODE_BYTES:
        raise ServiceError(Reason.LIMIT_EXCEEDED, f"The source of {name!r} is over the limit of 1 MiB.")


def _signature(tool: pb.Tool) -> dict[str, Any]:
    signature = tool.signature
    if len(signature.parameters) > MAX_PARAMETERS or signature.ByteSize() > MAX_SIGNATURE_BYTES:
        message = f"The signature of {tool.name!r} is over {MAX_PARAMETERS} parameters or 16 KiB, the limit."
        raise ServiceError(Reason.LIMIT_EXCEEDED, message)
    parameters = [
        {
            "name": each.name,
            "kind": each.kind,
            "default": each.default_value,
            "annotation": each.annotation,
            "description": each.description,
        }
        for each in signature.parameters
    ]
    return {"parameters": parameters, "returns": signature.returns}


def _parameters(tool: pb.Tool) -> list[str]:
    schema = tool.parameters_schema
    if len(schema) > _MAX_SCHEMA_CHARS:
        raise ServiceError(
            Reason.LIMIT_EXCEEDED, f"The schema of {tool.name!r} is over the limit of 256 KiB."
        )
    try:
        names = list(json.loads(schema or "{}").get("properties", {}).keys())
    except (ValueError, AttributeError, RecursionError):
        message = (
            f'The schema of {tool.name!r} must be JSON such as {{"type": "object", "properties": {{}}}}.'
        )
        raise ServiceError(Reason.INVALID_ARGUMENT, message) from None
    if len(names) > MAX_PARAMETERS or sum(map(len, names)) > 16_384:
        raise ServiceError(
            Reason.LIMIT_EXCEEDED, f"{tool.name!r} is over the limit of {MAX_PARAMETERS} parameters."
        )
    return names
