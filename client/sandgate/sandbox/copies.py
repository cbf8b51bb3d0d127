"""Makes new sandboxes from a running one or from a saved file, for Sandbox and AsyncSandbox."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar

from ..client.checkpoints import saved_file
from ..client.checkpoints.saved_file import HostPath
from ..errors import ConfigurationError, InvalidRequestError
from ..protocol.arguments import is_whole, names
from ..protocol.secret import warn_if_fork_lacks
from .handle import SandboxHandle

H = TypeVar("H", bound=SandboxHandle)

# Each takes a thread while it starts.
MAX_FORKS = 256


async def fork(box: H, count: int, changes: Mapping[str, Any]) -> list[H]:
    if not is_whole(count, 0, MAX_FORKS):
        raise InvalidRequestError(f"count must be a whole number from 0 to {MAX_FORKS}, not {count!r}.")
    if count > 1 and changes.get("output_dir") is not None:
        raise ConfigurationError(
            "Forks that share an output_dir would overwrite each other's files. "
            "Call fork() for each, or download() from the one that you choose."
        )

    async def make() -> list[H]:
        parent = box._calls
        if parent.session is None:  # Attaching brings the profile and the limits.
            await parent.start()
        # Two sandboxes must not write to one folder.
        options = {**box.options, "output_dir": None, "files": (), **changes}
        packages = parent.session.info.packages if parent.session else parent.options.packages
        if parent.session is not None and "secrets" not in changes:
            warn_if_fork_lacks(parent.session.info.secrets, parent.options.secrets)
        async with _closed_on_failure() as forks:
            for _ in range(count):
                forks.append(other := _make(type(box), options, list(packages), changes.get("packages", ())))
                for name, path in parent.options.files.items():
                    other._calls.options.files.setdefault(name, path)
                if "tools" not in changes:
                    other._calls.contents.take_tools_of(parent.contents)
            if forks:
                await parent.fork_into([other._calls for other in forks])
        return forks

    return await box._turns.take(make)


async def load(kind: type[H], path: HostPath, options: Mapping[str, Any]) -> H:
    description, state = await kind._waiting.call(lambda: saved_file.read(path))
    with contextlib.closing(state):
        async with _closed_on_failure() as made:
            given = {"backend": description.backend, **options}
            box = _make(kind, given, description.packages, options.get("packages", ()))
            made.append(box)
            await box._calls.load_from(description, state)
    return box


def _make(kind: type[H], options: Mapping[str, Any], packages: list[str], more: Any) -> H:
    if options.get("session_id") is not None:
        raise ConfigurationError("fork and load make a new session, so they cannot take session_id.")
    box = kind(**{**options, "packages": packages, "lazy": True})
    box._calls.options.note_installed(names("packages", more))
    box._calls.options.lazy = bool(options.get("lazy"))
    return box


@contextlib.asynccontextmanager
async def _closed_on_failure() -> AsyncIterator[list[Any]]:
    made: list[SandboxHandle] = []
    try:
        yield made
    except BaseException:
        for box in made:
            await box._calls.close()
        raise
