"""The file calls of Sandbox and AsyncSandbox."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Awaitable, Callable, Iterable
from typing import IO, TypeVar

from executor_api.limits import MAX_FILE_BYTES
from executor_api.v1.files_pb2 import FileEntry

from ...client.methods import queued
from ...client.session.calls import SessionCalls
from ...client.session.transfers import FileData, SandboxPath, sandbox_path
from ..files.download import Changes, Download
from ..files.host import HostPath
from ..files.ignoring import Ignored
from ..files.inputs import Files, name_files
from ..files.remote import name_in
from ..files.sharing import Parcel
from ..files.workspace import host_path
from .base import SandboxBase

T = TypeVar("T")


class FileCalls(SandboxBase):
    async def _with_files(self, work: Callable[[SessionCalls], Awaitable[T]]) -> T:
        return await self._restored(work, files=True)

    @queued
    async def write_file(self, path: SandboxPath, data: FileData, *, in_place: bool = False) -> None:
        """Write bytes, text (as UTF-8), or the contents of the host file that a Path names.

        It replaces a link or a read-only file. With `in_place` it follows the one and refuses the other.
        """
        given, files = sandbox_path(path), self.contents.files

        async def write(session: SessionCalls) -> None:
            await session.write_file(given, data, in_place=in_place)
            self.contents.mark_worked()
            files.host_changed([name := name_in(session, given)])
            files.ledger.unsaved[name] = None

        await self._with_files(write)

    @queued
    async def write_output(
        self, path: SandboxPath, data: FileData, *, in_place: bool = False
    ) -> tuple[str, ...]:
        """Write a file as the code would, so that `output_dir` gets it. Return what was not delivered."""
        given = sandbox_path(path)

        async def write(session: SessionCalls) -> tuple[str, ...]:
            await self.contents.before_command(session)
            await session.write_file(given, data, in_place=in_place)
            self.contents.mark_worked()
            self.contents.files.ledger.unsaved[name_in(session, given)] = None
            return await self.contents.deliver(session)

        return await self._restored(write)

    @queued
    async def read_file(self, path: SandboxPath) -> bytes:
        """A file's contents."""
        sink = io.BytesIO()
        await self.read_file_into(path, sink)
        return sink.getvalue()

    @queued
    async def read_file_into(
        self, path: SandboxPath, sink: IO[bytes], *, max_bytes: int = MAX_FILE_BYTES
    ) -> int:
        """Stream a file into a seekable binary file, and return its size."""
        return await self._with_files(lambda session: session.read_file_into(path, sink, max_bytes=max_bytes))

    @queued
    async def list_files(
        self, path: SandboxPath = "", *, recursive: bool = False, limit: int = 100_000
    ) -> list[FileEntry]:
        """The first `limit` entries of a folder. Check their paths before using them on your own disk."""
        return await self._with_files(
            lambda session: session.list_files(path, recursive=recursive, limit=limit)
        )

    @queued
    async def stat_file(self, path: SandboxPath, *, follow_links: bool = True) -> FileEntry:
        """Describe a file or folder. The entry's `path` is absolute, with links resolved."""
        return await self._with_files(lambda session: session.stat_file(path, follow_links=follow_links))

    @queued
    async def make_folder(self, path: SandboxPath, *, exist_ok: bool = True) -> None:
        """Make a folder, and any that are missing above it."""

        async def make(session: SessionCalls) -> None:
            await session.make_folder(path, exist_ok=exist_ok)
            self.contents.mark_worked()

        await self._with_files(make)

    @queued
    async def move_file(self, path: SandboxPath, to: SandboxPath, *, overwrite: bool = False) -> None:
        """Give a file, link or folder the path `to`. Missing folders above that are made."""

        async def move(session: SessionCalls) -> None:
            await session.move_file(path, to, overwrite=overwrite)
            self.contents.mark_worked()
            self._note_move(session, path, name_in(session, sandbox_path(to)))

        await self._with_files(move)

    @queued
    async def delete_file(self, path: SandboxPath) -> None:
        """Remove a file, a link, or a folder with all that is in it."""

        async def delete(session: SessionCalls) -> None:
            await session.delete_file(path)
            self.contents.history.keeper.changed(work=True)
            self._note_move(session, path, None)

        await self._with_files(delete)

    def _note_move(self, session: SessionCalls, path: SandboxPath, to: str | None) -> None:
        name = name_in(session, sandbox_path(path))
        self.contents.files.host_changed([name])
        self.contents.files.ledger.moved(name, to)

    @queued
    async def add_files(self, files: Files) -> None:
        """Add to `files`. One of the same name gives way."""
        self.options.files.update(name_files(files))

    @queued
    async def upload(
        self,
        source: HostPath,
        to: SandboxPath | None = None,
        *,
        exclude: Iterable[str] = (),
        gitignore: bool = False,
    ) -> list[str]:
        """Copy a host file or folder to the path `to`, which is its last name unless given.

        `exclude` has patterns as .gitignore has them, and `gitignore` also obeys those files.
        Return what could not be sent, such as links that lead out of the folder.
        """
        root, name = host_path(source, "source")
        name = name if to is None else sandbox_path(to)
        ignored = Ignored(exclude, root if gitignore else None)
        return await self._with_files(
            lambda session: self.contents.files.upload(session, root, name, ignored)
        )

    @queued
    async def download(
        self,
        path: SandboxPath,
        to: HostPath,
        *,
        exclude: Iterable[str] = (),
        delete: bool = False,
        dry_run: bool = False,
    ) -> Changes:
        """Copy a file, or what is in a folder, to `to` on the host. It spares files that have changed there.

        `delete` also removes the files that were uploaded from there and are gone from the sandbox.
        """
        given, target, ignored = sandbox_path(path), host_path(to, "to")[0], Ignored(exclude)
        files = self.contents.files

        async def fetch(session: SessionCalls) -> Changes:
            # The host's newer `files` stay there for now: they may be conflicts, and would replace edits.
            if not files.filled:
                await files.send(session)
            self._refuse_once_after_loss(
                "download",
                "Nothing was downloaded: the sandbox was replaced, so changes that had not reached the host "
                "are gone.",
            )
            download = Download(files.ledger, target, ignored, delete=delete, dry_run=dry_run)
            return await download.run(session, given)

        return await self._restored(fetch)

    async def copy_changes_to(self, other: FileCalls) -> list[str]:
        """Give `other` what has changed in this workspace since the last such call, deletions too.

        Return a line about each file that did not cross, or that replaced a change of the other's own.
        The caller has both turns. Either sandbox's step may be waiting for a tool meanwhile.
        """
        ours, theirs = self.contents.files, other.contents.files
        await other._restored(other.contents.before_command)
        receiver = theirs.token
        with tempfile.TemporaryFile() as spool:
            parcel = Parcel(spool)

            async def pack(session: SessionCalls) -> None:
                share = ours.share_with(theirs)
                if share.receiver is not receiver:
                    share.watch.pending.update(share.watch.seen)
                await parcel.pack(session, share, ours.inputs.sent.keys() & theirs.inputs.sent.keys())

            await self._with_files(pack)
            share, back = ours.share_with(theirs), theirs.share_with(ours)
            if parcel.entries:
                await other._with_files(lambda session: parcel.unpack(session, theirs.share_with(ours)))
                other.contents.mark_worked()
        share.watch.pending.clear()
        share.receiver = receiver
        # What the other has seen so far either waits in its own list, or came from here.
        back.receiver = back.receiver or ours.token
        return parcel.problems
