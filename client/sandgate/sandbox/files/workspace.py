"""A Sandbox's files through every replacement: what goes in, what comes out, and what to say of a loss."""

from __future__ import annotations

import logging
import os
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from executor_api.v1.files_pb2 import FILE_KIND_FOLDER

from ...client.session.calls import SessionCalls
from ...errors import (
    InvalidRequestError,
    SandboxFileError,
    SandboxFileNotFoundError,
    SandboxIsADirectoryError,
    SandboxReplacedError,
    UnenforceableError,
)
from ..attempts import Blame
from . import remote
from .host import HostFile, Tree, upload_origin
from .ignoring import Ignored
from .inputs import NOT_SENT, InputFiles
from .ledger import Ledger, listed
from .outputs import OutputFiles, OutputsMark
from .sharing import Share

_logger = logging.getLogger("sandgate")


@dataclass(frozen=True)
class WorkspaceMark:
    """What the client knew of the files at one moment."""

    ledger: Ledger = field(default_factory=Ledger)
    inputs: Mapping[str, HostFile] = field(default_factory=dict)
    outputs: OutputsMark = field(default_factory=OutputsMark)
    output_dir: str = ""
    # Where only the sandbox knows which inputs it has, or only a saved file, by their fingerprints.
    attached: bool = False
    held: Mapping[str, str] = field(default_factory=dict)


class Workspace:
    def __init__(self, named: Mapping[str, Path], output_dir: Path | None) -> None:
        self.ledger = Ledger()
        self.inputs = InputFiles(named, output_dir, self.ledger)
        self.outputs = None if output_dir is None else OutputFiles(output_dir, self.inputs, self.ledger)
        # Whether the present sandbox has had the inputs and what was to be put back.
        self.filled = False
        # Stands for the present sandbox.
        self.token = object()
        # Called when the host has changed the workspace.
        self.on_change: Callable[[], None] = lambda: None
        # The backups that the present sandbox had from its start.
        self._recovered: Collection[str] = ()
        self._overwritten: dict[str, None] = {}
        self._warned = ""
        self._blame = Blame()
        self._shares: weakref.WeakKeyDictionary[Workspace, Share] = weakref.WeakKeyDictionary()

    def mark_replaced(self, *, attached: bool = False) -> None:
        self.filled, self.token, self._recovered = False, object(), ()
        self._shares.clear()
        self.ledger.mark_replaced()
        self.ledger.attached = attached
        self.inputs.forget(attached=attached)
        if self.outputs is not None:
            self.outputs.forget()

    def clear(self) -> None:
        self.ledger.clear()
        self._overwritten.clear()

    def share_with(self, other: Workspace) -> Share:
        return self._shares.setdefault(other, Share())

    def mark(self) -> WorkspaceMark:
        outputs = OutputsMark() if self.outputs is None else self.outputs.mark()
        return WorkspaceMark(self.ledger.copy(), dict(self.inputs.sent), outputs, self.inputs.output_dir)

    def since(self, mark: WorkspaceMark) -> list[str]:
        """What the caller has uploaded or written since then."""
        now, then = self.ledger, mark.ledger
        names = [
            *(n for n in now.uploads if n not in then.uploads),
            *(n for n in now.unsaved if n not in then.unsaved),
        ]
        return [name for name in names if not name.startswith("/")]

    async def go_to(self, session: SessionCalls, mark: WorkspaceMark, *, is_copy: bool = False) -> None:
        """The workspace is as it was then. With `is_copy`, that was in another sandbox."""
        self.inputs.go_to(mark.inputs, mark.ledger)
        self.ledger.go_to(mark.ledger)
        if mark.attached:
            self.inputs.forget(attached=True)
        if is_copy:
            self.inputs.assume(mark.held)
            # Otherwise the other sandbox's outputs could come in as inputs.
            self.inputs.output_dir = self.inputs.output_dir or mark.output_dir
            self._recovered = self.ledger.recover(mark.ledger)
        if self.outputs is not None:
            await self.outputs.go_to(session, None if is_copy else mark.outputs)

    async def recover(self, session: SessionCalls, mark: WorkspaceMark) -> None:
        """A new sandbox has the workspace of that time. Give it what the host has had since."""
        self.inputs.go_to(mark.inputs)
        self._recovered = self.ledger.recover(mark.ledger)
        if self.outputs is not None:
            await self.outputs.go_to(session, mark.outputs)
        await self.send(session)

    def host_changed(self, names: Collection[str]) -> None:
        if names:
            self.on_change()
        if self.outputs is not None:
            self.outputs.host_changed(names)

    async def send(self, session: SessionCalls) -> None:
        """Send the inputs that have changed, and to a new sandbox also the backups."""
        if self.inputs.named and (update := await self.inputs.send(session)) is not None:
            self.host_changed(update.edits if self.filled else update.found)
            self._overwritten.update(dict.fromkeys(update.overwritten))
        if not self.filled:
            if self.ledger.backups:
                await self._put_back(session)
            self.filled, self._blame = True, Blame()
        self.report_losses()

    async def _put_back(self, session: SessionCalls) -> None:
        ledger = self.ledger
        await session.waiting.call(lambda: ledger.check_backups(quickly=False, but=self._recovered))

        def origin(name: str, fingerprint: str) -> str:
            file, is_edit = ledger.backups[name]
            return "" if is_edit or file is None else upload_origin(fingerprint, file.path)

        for edits in ledger.to_put_back(but=self._recovered):
            held_bytes = sum(self.inputs.sent[name].size for name in edits if name in self.inputs.sent)
            try:
                try:
                    await remote.put(session, edits, origin, held_bytes=held_bytes)
                except UnenforceableError:
                    await remote.put_singly(session, edits)
            except (SandboxFileError, InvalidRequestError):
                # They may be what fills the disk, and then no later sandbox could be used.
                ledger.give_up(edits)
            except SandboxReplacedError as error:
                # Or what ends the sandbox.
                if self._blame.add(error):
                    ledger.give_up(edits)
                raise
            self.host_changed(edits)

    async def upload(self, session: SessionCalls, root: str, to: str, ignored: Ignored) -> list[str]:
        def scan() -> tuple[dict[str, HostFile], list[str]]:
            return Tree.scan(root, leaves_out=ignored).files(any_name=session.info.capabilities.processes)

        top, (files, left_out) = remote.name_in(session, to), await session.waiting.call(scan)
        if "" not in files or "" in left_out:
            raise SandboxFileNotFoundError(f"{root} is not a file or a readable folder on this machine.")
        if (top in (".", "/") or to.endswith("/")) and files[""].kind != FILE_KIND_FOLDER:
            raise SandboxIsADirectoryError(f"{to!r} is a folder. Give the path that the file is to have.")
        edits = {remote.join(top, name) or ".": file for name, file in files.items()}
        held = [backup.file for name in edits if (backup := self.ledger.backups.get(name))]
        self.host_changed(edits)
        held_bytes = sum(file.size for file in held if file is not None)

        def origin(name: str, fingerprint: str) -> str:
            return upload_origin(fingerprint, edits[name].path)

        overwritten = await remote.put(session, edits, origin, held_bytes=held_bytes)
        self._overwritten.update(dict.fromkeys(overwritten))
        self.report_losses()
        self.ledger.add_source(root)
        self.ledger.uploads[top] = None
        for name, file in edits.items():
            if file.fingerprint:
                self.ledger.sent(name, file)
                self.ledger.saved(name, file, is_edit=False)
        if left_out:
            _logger.warning(NOT_SENT, root, listed(left_out, 5))
        return sorted(left_out)

    def kept(self) -> list[str]:
        """Phrases for the model, about the files that a new sandbox has."""
        self.ledger.check_backups(quickly=True)
        phrases = []
        if given := [*self.inputs.named, *self.ledger.uploads]:
            phrases.append(f"the files that you were given ({listed(given)})")
        if edits := self.ledger.edits():
            phrases.append(f"your files and edits as they were last copied to the user ({listed(edits)})")
        return phrases

    def take_losses(self) -> str:
        """Sentences about work on files that is gone, and of which the model has not been told."""
        losses, self._warned = self.report_losses(), ""
        self.ledger.lost.clear()
        self._overwritten.clear()
        self.inputs.renamed.clear()
        return losses

    def report_losses(self) -> str:
        """Warn the caller at once, since there may be no further step. The model is still to be told."""
        sentences = []
        if lost := self.ledger.lost:
            sentences.append(f"These files, or the latest changes to them, are lost: {listed(lost)}.")
        if replaced := self._overwritten:
            sentences.append(f"The user's files replaced the sandbox's edits to: {listed(replaced)}.")
        if moves := [f"{old} to {new}" for old, new in self.inputs.renamed.items()]:
            sentences.append(f"To make way for the user's files, these were renamed: {listed(moves)}.")
        losses = " ".join(sentences)
        if losses and losses != self._warned:
            _logger.warning("%s", losses)
        self._warned = losses
        return losses


def host_path(given: str | os.PathLike[str], argument: str) -> tuple[str, str]:
    """The real path, and the last name of the given one. A missing folder keeps its final slash."""
    if not isinstance(given, str | os.PathLike) or not os.fspath(given) or "\0" in os.fspath(given):
        raise InvalidRequestError(f"{argument} must be a path on this machine, not {given!r}.")
    path = os.path.abspath(os.path.expanduser(given))
    is_new_folder = os.fspath(given).endswith(("/", os.sep)) and not os.path.lexists(path)
    return os.path.realpath(path) + (os.sep if is_new_folder else ""), os.path.basename(path)
