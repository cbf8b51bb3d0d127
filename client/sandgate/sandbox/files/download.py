"""Brings a sandbox's folder to the host, and spares what has changed there meanwhile."""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from executor_api.limits import MAX_FILE_BYTES, MAX_FOLDER_BYTES, MIB
from executor_api.v1 import files_pb2 as pb

from ...client.session.calls import SessionCalls
from ...client.session.folders import capped, from_wire
from ...errors import (
    InvalidRequestError,
    LimitExceededError,
    SandboxFileError,
    SandboxNotADirectoryError,
    SandgateError,
)
from . import remote
from .destination import Destination, beside, folded, is_git, store
from .host import (
    FOLDER_FINGERPRINT,
    HAS_MODES,
    HostFile,
    file_fingerprint,
    fingerprint_in,
    link_fingerprint,
    stamp_at,
    upload_origin,
)
from .ignoring import Ignored
from .ledger import Ledger

# Errors of the host that concern one name. Any other, such as a full disk, ends the download.
_OF_ONE_NAME = {errno.EACCES, errno.EPERM, errno.EILSEQ, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP}


@dataclass(frozen=True)
class Changes:
    """What a download did to the host's files and links. Paths are sorted, and relative to its `to`."""

    added: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    # Left alone, because the host's own has changed or is in the way.
    conflicts: list[str] = field(default_factory=list)
    # Not safe to write, or not readable. A folder stands for all that is in it.
    skipped: list[str] = field(default_factory=list)


class Download:
    def __init__(self, ledger: Ledger, to: str, ignored: Ignored, *, delete: bool, dry_run: bool) -> None:
        self._ledger = ledger
        self._to = os.path.normpath(to)
        self._to_exists, self._to_is_folder = os.path.lexists(to), os.path.isdir(to) or to.endswith(os.sep)
        self._ignored = ignored
        self._delete = delete
        self._dry_run = dry_run
        self._changes = Changes()
        self._destination = Destination(self._to)
        self._sent_paths: set[str] = set()
        # The sandbox's name for what is downloaded, and whether that is a single file.
        self._top = "."
        self._is_single = False
        # Names that are left out with all that is in them, and host paths that count as removed.
        self._closed: set[str] = set()
        self._removed: set[str] = set()
        self._new_folders: list[tuple[str, int]] = []
        self._room = MAX_FOLDER_BYTES

    async def run(self, session: SessionCalls, path: str) -> Changes:
        top, self._top = await session.stat_file(path), remote.name_in(session, path)
        if any(map(is_git, self._to.split(os.sep))):
            raise InvalidRequestError(f"{self._to} is in a .git folder, where download never writes.")
        if top.kind == pb.FILE_KIND_FOLDER:
            await self._get_folder(session, path)
        elif top.kind == pb.FILE_KIND_FILE:
            await self._get_file(session, top)
        else:
            raise SandboxFileError(f"Cannot download {path!r}: it is neither a file nor a folder.")
        for names in vars(self._changes).values():
            names[:] = sorted(set(names))
        return self._changes

    async def _get_folder(self, session: SessionCalls, path: str) -> None:
        if self._to_exists and not self._to_is_folder:
            raise SandboxNotADirectoryError(f"Cannot download a folder to {self._to}, which is a file.")
        await self._learn_uploads(session, path, lambda name: name)
        closed = [".git", *self._ignored.folder_names]
        listing, _, _ = await session.receive_pieces(path, remote.gather, closed_folders=closed)
        wanted, links = await session.waiting.call(lambda: self._prepare(listing))
        self._changes.skipped.extend(await remote.fetch(session, path, wanted, self._receive))
        await session.waiting.call(lambda: self._finish(links))
        if self._delete:
            # Only now, so that a download that fails does not leave a renamed file under neither name.
            await session.waiting.call(lambda: self._remove_deleted(listing, lambda _: True))

    async def _get_file(self, session: SessionCalls, top: pb.FileEntry) -> None:
        _check_sizes({self._top: top.size})
        if self._to_is_folder:
            folder, name = self._to, posixpath.basename(self._top)
        else:
            folder, name = os.path.split(self._to)
        self._destination, self._is_single = Destination(folder), True
        source, source_name = posixpath.split(top.path)
        await self._learn_uploads(session, source, {source_name: name}.get)
        if await remote.fetch(session, source, [source_name], lambda _, *file: self._receive(name, *file)):
            self._changes.skipped.append(name)

    async def _learn_uploads(
        self, session: SessionCalls, folder: str, ours: Callable[[str], str | None]
    ) -> None:
        """Find what came from the place where it would go. `ours` gives a name's counterpart there."""
        origins = await remote.origins(session, folder) if self._ledger.attached else {}
        for theirs, entry in origins.items():
            if (name := ours(theirs)) is not None and remote.is_relative(name):
                path, fingerprint = self._path(name), fingerprint_in(entry.origin)
                if entry.origin == upload_origin(fingerprint, path):
                    kind = pb.FILE_KIND_FOLDER if fingerprint == FOLDER_FINGERPRINT else pb.FILE_KIND_FILE
                    file = HostFile(path, kind, fingerprint=fingerprint, settled=False)
                    self._ledger.adopt(self._theirs(name), file)
        self._sent_paths = {file.path for file in self._ledger.given.values()}

    def _path(self, name: str) -> str:
        """For looking up only. `Destination` says whether it is safe to write there."""
        return os.path.join(self._destination.root, name.replace("/", os.sep))

    def _theirs(self, name: str) -> str:
        return self._top if self._is_single else remote.join(self._top, name)

    def _baseline(self, name: str, path: str) -> HostFile | None:
        return self._ledger.given_from(self._theirs(name), path) or self._ledger.baselines.get(path)

    def _prepare(self, listing: dict[str, pb.FolderEntry]) -> tuple[list[str], dict[str, str]]:
        """Do all that needs no contents. Return the files to fetch, and the links with their targets."""
        entries = {name: entry for name, entry in sorted(listing.items()) if self._admit(name, entry)}
        files = {name: entry for name, entry in entries.items() if entry.kind == pb.FILE_KIND_FILE}
        unknown = {name: entry.size for name, entry in files.items() if not self._known(name, entry)}
        _check_sizes(unknown)
        if not self._dry_run:
            with self._trying("."):
                os.makedirs(self._to, exist_ok=True)
        if self._delete:
            self._remove_deleted(listing, _in_the_way_of(listing))
        wanted, links = [], {}
        for name, entry in entries.items():
            if not self._closed.isdisjoint(remote.parents(name)):
                continue
            with self._trying(name):
                path = self._destination.claim(name)
                if entry.kind == pb.FILE_KIND_FOLDER:
                    self._make_folder(name, path, entry)
                elif (known := self._known(name, entry)) and self._wants(name, path, known) is None:
                    continue
                elif entry.kind == pb.FILE_KIND_LINK:
                    links[name] = from_wire(entry.target)
                else:
                    wanted.append(name)
        return wanted, links

    def _admit(self, name: str, entry: pb.FolderEntry) -> bool:
        if not self._closed.isdisjoint(remote.parents(name)):
            return False
        is_plain = entry.kind in (pb.FILE_KIND_FILE, pb.FILE_KIND_FOLDER, pb.FILE_KIND_LINK)
        if remote.is_relative(name) and self._ignored(name, entry.kind == pb.FILE_KIND_FOLDER):
            self._closed.add(name)
            return False
        with self._trying(name):
            if (
                entry.problem
                or not is_plain
                or not remote.is_relative(name)
                or is_git(posixpath.basename(name))
            ):
                raise SandboxFileError(entry.problem)
            return True
        return False

    def _known(self, name: str, entry: pb.FolderEntry) -> str:
        """The fingerprint of a file that is as it was when it was sent from the place where it would go."""
        path, fingerprint = self._path(name), fingerprint_in(entry.origin)
        was = self._baseline(name, path)
        is_known = was is not None and was.fingerprint == fingerprint
        return fingerprint if is_known and (path in self._sent_paths or os.path.lexists(path)) else ""

    @contextlib.contextmanager
    def _trying(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not remote.is_about_one_file(error):
                raise
            if isinstance(error, NotADirectoryError | FileExistsError | IsADirectoryError):
                self._changes.conflicts.append(name)
            elif isinstance(error, SandgateError) or (error.errno in _OF_ONE_NAME and name != "."):
                self._changes.skipped.append(name)
            else:
                message = f"Cannot write {name!r} in {self._to}: {error.strerror}. Each file there is whole."
                raise SandboxFileError(message) from error
            self._closed.add(name)

    def _remove_deleted(self, listing: dict[str, pb.FolderEntry], is_due: Callable[[str], bool]) -> None:
        above_all = "" if self._top == "." else posixpath.join(self._top, "")
        for theirs, was in sorted(self._ledger.given.items(), reverse=True):
            name, is_folder = theirs.removeprefix(above_all), was.kind == pb.FILE_KIND_FOLDER
            if theirs != self._theirs(name) or was.path != self._path(name) or was.path in self._removed:
                continue
            stays = name in listing and (listing[name].kind == pb.FILE_KIND_FOLDER) == is_folder
            if stays or any(map(is_git, name.split("/"))) or self._ignored(name, is_folder):
                continue
            if any(above in self._closed or self._ignored(above, True) for above in remote.parents(name)):
                continue
            if not is_due(name):
                continue
            with self._trying(name):
                self._remove(name, self._destination.locate(name), was)
        # Folders that were found to be real may be gone now.
        self._destination = Destination(self._to, self._removed if self._dry_run else ())

    def _remove(self, name: str, path: str, was: HostFile) -> None:
        now = HostFile.at(path)
        if now is not None and now.identify(was) != was.fingerprint:
            self._changes.conflicts.append(name)
            return
        if now is not None and now.kind == pb.FILE_KIND_FOLDER:
            if not self._removed.issuperset(os.path.join(path, child) for child in os.listdir(path)):
                return
            if not self._dry_run:
                os.rmdir(path)
        elif now is not None:
            if not self._dry_run:
                os.unlink(path)
            self._changes.deleted.append(name)
        self._removed.add(path)
        if not self._dry_run:
            del self._ledger.given[self._theirs(name)]
            self._ledger.baselines.pop(path, None)
            self._ledger.saved(self._theirs(name), None)

    def _is_gone(self, path: str) -> bool:
        if self._dry_run and not self._removed.isdisjoint((path, *map(str, PurePath(path).parents))):
            return True
        return stamp_at(path) is None

    def _make_folder(self, name: str, path: str, entry: pb.FolderEntry) -> None:
        stamp = None if self._is_gone(path) else stamp_at(path)
        if stamp is None and not self._dry_run and (path in self._removed or path not in self._sent_paths):
            os.makedirs(path)
            self._new_folders.append((path, entry.modified_ns))
        elif stamp is not None and not stat.S_ISDIR(stamp[0]):
            raise SandboxFileError("a link is in its way") if stat.S_ISLNK(stamp[0]) else FileExistsError()

    def _wants(self, name: str, path: str, fingerprint: str) -> list[str] | None:
        """Return the list of Changes in which the file belongs if it is to be written."""
        is_gone = self._is_gone(path)
        now = None if is_gone else HostFile.at(path)
        was = None if path in self._removed else self._baseline(name, path)
        if now is not None and now.identify(was) == fingerprint:
            if was is None or was.fingerprint != fingerprint:
                self._record(name, now)
            return None
        if is_gone:
            # What was only downloaded may be fetched again. What was sent and then deleted here stays so.
            is_free = was is None or path not in self._sent_paths
        elif now is None or now.kind == pb.FILE_KIND_FOLDER:
            is_free = False
        elif was is not None:
            is_free = now.fingerprint == was.fingerprint
        elif now.kind == pb.FILE_KIND_LINK:
            raise SandboxFileError("a link is in its way")
        else:
            # In a folder that was sent, this is new or was left out, and the sandbox has never seen it.
            is_free = not self._ledger.is_in_a_source(path)
        if not is_free:
            self._changes.conflicts.append(name)
            return None
        return self._changes.added if is_gone else self._changes.changed

    def _receive(self, name: str, entry: pb.FolderEntry, chunks: Iterator[bytes]) -> None:
        with self._trying(name), contextlib.ExitStack() as stack:
            path = self._destination.locate(name)
            partial = None if self._dry_run else stack.enter_context(beside(path))
            digest = store(self._counted(capped(chunks, min(MAX_FILE_BYTES, self._room))), partial)
            fingerprint = file_fingerprint(digest, entry.executable)
            # Decided only now, so that an edit on the host during the transfer counts.
            if (names := self._wants(name, path, fingerprint)) is None:
                return
            if partial is not None:
                _set_mode(partial, path, entry.executable)
                _set_time(partial, entry.modified_ns)
                os.replace(partial, path)
                if (file := HostFile.at(path)) is not None:
                    file.fingerprint = file_fingerprint(digest, file.executable)
                    file.executable = entry.executable
                    self._record(name, file)
            names.append(name)

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._room -= len(chunk)
            yield chunk

    def _finish(self, links: dict[str, str]) -> None:
        # After the files, so that no file's way can lead through a link that the sandbox made.
        made: dict[str, tuple[str, list[str]]] = {}
        inward: set[str] | None = None
        for name, target in links.items():
            with self._trying(name):
                self._destination.check_link(name, target)
                path = self._destination.locate(name)
                if (names := self._wants(name, path, link_fingerprint(target))) is None:
                    continue
                if self._dry_run:
                    names.append(name)
                    continue
                with beside(path) as partial:
                    os.symlink(target.replace("/", os.sep), partial)
                    if inward is None and os.path.isdir(partial):
                        inward = self._destination.inward_links()
                    os.replace(partial, path)
                made[name] = path, names
        self._confirm_links(made, inward or set())
        for path, modified_ns in self._new_folders:
            _set_time(path, modified_ns)

    def _confirm_links(self, made: dict[str, tuple[str, list[str]]], inward: set[str]) -> None:
        """A link to a folder can change where another link leads, such as on to a link of the host's own.

        A new link that now leads out is removed. If an older one does, all new links to folders are.
        """
        stays_inside, paths = self._destination.stays_inside, {path for path, _ in made.values()}
        unsafe = {path for path in paths if not stays_inside(path)}
        if not all(map(stays_inside, inward - paths)):
            unsafe.update(filter(os.path.isdir, paths))
        for name, (path, names) in made.items():
            with self._trying(name):
                if path in unsafe:
                    os.unlink(path)
                    if names is self._changes.changed:
                        self._changes.deleted.append(name)
                    raise SandboxFileError("it would make a link lead out of the folder")
                if (link := HostFile.at(path)) is not None:
                    self._record(name, link)
                names.append(name)

    def _record(self, name: str, file: HostFile) -> None:
        if self._dry_run:
            return
        ledger, theirs = self._ledger, self._theirs(name)
        ledger.matched(theirs, file)
        if ledger.is_at_home(theirs, file):
            # That copy is likelier to last than this one, which may be in a temporary folder.
            ledger.unsaved.pop(theirs, None)
        # Outside the workspace, only what was uploaded is work. The rest comes with the image.
        elif not theirs.startswith("/") or any(remote.is_within(theirs, top) for top in ledger.uploads):
            ledger.saved(theirs, file)


def _in_the_way_of(listing: dict[str, pb.FolderEntry]) -> Callable[[str], bool]:
    """Tells whether a deleted name, or a folder above it, holds the place of something in the listing."""
    taken = set(map(folded, listing))

    def is_in_the_way(name: str) -> bool:
        return folded(name) in taken or any(
            folded(above) in taken and (above not in listing or listing[above].kind != pb.FILE_KIND_FOLDER)
            for above in remote.parents(name)
        )

    return is_in_the_way


def _check_sizes(sizes: dict[str, int]) -> None:
    remedy = "Nothing was written. Leave some out with exclude=, or download it in parts."
    for name, size in sizes.items():
        if size > MAX_FILE_BYTES:
            raise LimitExceededError(f"{name[:200]!r} is over the limit of 1 GiB for a file. {remedy}")
    if (total := sum(sizes.values())) > MAX_FOLDER_BYTES:
        raise LimitExceededError(f"{total // MIB:,} MiB are over the limit of 4 GiB for a download. {remedy}")


def _set_mode(partial: str, path: str, executable: bool) -> None:
    """Keep the permissions of the file that is replaced, but for whether it can be run."""
    if HAS_MODES:
        old = stamp_at(path)
        mode = (old[0] if old is not None and stat.S_ISREG(old[0]) else os.stat(partial).st_mode) & 0o777
        if executable != bool(mode & stat.S_IXUSR):
            mode = mode | stat.S_IXUSR | (mode & 0o044) >> 2 if executable else mode & ~0o111
        os.chmod(partial, mode)


def _set_time(path: str, modified_ns: int) -> None:
    with contextlib.suppress(OSError, OverflowError):
        os.utime(path, ns=(modified_ns, modified_ns))
