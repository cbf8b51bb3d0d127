"""The programs in sandbox_images that backends run in a sandbox, and what those programs report."""

from __future__ import annotations

import contextlib
import functools
import re
from importlib import resources

import pydantic

from ..packages import Target
from .base import Cause, Ending, Stream
from .signals import LinuxSignal

# The line that container/init.py writes as it exits: why, and its command's status.
EXIT_REPORT = re.compile(r"^sandgate-init: (memory|expired|exited) (\d{1,3})$", re.MULTILINE)
CONNECTION_CLOSED = Ending(Cause.CRASHED, "The code closed the sandbox's connection.")
_MAX_FACTS_BYTES = 1 << 20


@functools.cache
def program(path: str) -> str:
    """Return the source of a program such as "container/init"."""
    return (resources.files("sandbox_images") / f"{path}.py").read_text(encoding="utf-8")


def isolated(python: str, path: str, *arguments: object) -> list[str]:
    """The command that runs a program where it can import only the standard library."""
    return [python, "-I", "-S", "-c", program(path), *map(str, arguments)]


def supervised(python: str, lifetime_seconds: float, command: list[str]) -> list[str]:
    """The command for a container's first process, which runs `command` and writes an EXIT_REPORT."""
    return isolated(python, "container/init", lifetime_seconds, *command)


class Facts(pydantic.BaseModel):
    """What container/probe.py reports about an image."""

    executable: str
    python: str
    platform: str
    libc: str
    installed: dict[str, str]
    # The standard library has its .pyc files.
    compiled: bool
    uid: int
    gid: int
    empty_volumes: list[str]

    @classmethod
    async def read(cls, stream: Stream) -> Facts:
        """Raises ValueError unless the last line of the probe's output is its report."""
        output = b""
        while len(output) < _MAX_FACTS_BYTES and (data := await stream.read()):
            output += data
        return cls.model_validate_json(output.rstrip().rpartition(b"\n")[2])

    @property
    def target(self) -> Target:
        return Target(self.python, self.platform, self.libc, self.installed)


def out_of_memory(what: str, limit: str) -> Ending:
    """`what` is "container", "pod" or "sandbox", and `limit` is empty if it is unknown."""
    return Ending(
        Cause.OUT_OF_MEMORY,
        f"The {what} was killed at its memory limit{limit and f' of {limit}'}, which covers its files too.",
    )


def expired(what: str) -> Ending:
    return Ending(Cause.EXPIRED, f"The {what} reached the end of its lifetime.")


def crashed(what: str, status: int) -> Ending:
    how = f"exited with status {status}"
    with contextlib.suppress(ValueError):
        how = f"was ended by {LinuxSignal(status - 128).name}"
    return Ending(Cause.CRASHED, f"The {what}'s Python process {how}.")
