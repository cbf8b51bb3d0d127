"""A backend from another package, for tests only: a local CPython process that isolates nothing."""

import asyncio
import contextlib
import os
import resource
import shutil
import signal
import sys
import tempfile

import psutil

from executor_server import guest_source
from executor_server.backends import base


class ProcessSettings(base.Settings):
    python: str = os.path.realpath(sys.executable)
    # Runs in place of the guest, to play one that misbehaves.
    command: list[str] | None = None
    # What the backend claims that it cannot do.
    lacks: list[str] = []
    tunnelled: bool = True


class Pipes(base.Stream):
    def __init__(self, process):
        self.process = process

    async def read(self):
        return await self.process.stdout.read(1 << 20)

    async def write(self, data):
        self.process.stdin.write(data)
        await self.process.stdin.drain()

    async def close(self):
        self.process.stdin.close()


class Process(base.Sandbox):
    def __init__(self, process, folder, bundle):
        self.id, self.process, self.folder, self.bundle = str(process.pid), process, folder, bundle

    async def connect(self):
        pipes = Pipes(self.process)
        await pipes.write(self.bundle)
        return pipes

    async def interrupt(self, request_id, pid):
        with contextlib.suppress(ProcessLookupError):
            self.process.send_signal(signal.SIGINT)

    async def why_ended(self):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.process.wait(), 2)
        if self.process.returncode == -signal.SIGTERM:
            return base.Ending(base.Cause.VANISHED, "The sandbox was ended from outside.")
        return base.Ending(base.Cause.CRASHED, f"The sandbox crashed with status {self.process.returncode}.")

    async def usage(self):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.process.pid)
            return base.Reading(sum(process.cpu_times()[:4]), process.memory_info().rss)

    async def destroy(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process._transport.close()
        await self.process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


class ProcessBackend(base.Backend):
    settings_type = ProcessSettings

    @property
    def capabilities(self):
        return base.Capabilities(**dict.fromkeys(self.settings.lacks, False))

    async def check(self):
        pass

    async def prepare(self, packages, progress):
        pass

    async def create(self, spec, progress):
        folder = tempfile.mkdtemp(prefix="sandgate-process-")
        boot = guest_source.boot_command(
            self.settings.python, workspace=f"{folder}/workspace", orphan_seconds=spec.orphan_seconds
        )
        os.mkdir(f"{folder}/workspace")
        process = await asyncio.create_subprocess_exec(
            *(self.settings.command or boot),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=1 << 20,
            cwd=folder,
            env={"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (spec.memory_mb << 20,) * 2)
        sandbox = Process(process, folder, b"" if self.settings.command else guest_source.bundle())
        sandbox.tunnelled = self.settings.tunnelled
        return sandbox
