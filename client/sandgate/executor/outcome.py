"""What a step gives an agent: its output, or the error that the model reads."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from smolagents.local_python_executor import CodeOutput
from smolagents.utils import AgentExecutionError

from ..attachment import Stop
from ..errors import SandgateError
from ..results import Display, StepError, StepResult

# Pillow's other readers are less hardened, and its EPS reader runs Ghostscript.
_FORMATS = {"image/png": "PNG", "image/jpeg": "JPEG", "image/gif": "GIF", "image/webp": "WEBP"}
# For all of a step's images. A few kilobytes of PNG can stand for gigabytes of pixels.
MAX_PIXELS = 80_000_000


@dataclass
class SandboxOutput(CodeOutput):
    """`images` has what the code showed as pictures; `displays` has all that it showed, undecoded."""

    images: list[Image.Image] = field(default_factory=list)
    displays: tuple[Display, ...] = ()


@dataclass
class Watch:
    """An agent's hold on one step: the means to stop it, and what it showed."""

    stop: Stop = field(default_factory=Stop)
    images: list[Image.Image] = field(default_factory=list)


class StepFailedError(SandgateError, AgentExecutionError):
    """The code failed, in a way that the model can act on. No other SandgateError is an AgentError."""

    def __init__(self, error: StepError, logs: str = "", images: list[Image.Image] | None = None) -> None:
        # AgentError's own constructor logs the message, and the agent is about to do that.
        Exception.__init__(self, error.message)
        self.message = error.message
        self.error = error
        self.kind = error.kind
        self.sandbox_replaced = error.sandbox_replaced
        self.logs = logs
        self.images = images or []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.error, self.logs, self.images)


def read_images(result: StepResult) -> tuple[list[Image.Image], int]:
    """The pictures among a step's displays, and how many displays were left out."""
    images: list[Image.Image] = []
    left_out, pixels = result.displays_left_out, MAX_PIXELS
    for display in result.displays:
        if display.mime_type not in _FORMATS:
            continue
        try:
            image = _open(display)
            if image.width * image.height > pixels:
                left_out += 1
                continue
            pixels -= image.width * image.height
            image.load()
            images.append(image)
        except Exception:  # Pillow raises many types for a malformed file.
            left_out += 1
    return images, left_out


def _open(display: Display) -> Image.Image:
    # Image.open would warn on stderr about a size that is then refused anyway.
    name = _FORMATS[display.mime_type]
    if name not in Image.OPEN:
        Image.init()
    return Image.OPEN[name][0](io.BytesIO(display.data), "")
