"""Unpacks and byte-compiles wheels, running none of their code: `layer.py FOLDER COUNT [stdlib]`.

Each of the COUNT wheels comes on stdin as a line with its size, and then its bytes. After `done`, the
program waits while the server commits the container. It exits once stdin ends, so a server that is
killed leaves no container behind.
"""

import compileall
import configparser
import contextlib
import os
import re
import shutil
import sys
import sysconfig
import tempfile
import warnings
import zipfile
from typing import IO

# Where each part of a wheel's `.data` folder goes.
SCHEME = {"purelib": "", "platlib": "", "scripts": "bin", "headers": "include", "data": ""}
ENTRY_POINT = re.compile(r"([\w.]+)\s*:\s*([\w.]+)")
# These would take most of the time, and nothing imports them.
NOT_COMPILED = re.compile(r"/(tests|test|idlelib|lib2to3|site-packages)/")


def receive(file: IO[bytes]) -> None:
    left = int(sys.stdin.buffer.readline())
    while left:
        data = sys.stdin.buffer.read(min(left, 1 << 20))
        if not data:
            sys.exit("the server went away")
        left -= file.write(data)


def create(folder: str, name: str, executable: bool) -> IO[bytes]:
    path = os.path.normpath(os.path.join(folder, name))
    if not path.startswith(folder + "/"):
        sys.exit(f"a wheel holds the path {name!r}, which lies outside it")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    return os.fdopen(os.open(path, flags, 0o755 if executable else 0o644), "wb")


def write_scripts(folder: str, entry_points: str) -> None:
    parser = configparser.ConfigParser(delimiters=("=",), interpolation=None, strict=False)
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    with contextlib.suppress(configparser.Error):
        parser.read_string(entry_points)
        for name, target in parser.items("console_scripts"):
            if match := ENTRY_POINT.match(target):
                module, function = match.groups()
                lines = f"import sys\nfrom {module} import {function.split('.')[0]}\nsys.exit({function}())\n"
                with create(folder + "/bin", name, True) as script:
                    script.write(f"#!{sys.executable}\n{lines}".encode())


def unpack(wheel: zipfile.ZipFile, folder: str) -> None:
    for member in wheel.infolist():
        if member.is_dir():
            continue
        name, part = member.filename, ""
        if match := re.fullmatch(r"[^/]+\.data/([^/]+)/(.+)", name):
            part = match[1]
            name = os.path.join(SCHEME.get(part, part), match[2])
        executable = part == "scripts" or bool(member.external_attr >> 16 & 0o111)
        with wheel.open(member) as source, create(folder, name, executable) as target:
            if part == "scripts":
                target.write(re.sub(rb"^#!pythonw?", b"#!" + os.fsencode(sys.executable), source.readline()))
            shutil.copyfileobj(source, target)
        if re.fullmatch(r"[^/]+\.dist-info/entry_points\.txt", name):
            write_scripts(folder, wheel.read(member).decode(errors="replace"))


def main() -> None:
    folder, count = sys.argv[1], int(sys.argv[2])
    os.umask(0o022)
    os.makedirs(folder, exist_ok=True)
    for _ in range(count):
        with tempfile.TemporaryFile(dir=folder) as file:
            receive(file)
            with zipfile.ZipFile(file) as wheel:
                unpack(wheel, folder)
    warnings.simplefilter("ignore")
    # As with pip, a file that does not compile is left for its importer to complain of.
    workers = min(4, os.cpu_count() or 1) if count else 1
    compileall.compile_dir(folder, quiet=2, rx=re.compile("/tests/"), workers=workers)
    if "stdlib" in sys.argv[3:]:
        compileall.compile_dir(sysconfig.get_path("stdlib"), quiet=2, rx=NOT_COMPILED)
    print("done", flush=True)
    sys.stdin.buffer.read()


if __name__ == "__main__":
    main()
