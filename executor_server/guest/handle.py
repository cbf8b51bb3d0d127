"""The server's handle on one sandbox and the guest in it, from connection to destruction."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from executor_api.limits import CHUNK_BYTES, MAX_LOG_CHARS, MAX_OPEN_CALLS, MAX_TOOLS

from ..backends.base import Cause, Ending, Sandbox, SandboxSpec
from ..errors import Reason, ServiceError
from ..packages import Target, Wheel
from ..tasks import spawn
from .fields import GuestFault, Message, checked, checked_text
from .link import Disconnected, ErrorReply, Link

if TYPE_CHECKING:
    from ..egress.secrets.vault import Vault
    from ..egress.tunnel import Egress, Traffic

logger = logging.getLogger(__name__)

# How long code gets to stop after an interrupt, before its sandbox is destroyed.
STOP_GRACE_SECONDS = 3.0
# A guest with threads usually obeys the `interrupt` frame, which is far cheaper than a signal from outside.
_SIGNAL_AFTER_SECONDS = 0.25
# A busy cluster takes seconds to deliver that signal, which must not count against the code.
_SIGNAL_SECONDS = 15
_OPEN_SECONDS = 120
_REOPEN_SECONDS = 30
_REQUEST_SECONDS = 120
_RECONNECT_DELAYS = (0.0, 0.2, 1.0, 3.0)
_MAX_RECONNECTS_A_MINUTE = 30
_CONNECT_ERRORS = (Disconnected, GuestFault, ErrorReply, TimeoutError, OSError)

RELEASED = Ending(Cause.VANISHED, "The session was deleted.")
UNRESPONSIVE = Ending(Cause.UNRESPONSIVE, "The sandbox stopped answering.")
_CONNECTION_LOST = Ending(Cause.VANISHED, "The connection to the sandbox was lost.")


@dataclass(frozen=True)
class StepTerms:
    key: int
    log_chars: int
    timeout_seconds: float

    @classmethod
    def read(cls, part: Message) -> StepTerms:
        key = checked(part.header.get("key"), int, "key")
        seconds = checked(part.header.get("timeout"), float, "timeout")
        if not (0 <= key < 2**64 and seconds > 0):
            raise GuestFault("malformed 'terms'")
        return cls(key, min(part.count("log_chars"), MAX_LOG_CHARS), seconds)


@dataclass(frozen=True)
class GuestInfo:
    """What the guest says about itself. It may lie, so only its own session may depend on this."""

    target: Target
    pid: int
    threaded: bool
    workspace: str
    tools: frozenset[str]
    step: int
    running: bool
    # The latest step's key and limits, which a server needs if another server started that step.
    terms: StepTerms | None
    lacks_time_zones: bool
    runs_commands: bool

    @classmethod
    def read(cls, reply: Message) -> GuestInfo:
        python, platform, libc = (reply.text(key, 64) for key in ("python", "platform", "libc"))
        return cls(
            Target(python, platform, libc, _installed(reply)),
            reply.count("pid"),
            reply.flag("threaded"),
            reply.text("workspace", 4096),
            frozenset(checked_text(name, "tools", 256) for name in reply.items("tools", MAX_TOOLS)),
            reply.count("step"),
            reply.flag("running"),
            None if reply.header.get("terms") is None else StepTerms.read(reply.part("terms")),
            reply.flag("lacks_time_zones"),
            reply.flag("commands"),
        )


class Guest:
    info: GuestInfo
    link: Link

    def __init__(
        self,
        sandbox: Sandbox,
        spec: SandboxSpec,
        make_egress: Callable[[], Egress],
        mounts: Sequence[str] = (),
    ) -> None:
        self.sandbox = sandbox
        self.spec = spec
        self.listener: Callable[[Message], Awaitable[bool]] | None = None
        # Why the sandbox is gone, once it is. `on_end` is called at that moment.
        self.ending: Ending | None = None
        self.on_end: Callable[[Ending], None] | None = None
        # This server is done with it, and it runs on for another.
        self.left_running = False
        # Waits for a call to the backend, and raises ServiceError if the backend has stopped answering.
        self.wait_for_backend: Callable[[asyncio.Task[None]], Awaitable[None]] | None = None
        self.traffic: Traffic | None = None
        self.slots = itertools.count(1)
        # How much longer its steps may import packages for tools' results without being charged.
        self.import_seconds = 60.0
        # Its session's secrets, if that has any.
        self.vault: Vault | None = None
        self._make_egress = make_egress
        # Where the profile puts folders from outside, which checkpoints leave alone.
        self._mounts = mounts
        self._egress: Egress | None = None
        self._network_requests: set[asyncio.Task[None]] = set()
        self._signal: asyncio.Task[None] | None = None
        self._watch: asyncio.Task[None] | None = None
        self._release: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()

    async def open(self, *, resume: bool = False) -> None:
        """Connect for the first time. The caller destroys the sandbox if this fails."""
        try:
            await self._connect(resume, _REOPEN_SECONDS if resume else _OPEN_SECONDS)
        except _CONNECT_ERRORS as error:
            ending = await self._why_ended() or UNRESPONSIVE
            if ending.cause is Cause.OUT_OF_MEMORY:
                remedy = f"Give it more than memory_mb={self.spec.memory_mb}."
                raise ServiceError(Reason.INVALID_ARGUMENT, f"{ending.message} {remedy}") from error
            message = f"The sandbox did not start. {ending.message}"
            raise ServiceError(Reason.BACKEND_UNAVAILABLE, message) from error
        self._watch = asyncio.create_task(self._keep_connected())

    async def take_over(self, seconds: float) -> Ending | None:
        """Connect to another server's guest, which has `seconds` to answer. Otherwise say why it is lost."""
        for _ in range(2):
            try:
                await self._connect(resume=True, seconds=seconds)
            except (ServiceError, *_CONNECT_ERRORS) as error:
                if ending := await self._why_ended():
                    return ending
                # Only a connection that broke is tried again. A silent guest has had its time.
                if isinstance(error, TimeoutError):
                    break
            else:
                self._watch = asyncio.create_task(self._keep_connected())
                return None
        return UNRESPONSIVE

    async def settle(self) -> Ending | None:
        """Wait until the guest is connected and return None, or until it is known to be gone."""
        while self.ending is None and self.link.ended.done():
            self._settled.clear()
            await self._settled.wait()
        # A signal that is still on its way must not reach the next request.
        if self._signal is not None and self.ending is None:
            await asyncio.wait([self._signal])
            self._signal = None
        return self.ending

    async def ask(
        self, op: str, fields: Mapping[str, Any], payload: bytes = b"", *, timeout: float = _REQUEST_SECONDS
    ) -> Message:
        """Make a request. One that overruns, as a hostile `__repr__` can, is stopped like a step."""
        request_id, reply = self.link.request(op, fields, payload)
        timer = asyncio.get_running_loop().call_later(timeout, self.stop, request_id, reply, UNRESPONSIVE)
        reply.add_done_callback(lambda _: timer.cancel())
        try:
            return await asyncio.shield(reply)
        except asyncio.CancelledError:
            if op == "get_variable":
                self.stop(request_id, reply, UNRESPONSIVE)
            raise

    def stop(self, request_id: int, reply: asyncio.Future[Message], otherwise: Ending) -> None:
        """Interrupt a request, and end the sandbox if that does not bring its reply."""
        if reply.done():
            return
        self.link.post({"op": "interrupt", "request": request_id})
        loop = asyncio.get_running_loop()
        delay = _SIGNAL_AFTER_SECONDS if self.info.threaded else 0

        def give_up_after(seconds: float) -> None:
            if not reply.done():
                timers.append(loop.call_later(seconds, lambda: reply.done() or self.end(otherwise)))

        def send_signal() -> None:
            if not reply.done():
                self._signal = spawn(self.sandbox.interrupt(request_id, self.info.pid))
                self._signal.add_done_callback(lambda _: give_up_after(STOP_GRACE_SECONDS))
                spawn(self._end_if_unreachable(self._signal, reply))

        timers = [loop.call_later(delay, send_signal)]
        give_up_after(delay + _SIGNAL_SECONDS + STOP_GRACE_SECONDS)

        def call_off(_: object) -> None:
            for timer in timers:
                timer.cancel()

        reply.add_done_callback(call_off)

    async def _end_if_unreachable(self, signal: asyncio.Task[None], reply: asyncio.Future[Message]) -> None:
        """A signal that the backend never delivered must not count against the code."""
        try:
            if self.wait_for_backend is not None:
                await self.wait_for_backend(signal)
        except ServiceError as error:
            if not reply.done():
                message = f"The sandbox went out of reach. The code did not cause this. {error.message}"
                self.end(Ending(Cause.UNREACHABLE, message))

    async def stage(self, slot: int, data: bytes, size: int = 0) -> None:
        link = self.link
        link.post({"op": "stage", "slot": slot, "size": size}, data)
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                await link.drain()
        except TimeoutError:
            self.end(UNRESPONSIVE)
        if link.ended.done():
            raise Disconnected

    async def install(self, wheels: Sequence[Wheel]) -> None:
        for wheel in wheels:
            slot = next(self.slots)
            with await asyncio.to_thread(wheel.path.open, "rb") as file:
                while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                    await self.stage(slot, data)
            fields = {"name": wheel.name, "version": wheel.version, "filename": wheel.path.name}
            await self.ask("install", {**fields, "kind": wheel.kind, "slot": slot}, timeout=600)
        if wheels:
            installed = _installed(await self.ask("installed", {}))
            self.info = replace(self.info, target=replace(self.info.target, installed=installed))

    def fail_protocol(self, fault: GuestFault) -> None:
        self.end(Ending(Cause.BROKE_PROTOCOL, f"The sandbox broke the protocol: it sent {fault}."))

    def end(self, ending: Ending, *, destroy: bool = True) -> asyncio.Task[None]:
        """Stop using the guest at once. Return the task that destroys the sandbox, or releases it."""
        if self._release is None:
            self.ending, self.left_running = ending, not destroy or ending.cause is Cause.MOVED
            self._settled.set()
            if self._watch is not None:
                self._watch.cancel()
            if hasattr(self, "link"):
                self.link.end()
            self._release = spawn(self._remove_or_release(not self.left_running))
            if self.on_end is not None:
                self.on_end(ending)
        return self._release

    async def _remove_or_release(self, destroy: bool) -> None:
        try:
            if destroy:
                await self.sandbox.destroy()
        finally:
            if hasattr(self, "link"):
                await self._disconnect()
        if not destroy:
            await self.sandbox.release()

    async def _connect(self, resume: bool, seconds: float) -> None:
        spec = self.spec
        fields = {
            "paths": list(self.sandbox.paths),
            "tunnel": self.sandbox.tunnelled and not spec.network.closed,
            "network": spec.network.setting,
            "memory_mb": spec.memory_mb,
            "mounts": self._mounts,
            "orphan_seconds": spec.orphan_seconds,
        }
        link = Link(await self.sandbox.connect(), self._on_message)
        try:
            async with asyncio.timeout(seconds):
                self.info = GuestInfo.read(await link.open(fields, resume=resume))
        except BaseException:
            await asyncio.shield(spawn(link.close()))
            raise
        self.link = link

    async def _disconnect(self) -> None:
        for task in self._network_requests:
            task.cancel()
        await self.link.close()
        egress, self._egress = self._egress, None
        if egress is not None:
            await egress.close()

    async def _keep_connected(self) -> None:
        loop = asyncio.get_running_loop()
        drops: list[float] = []
        while True:
            beat = min(60.0, self.spec.orphan_seconds / 4)
            while not (await asyncio.wait([self.link.ended], timeout=beat))[0]:
                self.link.post({"op": "ping"})
                spawn(self.sandbox.extend(self.spec.orphan_seconds))
            drops = [when for when in drops if when > loop.time() - 60] + [loop.time()]
            if fault := self.link.ended.result():
                self.fail_protocol(fault)
                return
            try:
                ending = await self._reconnect(give_up=len(drops) > _MAX_RECONNECTS_A_MINUTE)
            except Exception:
                # Calls on the session wait in `settle` until this task has reconnected or ended the guest.
                logger.exception("A backend failed to reconnect to a sandbox")
                ending = _CONNECTION_LOST
            if ending is not None:
                self.end(ending)
                return
            self._settled.set()

    async def _reconnect(self, *, give_up: bool) -> Ending | None:
        for delay in _RECONNECT_DELAYS:
            await asyncio.sleep(delay)
            if ending := await self._why_ended():
                return ending
            if give_up or not self.sandbox.reconnects:
                break
            await self._disconnect()
            with contextlib.suppress(ServiceError, *_CONNECT_ERRORS):
                await self._connect(resume=True, seconds=_REOPEN_SECONDS)
                return None
        return _CONNECTION_LOST

    async def _why_ended(self) -> Ending | None:
        try:
            return await self.sandbox.why_ended()
        except ServiceError as error:
            return Ending(Cause.VANISHED, f"The connection to the sandbox was lost. {error.message}")
        except Exception:
            logger.exception("A backend could not say why a sandbox ended")
            return None

    async def _on_message(self, link: Link, message: Message) -> bool:
        if message.text("op", 40).startswith("net_"):
            # A sandbox with a network of its own must not borrow the server's as well.
            if not self.sandbox.tunnelled:
                raise GuestFault("a request for a tunnel that it was not given")
            if len(self._network_requests) >= 4 * MAX_OPEN_CALLS:
                raise GuestFault("too many requests at once")
            # Stop reading from a guest that does not read its replies, or its requests would pile up here.
            await link.drain()
            task = spawn(self._serve_network(link, message.count("id"), message))
            self._network_requests.add(task)
            task.add_done_callback(self._network_requests.discard)
            return True
        if self.listener is not None and await self.listener(message):
            return True
        if "id" in message.header:
            error = {"code": "tool", "message": "Tools and displays work only while their step runs."}
            link.post({"re": message.count("id"), "error": error})
        return False

    async def _serve_network(self, link: Link, request_id: int, message: Message) -> None:
        if self._egress is None:
            self._egress = self._make_egress()
        self._egress.traffic = self.traffic
        fields, payload = await self._egress.handle(message.header, message.payload, self.vault)
        link.post({**fields, "re": request_id}, payload)


def _installed(reply: Message) -> dict[str, str]:
    versions = itertools.islice(reply.part("installed").header.items(), 5000)
    return {checked_text(name, "installed", 100): checked_text(v, "installed", 50) for name, v in versions}
