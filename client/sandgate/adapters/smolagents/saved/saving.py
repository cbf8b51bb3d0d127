"""What of an agent's executor is written down: enough to sandbox it again, and no secret."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ....transport.endpoint import Tls
from ..options import may_narrow_network

# Keys that hold credentials, or tables in which people put them.
_SECRET = re.compile(
    r"(.*_)?(token|token_id|key|secrets?|password|auth|credentials?|headers|envs?|environment|proxy|mcp|rules)",
    re.IGNORECASE,
)
# Their keys are the user's own names for things.
_NAMES = ("files", "labels", "volumes", "tls")


class _UnsavableError(Exception):
    pass


def savable(options: Mapping[str, Any], left_out: list[str], prefix: str = "") -> dict[str, Any]:
    """The options as JSON holds them. The names of secrets and live objects go to `left_out`."""
    lacking: list[str] = []
    saved = _table(options, lacking, "")
    left_out += [f"{prefix}{name}" for name in lacking]
    return saved | {"network": False} if may_narrow_network(dict.fromkeys(lacking)) else saved


def _table(options: Mapping[str, Any], left_out: list[str], prefix: str) -> dict[str, Any]:
    saved = {}
    for name, value in options.items():
        # For Modal, a lone `environment` is the name of one.
        secret = _SECRET.fullmatch(str(name)) and not (name == "environment" and isinstance(value, str))
        try:
            if value and (secret or name == "session_id" or _lists_a_secret(value)):
                raise _UnsavableError
            if isinstance(value, Mapping) and name not in _NAMES:
                saved[name] = _table(value, left_out, f"{prefix}{name}.")
            else:
                saved[name] = _plain(value)
        except _UnsavableError:
            left_out.append(f"{prefix}{name}")
    return saved


def _lists_a_secret(value: object) -> bool:
    """A list is kept whole or not at all, since part of one could mean something else."""
    left_out: list[str] = []
    if isinstance(value, list | tuple):
        _table(dict(zip(map(str, range(len(value))), value, strict=True)), left_out, "")
    return bool(left_out)


def _plain(value: object) -> Any:
    if isinstance(value, Tls):
        return _plain(dataclasses.asdict(value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise _UnsavableError


@contextlib.contextmanager
def without_secrets(agents: list[Any], left_out: list[str]) -> Iterator[None]:
    """smolagents' own agents write their `executor_kwargs` as they are, so meanwhile they hold less."""
    originals = [(agent, agent.executor_kwargs) for agent in agents]
    try:
        for agent, options in originals:
            agent.executor_kwargs = savable(options, left_out, f"{agent.name}: ")
        yield
    finally:
        for agent, options in originals:
            agent.executor_kwargs = options


def point_at_sandgate(app: Path, class_name: str) -> None:
    """Make the saved app.py build Sandgate's agent."""
    ours = f"from sandgate import CodeAgent{'' if class_name == 'CodeAgent' else f' as {class_name}'}"
    source, found = re.subn(
        rf"(?m)^(from smolagents import .*?)\b{class_name}, (.*)$",
        rf"\1\2\n{ours}",
        app.read_text(encoding="utf-8"),
        count=1,
    )
    if not found:
        # Left as it is, it could run the model's code on the host.
        app.unlink()
        raise RuntimeError(f"This version of smolagents writes an {app.name} that Sandgate cannot adapt.")
    app.write_text(source, encoding="utf-8")


def keep_off_the_index(requirements: Path) -> None:
    """Whatever pip found there under Sandgate's name would be someone else's package."""
    note = "# sandgate is on no index. Put its wheel's path or its Git URL here."
    listed = requirements.read_text(encoding="utf-8")
    requirements.write_text(re.sub(r"(?m)^sandgate$", note, listed), encoding="utf-8")
