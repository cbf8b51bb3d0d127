"""The console of the embedded server: a process of its own, whose link outlasts a restart of the server."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import subprocess
import sys

from executor_api.extras import how_to_install

from .endpoint import Endpoint

_STOP_SECONDS = 10


def lacking() -> str:
    """What to install before a console can run, if anything."""
    if all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        return ""
    return f"The console lacks a library. {how_to_install('console')}"


class EmbeddedConsole:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def show(self, endpoint: Endpoint) -> None:
        """A console that cannot start says why, and the program goes on without it."""
        if problem := lacking():
            _tell(problem)
            return
        if self._process is not None and self._process.poll() is not None:
            self.stop()
        is_new = self._process is None
        try:
            process = self._process = self._process or _start()
            assert process.stdin is not None and process.stdout is not None
            # On a pipe, since other users can read a process's arguments.
            line = json.dumps({"address": endpoint.address, "token": endpoint.token})
            process.stdin.write(f"{line}\n".encode())
            if is_new:
                # A sitecustomize module may print first.
                greeting = next(line for line in process.stdout if line.startswith(b'{"link"'))
                _tell(f"The console is at {json.loads(greeting)['link']}")
        except (OSError, StopIteration):
            _tell("The console did not start. Set SANDGATE_DEBUG=1 to see why.")

    def stop(self) -> None:
        if (process := self._let_go()) is None:
            return
        # A forked child may hold the pipe open, and the console has nothing to save.
        process.kill()
        process.wait(_STOP_SECONDS)

    def disown(self) -> None:
        if (process := self._let_go()) is not None:
            # Else Popen warns that a process which is not ours is still running.
            process.returncode = 0

    def _let_go(self) -> subprocess.Popen[bytes] | None:
        process, self._process = self._process, None
        for pipe in (process.stdin, process.stdout) if process else ():
            if pipe is not None:
                pipe.close()
        return process


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "sandgate.cli.console"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if os.environ.get("SANDGATE_DEBUG") else subprocess.DEVNULL,
        # Ctrl-C at the terminal is for the step, not for the console.
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _tell(message: str) -> None:
    # With no stderr, print would fall back on stdout, which may carry a protocol.
    if sys.stderr is not None:
        with contextlib.suppress(OSError):
            print(f"sandgate: {message}", file=sys.stderr, flush=True)
