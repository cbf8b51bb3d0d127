"""Makes `python` and `python3` in a command the guest's own Python, which has the sandbox's packages."""

from __future__ import annotations

import os
import sys

from ..variables import names_set

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...environment import Environment

_NAMES = ("python", "python3")


class PythonOnPath:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._first_path = os.environ.get("PATH", os.defpath)
        self._folder: bytes | None = None

    def added_to(self, path: bytes) -> bytes:
        if self._folder is None:
            self._folder = b"" if all(map(self._is_own, _NAMES)) else self._write_scripts()
        if not self._folder:
            return path
        # The Python on a PATH of the caller's own comes first.
        return b":".join((path, self._folder) if "PATH" in names_set else (self._folder, path))

    def _is_own(self, name: str) -> bool:
        for folder in self._first_path.split(":"):
            if os.access(found := os.path.join(folder, name), os.X_OK):
                # A link in another folder would belong to another virtual environment.
                beside = os.path.realpath(folder) == os.path.realpath(os.path.dirname(sys.executable))
                return beside and os.path.samefile(found, sys.executable)
        return False

    def _write_scripts(self) -> bytes:
        quoted = os.fsencode(sys.executable).replace(b"'", b"'\\''")
        try:
            folder = os.path.join(self._environment.private_folder(), "bin")
            os.makedirs(folder, exist_ok=True)
            for name in _NAMES:
                path = os.path.join(folder, name)
                # Through a link, Python would not find its virtual environment.
                if sys.prefix == sys.base_prefix:
                    os.symlink(sys.executable, path)
                    continue
                with open(path, "wb") as script:
                    script.write(b"#!/bin/sh\nexec '" + quoted + b'\' "$@"\n')
                os.chmod(path, 0o755)
        except OSError:
            return b""
        return os.fsencode(folder)
