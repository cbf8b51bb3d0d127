"""The files that a sandbox sees: the system's programs and one Python, all read-only."""

from __future__ import annotations

import glob
import os
import sys
from pathlib import Path

from .. import bubblewrap, layout
from .python import Python

USER = 1000
PYTHON = "/sandgate/bin/python"
PACKAGES = "/sandgate/packages"
# Each sandbox has its own, in memory.
WRITABLE = (layout.WORKSPACE, "/tmp", "/var/tmp", "/dev/shm")
# The host's would name its users and machines.
OWN_FILES = {
    "/etc/passwd": f"sandbox:x:{USER}:{USER}::/tmp:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n",
    "/etc/group": f"sandbox:x:{USER}:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 ip6-localhost\n",
    "/etc/nsswitch.conf": "hosts: files\n",
}

# Not all of /usr, since people keep their own projects in /usr/src and their settings in /usr/local/etc.
_SYSTEM = (
    *bubblewrap.LIBRARIES,
    *("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/libexec", "/usr/share", "/usr/include"),
    *("/usr/local/bin", "/usr/local/lib", "/usr/local/lib64", "/usr/local/libexec", "/usr/local/share"),
    *("/etc/alternatives", "/etc/fonts", "/etc/mime.types", "/etc/os-release", "/etc/protocols"),
    *("/etc/services", "/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/ca-bundle.pem"),
    *("/etc/ca-certificates/extracted", "/etc/pki/ca-trust/extracted", "/etc/pki/tls/cert.pem"),
    *("/etc/pki/tls/certs/ca-bundle.crt", "/etc/crypto-policies", "/sys/devices/system/cpu"),
)
_AUTHORITIES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_SITE_PACKAGES = ("/usr/lib*/python*/*-packages", "/usr/local/lib*/python*/*-packages")
# For numeric libraries.
_MAX_THREADS = 4


class View:
    """Making one blocks."""

    def __init__(self, python: Python, cache_dir: Path) -> None:
        self.python = python
        own = [os.path.expanduser("~"), _working_folder(), str(cache_dir), sys.prefix]
        private = [os.path.realpath(folder) for folder in own if os.path.isdir(folder)]
        packages = [os.path.realpath(path) for pattern in _SITE_PACKAGES for path in glob.glob(pattern)]
        # Nothing outside the system's folders is shown, so only what lies inside them needs covering.
        hidden = _outermost([path for path in private + packages if _inside(os.path.dirname(path), _SYSTEM)])
        parts = [python.executable, *python.stdlib, *python.libraries]
        shown = _outermost([path for path in parts if _inside(path, hidden) or not _inside(path, _SYSTEM)])
        hidden_in_python = [
            _place(path)
            for folder in shown
            for path in glob.glob(f"{glob.escape(folder)}/*-packages")
            if not os.path.islink(path)
        ]

        self.mounts = bubblewrap.system_paths(_SYSTEM)
        for path in hidden:
            self.mounts += ["--tmpfs", path]
        for path in shown:
            self.mounts += bubblewrap.read_only(path, _place(path))
        for path in hidden_in_python:
            self.mounts += ["--tmpfs", path]
        for path in (*hidden, *hidden_in_python):
            self.mounts += ["--remount-ro", path]
        self.mounts += ["--dir", os.path.dirname(PYTHON), "--dir", "/etc"]
        for name in (PYTHON, f"{PYTHON}3"):
            self.mounts += ["--symlink", _place(python.executable), name]

        self.environment = {
            "PATH": f"{os.path.dirname(PYTHON)}:/usr/local/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "MPLBACKEND": "Agg",
            **layout.environment(min(os.cpu_count() or 1, _MAX_THREADS)),
        }
        # A Python that is not the system's looks for these in folders of its own, which are not shown.
        if authorities := next(filter(os.path.exists, _AUTHORITIES), None):
            self.environment["SSL_CERT_FILE"] = authorities
        self.environment["PYTHONTZPATH"] = "/usr/share/zoneinfo"
        for path in shown:
            if os.path.basename(path).startswith("libpython"):
                self.environment["LD_LIBRARY_PATH"] = os.path.dirname(_place(path))


def _working_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _inside(path: str, folders: tuple[str, ...] | list[str]) -> bool:
    return any(path == folder or path.startswith(f"{folder}/") for folder in folders)


def _outermost(paths: list[str]) -> list[str]:
    return sorted({path for path in paths if not _inside(os.path.dirname(path), paths)})


def _place(path: str) -> str:
    """Where a part of Python appears. The sandbox's own folders would cover what lies in the host's."""
    return f"/sandgate/host{path}" if _inside(path, (*WRITABLE, "/sandgate")) else path
