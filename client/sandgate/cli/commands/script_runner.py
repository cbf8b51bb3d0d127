"""Runs a script as `python` would. This file is sent to the sandbox, so it must work on Python 3.9."""

from __future__ import annotations

import atexit
import contextlib
import io
import linecache
import os
import sys
import threading


def run_script(source: str, argv: list[str], filename: str, stdin: bytes | None) -> int:
    """Return the exit status. An uncaught exception is printed and raised again, for the guest's hint."""
    scope = vars(sys.modules["__main__"])
    sys.argv = argv
    if not filename.startswith("<"):
        scope["__file__"] = os.path.abspath(filename)
    # With no time of change, the entry is never checked against a file.
    linecache.cache[filename] = len(source), None, io.StringIO(source).readlines(), filename
    if stdin is not None:
        sys.stdin = io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8", errors="surrogateescape")
    earlier = set(threading.enumerate())
    try:
        status = _execute(source, filename, scope)
        _wait_for_threads(earlier)
        return status
    except Exception:
        _wait_for_threads(earlier)
        raise
    finally:
        atexit._run_exitfuncs()
        # Python would close them as it ends, and so write what they have buffered.
        for value in list(scope.values()):
            if issubclass(type(value), io.IOBase):
                with contextlib.suppress(Exception):
                    value.close()


def _execute(source: str, filename: str, scope: dict[str, object]) -> int:
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), scope)
    except SystemExit as exiting:
        if exiting.code is None or isinstance(exiting.code, int):
            return (exiting.code or 0) % 256
        print(exiting.code, file=sys.stderr)
        return 1
    except BaseException as error:
        _report(error)
        raise
    return 0


def _report(error: BaseException) -> None:
    import traceback

    frames = error.__traceback__ and error.__traceback__.tb_next
    if sys.excepthook is not sys.__excepthook__:
        sys.excepthook(type(error), error, frames)
        return
    account = traceback.TracebackException(type(error), error, frames)
    account.stack[:] = [frame for frame in account.stack if not frame.filename.startswith("<sandgate_guest")]
    sys.stderr.write("".join(account.format()))


def _wait_for_threads(earlier: set[threading.Thread]) -> None:
    # The idle workers of a concurrent.futures pool end only when these tell them to.
    for function in reversed(getattr(threading, "_threading_atexits", [])):
        function()
    while waiting := [t for t in threading.enumerate() if t not in earlier and not t.daemon and t.is_alive()]:
        waiting[0].join()
