"""A stand-in's sandbox: local processes in a scratch folder. It isolates nothing."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import time
import venv
from pathlib import Path


class Process:
    def __init__(self, child):
        self.child = child
        self.pid = child.pid
        self.exited = asyncio.Event()
        # Negative for a signal.
        self.status = None

    async def write(self, data):
        self.child.stdin.write(data)
        await self.child.stdin.drain()

    def family(self):
        """The ids of this process and of those below it."""
        found = [] if self.child.returncode is not None else [self.pid]
        for pid in found:
            for listing in Path(f"/proc/{pid}/task").glob("*/children"):
                with contextlib.suppress(OSError):
                    found += map(int, listing.read_text().split())
        return found

    def kill(self):
        for pid in self.family():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.kill_group()

    def kill_group(self):
        # Only until the exit is seen, after which the id may be another's.
        if not self.exited.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    def resident_mb(self):
        try:
            return (
                int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
            )
        except OSError:
            return 0


class Machine:
    def __init__(self, machine_id, root, *, request, labels, env, seconds, memory_mb, layers):
        self.id = machine_id
        self.folder = root / machine_id
        # The request that made it, as the service received it.
        self.request = request
        self.labels = labels
        self.env = env
        self.memory_mb = memory_mb
        self.layers = layers
        self.processes = []
        # Why it ended, or None.
        self.ended = None
        self.paused = False
        self._tasks = []
        self._expiry = None
        self.expire_in(seconds)

    def expire_in(self, seconds):
        if self._expiry:
            self._expiry.cancel()
        self.expires = time.time() + seconds
        self._expiry = asyncio.get_running_loop().call_later(seconds, self.end, "timeout")

    def _boot(self):
        """Give it a Python with only the standard library and its image's layers."""
        (self.folder / "home").mkdir(parents=True)
        (self.folder / "tmp").mkdir()
        venv.create(self.folder / "python", symlinks=True)
        site = self.folder / "python/lib/python{}.{}/site-packages".format(*sys.version_info)
        (site / "layers.pth").write_text("".join(f"{layer}\n" for layer in reversed(self.layers)))

    async def start(self, argv, env=()):
        if not self.folder.exists():
            self._boot()
        programs = [f"{layer}/bin" for layer in reversed(self.layers)]
        child = await asyncio.create_subprocess_exec(
            *argv,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            cwd=self.folder / "home",
            env={
                "PATH": ":".join([f"{self.folder}/python/bin", *programs, os.defpath]),
                "HOME": str(self.folder / "home"),
                "TMPDIR": str(self.folder / "tmp"),
                **self.env,
                **dict(env),
            },
            start_new_session=True,
            limit=1 << 20,
        )
        process = Process(child)
        self.processes.append(process)
        self.spawn(self._watch(process))
        if self.ended:
            process.kill()
        return process

    def spawn(self, work):
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    async def _watch(self, process):
        # `wait` would also wait for the pipes, which a child of the process may hold.
        while process.child.returncode is None:
            if self.memory_mb and process.resident_mb() > self.memory_mb:
                process.kill()
            await asyncio.sleep(0.02)
        process.kill_group()
        process.status = process.child.returncode
        process.child.stdin.close()
        process.exited.set()

    def end(self, reason):
        if self.ended is None:
            self.ended = reason
            self._expiry.cancel()
            for process in self.processes:
                process.kill()
            self.spawn(self._clear())

    async def _clear(self):
        for process in self.processes:
            await process.exited.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    async def close(self):
        self.end("closed")
        await self._clear()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
