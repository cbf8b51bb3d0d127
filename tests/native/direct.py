"""The backend without a server, and ways to look at a sandbox."""

import contextlib
import dataclasses
import os
import sys
from pathlib import Path

from executor_server.backends.base import Context
from executor_server.backends.native import NativeBackend, NativeSettings
from executor_server.packages import PackageStore
from executor_server.record import SessionRecord
from tests.services import ROOT
from tests.wasm.direct import SPEC, usual_cache

NOBODY = 65534


def new_backend(*, shared=False, cache_dir=None, **settings):
    cache_dir = cache_dir or usual_cache()
    context = Context("test", "native", shared, cache_dir, PackageStore(cache_dir))
    return contextlib.aclosing(_Closable(NativeSettings(**settings), context))


class _Closable(NativeBackend):
    aclose = NativeBackend.close


def spec_of(tenant):
    record = SessionRecord("s", tenant, "native", 1, 0, 60, SPEC.memory_mb, SPEC.network)
    return dataclasses.replace(SPEC, record=record)


def inner_pids(process):
    """A process's numbers in the namespaces below this one."""
    with contextlib.suppress(OSError):
        return _numbers(process.pid)[len(_numbers("self")) :]
    return []


def _numbers(pid):
    line = Path(f"/proc/{pid}/status").read_text().partition("NSpid:")[2].partition("\n")[0]
    return list(map(int, line.split()))


def as_ordinary_user():
    """The start of a command that runs as a user who is not root, and can still read this installation."""
    if os.geteuid():
        return []
    needed = sorted({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), ROOT.resolve()})
    command, opened = ["bwrap", "--dev-bind", "/", "/"], set()
    for path in needed:
        # Only in the command's own mount namespace, an open folder takes the place of a closed one.
        if closed := [up for up in path.parents if not up.stat().st_mode & 0o001]:
            command += [] if closed[-1] in opened else ["--tmpfs", str(closed[-1])]
            command += ["--dir", str(path.parent), "--ro-bind", str(path), str(path)]
            opened.add(closed[-1])
    return [*command, "--chdir", "/", "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
