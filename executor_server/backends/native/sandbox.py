"""One forked sandbox: its stream, its limit on memory, and its end."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import socket
import sys

assert sys.platform == "linux"

from executor_api.limits import CHUNK_BYTES, MIB

from ...errors import Reason, ServiceError
from ...tasks import cancel_and_wait, spawn
from .. import bubblewrap
from ..base import AsyncioStream, Cause, Ending, Reading, Sandbox, SandboxSpec, Stream
from ..layout import WORKSPACE, folder_mb
from ..programs import CONNECTION_CLOSED, crashed, expired, out_of_memory
from . import landlock, memory
from .cgroup import Cgroup
from .channel import Channel
from .fork_server import ForkServer, ForkServerGone
from .settings import NativeSettings
from .view import PACKAGES, USER, WRITABLE

_START_SECONDS = 60
_END_SECONDS = 30
# Empty files take the kernel's memory too.
_FILES_PER_MB = 256
_KILLED = Ending(Cause.VANISHED, "The sandbox's processes were killed from outside.")


class NativeSandbox(Sandbox):
    has_packages = True
    tunnelled = True

    def __init__(self, spec: SandboxSpec) -> None:
        self.id = f"native-{secrets.token_hex(8)}"
        self._spec = spec
        self._control = Channel()
        self._stream: Stream | None = None
        self._cgroup: Cgroup | None = None
        self._watched: memory.Watched | None = None
        self._ending: Ending | None = None
        self._listening: asyncio.Task[None] | None = None
        self._destroying: asyncio.Task[None] | None = None

    @classmethod
    async def start(cls, server: ForkServer, spec: SandboxSpec, settings: NativeSettings) -> NativeSandbox:
        sandbox = cls(spec)
        sandbox.paths = (PACKAGES,) if server.has_packages else ()
        try:
            async with asyncio.timeout(_START_SECONDS):
                await sandbox._fork(server, settings)
        except BaseException as error:
            await sandbox.destroy()
            if isinstance(error, TimeoutError | ConnectionError):
                raise ForkServerGone from error
            raise
        return sandbox

    async def connect(self) -> Stream:
        assert self._stream
        return self._stream

    async def interrupt(self, request_id: int, pid: int) -> None:
        with contextlib.suppress(OSError):
            self._control.send(b"interrupt")

    async def why_ended(self) -> Ending | None:
        assert self._listening
        if not (await asyncio.wait([self._listening], timeout=5))[0]:
            self._end(CONNECTION_CLOSED)
        if self._cgroup and self._cgroup.ran_out():
            return self._out_of_memory
        return self._ending or _KILLED

    async def usage(self) -> Reading | None:
        if self._cgroup:
            return self._cgroup.usage()
        if self._watched is None or self._watched.forgotten:
            return None
        # A copy, since the watch closes its own once the sandbox is gone. The thread closes this one.
        return await asyncio.shield(asyncio.to_thread(memory.usage, os.dup(self._watched.root)))

    async def destroy(self) -> None:
        self._destroying = self._destroying or spawn(self._destroy())
        await asyncio.shield(self._destroying)

    @property
    def _out_of_memory(self) -> Ending:
        return out_of_memory("sandbox", f"{self._spec.memory_mb} MB")

    async def _fork(self, server: ForkServer, settings: NativeSettings) -> None:
        limit = self._spec.memory_mb * MIB
        near, far = socket.socketpair()
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(near)
            with far, self._control.far_end, contextlib.ExitStack() as stack:
                for end in (near, far):
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK_BYTES)
                passed = [self._control.far_end.fileno(), far.fileno()]
                if settings.cgroup:
                    self._cgroup = Cgroup(settings.cgroup, self.id, limit, settings.cpus)
                    passed.append(self._cgroup.open_entrance())
                    stack.callback(os.close, passed[-1])
                server.fork(_terms(self._spec, settings), passed)
            root = await self._expect("mounted")
            assert root is not None
            if self._cgroup:
                try:
                    landlock.send_rules(root, near)
                finally:
                    os.close(root)
            else:
                loop = asyncio.get_running_loop()
                self._watched = memory.WATCH.add(
                    root, limit, lambda: loop.call_soon_threadsafe(self._end, self._out_of_memory)
                )
                landlock.send_rules(root, near)
            await self._expect("confined")
            self._stream = AsyncioStream(*await asyncio.open_unix_connection(sock=near, limit=CHUNK_BYTES))
            on_failure.pop_all()
        self._listening = asyncio.create_task(self._listen())

    async def _expect(self, wanted: str) -> int | None:
        kind, problem, descriptor = await self._control.receive()
        if kind == wanted:
            return descriptor
        if kind == "failed":
            raise bubblewrap.refusal(problem)
        if kind == "exhausted":
            raise ServiceError(
                Reason.BACKEND_UNAVAILABLE,
                f"The machine has no room for another sandbox ({problem}). End a session, or raise the "
                "server's limits on processes and open files.",
            )
        raise ForkServerGone

    async def _listen(self) -> None:
        while (message := await self._control.receive()).kind:
            if message.descriptor is not None:
                os.close(message.descriptor)
            elif message.kind == "expired":
                self._end(expired("sandbox"))
            elif message.kind == "exited":
                self._end(crashed("sandbox", int(message.detail)))

    def _end(self, ending: Ending) -> None:
        self._ending = self._ending or ending
        self._control.hang_up()

    async def _destroy(self) -> None:
        self._control.hang_up()
        try:
            if self._listening:
                await asyncio.wait([self._listening], timeout=_END_SECONDS)
        finally:
            if self._watched:
                self._watched.forgotten = True
            if self._stream:
                await self._stream.close()
            await cancel_and_wait(self._listening)
            self._control.close()
        for _ in range(100):
            if self._cgroup is None or self._cgroup.remove():
                break
            await asyncio.sleep(0.01)


def _terms(spec: SandboxSpec, settings: NativeSettings) -> dict[str, object]:
    usual = folder_mb(spec.memory_mb)
    sizes = dict.fromkeys(WRITABLE, usual) | {WORKSPACE: settings.workspace_mb or usual}
    return {
        "user": USER,
        "pids": settings.pids,
        "folders": {folder: f"size={mb}m,nr_inodes={mb * _FILES_PER_MB}" for folder, mb in sizes.items()},
        "orphan_seconds": spec.orphan_seconds,
        "lifetime_seconds": spec.lifetime_seconds,
    }
