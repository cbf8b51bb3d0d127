"""Ready-made tools that run commands, and read, write and edit files, in an executor's sandbox."""

# smolagents' Tool has no annotations, and takes its inputs from a class attribute.
# mypy: allow-untyped-calls
# ruff: noqa: RUF012

from __future__ import annotations

import io
from contextvars import ContextVar
from typing import Any

from smolagents import Tool

from executor_api.limits import MIB

from ...client.stop import calling_step
from ...control_codes import escape_control_codes
from ...errors import InvalidRequestError, LimitExceededError
from ...sandbox.blocking import Sandbox
from ...sandbox.files.outputs import not_copied
from ...sandbox.transcript import ABOUT_COMMANDS, Transcript
from .executor import SandboxExecutor
from .team.sharing import in_turn

_for_model = ContextVar("sandgate_for_model", default=False)

_MAX_FILE_BYTES = 32 * MIB
_PATH: dict[str, str | type | bool] = {
    "type": "string",
    "description": "A path in the sandbox, relative to its working directory.",
}


def workspace_tools(executor: SandboxExecutor | Sandbox) -> list[Tool]:
    """The tools `run_command`, `read_file`, `write_file` and `edit_file`, for any smolagents agent.

    A sandbox that has no processes gets no `run_command`.
    """
    box = executor if isinstance(executor, Sandbox) else getattr(executor, "sandbox", None)
    if not isinstance(box, Sandbox):
        raise InvalidRequestError(
            f"workspace_tools takes a SandboxExecutor or a Sandbox, not a {type(executor).__name__}."
        )
    kinds = [RunCommand] if box.info.capabilities.processes else []
    return [kind(box) for kind in (*kinds, ReadFile, WriteFile, EditFile)]


class _SandboxTool(Tool):
    output_type = "string"
    runs_on_host = True

    def __init__(self, box: Sandbox) -> None:
        super().__init__()
        self._box = box

    def __call__(self, *args: Any, sanitize_inputs_outputs: bool = False, **kwargs: Any) -> Any:
        """smolagents passes the flag when a model made the call, and then prints the result as it is."""
        token = _for_model.set(sanitize_inputs_outputs)
        try:
            text = super().__call__(*args, sanitize_inputs_outputs=sanitize_inputs_outputs, **kwargs)
        finally:
            _for_model.reset(token)
        if not sanitize_inputs_outputs:
            return text
        notice = self._box._calls.contents.take_notice()
        return escape_control_codes(f"[{notice}]\n{text}" if notice else text)

    async def _read(self, path: str) -> str:
        sink = io.BytesIO()
        try:
            await self._box._calls.read_file_into(path, sink, max_bytes=_MAX_FILE_BYTES)
            return sink.getvalue().decode()
        except LimitExceededError as error:
            raise LimitExceededError(f"{error} Use code or a command on it.") from None
        except UnicodeDecodeError:
            raise InvalidRequestError(f"{path!r} is not UTF-8 text. Use code or a command on it.") from None

    async def _write(self, path: str, text: str, done: str) -> str:
        problems = await self._box._calls.write_output(path, text, in_place=True)
        return f"{done}\n[{not_copied(problems)}]" if problems else done


class RunCommand(_SandboxTool):
    name = "run_command"
    description = ABOUT_COMMANDS
    inputs = {"command": {"type": "string", "description": "A line for `sh -c`."}}

    def forward(self, command: str) -> str:
        text = Transcript(self._box.options["max_output_chars"])
        result = self._box.exec(
            command,
            on_output=text.on_output,
            on_stderr=text.on_stderr,
            max_output_bytes=0,
            stop=calling_step.get(),
        )
        return text.report(result)


class ReadFile(_SandboxTool):
    name = "read_file"
    description = "Read a text file in the sandbox. A long one comes in parts, and says how to get the next."
    inputs = {
        "path": _PATH,
        "first_line": {
            "type": "integer",
            "description": "Where to start, counting from 1.",
            "nullable": True,
        },
        "max_lines": {"type": "integer", "description": "How many lines to read at most.", "nullable": True},
    }

    def forward(self, path: str, first_line: int | None = None, max_lines: int | None = None) -> str:
        if not all(each is None or (isinstance(each, int) and each > 0) for each in (first_line, max_lines)):
            raise InvalidRequestError("first_line and max_lines must be whole numbers, 1 or more.")
        lines = io.StringIO(in_turn(self._box, lambda: self._read(path)), newline="\n").readlines()
        start = (first_line or 1) - 1
        if start and start >= len(lines):
            raise InvalidRequestError(f"{path!r} has only {len(lines):,} lines.")
        text = "".join(lines[start : start + (max_lines or len(lines))])
        limit = self._box.options["max_output_chars"]
        # Code that got part of a file might write it back, so only a model's context is spared.
        if len(text) > limit and _for_model.get():
            part = text[: text.rfind("\n", 0, limit) + 1] or f"{text[:limit]} [The line is cut here.]\n"
            following = start + part.count("\n") + 1
            text = f"{part}[The file has {len(lines):,} lines. Read on with first_line={following}.]"
        return text


class WriteFile(_SandboxTool):
    name = "write_file"
    description = "Write a text file in the sandbox, in place of any that is there, making missing folders."
    inputs = {
        "path": _PATH,
        "content": {"type": "string", "description": "The whole of the file's text."},
    }

    def forward(self, path: str, content: str) -> str:
        # A Path would name a file of the host's.
        if not isinstance(content, str):
            raise InvalidRequestError(f"content must be a str, not a {type(content).__name__}.")
        done = f"Wrote {len(content):,} characters to {path}."
        return in_turn(self._box, lambda: self._write(path, content, done))


class EditFile(_SandboxTool):
    name = "edit_file"
    description = "Replace a piece of a text file in the sandbox. The rest of the file stays as it is."
    inputs = {
        "path": _PATH,
        "old": {"type": "string", "description": "The exact text to replace. It must occur only once."},
        "new": {"type": "string", "description": "The text to put in its place."},
        "replace_all": {"type": "boolean", "description": "Replace it wherever it occurs.", "nullable": True},
    }

    def forward(self, path: str, old: str, new: str, replace_all: bool | None = None) -> str:
        if not (isinstance(old, str) and isinstance(new, str) and old):
            raise InvalidRequestError("`old` and `new` must be text, and `old` must not be empty.")
        return in_turn(self._box, lambda: self._edit(path, old, new, bool(replace_all)))

    async def _edit(self, path: str, old: str, new: str, replace_all: bool) -> str:
        text = await self._read(path)
        if "\r\n" in text and text.count("\r\n") == text.count("\n"):
            # A model writes \n, whatever the file has.
            old, new = (piece.replace("\r\n", "\n").replace("\n", "\r\n") for piece in (old, new))
        if not (count := text.count(old)):
            raise InvalidRequestError(f"`old` is not in {path!r}. Read the file, and copy the text exactly.")
        if not replace_all and text.find(old) != text.rfind(old):
            raise InvalidRequestError(
                f"`old` is in {path!r} {max(count, 2)} times. Add the lines around it, or set replace_all."
            )
        if len(text) + count * (len(new) - len(old)) > _MAX_FILE_BYTES:
            raise LimitExceededError(f"{path!r} would be over 32 MiB. Use code or a command on it.")
        return await self._write(path, text.replace(old, new), f"Replaced {count} piece(s) of {path}.")
