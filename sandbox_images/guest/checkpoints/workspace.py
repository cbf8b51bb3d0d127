"""Lists the workspace, and tells which of its files can be trusted not to have changed."""

from __future__ import annotations

import gc
import io
import os
import stat
import sys
import time

from ..services.files.disk import PARTIAL, TICK_NS, stamp_of
from .room import mounts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, BinaryIO

    from ..services.files.disk import Stamp

    # By path, each folder before what it holds: the mode, the time, and a link's target or a file's key.
    Manifest = dict[str, list[Any]]

# From this size on, waiting for the clock costs less than reading the file again.
_WORTH_WAITING_BYTES = 1 << 20
_MAX_DESCRIPTOR = 256
_BLOCK_BYTES = 4096 if sys.platform == "emscripten" else 512


class Tree:
    """The workspace as it is now, without its mounts. What the code has locked is open until `close`."""

    def __init__(self, workspace: str) -> None:
        os.makedirs(workspace, exist_ok=True)
        self.root = workspace + "/"
        self.mounts = [point[len(self.root) :] for point in mounts() if point.startswith(self.root)]
        self.entries: dict[str, os.stat_result] = {}
        self._unlocked: list[tuple[str, int]] = []
        self._open = open_files()
        try:
            self._scan()
        except BaseException:
            self.close()
            raise

    def _scan(self) -> None:
        folders = [""]
        while folders:
            prefix = folders.pop()
            self.unlock(prefix, os.R_OK | os.X_OK)
            for name in os.listdir(self.root + prefix):
                path = prefix + name
                if not name.startswith(PARTIAL) and path not in self.mounts:
                    try:
                        status = self.entries[path] = os.lstat(self.root + path)
                    except FileNotFoundError:
                        continue
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(path + "/")

    def unlock(self, path: str, needs: int) -> None:
        path = self.root + path
        if not os.access(path, needs):
            mode = stat.S_IMODE(os.stat(path).st_mode)
            os.chmod(path, mode | stat.S_IRWXU)
            self._unlocked.append((path, mode))

    def leave_unlocked(self) -> None:
        self._unlocked.clear()

    def close(self) -> None:
        while self._unlocked:
            try:  # noqa: SIM105 - contextlib would slow a fork
                os.chmod(*self._unlocked.pop())
            except OSError:
                pass  # It is gone.

    def __enter__(self) -> Tree:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def files(self) -> dict[str, os.stat_result]:
        return {path: status for path, status in self.entries.items() if stat.S_ISREG(status.st_mode)}

    def open_paths(self) -> dict[tuple[int, int], str]:
        """The full path of each file that the code has open, by its device and inode."""
        inodes = (((status.st_dev, status.st_ino), path) for path, status in self.entries.items())
        return {inode: self.root + path for inode, path in inodes if inode in self._open}

    def freed_by_deleting(self, status: os.stat_result) -> int:
        held = status.st_nlink > 1 or (status.st_dev, status.st_ino) in self._open
        return 0 if held else min(status.st_size, status.st_blocks * _BLOCK_BYTES)

    def open(self, path: str) -> BinaryIO:
        self.unlock(path, os.R_OK)
        # A named pipe may have taken the file's place, and opening that would wait for ever.
        return open(os.open(self.root + path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)

    def lasting_stamp(self, status: os.stat_result) -> Stamp | None:
        """A stamp that any later write will change, if there is one. Ask before reading the file.

        A write leaves the times alone if it falls in the same tick of the clock, or goes through `mmap`.
        """
        if (status.st_dev, status.st_ino) in self._open:
            return None
        tick = TICK_NS if status.st_ctime_ns % 10**9 else 10**9
        wait = status.st_ctime_ns + 2 * tick - time.time_ns()
        if wait > 0:
            if status.st_size < _WORTH_WAITING_BYTES or wait > 2 * TICK_NS:
                return None
            time.sleep(wait / 1e9)
        return stamp_of(status)

    def manifest(self, keys: dict[str, str]) -> Manifest:
        """`keys` names the contents of each file."""
        manifest = {}
        for path, status in self.entries.items():
            mode = status.st_mode
            if stat.S_ISLNK(mode):
                manifest[path] = [mode, status.st_mtime_ns, os.readlink(self.root + path)]
            elif path in keys or not stat.S_ISREG(mode):
                manifest[path] = [mode, status.st_mtime_ns, keys.get(path, "")]
        return manifest


def open_files() -> set[tuple[int, int]]:
    """The device and inode of each file that this process has open."""
    try:
        descriptors = [int(name) for name in os.listdir("/proc/self/fd")]
    except OSError:
        descriptors = list(range(_MAX_DESCRIPTOR))
    found = set()
    for descriptor in descriptors:
        try:
            status = os.fstat(descriptor)
        except OSError:
            continue
        if stat.S_ISREG(status.st_mode):
            found.add((status.st_dev, status.st_ino))
    return found


def flush_logs(paths: dict[tuple[int, int], str]) -> dict[int, str]:
    """Flush those of the `open_paths` that are open for appending. Give their paths by descriptor."""
    logs = {}
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.FileIO):
            try:
                status = os.fstat(file.fileno())
                if file.mode in ("a", "ab") and (path := paths.get((status.st_dev, status.st_ino))):
                    logs[file.fileno()] = path
                    file.flush()
            except (OSError, ValueError, AttributeError):
                continue  # It is closed, or is no file of a disk's.
    return logs


def reopen_logs(logs: dict[int, str]) -> None:
    """A module such as `logging` keeps its file through a restore, and would write to the replaced one."""
    for descriptor, path in logs.items():
        try:
            new = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        except OSError:
            continue  # The checkpoint has no such file.
        os.dup2(new, descriptor, inheritable=False)
        os.close(new)


def remove(path: str) -> None:
    """As `shutil.rmtree`, which is slow to import, and which locked folders would stop."""
    paths = [path] if os.path.lexists(path) else []
    while paths:
        if not stat.S_ISDIR(os.lstat(paths[-1]).st_mode):
            os.unlink(paths.pop())
            continue
        os.chmod(paths[-1], stat.S_IRWXU)
        if names := os.listdir(paths[-1]):
            paths += [f"{paths[-1]}/{name}" for name in names]
        else:
            os.rmdir(paths.pop())
