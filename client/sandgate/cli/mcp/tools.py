"""What the tools do. Every path that the model gives goes to the sandbox, and none is opened here."""

from __future__ import annotations

import asyncio
import base64
import dataclasses
import io
import itertools
import mimetypes
import sys
import urllib.parse
from collections.abc import Callable
from typing import Any

from mcp import types

from executor_api.limits import MIB
from executor_api.logs import CappedLog
from executor_api.v1.files_pb2 import FILE_KIND_FILE, FILE_KIND_FOLDER

from ...client.stop import Stop
from ...code_mode.names import SEARCH
from ...errors import (
    CommandNotFoundError,
    InvalidRequestError,
    LimitExceededError,
    SandgateError,
    UnenforceableError,
)
from ...results import StepResult
from ...sandbox.blocking import Sandbox
from ...sandbox.files.outputs import not_copied
from ...sandbox.transcript import Transcript
from ...sandbox.undo import UndoList
from ..exits import in_own_terms
from ..losses import SandboxLostError, raise_if_lost, reporting_losses
from ..pages import is_page
from ..pictures import image_format
from .declarations import declare, refusal
from .servers.broker import Broker

# A result goes into a model's context as one line of JSON.
MAX_ATTACHED_BYTES = 8 * MIB
MAX_IMAGES = 20
MAX_LISTED = 1000
MAX_CHECKPOINTS = 8


class SandboxTools:
    def __init__(self, box: Sandbox, *, allow_install: bool, broker: Broker | None = None) -> None:
        catalog = broker.catalog if broker else None
        self.declared = declare(box.options, allow_install=allow_install, catalog=catalog)
        self.broker = broker
        self._box = box
        self._stop = Stop()
        self._checkpoints: UndoList[int] = UndoList(box, MAX_CHECKPOINTS)
        self._numbers = itertools.count(1)
        # The answer to a cancelled call is dropped, so the next call must report a loss in it.
        self._loss_untold = False

    def call(self, name: str, arguments: dict[str, Any], stop: Stop) -> types.CallToolResult:
        """Blocks, and must not be called twice at once. `stop` is pulled if the client cancels."""
        if reason := refusal(self.declared, name, arguments):
            return _result(reason, failed=True)
        self._stop = stop
        method: Callable[..., types.CallToolResult] = getattr(self, name)
        try:
            if self._loss_untold:
                self._loss_untold = False
                raise SandboxLostError
            with reporting_losses(self._box):
                return method(**arguments) if name == "run_python" else self._with_notice(method, arguments)
        except SandgateError as error:
            self._loss_untold = isinstance(error, SandboxLostError) and stop.pulled
            return _result(in_own_terms(str(error)), failed=True)

    async def discover(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """Search or describe. It may run beside `call`."""
        if (reason := refusal(self.declared, name, arguments)) or self.broker is None:
            return _result(str(reason), failed=True)
        troubles = await self.broker.settle()
        catalog = self.broker.catalog
        if name == SEARCH:
            text = await asyncio.to_thread(
                catalog.search, arguments["query"], int(arguments.get("limit", 10))
            )
        else:
            text = await asyncio.to_thread(catalog.describe, arguments["names"])
        return _result("\n".join([self._capped(text), *troubles]))

    def _with_notice(
        self, method: Callable[..., types.CallToolResult], arguments: dict[str, Any]
    ) -> types.CallToolResult:
        """A step reports a loss in its own result. Any other call goes on in the new sandbox."""
        try:
            result = method(**arguments)
        except SandgateError:
            raise_if_lost(self._box)
            raise
        if not self._stop.pulled and (notice := self._box.take_notice()):
            result.content += _result(f"[{notice} This call ran in the new sandbox.]").content
        return result

    def run_python(self, code: str) -> types.CallToolResult:
        if self.broker is None:
            result = self._box.run(code, stop=self._stop)
        else:
            result = self.broker.catalog.run(self._box, code, stop=self._stop)
        error = result.error
        images, left_out = _images(result)
        parts = [dataclasses.replace(result, text=self._capped(result.text)).report()]
        if error is not None:
            self._loss_untold = error.sandbox_replaced and self._stop.pulled
        if pages := sum(map(is_page, result.displays)):
            parts.append(
                f"[{pages} chart(s) or page(s) need a browser, so the user has not seen them. "
                "Draw a picture with matplotlib, or write an HTML file for the user to open.]"
            )
        if left_out:
            parts.append(
                f"[{left_out} of the things shown were left out: too many, too large or unreadable.]"
            )
        parts += self.broker.take_warnings() if self.broker else []
        return _result("\n".join(parts), *images, failed=error is not None)

    def run_command(self, command: str) -> types.CallToolResult:
        text = Transcript(self._box.options["max_output_chars"])
        try:
            result = self._box.exec(
                command,
                on_output=text.on_output,
                on_stderr=text.on_stderr,
                max_output_bytes=0,
                stop=self._stop,
            )
        except CommandNotFoundError as error:
            # This says that the command may have run, which the usual notice does not.
            notice = None if self._stop.pulled else self._box.take_notice()
            return _result(f"{error} [{notice}]" if notice else str(error), failed=True)
        return _result(text.report(result), failed=result.exit_code != 0)

    def read_file(self, path: str) -> types.CallToolResult:
        sink = io.BytesIO()
        try:
            self._box.read_file_into(path, sink, max_bytes=MAX_ATTACHED_BYTES)
        except LimitExceededError as error:
            raise LimitExceededError(f"{error} Read a part of it with run_python.") from None
        data = sink.getvalue()
        if image := _image(data):
            return types.CallToolResult(content=[image])
        if (text := _as_text(data)) is not None:
            return _result(self._capped(text) or "[The file is empty.]")
        blob = types.BlobResourceContents(
            # Version 2 of the SDK takes only a string, which version 1 converts.
            uri=f"sandgate:///{urllib.parse.quote(path.lstrip('/'))}",  # type: ignore[arg-type]
            mimeType=mimetypes.guess_type(path)[0] or "application/octet-stream",
            blob=base64.b64encode(data).decode(),
        )
        return _result(
            f"{path} is binary, {len(data):,} bytes.", types.EmbeddedResource(type="resource", resource=blob)
        )

    def write_file(self, path: str, content: str, encoding: str = "text") -> types.CallToolResult:
        try:
            text = encoding == "text"
            data = content.encode() if text else base64.b64decode("".join(content.split()), validate=True)
        except ValueError as error:
            raise InvalidRequestError(f"The content is not valid {encoding}: {error}.") from None
        try:
            problems = self._box.write_output(path, data, in_place=True)
        except UnenforceableError:  # An older server can only replace a link.
            problems = self._box.write_output(path, data)
        notes = [f"[{not_copied(problems)}]"] if problems else []
        return _result("\n".join([f"Wrote {len(data):,} bytes to {path}.", *notes]))

    def list_files(self, path: str = "") -> types.CallToolResult:
        entries = self._box.list_files(path, recursive=True, limit=MAX_LISTED + 1)
        lines = [
            f"{entry.path}\t{entry.size}"
            if entry.kind == FILE_KIND_FILE
            else entry.path + ("/" if entry.kind == FILE_KIND_FOLDER else "")
            for entry in entries[:MAX_LISTED]
        ]
        if len(entries) > MAX_LISTED:
            lines.append(f"[Only the first {MAX_LISTED:,} are listed.]")
        return _result(self._capped("\n".join(lines)) or "[The folder is empty.]")

    def describe_sandbox(self) -> types.CallToolResult:
        return _result(self._box.instructions)

    def checkpoint(self) -> types.CallToolResult:
        taken = self._checkpoints.add(number := next(self._numbers))
        if isinstance(taken, SandgateError):
            self._checkpoints.drop(slice(-1, None))
            raise taken
        left_out = "".join(f"\nIt lacks {name}: {reason}" for name, reason in taken.reasons.items())
        return _result(self._capped(f"Checkpoint {number}. The latest {MAX_CHECKPOINTS} are kept.{left_out}"))

    def restore(self, checkpoint: int) -> types.CallToolResult:
        numbers = [number for number, _ in self._checkpoints.entries]
        if checkpoint not in numbers:
            known = ", ".join(map(str, numbers)) or "none"
            raise InvalidRequestError(f"There is no checkpoint {checkpoint}. There are: {known}.")
        return _result(self._capped(self._checkpoints.restore(numbers.index(checkpoint))))

    def reset_sandbox(self) -> types.CallToolResult:
        self._checkpoints.entries.clear()
        self._box.reset()
        return _result("The variables and files are gone. The next call gets a new sandbox.")

    def install_packages(self, packages: list[str]) -> types.CallToolResult:
        self._box.install_packages(packages)
        return _result(f"Installed {', '.join(packages)}.")

    def _capped(self, text: str) -> str:
        log = CappedLog(self._box.options["max_output_chars"])
        log.append(text)
        return str(log)


def _result(text: str, *more: types.ContentBlock, failed: bool = False) -> types.CallToolResult:
    # A lone surrogate cannot be written as UTF-8, and would end the connection.
    block = types.TextContent(type="text", text=text.encode(errors="backslashreplace").decode())
    return types.CallToolResult(content=[block, *more], isError=failed)


def _as_text(data: bytes) -> str | None:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


def _image(data: bytes) -> types.ImageContent | None:
    if (kind := image_format(data)) is None:
        return None
    return types.ImageContent(type="image", mimeType=f"image/{kind}", data=base64.b64encode(data).decode())


def _images(result: StepResult) -> tuple[list[types.ImageContent], int]:
    """The pictures that a step showed or ended with, and how many things were left out."""
    candidates = [shown.data for shown in result.displays if not is_page(shown)]
    # The codec has loaded Pillow if the value is an image.
    pillow = sys.modules.get("PIL.Image")
    if not candidates and pillow is not None and isinstance(result.value, pillow.Image):
        candidates.append(_as_png(result.value))
    images: list[types.ImageContent] = []
    room = MAX_ATTACHED_BYTES
    for data in candidates:
        if len(images) < MAX_IMAGES and len(data) <= room and (image := _image(data)):
            images.append(image)
            room -= len(data)
    return images, result.displays_left_out + len(candidates) - len(images)


def _as_png(image: Any) -> bytes:
    file = io.BytesIO()
    try:
        (image if image.mode in ("1", "L", "P", "RGB", "RGBA") else image.convert("RGB")).save(file, "PNG")
    except (OSError, ValueError, SystemError):
        return b""
    return file.getvalue()
