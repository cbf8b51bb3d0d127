"""Finds the Wasm and native sandboxes among a server's processes."""

import contextlib
from pathlib import Path

import psutil


def sandboxes(server_pid):
    """Return pairs of a profile and a process whose end is the end of one sandbox."""
    found, depth = [], len(_pids(server_pid))
    for process in psutil.Process(server_pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            if process.name() == "deno":
                found.append(("wasm", process))
            # The first process of a namespace inside the fork server's.
            elif _pids(process.pid)[depth + 1 :] == ["1"]:
                found.append(("native", process))
    return found


def _pids(pid):
    """A process's id in each of its namespaces, from the outermost."""
    return Path(f"/proc/{pid}/status").read_text().partition("NSpid:")[2].partition("\n")[0].split()
