"""A session's commands. The guest holds their state, so that they outlive a connection and a server."""

from __future__ import annotations

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from executor_api.limits import CHUNK_BYTES
from executor_api.v1 import command_pb2 as pb

from ..backends.base import Cause, Ending
from ..errors import Reason, ServiceError
from ..guest.commands import WAIT_SECONDS, ask, pack_command, read_progress
from ..guest.fields import GuestFault, Message
from ..guest.handle import Guest
from ..guest.link import Disconnected, ErrorReply
from ..observer import Observer
from ..profiles.profile import Profile
from ..record import SessionRecord
from ..tasks import spawn

_COMMAND_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
# Each reply can hold a chunk of the server's memory.
_MAX_WAITING_CALLS = 256
_REMEMBERED_ENDS = 256
# Far more than it takes to read what a command left in its buffers, even for several clients.
_MAX_REPLIES_AFTER_END = 100
_KILL_GRACE_SECONDS = 60
_WOULD_NOT_STOP = Ending(Cause.WOULD_NOT_STOP, "A command would not stop.")
_MAY_HAVE_RUN = "The command may have run, in whole or in part, and was not repeated."


class Owner(Protocol):
    """What commands need of their session."""

    record: SessionRecord
    profile: Profile
    guest: Guest | None
    refusal: ServiceError | None
    used: float
    last_ending: Ending

    @property
    def running(self) -> bool: ...

    def mark_used(self) -> None: ...

    async def beside_steps(self, generation: int) -> Guest: ...


@dataclass
class _Run:
    name: str
    guest: Guest
    record: SessionRecord
    timeout: float
    began: float
    watch: asyncio.Task[None] | None = None
    ended: bool = False
    exited: bool = False
    late_replies: int = 0
    # How far stdout and stderr have been reported, since clients may read the same bytes again.
    reported: list[int] = field(default_factory=lambda: [0, 0])


class SessionCommands:
    def __init__(self, session: Owner, observer: Observer) -> None:
        self.connections = 0
        self._session = session
        self._observer = observer
        self._running: dict[str, _Run] = {}
        self._ended: dict[str, _Run] = {}
        self._calls = 0

    @property
    def running(self) -> bool:
        return bool(self._running)

    @property
    def awaited(self) -> bool:
        """Whether a client waits for a command, or has a connection open."""
        return bool(self._calls or self.connections)

    async def exchange(self, request: pb.RunCommandRequest) -> pb.RunCommandResponse:
        session, name = self._session, _checked_id(request.command_id)
        wait = request.wait_seconds if request.HasField("wait_seconds") else WAIT_SECONDS
        if len(request.stdin) > CHUNK_BYTES:
            raise ServiceError(Reason.LIMIT_EXCEEDED, "Send stdin in pieces of at most 1 MiB.")
        if not wait >= 0:
            raise ServiceError(Reason.INVALID_ARGUMENT, f"wait_seconds must be 0 or more, not {wait:g}.")
        fields: dict[str, Any] = {
            "name": name,
            "input": [request.stdin_offset, request.more_stdin],
            "output": [request.stdout_offset, request.stderr_offset],
            "wait": min(wait, WAIT_SECONDS),
        }
        words, timeout = b"", session.profile.config.ceilings.timeout_seconds
        with self._call():
            if request.HasField("start"):
                self.check_backend()
                words, fields["start"] = pack_command(request.start), self._terms(request.start)
                timeout = fields["start"]["timeout"]
                guest = await self._guest_to_start(request)
            elif session.guest is None or request.generation not in (0, session.record.generation):
                raise self._lost()
            else:
                guest = session.guest
            check_guest(guest)
            run = self._running.get(name) or self._ended.get(name)
            # An id that was refused, or that never reached the guest, may yet start a command.
            if run is None or run.guest is not guest or (words and run.ended and not run.exited):
                run = _Run(name, guest, session.record, timeout or math.inf, time.monotonic())
                if words:
                    self._running[name] = run
                    self._observer.command_started(run.record, name, request.start)
            try:
                return await self._follow(run, fields, request.stdin, words)
            finally:
                if run.watch is None and self._running.get(name) is run:
                    run.watch = spawn(self._watch(run))

    async def kill(self, command_id: str) -> bool:
        name, guest = _checked_id(command_id), self._session.guest
        self.check_backend()
        if guest is None:
            return False
        check_guest(guest)
        try:
            with self._call():
                return (await self._ask_again(guest, "command_kill", {"name": name})).flag("running")
        except GuestFault as fault:
            guest.fail_protocol(fault)
        except (Disconnected, ErrorReply):
            if self._session.refusal is not None:
                raise self._session.refusal from None
        return False

    def watch_on(self, command_id: str) -> asyncio.Task[None] | None:
        """A task that ends when the command does, if that is running."""
        run = self._running.get(command_id)
        return run.watch if run is not None else None

    def check_backend(self) -> None:
        profile = self._session.profile
        if not profile.backend.capabilities.processes:
            raise ServiceError(
                Reason.UNENFORCEABLE,
                f"The {profile.config.backend} backend has no processes, so it has no commands or ports. "
                "Use the backend native, docker, kubernetes, jupyter, e2b or modal.",
            )

    async def ask(
        self, guest: Guest, op: str, fields: Mapping[str, Any], payload: bytes = b"", words: bytes = b""
    ) -> Message:
        return await ask(guest, op, fields, payload, words=words, excused=lambda: self._session.running)

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        if self._calls >= _MAX_WAITING_CALLS:
            message = (
                f"{_MAX_WAITING_CALLS} calls are waiting for this session's commands. Make fewer at once."
            )
            raise ServiceError(Reason.QUOTA_EXCEEDED, message, retry_after=0.2)
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._session.mark_used()

    def _terms(self, command: pb.Command) -> dict[str, Any]:
        profile, timeout = self._session.profile, self._session.record.timeout_seconds
        ceilings = profile.config.ceilings
        if command.HasField("timeout_seconds"):
            timeout = profile.timeout(command.timeout_seconds)
        elif command.background:
            timeout = ceilings.timeout_seconds or 0
        return {
            "argc": len(command.argv),
            "timeout": timeout,
            "background": command.background,
            "at_once": ceilings.commands,
        }

    async def _guest_to_start(self, request: pb.RunCommandRequest) -> Guest:
        # A server that is shutting down starts nothing, but lets a client rejoin what has started.
        run = self._running.get(request.command_id)
        return run.guest if run is not None else await self._session.beside_steps(request.generation)

    async def _follow(
        self, run: _Run, fields: Mapping[str, Any], stdin: bytes = b"", words: bytes = b""
    ) -> pb.RunCommandResponse:
        had_ended = run.ended
        try:
            response = read_progress(
                await self._ask_again(run.guest, "command_exchange", fields, stdin, words)
            )
        except (GuestFault, Disconnected) as error:
            if isinstance(error, GuestFault):
                run.guest.fail_protocol(error)
            # A session that has only moved to another server has its command still.
            moved = self._session.refusal is not None and self._session.refusal.reason is Reason.SHUTTING_DOWN
            self._end(run, "" if moved else "unknown")
            raise self._lost() from None
        except ErrorReply as error:
            refused = bool(words) and error.code in ("busy", "full", "no_room")
            self._end(run, "refused" if refused else "unknown")
            if not refused:
                raise ServiceError(Reason.COMMAND_NOT_FOUND, f"{error.message} {_MAY_HAVE_RUN}") from None
            raise _no_room(error, fields["start"]["at_once"]) from None
        self._report_output(run, response)
        if response.HasField("exit"):
            done = response.exit
            outcome = "timeout" if done.timed_out else "not_started" if done.not_started else "exited"
            self._end(run, outcome, done.code)
        elif had_ended:
            run.late_replies += 1
            if run.late_replies > _MAX_REPLIES_AFTER_END:
                message = "The command has ended, but the sandbox does not finish sending its output."
                raise ServiceError(Reason.COMMAND_NOT_FOUND, message)
        elif not run.ended:
            # An earlier server may have started it.
            self._running.setdefault(run.name, run)
        return response

    def _report_output(self, run: _Run, response: pb.RunCommandResponse) -> None:
        streams = (response.stdout, response.stdout_offset), (response.stderr, response.stderr_offset)
        for index, (data, offset) in enumerate(streams):
            if fresh := data[max(0, run.reported[index] - offset) :]:
                run.reported[index] = offset + len(data)
                self._observer.command_printed(run.record, run.name, fresh, index == 1)

    async def _ask_again(
        self, guest: Guest, op: str, fields: Mapping[str, Any], payload: bytes = b"", words: bytes = b""
    ) -> Message:
        """Repeat the request on each new connection, which does no harm. Raise once the guest is gone."""
        while True:
            try:
                return await self.ask(guest, op, fields, payload, words)
            except Disconnected:
                if await guest.settle() is not None:
                    raise

    async def _watch(self, run: _Run) -> None:
        """Learn of the command's end even if no client follows it, and hold the guest to its timeout."""
        deadline = math.inf
        with contextlib.suppress(ServiceError):
            while not run.ended:
                asked = time.monotonic()
                await self._follow(run, {"name": run.name, "wait": WAIT_SECONDS})
                if run.ended:
                    return
                if asked > deadline:
                    run.guest.end(_WOULD_NOT_STOP)
                # Counted from a reply, since a step that holds the GIL can put the command's start off.
                deadline = min(deadline, time.monotonic() + run.timeout + _KILL_GRACE_SECONDS)
                await asyncio.sleep(asked + 1 - time.monotonic())

    def _end(self, run: _Run, outcome: str, exit_code: int | None = None) -> None:
        run.ended, run.exited = True, exit_code is not None
        if self._running.get(run.name) is not run:
            return
        self._ended[run.name] = self._running.pop(run.name)
        if len(self._ended) > _REMEMBERED_ENDS:
            del self._ended[next(iter(self._ended))]
        self._session.used = time.monotonic()
        if outcome:
            self._observer.command_ended(
                run.record, run.name, outcome, exit_code, time.monotonic() - run.began
            )

    def _lost(self) -> ServiceError:
        session = self._session
        message = f"{session.last_ending.message} {_MAY_HAVE_RUN} The sandbox's variables and files are gone."
        return session.refusal or ServiceError(
            Reason.COMMAND_NOT_FOUND, message, generation=session.record.generation
        )


def check_guest(guest: Guest) -> None:
    if not guest.info.runs_commands:
        raise ServiceError(
            Reason.UNENFORCEABLE,
            "This sandbox is from an earlier release, which cannot run commands or forward ports. "
            "Start a new session.",
        )


def _checked_id(command_id: str) -> str:
    if not _COMMAND_ID.fullmatch(command_id):
        raise ServiceError(Reason.INVALID_ARGUMENT, "command_id must be 1 to 64 letters, digits, `-` or `_`.")
    return command_id


def _no_room(error: ErrorReply, limit: int) -> ServiceError:
    message = f"The profile allows {limit} commands at once. Wait for one to end, or kill one."
    return ServiceError(
        Reason.QUOTA_EXCEEDED,
        f"The command did not start. {error.message if error.code == 'no_room' else message}",
        retry_after=0.05 if error.code == "busy" else None,
    )
