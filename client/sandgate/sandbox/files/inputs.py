"""Keeps the host's `files` current in the workspace."""

from __future__ import annotations

import logging
import os
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from executor_api.v1.files_pb2 import FILE_KIND_FOLDER, FILE_KIND_LINK, FolderEntry

from ...client.session.calls import SessionCalls
from ...client.session.folders import to_wire
from ...client.session.transfers import check_size
from ...errors import ConfigurationError, SandboxFileError, UnenforceableError
from . import remote
from .host import HostFile, HostPath, Tree, fingerprint_in, path_tag
from .ledger import Ledger, listed

Files = HostPath | Iterable[HostPath] | Mapping[str, HostPath]

NOT_SENT = (
    "Not sent from %s: %s. A link must stay inside the folder, a folder must be readable, "
    "and devices, sockets and on Wasm names that are not UTF-8 cannot be sent."
)
_logger = logging.getLogger("sandgate")


def name_files(files: Files) -> dict[str, Path]:
    """Each file or folder, by its path in the workspace."""
    pairs: list[tuple[str | None, HostPath]]
    if isinstance(files, Mapping):
        pairs = list(files.items())
    else:
        pairs = [(None, path) for path in ([files] if isinstance(files, str | os.PathLike) else files)]
    named: dict[str, Path] = {}
    for name, given in pairs:
        if not isinstance(given, str | os.PathLike):
            raise ConfigurationError(
                f"files: takes paths on this machine, not {type(given).__name__}. "
                "To send contents, call write_file."
            )
        path = Path(os.path.abspath(os.path.expanduser(given)))
        if not (path.is_file() or path.is_dir()):
            raise ConfigurationError(f"files: {path} is not a file or folder on this machine.")
        target = PurePosixPath(path.name if name is None else name)
        if target.is_absolute() or ".." in target.parts or not (target.parts or (name and path.is_dir())):
            raise ConfigurationError(
                f"files: {str(target)!r}, the name for {path}, is not inside the workspace."
            )
        if named.setdefault(str(target), path) != path:
            raise ConfigurationError(
                f"files: {named[str(target)]} and {path} would both be {str(target)!r} in the workspace. "
                'Name them with a dict: files={"a.csv": ..., "b.csv": ...}.'
            )
    return named


@dataclass
class Update:
    """What brings the workspace up to date."""

    trees: dict[str, Tree]
    found: dict[str, HostFile] = field(default_factory=dict)
    edits: dict[str, HostFile | None] = field(default_factory=dict)
    # Files that changed on the host only because the sandbox's own were copied there.
    echoes: list[str] = field(default_factory=list)
    # Files whose contents are new on the host, or which were deleted there.
    changed: list[str] = field(default_factory=list)
    overwritten: list[str] = field(default_factory=list)


class InputFiles:
    def __init__(self, named: Mapping[str, Path], output_dir: Path | None, ledger: Ledger) -> None:
        self.named = named
        # The host's files as they were last sent, to this sandbox or an earlier one.
        self.sent: dict[str, HostFile] = {}
        self.output_dir = str(output_dir or "")
        # The new name of each file or folder of the code's that was in the way, until the model is told.
        self.renamed: dict[str, str] = {}
        self._ledger = ledger
        # The latest scan, if the same again would prove that nothing has changed.
        self._trees: dict[str, Tree] | None = None
        self._is_new = True
        self._may_have_some = False
        self._left_out: set[str] = set()
        # The fingerprints of files that the host has only because the sandbox's own were copied there.
        self._echoes: dict[str, str] = {}
        # What another program had sent to the sandbox whose state this one loaded.
        self._loaded: dict[str, FolderEntry] = {}

    def forget(self, *, attached: bool = False) -> None:
        """The sandbox is another one. If it was attached to, an earlier client may have filled it."""
        self._trees, self._is_new, self._may_have_some = None, True, attached
        self._loaded, self.renamed = {}, {}

    def go_to(self, sent: Mapping[str, HostFile], then: Ledger | None = None) -> None:
        """The sandbox has what was `sent`. With `then`, what downloads have done since is not sent back."""
        now, self.sent, ledger = self.sent, dict(sent), self._ledger
        if then is not None:
            for name, file in sent.items():
                if file.path not in ledger.baselines and not ledger.edited_since(then, file.path):
                    del self.sent[name]
            for name, file in now.items():
                if self._echoes.get(name) == file.fingerprint and not ledger.edited_since(then, file.path):
                    self.sent[name] = file
        self._trees, self._is_new = None, False

    def assume(self, fingerprints: Mapping[str, str]) -> None:
        self._loaded = {name: FolderEntry(origin=fingerprint) for name, fingerprint in fingerprints.items()}

    async def send(self, session: SessionCalls) -> Update | None:
        """Bring the workspace up to date, and return what that took."""
        trees = await session.waiting.call(self._scan)
        if trees == self._trees:
            return None
        held = await remote.origins(session, "") if self._may_have_some else self._loaded
        update = await session.waiting.call(
            lambda: self._plan(trees, held, session.info.capabilities.processes)
        )
        if update.edits or update.echoes:
            await self._put(session, update)
        self._record(update)
        return update

    def _scan(self) -> dict[str, Tree]:
        trees, earlier = {}, self._trees or {}
        for name, path in self.named.items():
            tree = earlier.get(name)
            if tree is None or not tree.is_unchanged_file(path):
                # Without leaving out the output folder, each output would come back as an input.
                tree = Tree.scan(os.path.realpath(path), self.output_dir)
            trees[name] = tree
        return trees

    def _plan(self, trees: dict[str, Tree], held: Mapping[str, FolderEntry], any_name: bool) -> Update:
        update = Update(trees)
        for top, tree in trees.items():
            files, left_out = tree.files(any_name=any_name)
            update.found.update({remote.join(top, name) or ".": file for name, file in files.items()})
            if news := [name or "." for name in left_out if remote.join(top, name) not in self._left_out]:
                self._left_out.update(remote.join(top, name) for name in left_out)
                _logger.warning(NOT_SENT, tree.root, listed(news, 5))
        for name, file in update.found.items():
            check_size(file.path, file.size)
            before, backup = self.sent.get(name), self._ledger.backups.get(name)
            changed = before is None or file.identify(before) != before.fingerprint
            copy = backup.file if backup is not None else None
            if name in held and fingerprint_in(held[name].origin) == file.identify():
                continue
            is_echo = (
                changed and copy is not None and (copy.path, copy.fingerprint) == (file.path, file.identify())
            )
            if changed:
                update.changed.append(name)
            if is_echo and not self._is_new:
                update.echoes.append(name)
            elif changed or self._is_new:
                update.edits[name] = file
        gone = list(self.sent.keys() - update.found.keys())
        # What an earlier client sent from these same folders, and the host has deleted since.
        tags = {path_tag(tree.root) for tree in trees.values()}
        gone += [
            name
            for name, entry in held.items()
            if entry.as_written and entry.origin.partition(" ")[2] in tags and name not in update.found
        ]
        update.edits.update(dict.fromkeys(gone))
        update.changed += gone
        return update

    async def _put(self, session: SessionCalls, update: Update) -> None:
        tags = {top: path_tag(tree.root) for top, tree in update.trees.items()}

        def origin(name: str, fingerprint: str) -> str:
            top = next((part for part in (name, *remote.parents(name)) if part in tags), ".")
            return f"{fingerprint} {tags[top]}"

        marks = [
            FolderEntry(path=to_wire(name), origin=origin(name, file.fingerprint), modified_ns=file.stamp[2])
            for name in update.echoes
            for file in [update.found[name]]
        ]
        held_bytes = (
            0 if self._is_new else sum(self.sent[name].size for name in update.edits if name in self.sent)
        )
        try:
            if self._may_have_some or not self._is_new:
                marks += await self._make_way(session, update)
            update.overwritten += await remote.put(
                session, update.edits, origin, held_bytes=held_bytes, marks=marks
            )
        except UnenforceableError:
            await remote.put_singly(session, update.edits, self.sent)
        except BaseException:
            # Some have arrived, and will be neither sent again nor counted against the room that is left.
            self._may_have_some = True
            raise

    async def _make_way(self, session: SessionCalls, update: Update) -> list[FolderEntry]:
        """Deal with what the code has made where the host now has something else.

        Return marks for the files that will be replaced, so that the sandbox reports those that differ.
        """
        coming = {name: file.kind for name, file in update.edits.items() if file is not None and name != "."}
        wants_folder = {above: True for name in coming for above in remote.parents(name)}
        wants_folder |= {name: kind == FILE_KIND_FOLDER for name, kind in coming.items()}
        changed_kind = [
            name for name, kind in coming.items() if name in self.sent and self.sent[name].kind != kind
        ]
        if changed_kind:
            # What remains after this is the code's own.
            gone = [*changed_kind, *(name for name, file in update.edits.items() if file is None)]
            update.overwritten += await remote.put(session, dict.fromkeys(gone), lambda *_: "")
        marks, moved = [], set[str]()
        for name, entry in (await remote.look(session, wants_folder)).items():
            if not moved.isdisjoint(remote.parents(name)):
                continue
            if wants_folder[name] and entry.kind == FILE_KIND_LINK and await _is_folder(session, name):
                continue
            if wants_folder[name] != (entry.kind == FILE_KIND_FOLDER):
                folder, last = posixpath.split(name)
                aside = posixpath.join(folder, f"{last[:50]}-{os.urandom(3).hex()}")
                await session.move_file(name, aside)
                self._ledger.moved(name, aside)
                self.renamed[name] = aside
                moved.add(name)
            elif not (wants_folder[name] or entry.as_written or name in self.sent):
                marks.append(FolderEntry(path=to_wire(name), origin="unsent"))
        return marks

    def _record(self, update: Update) -> None:
        # One with no fingerprint was removed since the scan.
        self.sent = {name: file for name, file in update.found.items() if file.fingerprint}
        self._echoes.update((name, update.found[name].fingerprint) for name in update.echoes)
        self._loaded = {}
        for tree in update.trees.values():
            self._ledger.add_source(tree.root)
        for name in update.changed:
            copy, is_edit = self._ledger.backups.pop(name, (None, False))
            self._ledger.unsaved.pop(name, None)
            now = self.sent.get(name)
            if copy is None or (now is not None and now.fingerprint == copy.fingerprint):
                continue
            if copy.kind == FILE_KIND_FOLDER:
                if now is None or now.kind == FILE_KIND_FOLDER:
                    continue
                self._ledger.moved(name, None)
            # An old sandbox reports this itself.
            if self._is_new and is_edit:
                update.overwritten.append(name)
        for name, file in self.sent.items():
            self._ledger.sent(name, file)
        settled = len(self.sent) == len(update.found) and all(file.settled for file in self.sent.values())
        self._trees = update.trees if settled else None
        self._is_new = self._may_have_some = False


async def _is_folder(session: SessionCalls, link: str) -> bool:
    try:
        return (await session.stat_file(link)).kind == FILE_KIND_FOLDER
    except SandboxFileError:
        return False
