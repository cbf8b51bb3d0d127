"""Writes a pack: a tree of files, with each module compiled, which packs.mjs mounts.

    the files' bytes | index (JSON) | size of the index (u32)

In the index a folder is an object and a file is `[offset, size]`. This runs in Pyodide, since
bytecode belongs to one version of Python. Progress goes to stderr.
"""

from __future__ import annotations

import importlib.util
import json
import marshal
import struct
import sys
import warnings
import zipfile
from typing import Any, BinaryIO

# packs.mjs gives every file this time, so bytecode is valid until its source is edited.
_MODIFIED = 1_700_000_000
_MAX_UNPACKED_BYTES = 2 * 1024**3
_STDLIB = ["lib", "python{}.{}".format(*sys.version_info)]
_ROOTS = {
    "stdlib": _STDLIB,
    "wheel": [*_STDLIB, "site-packages"],
    "library": ["usr", "lib"],
    "zones": ["usr", "share", "zoneinfo"],
}


class Pack:
    def __init__(self, out: BinaryIO) -> None:
        self._out = out
        self._size = 0
        self._index: dict[str, Any] = {}

    def add(self, path: list[str], data: bytes) -> None:
        folder = self._index
        for name in path[:-1]:
            folder = folder.setdefault(name, {})
        folder[path[-1]] = [self._size, len(data)]
        self._size += self._out.write(data)

    def finish(self) -> None:
        index = json.dumps(self._index, separators=(",", ":")).encode()
        self._out.write(index + struct.pack(">I", len(index)))


def main(path: str, kind: str) -> None:
    warnings.simplefilter("ignore")
    with open("/dev/server", "wb", buffering=1 << 20) as out, zipfile.ZipFile(path) as archive:
        pack = Pack(out)
        _add_archive(pack, archive, kind)
        pack.finish()


def _add_archive(pack: Pack, archive: zipfile.ZipFile, kind: str) -> None:
    members = [member for member in archive.infolist() if not member.is_dir()]
    if sum(member.file_size for member in members) > _MAX_UNPACKED_BYTES:
        raise ValueError("it unpacks to more than 2 GiB")
    for done, member in enumerate(members):
        if done % 25 == 0:
            print(f"progress {done / len(members):.3f}", file=sys.stderr, flush=True)
        if not (path := _destination(member.filename, kind)):
            continue
        data = archive.read(member)
        pack.add(path, data)
        # A package's own tests are often half of its code, and are seldom imported.
        if path[-1].endswith(".py") and "tests" not in path and (bytecode := _compile(path, data)):
            pack.add(importlib.util.cache_from_source("/".join(path)).split("/"), bytecode)


def _destination(name: str, kind: str) -> list[str] | None:
    parts = [part for part in name.split("/") if part != "."]
    if ".." in parts or "" in parts:
        raise ValueError(f"its file {name[:200]!r} would land outside its folder")
    if kind == "wheel" and parts[0].endswith(".data") and len(parts) > 2:
        if parts[1] == "data":
            return parts[2:]
        return _ROOTS[kind] + parts[2:] if parts[1] in ("purelib", "platlib") else None
    return _ROOTS[kind] + parts


def _compile(path: list[str], source: bytes) -> bytes | None:
    try:
        code = compile(source, "/" + "/".join(path), "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None  # importing it, if anything does, will say why
    return importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, _MODIFIED, len(source)) + marshal.dumps(code)
