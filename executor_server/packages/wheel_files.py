"""Reads and writes the wheel format."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import re
import zipfile
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.version import Version

_PIECE_BYTES = 1 << 20
# What an installer adds, which differs from one run to the next.
_INSTALLER_FILES = {"RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json"}
# uv's two ways to name the interpreter; the second is for long paths.
_SHEBANG = re.compile(rb"\A#!(/bin/sh\n'''exec' .*\n' '''|.*python.*)")


@dataclass(frozen=True)
class Offer:
    """A version that can be had without an index."""

    name: str
    version: Version
    requires: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()

    @property
    def filename(self) -> str:
        return f"{_stem(self.name, self.version)}-py3-none-any.whl"


def write_placeholder(offer: Offer, folder: Path) -> None:
    """Write a wheel with only metadata, through which the resolver learns of an offer."""
    lines = ["Metadata-Version: 2.1", f"Name: {offer.name}", f"Version: {offer.version}"]
    lines += [f"Provides-Extra: {extra}" for extra in offer.extras]
    lines += [f"Requires-Dist: {requirement}" for requirement in offer.requires]
    info = f"{_stem(offer.name, offer.version)}.dist-info"
    with zipfile.ZipFile(folder / offer.filename, "w") as archive:
        archive.writestr(f"{info}/METADATA", "\n".join(lines) + "\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(
            f"{info}/RECORD", "".join(f"{info}/{n},,\n" for n in ("METADATA", "WHEEL", "RECORD"))
        )


def read_requirements(wheel: Path) -> tuple[list[str], list[str]]:
    """Return a wheel's requirements and the names of its extras."""
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
        metadata = BytesHeaderParser().parsebytes(archive.read(names[0]) if names else b"")
    return metadata.get_all("Requires-Dist", []), metadata.get_all("Provides-Extra", [])


def repack(prefix: Path, wheel: Path) -> None:
    """Turn the one distribution under `prefix` back into a wheel. The same files give the same bytes.

    uv has no command that only downloads, and it alone knows all of the user's ways to reach an index.
    """
    [info] = [
        *prefix.glob("lib*/*/site-packages/*.dist-info"),
        *prefix.glob("Lib/site-packages/*.dist-info"),
    ][:1]
    data = info.name.removesuffix("dist-info") + "data"
    launchers = {
        point.name for point in PathDistribution(info).entry_points if point.group.endswith("_scripts")
    }
    record = io.StringIO()
    rows = csv.writer(record, lineterminator="\n")
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for file in sorted(path for path in prefix.rglob("*") if path.is_file() and not path.is_symlink()):
            top, *rest = file.relative_to(prefix).parts
            is_script = top in ("bin", "Scripts")
            if (
                top == ".lock"
                or (file.parent == info and file.name in _INSTALLER_FILES)
                or (is_script and file.name.removesuffix(".exe") in launchers)
            ):
                continue
            if file.is_relative_to(info.parent):
                name = file.relative_to(info.parent).as_posix()
            else:
                name = "/".join([data, "scripts", *rest] if is_script else [data, "data", top, *rest])
            rows.writerow([name, *_copy_in(archive, name, file, is_script=is_script)])
        rows.writerow([f"{info.name}/RECORD", "", ""])
        member = zipfile.ZipInfo(f"{info.name}/RECORD")
        member.external_attr = 0o100644 << 16
        archive.writestr(member, record.getvalue(), zipfile.ZIP_DEFLATED)


def installed_tags(prefix: Path) -> set[str]:
    """Return the tags of the wheel that was installed under `prefix`."""
    return {
        tag
        for file in prefix.glob("**/site-packages/*.dist-info/WHEEL")
        for tag in BytesHeaderParser().parsebytes(file.read_bytes()).get_all("Tag", [])
    }


def _copy_in(archive: zipfile.ZipFile, name: str, file: Path, *, is_script: bool) -> tuple[str, int]:
    """Return the file's hash and size, as in a RECORD. One file can be gigabytes, so it goes in pieces."""
    status, checksum = file.stat(), hashlib.sha256()
    with file.open("rb") as source, archive.open(name, "w", force_zip64=status.st_size > 1 << 30) as member:
        piece = source.read(_PIECE_BYTES)
        if is_script:
            piece = _SHEBANG.sub(b"#!python", piece)
        while piece:
            checksum.update(piece)
            member.write(piece)
            piece = source.read(_PIECE_BYTES)
    written = archive.getinfo(name)
    written.external_attr = (0o100755 if status.st_mode & 0o100 else 0o100644) << 16
    return f"sha256={base64.urlsafe_b64encode(checksum.digest()).rstrip(b'=').decode()}", written.file_size


def _stem(name: str, version: Version) -> str:
    return f"{name.replace('-', '_')}-{version}"
