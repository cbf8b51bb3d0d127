"""Files that are made once and shared between processes.

Beside each file is its seal, written last: the size, time and hash that it was made with. A file
that has no seal, or that differs from it, is made again.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import IO

import filelock

from ...errors import Reason, ServiceError
from ...progress import Progress

_LOCK_WAIT_SECONDS = 1800


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:20]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_intact(path: Path, *, thorough: bool = False) -> bool:
    """Unless `thorough`, a file with its sealed size and time is taken on trust, which keeps starts fast."""
    try:
        size, modified, digest = json.loads(_beside(path, "seal").read_bytes())
        status = path.stat()
        if (status.st_size, status.st_mtime_ns) == (size, modified) and not thorough:
            return True
        if sha256_of(path) != digest:
            return False
    except (OSError, ValueError, TypeError):
        return False
    if status.st_mtime_ns != modified:
        # The cache was copied. It may be read-only now.
        with contextlib.suppress(OSError):
            _seal(path, digest)
    return True


def discard_if_damaged(path: Path) -> bool:
    if is_intact(path, thorough=True):
        return False
    with contextlib.suppress(OSError):
        _beside(path, "seal").unlink()
    return True


def place(made: Path, path: Path) -> None:
    digest = sha256_of(made)
    _beside(path, "seal").unlink(missing_ok=True)
    made.replace(path)
    _seal(path, digest)


async def ensure(path: Path, make: Callable[[Path], Awaitable[None]], progress: Progress) -> Path:
    """Have `make` write the file at the path it is given, unless the file is there and intact."""
    if not await asyncio.to_thread(is_intact, path):
        async with workbench(path, progress) as scratch:
            if not await asyncio.to_thread(is_intact, path):
                await make(scratch / path.name)
                await asyncio.to_thread(place, scratch / path.name, path)
    return path


@contextlib.asynccontextmanager
async def workbench(path: Path, progress: Progress) -> AsyncIterator[Path]:
    """Hold the right to make `path`, and an empty folder to make it in."""
    # One lock and one folder serve all versions of a file, so the next maker clears what a killed one left.
    family = path.with_name(path.name.rpartition("-")[0] or path.name)
    scratch = _beside(family, "partial")
    lock = filelock.FileLock(_beside(family, "lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        await _acquire(lock, progress)
        try:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir(exist_ok=True)
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise ServiceError(
            Reason.BACKEND_NOT_READY,
            f"The Wasm backend cannot write its cache: {error}. "
            "Make room there, or set SANDGATE_CACHE_DIR to a folder that it can write.",
        ) from error


def hold(path: Path) -> IO[bytes]:
    """Keep `prune` away from the file until the result is closed."""
    file = path.open("rb")
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return file


def note_use(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(_beside(path, "seal"))


def trim(folder: Path, max_bytes: int, seals: str = "*.seal") -> int:
    """Remove the least recently used files until the rest fit, and return their size.

    What was used in the last hour stays.
    """
    found, kept = [], 0
    for seal in folder.glob(seals):
        with contextlib.suppress(OSError):
            found.append((seal.stat().st_mtime, seal.with_suffix("").stat().st_size, seal))
    for used, size, seal in sorted(found, reverse=True):
        max_bytes -= size
        if max_bytes < 0 and used < time.time() - 3600:
            with contextlib.suppress(OSError):
                seal.with_suffix("").unlink()
                seal.unlink()
        else:
            kept += size
    return kept


def prune(folder: Path, pattern: str, keep: int) -> None:
    """Remove the matching files, but for the newest `keep` and those that a server holds."""
    for path in sorted(folder.glob(pattern), key=os.path.getmtime, reverse=True)[keep:]:
        with contextlib.suppress(OSError):
            # Windows itself refuses to delete a file that is open.
            if sys.platform != "win32":
                import fcntl

                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()
            _beside(path, "seal").unlink()


async def _acquire(lock: filelock.BaseFileLock, progress: Progress) -> None:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    announced = False
    while time.monotonic() < deadline:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            return
        if not announced:
            progress("Waiting for another preparation of the Wasm sandbox", None)
            announced = True
        await asyncio.sleep(0.05)
    raise ServiceError(
        Reason.BACKEND_UNAVAILABLE,
        f"Another process has held {lock.lock_file} for half an hour. End it, and try again.",
    )


def _seal(path: Path, digest: str) -> None:
    status = path.stat()
    fresh = _beside(path, f"seal.{os.getpid()}")
    fresh.write_text(json.dumps([status.st_size, status.st_mtime_ns, digest]))
    fresh.replace(_beside(path, "seal"))


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}.{suffix}")
