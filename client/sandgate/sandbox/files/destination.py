"""Writes under a host folder what a sandbox sent. Every name, link and size is the sandbox's word."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import sys
import unicodedata
import uuid
from collections.abc import Container, Iterable, Iterator

from ...errors import SandboxFileError
from .host import Tree, is_under

MAX_DEPTH = 32

_ON_WINDOWS = os.name == "nt"
_FOLDS_CASE = sys.platform in ("darwin", "win32")
# Streams, wildcards, endings that Windows drops, and devices. Python has os.path.isreserved only from 3.13.
_RESERVED_ON_WINDOWS = re.compile(
    r'[:*?"<>|]|[. ]$|^(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\.|$)', re.IGNORECASE
)
_NEVER_IN_A_NAME = re.compile(r"[\\\x00-\x1f\x7f-\x9f]")
# Windows also knows the folder by its short name, and with dots, spaces or a stream's name after it.
_GIT = re.compile(r"(\.git|git~\d+)[. ]*(:.*)?", re.DOTALL)


def is_git(part: str) -> bool:
    if not part.isascii():  # macOS passes over invisible characters.
        part = "".join(c for c in unicodedata.normalize("NFKC", part) if unicodedata.category(c) != "Cf")
    return _GIT.fullmatch(part.casefold()) is not None


def folded(name: str) -> str:
    """The same for names that the host takes for one file."""
    return unicodedata.normalize("NFD", name).casefold() if _FOLDS_CASE else name


def _is_plain_name(part: str) -> bool:
    if part in ("", ".", "..") or _NEVER_IN_A_NAME.search(part) or is_git(part):
        return False
    return not (_ON_WINDOWS and _RESERVED_ON_WINDOWS.search(part))


class Destination:
    """For one transfer into `root`, which has no links in its own path."""

    def __init__(self, root: str, as_if_gone: Container[str] = ()) -> None:
        """`as_if_gone` is for a dry run, which writes nothing: the paths that it would have removed."""
        self.root = root
        self._as_if_gone = as_if_gone
        self._real_folders = {root}
        self._spellings: dict[str, str] = {}

    def locate(self, name: str) -> str:
        """Where `name` goes. It refuses any way out, on any system. The last part may be a link."""
        parts = name.split("/")
        if len(parts) > MAX_DEPTH or not all(map(_is_plain_name, parts)):
            raise SandboxFileError("its name is not safe to use on the host")
        path = self.root
        for part in parts:
            if path in self._as_if_gone:
                return os.path.join(self.root, *parts)
            if path not in self._real_folders and os.path.lexists(path):
                # realpath also sees through Windows' junctions and short names.
                if os.path.islink(path) or os.path.normcase(os.path.realpath(path)) != os.path.normcase(path):
                    raise SandboxFileError("a link is in its way on the host")
                if os.path.isdir(path):
                    self._real_folders.add(path)
            path = os.path.join(path, part)
        return path

    def claim(self, name: str) -> str:
        """Like `locate`, but it refuses a second name that the host would take for the same file."""
        path = self.locate(name)
        if _FOLDS_CASE and self._spellings.setdefault(folded(name), name) != name:
            raise SandboxFileError("the host cannot tell its name from another's")
        return path

    def check_link(self, name: str, target: str) -> None:
        """Allow only a way that first goes up, no further than `root`, and then down.

        A ".." after a name could leave through another link, even one that is made later.
        """
        parts = [part for part in target.split("/") if part not in ("", ".")]
        up = next((index for index, part in enumerate(parts) if part != ".."), len(parts))
        is_plain = target[:1] not in ("", "/") and all(map(_is_plain_name, parts[up:]))
        way = os.path.join(os.path.dirname(self.locate(name)), *parts)
        if not (is_plain and up <= name.count("/") and self.stays_inside(way)):
            raise SandboxFileError("it is a link that leads out of the folder")

    def stays_inside(self, path: str) -> bool:
        """Whether following every link ends under `root`, and not in a .git folder."""
        real = os.path.realpath(path)
        return is_under(real, self.root) and not any(map(is_git, real[len(self.root) :].split(os.sep)))

    def inward_links(self) -> set[str]:
        """The paths of all links under `root` that stay inside, whoever made them."""
        stamps = Tree.scan(self.root, leaves_out=lambda name, _: is_git(name.rpartition("/")[2])).stamps
        names = (name for name, stamp in stamps.items() if stat.S_ISLNK(stamp[0]))
        return set(filter(self.stays_inside, (os.path.join(self.root, *name.split("/")) for name in names)))


@contextlib.contextmanager
def beside(path: str) -> Iterator[str]:
    """A name for what will replace `path`. Replacing also leaves a hard link's other names alone."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".sandgate-{uuid.uuid4().hex}")
    try:
        yield partial
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)


def store(chunks: Iterable[bytes], path: str | None) -> str:
    """Write a new file, unless `path` is None, and return the digest."""
    digest = hashlib.sha256()
    with contextlib.nullcontext() if path is None else open(path, "xb") as file:
        for chunk in chunks:
            digest.update(chunk)
            if file is not None:
                file.write(chunk)
    return digest.hexdigest()
