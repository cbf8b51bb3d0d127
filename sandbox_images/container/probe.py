"""Describes an image's Python as one line of JSON: `probe.py [DECLARED_VOLUME...]`."""

import json
import os
import platform
import sys
import sysconfig
from importlib import metadata


def libc() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (OSError, ValueError):
        with open("/proc/self/maps") as maps:
            return "musl" if "musl" in maps.read() else ""


def installed() -> dict[str, str]:
    versions: dict[str, str] = {}
    for distribution in metadata.distributions():
        try:
            name, version = distribution.metadata["Name"], distribution.version
        except (OSError, KeyError, TypeError, ValueError):
            continue
        if name and version:
            versions.setdefault(name, version)
    return versions


def is_empty(folder: str) -> bool:
    try:
        return not os.listdir(folder)
    except OSError:
        return False


def main() -> None:
    facts = {
        "executable": sys.executable,
        "python": platform.python_version(),
        "platform": sysconfig.get_platform(),
        "libc": libc(),
        "installed": installed(),
        "compiled": os.path.exists(json.__spec__.cached or json.__file__),
        "uid": os.getuid(),
        "gid": os.getgid(),
        "empty_volumes": [folder for folder in sys.argv[1:] if is_empty(folder)],
    }
    print("\n" + json.dumps(facts))


if __name__ == "__main__":
    main()
