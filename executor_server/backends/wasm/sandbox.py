"""One Deno process with a guest in it."""

from __future__ import annotations

import asyncio
import os
import re
import secrets
import signal
import struct
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import psutil

from executor_api.limits import MIB

from ...errors import Reason, ServiceError
from ..base import AsyncioStream, Cause, Ending, Reading, Sandbox, SandboxSpec, Stream
from ..programs import CONNECTION_CLOSED, expired
from .deno import DenoProcess, is_off_limits
from .lifeline import memory_of, watch_memory
from .runtime import Runtime
from .settings import opens_host

# What the process may gain beyond `memory_mb`: compiled Wasm, the files' share, and JavaScript's garbage.
_HEADROOM_BYTES = 192 * MIB
_KILLED = -9
_START_SECONDS = 120
_READY = b"R"
_OUT_OF_MEMORY = Ending(Cause.OUT_OF_MEMORY, "The sandbox ran out of memory.")
# Deno has no exit status for this, so only its own words tell.
_MEMORY_WORDS = re.compile(r"out of memory|\bOOM\b|allocation (of \d+ bytes )?failed|MemoryError", re.I)


class Pipes(AsyncioStream):
    async def close(self) -> None:
        # Unlike a socket's, a pipe's `abort` is not safe to repeat.
        self._writer.close()


class WasmSandbox(Sandbox):
    has_packages = True
    tunnelled = True

    def __init__(self, deno: DenoProcess, flag: IO[bytes], spec: SandboxSpec) -> None:
        self._deno = deno
        self._flag = flag
        self._spec = spec
        self._ending: Ending | None = None
        self._watch: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    @classmethod
    async def start(
        cls, runtime: Runtime, packs: Sequence[Path], spec: SandboxSpec, permissions: Sequence[str]
    ) -> WasmSandbox:
        flag, flag_path = _new_flag()
        job = {
            **runtime.sandbox_job(packs),
            "flag": str(flag_path),
            "memoryBytes": spec.memory_mb * MIB,
            "readsEverything": "--allow-read" in permissions,
        }
        sandbox = None
        try:
            deno = await DenoProcess.start_confined(
                runtime.deno,
                "run.mjs",
                job,
                readable=runtime.readable(*packs, flag_path),
                # The wall would take back what the permissions give.
                wall=None if opens_host(permissions) else runtime.wall,
                permissions=permissions,
            )
            sandbox = cls(deno, flag, spec)
            await sandbox._await_boot()
            loop = asyncio.get_running_loop()
            sandbox._expiry = loop.call_later(spec.lifetime_seconds, sandbox._end, expired("sandbox"))
            return sandbox
        except BaseException:
            flag.close()
            if sandbox:
                await sandbox.destroy()
            raise
        finally:
            if sys.platform != "win32":
                flag_path.unlink(missing_ok=True)

    async def connect(self) -> Stream:
        process = self._deno.process
        assert process.stdin and process.stdout
        return Pipes(process.stdout, process.stdin)

    async def interrupt(self, request_id: int, pid: int) -> None:
        if not self._flag.closed:
            self._flag.seek(0)
            self._flag.write(struct.pack("<d", request_id))

    async def why_ended(self) -> Ending | None:
        try:
            async with asyncio.timeout(5):
                status = await self._deno.wait()
        except TimeoutError:
            self._end(CONNECTION_CLOSED)
            return self._ending
        if self._ending:
            return self._ending
        if _MEMORY_WORDS.search(self._deno.stderr):
            return _OUT_OF_MEMORY
        if sys.platform != "win32" and status in (-signal.SIGKILL, -signal.SIGTERM):
            return Ending(Cause.VANISHED, "The sandbox's process was killed from outside.")
        if "Maximum call stack size exceeded" in self._deno.stderr:
            return Ending(Cause.CRASHED, "Python crashed, because the code recursed too deeply.")
        how = f"on signal {-status}" if status < 0 else f"with status {status}"
        return Ending(Cause.CRASHED, f"Python exited {how}.")

    async def usage(self) -> Reading | None:
        try:
            times = self._process.cpu_times()
            return Reading(times.user + times.system, memory_of(self._process.pid))
        except psutil.Error:
            return None

    async def destroy(self) -> None:
        for pending in (self._expiry, self._watch):
            if pending:
                pending.cancel()
        self._flag.close()
        await self._deno.close()

    async def _await_boot(self) -> None:
        process = self._deno.process
        assert process.stdin and process.stdout
        try:
            async with asyncio.timeout(_START_SECONDS):
                if await process.stdout.read(1) == _READY:
                    self.id = f"wasm-{self._deno.pid}-{secrets.token_hex(4)}"
                    self._process = psutil.Process(self._deno.pid)
                    self._limit_memory()
                    process.stdin.write(_READY)
                    return
                problem = f"Deno ended with status {await self._deno.wait()}: {self._deno.error_summary}"
        except TimeoutError:
            problem = f"it was not ready after {_START_SECONDS} s"
        except (psutil.NoSuchProcess, ProcessLookupError, FileNotFoundError):
            problem = f"Deno ended with status {await self._deno.wait()}"
        except psutil.Error as error:
            problem = f"its memory could not be limited: {error}"
        if process.returncode is not None and await self._deno.wait() == _KILLED:
            message = "The Wasm sandbox was killed as it started, perhaps for want of memory. Try again."
            raise ServiceError(Reason.BACKEND_UNAVAILABLE, message)
        raise ServiceError(Reason.BACKEND_NOT_READY, f"The Wasm sandbox did not start: {problem}")

    def _limit_memory(self) -> None:
        # Only our own code has run so far, so what the process holds now is the runtime's share.
        pid, allowance = self._deno.pid, self._spec.memory_mb * MIB + _HEADROOM_BYTES
        self._deno.lifeline.limit_growth(pid, allowance)
        limit = memory_of(pid) + allowance
        if sys.platform != "darwin":
            limit += _HEADROOM_BYTES  # the kernel's limit comes first, since code can survive that one
        self._watch = asyncio.create_task(watch_memory(pid, limit, lambda: self._end(_OUT_OF_MEMORY)))

    def _end(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        self._deno.kill()


def _new_flag() -> tuple[IO[bytes], Path]:
    """Make the file that holds the id of the request to interrupt. Busy Python polls it."""
    folder = "/tmp" if is_off_limits(tempfile.gettempdir()) else tempfile.gettempdir()
    path = Path(folder, f"sandgate-{secrets.token_hex(12)}").resolve()
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    if sys.platform == "win32":
        flags |= os.O_TEMPORARY | os.O_BINARY
    try:
        flag = os.fdopen(os.open(path, flags, 0o600), "r+b", buffering=0)
        flag.write(struct.pack("<d", -1))
    except OSError as error:
        raise ServiceError(
            Reason.BACKEND_NOT_READY,
            f"The Wasm backend cannot write to the temporary folder: {error}. Set TMPDIR to another.",
        ) from error
    return flag, path
