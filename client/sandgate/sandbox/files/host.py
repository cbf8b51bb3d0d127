"""Files on the host: finding them, telling whether they have changed, and reading them for a sandbox."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import operator
import os
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from executor_api.limits import CHUNK_BYTES
from executor_api.v1.files_pb2 import FILE_KIND_FILE, FILE_KIND_FOLDER, FILE_KIND_LINK, FileKind, FolderEntry

from ...client.session.folders import to_wire
from ...errors import SandboxFileError, SandboxPermissionError

HostPath = str | os.PathLike[str]
# Mode, size, the times of the last write and of the last change, and inode.
Stamp = tuple[int, int, int, int, int]

HAS_MODES = os.name != "nt"
FOLDER_FINGERPRINT = "folder"
# An edit this soon after the last one can leave a file's times as they were. Some disks count in seconds.
_SETTLED_NS = 100_000_000
_SETTLED_IN_SECONDS_NS = 2_000_000_000
_FOLDER: Stamp = (stat.S_IFDIR, 0, 0, 0, 0)
_KINDS = {stat.S_IFREG: FILE_KIND_FILE, stat.S_IFDIR: FILE_KIND_FOLDER, stat.S_IFLNK: FILE_KIND_LINK}
_stamp_of: Callable[[os.stat_result], Stamp] = operator.attrgetter(
    "st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino"
)
_NO_LINK = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


def file_fingerprint(digest: str, executable: bool) -> str:
    return digest + ("x" if executable and HAS_MODES else "")


def link_fingerprint(target: str) -> str:
    return hashlib.sha256(to_wire(target)).hexdigest() + "l"


def path_tag(path: str) -> str:
    """Stands for a host path, which is not the sandbox's business."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def upload_origin(fingerprint: str, path: str) -> str:
    """The sandbox keeps this note, from which a client that attaches later learns what was uploaded."""
    return f"{fingerprint} @{path_tag(path)}"


def fingerprint_in(origin: str) -> str:
    return origin.partition(" ")[0]


@dataclass(slots=True)
class HostFile:
    """A file, folder or link as it once was. One with no `path` is a folder or link of the sandbox's own."""

    path: str
    kind: FileKind.ValueType
    stamp: Stamp = _FOLDER
    # In the sandbox. The host's copy need not be.
    executable: bool = False
    target: str = ""
    # Stands for the contents and the executable bit. A file has one only after it has been read.
    fingerprint: str = ""
    # Whether any later edit will change the stamp.
    settled: bool = True

    @classmethod
    def stamped(cls, path: str, stamp: Stamp) -> HostFile | None:
        """None for a device or the like, and for a link that has gone."""
        kind = _KINDS.get(stat.S_IFMT(stamp[0]))
        if kind == FILE_KIND_FILE:
            changed = stamp[3] if HAS_MODES else stamp[2]
            settled = time.time_ns() - changed > (_SETTLED_NS if changed % 10**9 else _SETTLED_IN_SECONDS_NS)
            return cls(path, kind, stamp, HAS_MODES and bool(stamp[0] & stat.S_IXUSR), settled=settled)
        if kind == FILE_KIND_FOLDER:
            return cls(path, kind, stamp, fingerprint=FOLDER_FINGERPRINT)
        if kind == FILE_KIND_LINK:
            with contextlib.suppress(OSError):
                target = os.readlink(path).replace(os.sep, "/")
                return cls(path, kind, stamp, target=target, fingerprint=link_fingerprint(target))
        return None

    @classmethod
    def at(cls, path: str) -> HostFile | None:
        stamp = stamp_at(path)
        return None if stamp is None else cls.stamped(path, stamp)

    @property
    def size(self) -> int:
        return self.stamp[1] if self.kind == FILE_KIND_FILE else 0

    def identify(self, earlier: HostFile | None = None) -> str:
        """The fingerprint. The file is read unless it is plainly still `earlier`."""
        if not self.fingerprint:
            if earlier is not None and earlier.settled and earlier.stamp == self.stamp:
                self.fingerprint = earlier.fingerprint
            else:
                for _ in self._chunks():
                    pass
        return self.fingerprint

    def is_intact(self) -> bool:
        if self.kind == FILE_KIND_FOLDER or not self.path:
            return True
        now = HostFile.at(self.path)
        try:
            return now is not None and now.identify(self) == self.fingerprint
        except SandboxFileError:
            return False

    def pieces(self, name: str, origin: Callable[[str], str]) -> Iterator[FolderEntry]:
        """Nothing, if the file has gone. `origin` makes the last piece's origin from the fingerprint."""
        path, modified_ns = to_wire(name), self.stamp[2]
        for data, more in self._chunks() if self.kind == FILE_KIND_FILE else ((b"", False),):
            yield FolderEntry(
                path=path,
                kind=self.kind,
                modified_ns=modified_ns,
                executable=self.executable,
                target=to_wire(self.target),
                data=data,
                more=more,
                origin="" if more else origin(self.fingerprint),
            )

    def _chunks(self) -> Iterator[tuple[bytes, bool]]:
        """Each with whether more follow. A file that grows meanwhile is read as it was."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY | _NO_LINK)
            try:
                digest, left = hashlib.sha256(), self.size
                while True:
                    data = os.read(descriptor, min(left, CHUNK_BYTES))
                    left = left - len(data) if data else 0
                    digest.update(data)
                    if not left:
                        break
                    yield data, True
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            return
        except OSError as error:
            kind = SandboxPermissionError if isinstance(error, PermissionError) else SandboxFileError
            raise kind(f"Cannot read {self.path} on this machine: {error.strerror}.") from error
        self.fingerprint = file_fingerprint(digest.hexdigest(), bool(self.stamp[0] & stat.S_IXUSR))
        yield data, False


def stamp_at(path: str) -> Stamp | None:
    try:
        return _stamp_of(os.lstat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


@dataclass
class Tree:
    """What a host path holds, by relative name, with parents first. The path itself has the name ""."""

    root: str
    stamps: dict[str, Stamp]
    unreadable: list[str]

    @classmethod
    def scan(cls, root: str, but: str = "", leaves_out: Callable[[str, bool], bool] | None = None) -> Tree:
        """It runs before every step, so it leaves the work for each file to C. It skips the folder `but`."""
        top = stamp_at(root)
        tree = cls(root, {"": top} if top else {}, [])
        folders = [("", root)] if top and stat.S_ISDIR(top[0]) else []
        while folders:
            prefix, folder = folders.pop()
            try:
                names, stamps = _stamps_in(folder)
                found = dict(zip(map(prefix.__add__, names), stamps, strict=True))
                if leaves_out is not None:
                    found = {name: s for name, s in found.items() if not leaves_out(name, stat.S_ISDIR(s[0]))}
            except OSError:
                tree.unreadable.append(prefix[:-1])
                continue
            tree.stamps.update(found)
            for name in [name for name, stamp in found.items() if stat.S_ISDIR(stamp[0])]:
                path = os.path.join(folder, name[len(prefix) :])
                # To Python, a junction on Windows is a folder, wherever it leads.
                if path == but or (os.name == "nt" and not is_under(os.path.realpath(path), root)):
                    del tree.stamps[name]
                else:
                    folders.append((name + "/", path))
        return tree

    def is_unchanged_file(self, path: HostPath) -> bool:
        """For a tree of one file, which `path` leads to. It is much quicker than another scan."""
        try:
            stamp = _stamp_of(os.stat(path))
        except OSError:
            return False
        return stamp == self.stamps.get("") and stat.S_ISREG(stamp[0])

    def files(self, *, any_name: bool) -> tuple[dict[str, HostFile], list[str]]:
        """What can be sent, and the names of the rest. Without `any_name`, a name must be UTF-8."""
        found, left_out = {}, list(self.unreadable)
        base = os.path.join(self.root, "")
        for name, stamp in self.stamps.items():
            file = HostFile.stamped(base + name.replace("/", os.sep) if name else self.root, stamp)
            if (
                file is None
                or not _is_sendable(name, any_name)
                or (file.kind == FILE_KIND_LINK and not self._keep_inside(name, file))
            ):
                left_out.append(name)
            else:
                found[name] = file
        return found, left_out

    def _keep_inside(self, name: str, link: HostFile) -> bool:
        """Naming a folder gives away nothing outside it, so a link counts only if it stays inside."""
        real = os.path.realpath(link.path)
        if not is_under(real, self.root):
            return False
        way = os.path.normpath(os.path.join(os.path.dirname(name), link.target))
        # A way that leaves the folder and comes back would lead elsewhere in the sandbox.
        if os.path.isabs(link.target) or way.split(os.sep)[0] == "..":
            link.target = os.path.relpath(real, os.path.dirname(link.path)).replace(os.sep, "/")
        return True


def is_under(path: str, folder: str) -> bool:
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


def _stamps_in(folder: str) -> tuple[list[str], list[Stamp]]:
    names = os.listdir(folder)
    if os.stat in os.supports_dir_fd:
        # Names relative to an open folder save the kernel a walk down the path for each.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            return names, list(map(_stamp_of, map(functools.partial(os.lstat, dir_fd=descriptor), names)))
        except FileNotFoundError:
            pass
        finally:
            os.close(descriptor)
    found = {name: stamp for name in names if (stamp := stamp_at(os.path.join(folder, name)))}
    return list(found), list(found.values())


def _is_sendable(name: str, any_name: bool) -> bool:
    try:
        name.encode(errors="surrogateescape" if any_name else "strict")
    except UnicodeEncodeError:
        return False
    return True
