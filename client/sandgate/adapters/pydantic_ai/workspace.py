"""A sandbox as Pydantic AI's workspace: commands and files."""

from __future__ import annotations

import asyncio
import contextlib
import posixpath
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import anyio
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceCommand,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from executor_api.limits import MIB
from executor_api.v1 import files_pb2 as pb

from ... import errors
from ...sandbox.asynchronous import AsyncSandbox
from ..commands import GONE, require_processes
from ..recipe import Recipe, recovers

PROVIDER = "sandgate"
_MAX_OUTPUT_BYTES = 10 * MIB
_MAX_ENTRIES = 100_000
_MAX_LINKS = 40


class SandgateWorkspaceBackend:
    """Takes Sandbox's options. Its first operation starts a sandbox, or attaches to that of `ref`."""

    def __init__(
        self, backend: str | None = None, *, ref: WorkspaceRef | None = None, **options: Any
    ) -> None:
        if ref is not None and ref.provider != PROVIDER:
            raise errors.ConfigurationError(
                f"That ref is of {ref.provider!r}, and names no sandbox of Sandgate."
            )
        recipe = Recipe(backend, without=("session_id",), **options)
        self.sandbox = recipe.asynchronous(session_id=ref and ref.id)
        self._given = ref
        self._recovers = recovers(recipe.options)
        self._starting = asyncio.Lock()
        self._root = ""
        self._on_created: Callable[[SandgateWorkspaceBackend], None] = lambda backend: None

    @property
    def ref(self) -> WorkspaceRef | None:
        if self._given is None and self.sandbox.session_id:
            return WorkspaceRef(provider=PROVIDER, id=self.sandbox.session_id)
        return self._given

    async def destroy(self) -> None:
        """End the sandbox, even if this object only attached to it."""
        await self.sandbox.destroy()

    async def _start(self) -> None:
        try:
            await self.sandbox.start()
        finally:
            if self._given is None and self.sandbox.session_id:
                self._on_created(self)
        try:
            require_processes(self.sandbox.info, "A workspace")
        except errors.UnenforceableError:
            await self.sandbox.close()
            raise
        self._root = (await self.sandbox.stat_file(".")).path

    @contextlib.asynccontextmanager
    async def _live(self) -> AsyncIterator[AsyncSandbox]:
        """Sandbox replaces what is lost, but a ref must never come to name another environment."""
        try:
            async with self._starting:
                if not self._root:
                    with anyio.CancelScope(shield=True):
                        await self._start()
            self._check_not_lost()
            try:
                yield self.sandbox
            except errors.SandboxFileError:
                self._check_not_lost()
                raise
            self._check_not_lost()
        except errors.ServerUnavailableError:
            raise  # It may pass, and a durable engine tries again after any error but its own.
        except GONE as error:
            raise WorkspaceUnavailableError(str(error)) from error

    def _check_not_lost(self) -> None:
        if self.sandbox._session().position.generation > 1 and not self._recovers:
            raise WorkspaceUnavailableError(
                "The sandbox was lost, with its files. To go on after such a loss, pass recover=True."
            )

    async def working_dir(self) -> str:
        async with self._live():
            return self._root

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("A string needs shell=True, and a list of arguments needs shell=False.")
        async with self._live() as box:
            result = await box.exec(command, env=env, timeout=timeout, max_output_bytes=_MAX_OUTPUT_BYTES)
        stdout, stderr = result.stdout.decode(errors="replace"), result.stderr.decode(errors="replace")
        if result.timed_out:
            raise WorkspaceTimeoutError(
                "The command was killed, since its time was up.", stdout=stdout, stderr=stderr
            )
        if result.truncated:
            raise WorkspaceOutputLimitError(
                f"The command printed over {_MAX_OUTPUT_BYTES // MIB} MiB. Redirect its output to a file.",
                limit=_MAX_OUTPUT_BYTES,
            )
        return CommandResult(exit_code=result.exit_code, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        async with self._live() as box:
            return await box.read_file(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._live() as box:
            await box.write_output(path, data, in_place=True)

    async def stat(self, path: str) -> FileEntry:
        async with self._live() as box:
            return _entry(path, await box.stat_file(path))

    async def list_dir(self, path: str) -> list[FileEntry]:
        entries = []
        async with self._live() as box:
            if len(listed := await box.list_files(path, limit=_MAX_ENTRIES)) == _MAX_ENTRIES:
                raise errors.SandboxFileError(
                    f"{path!r} has too many entries to list. Use a command such as find."
                )
            for each in listed:
                full = posixpath.join(path, each.path)
                if each.kind == pb.FILE_KIND_LINK:
                    with contextlib.suppress(errors.SandboxFileError):  # It may lead nowhere.
                        each = await box.stat_file(full)
                entries.append(_entry(full, each))
        return entries

    async def exists(self, path: str) -> bool:
        try:
            await self.stat(path)
        except errors.SandboxFileError:
            return False
        return True

    async def realpath(self, path: str) -> str:
        """Part by part, since `stat_file` resolves only a path that exists."""
        real, parts, links = "/", path.split("/"), 0
        async with self._live() as box:
            while parts:
                parent, real = real, posixpath.normpath(posixpath.join(real, parts.pop(0)))
                try:
                    entry = await box.stat_file(real, follow_links=False)
                except errors.SandboxFileError:
                    continue
                if entry.kind == pb.FILE_KIND_LINK:
                    read = await box.exec(["readlink", "-n", real])
                    if (links := links + 1) > _MAX_LINKS or read.exit_code:
                        raise errors.SandboxFileError(
                            f"The links in {path!r} form a loop, or cannot be read."
                        )
                    target = read.stdout.decode(errors="surrogateescape")
                    real, parts = "/" if target.startswith("/") else parent, target.split("/") + parts
        return real

    async def make_dir(self, path: str) -> None:
        async with self._live() as box:
            await box.make_folder(path)

    async def remove(self, path: str) -> None:
        async with self._live() as box:
            real = (await box.stat_file(path, follow_links=False)).path
            if posixpath.commonpath([real, self._root]) == real:
                raise ValueError(f"{path!r} is or holds the working directory, and cannot be removed.")
            await box.delete_file(path)

    async def move(self, src: str, dst: str) -> None:
        async with self._live() as box:
            await box.move_file(src, dst, overwrite=True)


def _entry(path: str, entry: pb.FileEntry) -> FileEntry:
    size = entry.size if entry.kind == pb.FILE_KIND_FILE else None
    return FileEntry(
        name=posixpath.basename(path), path=path, is_dir=entry.kind == pb.FILE_KIND_FOLDER, size=size
    )


@dataclass(init=False)
class SandgateWorkspace(AbstractCapability[AgentDepsT]):
    """Gives each conversation a sandbox as `ctx.workspace`. It takes Sandbox's options.

    Pydantic AI has a workspace outlive its run, so this holds its sandboxes until it is closed.
    """

    _options: dict[str, Any] = field(repr=False)
    _started: dict[str, SandgateWorkspaceBackend] = field(repr=False)

    def __init__(self, backend: str | None = None, **options: Any) -> None:
        self._options = Recipe(backend, without=("session_id",), **options).options
        self._started = {}

    def get_workspace(
        self, ctx: RunContext[AgentDepsT], *, ref: WorkspaceRef | None
    ) -> SandgateWorkspaceBackend | None:
        if ref is not None and ref.provider != PROVIDER:
            return None
        if ref is not None and ref.id in self._started:
            return self._started[ref.id]
        backend = SandgateWorkspaceBackend(ref=ref, **self._options)
        backend._on_created = lambda made: self._started.update({made.sandbox.session_id: made})
        return backend

    async def destroy(self, ref: WorkspaceRef) -> None:
        """End the sandbox of a conversation that is over."""
        await (
            self._started.pop(ref.id, None) or SandgateWorkspaceBackend(ref=ref, **self._options)
        ).destroy()

    async def aclose(self) -> None:
        """End every sandbox that this started."""
        with anyio.CancelScope(shield=True):
            while self._started:
                await self._started.popitem()[1].destroy()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()
