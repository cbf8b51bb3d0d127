"""Folders as dicts from name to text. None stands for a missing file, and "-> x" for a link."""

import os
from pathlib import Path


def write(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            path.unlink()
        elif text.startswith("-> "):
            path.symlink_to(text[3:])
        else:
            path.write_text(text)
    return Path(folder)


def read(folder):
    return {
        path.relative_to(folder).as_posix(): f"-> {os.readlink(path)}"
        if path.is_symlink()
        else path.read_text()
        for path in Path(folder).rglob("*")
        if path.is_symlink() or path.is_file()
    }


def workspace(box):
    """The process backend's workspace is a folder on this machine."""
    return Path(box.stat_file(".").path)


def edit(box, files):
    """Change the workspace as a command would, and then run a step."""
    write(workspace(box), files)
    return box.run("")
