"""The Python that packages are resolved for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from packaging.utils import InvalidName, canonicalize_name
from packaging.version import Version

from ..errors import Reason, ServiceError

_MAX_INSTALLED = 5000
_MAX_CHARS = 100
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
# The minor versions of glibc that uv has a platform for.
_GLIBC_MINORS = (17, 28, *range(31, 41))
# Pyodide has one ABI for each version of Python.
_WASM_PLATFORMS = {"12": "wasm32-pyodide2024", "13": "wasm32-pyodide2025", "14": "wasm32-pyemscripten_2026_0"}


@dataclass(frozen=True)
class Target:
    """As in the guest's reply to `open`, so nothing in it is trusted."""

    python: str
    platform: str
    libc: str
    installed: Mapping[str, str]


@dataclass(frozen=True)
class Machine:
    """A target once it is checked, in uv's words."""

    python: str
    platform: str
    installed: Mapping[str, Version]

    @property
    def is_wasm(self) -> bool:
        return self.platform.startswith("wasm32")

    def __str__(self) -> str:
        return f"Python {self.python} on {'WebAssembly' if self.is_wasm else self.platform}"


def check(target: Target) -> Machine:
    fields = (target.python, target.platform, target.libc)
    if all(isinstance(field, str) and len(field) <= _MAX_CHARS for field in fields):
        python = re.fullmatch(r"(3\.(9|[1-9][0-9])(\.[0-9]{1,3})?)((a|b|rc)[0-9]+)?\+?", target.python)
        if python and (platform := _platform(target.platform, target.libc, python[2])):
            return Machine(python[1], platform, _installed(target.installed))
    python_text, platform_text, libc_text = (ascii(field)[:40] for field in fields)
    raise ServiceError(
        Reason.PACKAGE_UNAVAILABLE,
        f"Packages cannot be resolved for Python {python_text} on {platform_text} with libc {libc_text}. "
        "Use an image with CPython 3.9 or later for x86-64 or ARM64, or one that has the packages already.",
    )


def _platform(platform: str, libc: str, python_minor: str) -> str | None:
    if re.fullmatch(r"(py)?emscripten[\w.-]*wasm32", platform):
        return _WASM_PLATFORMS.get(python_minor)
    system, architecture = platform.partition("-")[0], _ARCHITECTURES.get(platform.rpartition("-")[2])
    if architecture is None:
        return None
    if system == "macosx":
        return f"{architecture}-apple-darwin"
    if system == "win":
        return f"{architecture}-pc-windows-msvc"
    if system != "linux":
        return None
    if re.fullmatch(r"musl( [0-9.]+)?", libc):
        return f"{architecture}-unknown-linux-musl"
    # An unknown libc gets the wheels that ask the least of it.
    glibc = re.fullmatch(r"glibc 2\.([0-9]+)[0-9.]*", libc or "glibc 2.17")
    fitting = [minor for minor in _GLIBC_MINORS if glibc and minor <= int(glibc[1])]
    return f"{architecture}-manylinux_2_{fitting[-1]}" if fitting else None


def _installed(installed: Mapping[str, str]) -> dict[str, Version]:
    if not isinstance(installed, Mapping) or len(installed) > _MAX_INSTALLED:
        raise ServiceError(
            Reason.PACKAGE_UNAVAILABLE,
            f"The sandbox's list of installed packages is malformed or has over {_MAX_INSTALLED} entries. "
            "Start a new session.",
        )
    checked: dict[str, Version] = {}
    for name, version in installed.items():
        # Real images hold a few distributions with odd metadata. They count as absent.
        if isinstance(name, str) and isinstance(version, str) and len(name) + len(version) <= 2 * _MAX_CHARS:
            try:
                checked[canonicalize_name(name.strip(), validate=True)] = Version(version)
            except (InvalidName, ValueError):
                continue
    return dict(sorted(checked.items()))
