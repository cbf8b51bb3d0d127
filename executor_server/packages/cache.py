"""Wheels and resolutions on disk, shared by every task and process that uses one cache folder.

An entry is made in a work folder and then renamed into place, so a killed process leaves no half of one.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

# A caller reads its wheels soon after it gets them, so whatever was handed out this recently is in use.
IN_USE_SECONDS = 1800.0
_RECORD = "entry.json"
_BRIEF_LOCK_SECONDS = 60


@dataclass(frozen=True)
class Wheel:
    """A file to place in a sandbox. A library is a zip of shared libraries."""

    name: str
    version: str
    path: Path
    sha256: str
    kind: Literal["wheel", "library"] = "wheel"


@dataclass(frozen=True)
class Resolution:
    wheels: list[Wheel]
    made: float
    # A digest of the user's index settings at the time.
    indexes: str
    # Made while some source was out of reach.
    provisional: bool


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Cache:
    """The methods that are not coroutines block, so they are called in a thread."""

    def __init__(self, cache_dir: Path) -> None:
        self.root = cache_dir.absolute() / "packages"

    def entry(self, source: str, key: str) -> Path:
        return self.root / "wheels" / source / key

    def wheel(self, entry: Path) -> Wheel | None:
        """Return an entry's file if it is whole, and mark it as in use."""
        self._touch(entry)
        return _read_entry(entry)

    def wheels_of(self, source: str) -> list[Wheel]:
        return [w for entry in self.root.glob(f"wheels/{source}/*") if (w := _read_entry(entry))]

    def add(self, entry: Path, wheel: Wheel) -> Wheel:
        """Move a file that is alone in its folder into the cache. The caller holds the entry's lock."""
        record = [wheel.name, wheel.version, wheel.path.name, wheel.sha256, wheel.kind]
        (wheel.path.parent / _RECORD).write_text(json.dumps([*record, wheel.path.stat().st_size]))
        entry.parent.mkdir(parents=True, exist_ok=True)
        with self._index_lock():
            shutil.rmtree(entry, ignore_errors=True)
            wheel.path.parent.rename(entry)
        return Wheel(wheel.name, wheel.version, entry / wheel.path.name, wheel.sha256, wheel.kind)

    def resolution(self, key: str) -> Resolution | None:
        """Return a stored resolution if all its wheels are still here, and mark them as in use."""
        path = self.root / "resolutions" / key
        self._touch(path)
        try:
            entries, made, indexes, provisional = json.loads(path.read_bytes())
            wheels = [wheel for entry in entries if (wheel := self.wheel(self.entry(*entry)))]
            return (
                Resolution(wheels, float(made), indexes, provisional) if len(wheels) == len(entries) else None
            )
        except (OSError, ValueError, TypeError):
            return None

    def remember(self, key: str, resolution: Resolution, work: Path) -> None:
        entries = [wheel.path.parts[-3:-1] for wheel in resolution.wheels]
        draft = work / "resolution"
        draft.write_text(json.dumps([entries, resolution.made, resolution.indexes, resolution.provisional]))
        (self.root / "resolutions").mkdir(exist_ok=True)
        draft.replace(self.root / "resolutions" / key)

    @contextlib.asynccontextmanager
    async def lock(
        self, kind: Literal["resolution", "wheel"], key: str, timeout: float
    ) -> AsyncIterator[None]:
        """Keep others from doing the same work. A wheel's lock is taken last, and one at a time."""
        # Lock files cannot be deleted safely, so keys share a bounded number of them.
        lock = FileLock(self.root / "locks" / f"{kind}-{key[:3]}", thread_local=False)
        async with asyncio.timeout(timeout):
            while not _try_acquire(lock):  # noqa: ASYNC110 - the holder may be another process
                await asyncio.sleep(0.05)
        try:
            yield
        finally:
            lock.release()

    @contextlib.asynccontextmanager
    async def work_folder(self) -> AsyncIterator[Path]:
        (self.root / "work").mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self.root / "work"))
        lock = FileLock(folder / "lock", thread_local=False)
        lock.acquire(timeout=_BRIEF_LOCK_SECONDS)
        try:
            yield folder
        finally:
            lock.release()
            await asyncio.shield(asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True))

    def sweep(self) -> None:
        """Remove the work folders of killed processes."""
        for folder in self.root.glob("work/*"):
            with contextlib.suppress(OSError):
                lock = FileLock(folder / "lock")
                # A new folder is not locked at once.
                if time.time() - folder.stat().st_mtime > _BRIEF_LOCK_SECONDS and _try_acquire(lock):
                    lock.release()
                    shutil.rmtree(folder, ignore_errors=True)

    def trim(self, max_bytes: int, in_use_seconds: float) -> int:
        self.sweep()
        items = sorted(_measure([*self.root.glob("wheels/*/*"), *self.root.glob("resolutions/*")]))
        total = sum(size for _, size, _ in items)
        for _, size, path in items:
            if total <= max_bytes:
                break
            with contextlib.suppress(OSError), self._index_lock():
                if time.time() - path.stat().st_mtime >= in_use_seconds:
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
                    total -= size
        return total

    def _index_lock(self) -> FileLock:
        """Held for a moment, so that an entry is never marked as used and removed at once."""
        return FileLock(self.root / "locks" / "entries", timeout=_BRIEF_LOCK_SECONDS)

    def _touch(self, path: Path) -> None:
        # A read-only cache still serves what it has.
        with contextlib.suppress(OSError), self._index_lock():
            os.utime(path)


def trim(cache_dir: Path, max_bytes: int, *, in_use_seconds: float = IN_USE_SECONDS) -> int:
    """Remove the least recently used packages until the rest fit, and return their size. It blocks.

    What is in use stays, so the result can be over `max_bytes`.
    """
    return Cache(cache_dir).trim(max_bytes, in_use_seconds)


def _try_acquire(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True


def _read_entry(entry: Path) -> Wheel | None:
    try:
        name, version, filename, sha256, kind, size = json.loads((entry / _RECORD).read_bytes())
        path = entry / filename
        return Wheel(name, version, path, sha256, kind) if path.stat().st_size == size else None
    except (OSError, ValueError, TypeError):
        return None


def _measure(paths: Sequence[Path]) -> Iterator[tuple[float, int, Path]]:
    for path in paths:
        with contextlib.suppress(OSError):
            files = list(path.iterdir()) if path.is_dir() else [path]
            yield path.stat().st_mtime, sum(file.stat().st_size for file in files), path
