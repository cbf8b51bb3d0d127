"""Reads a folder, or what has changed in it, in batches that fit a frame."""

from __future__ import annotations

import os
import stat
import time
from functools import partial

from executor_api.limits import BATCH_CHARS, CHUNK_BYTES, ENTRY_CHARS, MAX_FILE_BYTES, MAX_FOLDER_ENTRIES

from ...errors import RequestError
from .disk import PARTIAL, TICK_NS, clamp_time, kind_of, stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Generator, Iterable, Iterator

    from executor_api.framing import Frame, Header

    from .disk import Stamp, Written

    Listing = dict[str, Stamp]
    # By version: the version that it followed, and the listing.
    Snapshots = dict[str, tuple[str, Listing]]

# Two for each reader, since the reply that brought the newer one may have been lost.
_MAX_SNAPSHOTS = 32
_UNREADABLE = (stat.S_IFDIR, 0, 0, 0, 0)
_MAX_PATH_CHARS = 4096


class FolderReader:
    def __init__(
        self, root: str, written: Written, snapshots: Snapshots, header: Header, only: bytes
    ) -> None:
        self._root = root.rstrip("/") + "/"
        self._written = written
        self._fields: Header = {}
        self._room = CHUNK_BYTES
        found: Iterable[tuple[str, Stamp | None]]
        if header.get("origins"):
            self._pieces = self._origins()
            return
        if only:
            found = ((name, _look(self._root + name)) for name in map(os.fsdecode, only.split(b"\0")))
        else:
            listing = _scan(self._root, frozenset(header.get("closed", ())))
            since = header.get("since")
            found = listing.items() if since is None else self._changes(listing, snapshots, since)
        self._pieces = self._read(found, bool(header.get("contents")))

    def next_batch(self) -> Frame:
        entries, contents, chars, more = [], [], 0, False
        self._room = CHUNK_BYTES
        for entry, data in self._pieces:
            entries.append(entry)
            contents.append(data)
            self._room -= len(data)
            chars += ENTRY_CHARS + sum(len(entry.get(key, "")) for key in ("path", "target", "origin"))
            more = chars >= BATCH_CHARS or not self._room
            if more:
                break
        return {**self._fields, "entries": entries, "more": more}, b"".join(contents)

    def abandon(self) -> None:
        self._pieces.close()

    def _changes(
        self, listing: Listing, snapshots: Snapshots, since: str
    ) -> Iterable[tuple[str, Stamp | None]]:
        earlier, before = snapshots.pop(since, ("", None))
        snapshots.pop(earlier, None)
        version = since if listing == before else os.urandom(8).hex()
        self._fields = {"version": version, "changes_only": before is not None}
        if before is not None:
            snapshots[since] = "", before
        if version == since:
            return ()
        snapshots[version] = since, listing
        for oldest in list(snapshots)[:-_MAX_SNAPSHOTS]:
            del snapshots[oldest]
        if before is None:
            return listing.items()
        gone = [(name, None) for name in before if name not in listing]
        return [*gone, *(item for item in listing.items() if before.get(item[0]) != item[1])]

    def _origins(self) -> Generator[tuple[Header, bytes], None, None]:
        for path, origin in list(self._written.origins.items()):
            if path.startswith(self._root):
                stamp = _look(path)
                same = bool(stamp and self._written.origin_if_unchanged(path, stamp))
                yield {"path": path[len(self._root) :], "origin": origin, "as_written": same}, b""

    def _read(
        self, found: Iterable[tuple[str, Stamp | None]], contents: bool
    ) -> Generator[tuple[Header, bytes], None, None]:
        for name, stamp in found:
            if stamp is None:
                yield {"path": name, "kind": "absent"}, b""
                continue
            path, entry = self._root + name, _describe(name, stamp)
            origin = self._written.origin_if_unchanged(path, stamp)
            if origin is not None:
                entry.update(as_written=True, origin=origin)
            try:
                if stamp == _UNREADABLE:
                    raise ValueError("it cannot be listed")
                if entry["kind"] == "link":
                    entry["target"] = os.readlink(path)
                if contents and entry["kind"] == "file":
                    yield from self._contents(path, entry, stamp)
                else:
                    yield entry, b""
            except (OSError, ValueError) as error:
                yield {**entry, "problem": getattr(error, "strerror", None) or str(error)}, b""

    def _contents(self, path: str, entry: Header, stamp: Stamp) -> Iterator[tuple[Header, bytes]]:
        left = entry["size"]
        if left > MAX_FILE_BYTES:
            raise ValueError("it is over the limit of 1 GiB for a file")
        _outwait_tick(stamp[3])
        # A named pipe may have taken the file's place, and opening that would wait for ever.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            while True:
                wanted = min(left, self._room)
                data = file.read(wanted) or b""
                left -= wanted
                now = stamp_of(os.fstat(file.fileno()))
                # A file that only grows, such as a log, is sent as it was.
                grew = now[1] > stamp[1] and now[4] == stamp[4]
                if len(data) < wanted or (now[1:3] != stamp[1:3] and not grew):
                    raise ValueError("it changed while it was read")
                yield {**entry, "length": wanted, "more": left > 0}, data
                if not left:
                    return


def _outwait_tick(changed_ns: int) -> None:
    """A second write in one tick of the clock leaves a file's times alone, so read only after that tick."""
    age = time.time_ns() - changed_ns
    if 0 <= age < 2 * TICK_NS:
        time.sleep((2 * TICK_NS - age) / 1e9)


def _describe(name: str, stamp: Stamp) -> Header:
    entry: Header = {"path": name, "kind": kind_of(stamp[0]), "modified_ns": clamp_time(stamp[2])}
    if entry["kind"] == "file":
        entry.update(size=stamp[1], executable=bool(stamp[0] & stat.S_IXUSR))
    return entry


def _look(path: str) -> Stamp | None:
    try:
        return stamp_of(os.lstat(path))
    except OSError:
        return None


def _scan(root: str, closed: frozenset[str]) -> Listing:
    """This runs after every step that has an output folder, so it leaves the work for each file to C."""
    listing: Listing = {}
    folders = [""]
    while folders:
        prefix = folders.pop()
        try:
            if len(prefix) > _MAX_PATH_CHARS - 256:
                raise OSError("too deep")
            names, stamps = _stamps_in(root + prefix)
        except OSError:
            if not prefix:
                raise
            listing[prefix[:-1]] = _UNREADABLE
            continue
        if PARTIAL in "".join(names):
            listing.update((prefix + n, s) for n, s in zip(names, stamps) if not n.startswith(PARTIAL))
        else:
            listing.update(zip(map(prefix.__add__, names), stamps))
        if len(listing) > MAX_FOLDER_ENTRIES:
            message = f"The folder has over {MAX_FOLDER_ENTRIES:,} entries, which is the limit."
            raise RequestError("limit", f"{message} Read it in parts, or leave some folders out.")
        folders += [f"{prefix}{n}/" for n, s in zip(names, stamps) if stat.S_ISDIR(s[0]) and n not in closed]
    return listing


def _stamps_in(folder: str) -> tuple[list[str], list[Stamp]]:
    names = os.listdir(folder)
    # Names relative to an open folder save the kernel a walk down the path for each.
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return names, list(map(stamp_of, map(partial(os.lstat, dir_fd=descriptor), names)))
    except FileNotFoundError:
        found = {name: stamp for name in names if (stamp := _look(folder + name))}
        return list(found), list(found.values())
    finally:
        os.close(descriptor)
