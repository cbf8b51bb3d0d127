"""What the file requests share: writing a file whole, and telling whether it has changed since."""

from __future__ import annotations

import errno
import os
import stat
import sys
import time
from operator import attrgetter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    # The mode comes first. Code can set a file's other times, but not that of its last change.
    Stamp = tuple[int, int, int, int, int]

PARTIAL = ".sandgate-partial-"
_CLOCK_REALTIME_COARSE = 5
# Of the clock that gives files their times.
TICK_NS = int(1e9 * (time.clock_getres(_CLOCK_REALTIME_COARSE) if sys.platform == "linux" else 0.001))
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}

stamp_of: Callable[[os.stat_result], Stamp] = attrgetter(
    "st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino"
)


def kind_of(mode: int) -> str:
    return _KINDS.get(stat.S_IFMT(mode), "other")


def clamp_time(nanoseconds: int) -> int:
    """The protocol's times end in the year 2262, and a file's need not."""
    return max(-(2**63), min(nanoseconds, 2**63 - 1))


def make_parents(path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise OSError(errno.ENOTDIR, "a part of that path is a file, not a folder") from None


def set_time(path: str, modified_ns: int) -> None:
    # Clocks for files are coarse. With a time just before the present tick, any later write shows.
    modified_ns = modified_ns or os.stat(path).st_mtime_ns - 1000
    try:  # noqa: SIM105 - contextlib would slow a fork
        os.utime(path, ns=(modified_ns, modified_ns))
    except PermissionError:
        pass  # Some mounts keep no times.


class Written:
    """What clients have put in the sandbox, by real path."""

    def __init__(self) -> None:
        # How each path looked after its latest write, and that write's origin.
        self.latest: dict[str, tuple[Stamp, str]] = {}
        # The latest origin that was not empty, and the paths where that was a folder's.
        self.origins: dict[str, str] = {}
        self.folders: set[str] = set()

    def note(self, path: str, origin: str = "") -> None:
        stamp = stamp_of(os.lstat(path))
        self.latest[path] = stamp, origin
        if origin:
            self.origins[path] = origin
            (self.folders.add if stat.S_ISDIR(stamp[0]) else self.folders.discard)(path)

    def origin_if_unchanged(self, path: str, stamp: Stamp) -> str | None:
        then, origin = self.latest.get(path, (None, ""))
        same = then is not None and (then == stamp or (stat.S_ISDIR(then[0]) and stat.S_ISDIR(stamp[0])))
        return origin if same else None


class Partial:
    """A file that takes the place of `target` only once it is whole."""

    def __init__(self, target: str, mode: int = 0o666) -> None:
        self.target, self.size = target, 0
        self.path = os.path.join(os.path.dirname(target), PARTIAL + os.urandom(6).hex())
        os.close(os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))

    def add(self, data: bytes | memoryview) -> None:
        with open(self.path, "r+b") as file:
            file.seek(self.size)
            self.size += file.write(data)

    def finish(self, modified_ns: int = 0) -> None:
        set_time(self.path, modified_ns)
        os.replace(self.path, self.target)

    def abandon(self) -> None:
        try:  # noqa: SIM105 - contextlib would slow a fork
            os.unlink(self.path)
        except OSError:
            pass
