"""What the server needs of a backend.

A backend starts machines and carries bytes; the guest does all the rest. It is found by an entry
point in the group `sandgate.backends`. It raises ServiceError, with its library's error as the
cause, never blocks the event loop, and has no call that can wait for ever.
"""

from __future__ import annotations

import abc
import asyncio
import enum
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import pydantic

from executor_api import framing
from executor_api.limits import CHUNK_BYTES

from ..network_rule import NetworkRule
from ..packages import PackageStore, Target, Wheel
from ..progress import Progress
from ..record import SessionRecord


class Settings(pydantic.BaseModel):
    """A profile's `settings` table. Each backend subclasses it."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


@dataclass(frozen=True)
class Capabilities:
    """As in session.proto."""

    processes: bool = True
    native_packages: bool = True
    memory_limit: bool = True
    closed_network: bool = True
    host_list: bool = True
    survives_restart: bool = False
    magics: bool = False


@dataclass(frozen=True)
class Context:
    """What the server lends to the backend of one profile."""

    # With `profile`, marks this backend's own sandboxes. Both are valid as labels anywhere:
    # at most 63 lowercase letters, digits and hyphens.
    server_id: str
    profile: str
    # Clients are not the operator, so an open network must exclude private addresses.
    shared: bool
    cache_dir: Path
    packages: PackageStore
    # The operator allows a network that is not closed, so the backend need not check that it is.
    accept_unenforced_network: bool = False
    # The requirements that the operator gave the profile. A spec's others are a client's choice.
    profile_packages: tuple[str, ...] = ()


@dataclass(frozen=True)
class SandboxSpec:
    memory_mb: int
    network: NetworkRule
    # Requirements, already checked and normalised.
    packages: tuple[str, ...]
    # The sandbox ends by itself once it has heard nothing from a server for this long.
    orphan_seconds: float
    # It ends by itself at this age, whatever its code does.
    lifetime_seconds: float
    # None for a warm sandbox, which gets its record from `Sandbox.claim` when a session takes it.
    record: SessionRecord | None = None


class Cause(enum.StrEnum):
    OUT_OF_MEMORY = "out_of_memory"
    CRASHED = "crashed"
    # Removed, evicted or lost by something other than this server.
    VANISHED = "vanished"
    EXPIRED = "expired"
    # It runs on, but is no longer this server's. Only for a backend with a ledger.
    MOVED = "moved"
    # Only the server gives these causes, never a backend.
    WOULD_NOT_STOP = "would_not_stop"
    UNRESPONSIVE = "unresponsive"
    BROKE_PROTOCOL = "broke_protocol"
    # The sandbox had to be stopped, and its backend did not answer.
    UNREACHABLE = "unreachable"


@dataclass(frozen=True)
class Ending:
    cause: Cause
    # A whole sentence that a model may read, such as "The container was removed from outside."
    message: str


@dataclass(frozen=True)
class Reading:
    """What a sandbox uses."""

    # Since it started.
    cpu_seconds: float
    memory_bytes: int


@dataclass(frozen=True)
class Found:
    """One of a backend's own sandboxes."""

    sandbox_id: str
    # What `claim` stored (`SessionRecord.to_text`), or None if no session has taken the sandbox.
    record: str | None
    alive: bool


class Stream(abc.ABC):
    """A duplex byte stream to a guest. One task reads; writes come one at a time."""

    @abc.abstractmethod
    async def read(self) -> bytes:
        """Return some bytes, or b"" once the stream has ended for any reason. Buffer boundedly."""

    @abc.abstractmethod
    async def write(self, data: bytes) -> None:
        """Send all of `data`, waiting while the guest is behind. Raises OSError if the stream has ended."""

    def write_now(self, data: bytes) -> bool:
        """An optional short cut: take all of `data` without waiting, or return False and take none."""
        return False

    @abc.abstractmethod
    async def close(self) -> None:
        """End the stream and leave the sandbox alone. Safe to repeat."""


class WriterStream(Stream):
    """A stream whose sending half is asyncio's."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer

    @property
    def _ended(self) -> bool:
        return self._writer.is_closing()

    async def write(self, data: bytes) -> None:
        if self._ended:
            raise ConnectionResetError("the sandbox's stream has ended")
        self._writer.write(memoryview(data))  # Or asyncio would copy the part that must wait twice.
        await self._writer.drain()

    def write_now(self, data: bytes) -> bool:
        if self._ended or self._writer.transport.get_write_buffer_size():
            return False
        self._writer.write(memoryview(data))
        return True


class AsyncioStream(WriterStream):
    """A stream whose two halves are asyncio's."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__(writer)
        self._reader = reader

    async def read(self) -> bytes:
        try:
            return await self._reader.read(CHUNK_BYTES)
        except OSError:
            return b""

    async def close(self) -> None:
        # A polite close would wait for a process that may never read again.
        self._writer.transport.abort()


class TextStream(Stream):
    """Carries bytes over a stream that takes only lines of text."""

    def __init__(self, lines: Stream) -> None:
        self._lines = lines
        self._decoder = framing.FromText()

    async def read(self) -> bytes:
        while text := await self._lines.read():
            if data := self._decoder.feed(text):
                return data
        return b""

    async def write(self, data: bytes) -> None:
        await self._lines.write(framing.to_text(data))

    async def close(self) -> None:
        await self._lines.close()


class Sandbox(abc.ABC):
    """One machine with a guest in it."""

    id: str
    # The spec's packages are there already; otherwise the server sends wheels down the stream.
    has_packages: bool = False
    # Folders in the sandbox for the guest to add to `sys.path`.
    paths: tuple[str, ...] = ()
    # The sandbox has no network of its own, and what its rule allows goes through the server.
    tunnelled: bool = False
    # `connect` can be called again, and reaches the same guest.
    reconnects: bool = False
    # It is a Linux machine or container of its own, so its guest can say what it uses if `usage` cannot.
    measures_itself: bool = False

    @abc.abstractmethod
    async def connect(self) -> Stream:
        """Open a stream on which the guest is ready for frames, delivering the guest first if need be."""

    @abc.abstractmethod
    async def interrupt(self, request_id: int, pid: int) -> None:
        """Reach a guest that is too busy to read, as SIGINT does. The guest gave `pid`, and may lie."""

    @abc.abstractmethod
    async def why_ended(self) -> Ending | None:
        """Called once the stream has ended. Return None if the guest still runs."""

    @abc.abstractmethod
    async def destroy(self) -> None:
        """Remove the sandbox and all that was made for it. Safe to repeat, and if it is already gone."""

    async def claim(self, record: SessionRecord) -> None:  # noqa: B027 - optional
        """Store the session's record where the guest cannot change it, in place of any older one."""

    async def usage(self) -> Reading | None:
        """Measure the sandbox from outside, or return None if it cannot be. Called every few seconds."""
        return None

    async def release(self) -> None:  # noqa: B027 - optional
        """Note that this server has left the sandbox running, for another to take."""

    async def extend(self, seconds: float) -> None:  # noqa: B027 - optional
        """Move an expiry on the provider's side to `seconds` from now."""


@dataclass(frozen=True, slots=True)
class Entry:
    """A sandbox in a ledger. It is not being removed, and this release can read its record."""

    sandbox_id: str
    # None while the sandbox is warm.
    record: SessionRecord | None
    # Empty once its holder has released it.
    holder: str
    term: int
    # `Sandbox.claim` was called, so the guest has started and has its packages.
    ready: bool
    # This ledger made or took the sandbox, and has neither destroyed nor released it.
    in_hand: bool

    @property
    def has_begun(self) -> bool:
        """Whether a client may know of its session."""
        return self.record is not None and (self.ready or self.record.generation > 1)


Answerer = Callable[[Entry, str], Awaitable[str]]


class Ledger(abc.ABC):
    """A list of sandboxes that all replicas of a server can read and change.

    One replica at a time holds each sandbox. A counter, the term, grows whenever a replica takes it.
    Every change is conditional on the term, so a holder that has been replaced can do no harm.
    """

    # Names this ledger as a holder. No other has the name, in this process or another.
    holder: str
    # Answers the questions that other replicas put to this holder.
    answer: Answerer | None = None

    @abc.abstractmethod
    async def open(self) -> None:
        """Begin to follow the sandboxes, or raise ServiceError if that fails. Cheap to repeat."""

    @abc.abstractmethod
    def entries(self) -> list[Entry]:
        """All sandboxes of the server and profile, as of a moment ago."""

    @abc.abstractmethod
    def known(self, session_id: str) -> Entry | None:
        """The latest generation of a session, as of a moment ago."""

    @abc.abstractmethod
    async def find(self, session_id: str) -> Entry | None:
        """As `known`, but None only if there really is no such sandbox."""

    @abc.abstractmethod
    async def rivals(self, record: SessionRecord) -> list[SessionRecord]:
        """The tenant's sessions that count against its caps ahead of this one, as all replicas agree."""

    @abc.abstractmethod
    async def ask(self, entry: Entry, question: str, seconds: float) -> str | None:
        """Return the holder's answer, "" if the entry is out of date, or None if the holder is silent."""

    @abc.abstractmethod
    async def take(self, entry: Entry) -> Sandbox | None:
        """Become the holder, unless the entry is out of date."""


SettingsT = TypeVar("SettingsT", bound=Settings)


class Backend(abc.ABC, Generic[SettingsT]):
    """Makes the sandboxes of one profile. Importing and constructing it are cheap and do no I/O."""

    settings_type: ClassVar[type[Settings]] = Settings
    # Its sandboxes cost money, so the server makes and looks for none unasked.
    metered: ClassVar[bool] = False
    # Lets replicas of a shared server serve each other's sessions. It takes the place of `list_own`.
    ledger: Ledger | None = None

    def __init__(self, settings: SettingsT, context: Context) -> None:
        self.settings = settings
        self.context = context

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    @property
    def starts_at_once(self) -> int:
        """How many starts go well together. Beyond that, a shared server's tenants take turns."""
        return 32

    async def ping(self) -> bool:
        """Raise ServiceError unless the engine or service answers now. False means that nothing was asked.

        A shared server calls it every few seconds, so it must be cheap and free.
        """
        return False

    @abc.abstractmethod
    async def check(self) -> None:
        """Raise a ServiceError that says what to do, unless `create` can be expected to work."""

    async def start_cost(self) -> str:
        """Say what `create` would pull, build or pay for now. If nothing, `sandgate doctor` tries a start."""
        return "A sandbox may cost money." if self.metered else ""

    def mounted_folders(self) -> dict[str, bool]:
        """The paths at which the settings put folders in each sandbox, and whether each is read-only."""
        return {}

    async def remark(self) -> str:
        """Say what else an operator should know, once `check` has passed. `sandgate doctor` shows it."""
        return ""

    @abc.abstractmethod
    async def prepare(self, packages: Sequence[str], progress: Progress) -> None:
        """Fill the caches, so that `create` with these packages needs no download."""

    @abc.abstractmethod
    async def create(self, spec: SandboxSpec, progress: Progress) -> Sandbox:
        """Prepare what is missing and start a sandbox. A failure or a cancellation leaves nothing behind."""

    async def resolve(self, requirements: Sequence[str], target: Target, progress: Progress) -> list[Wheel]:
        """Return the wheels that a running sandbox lacks."""
        return await self.context.packages.resolve(requirements, target, progress)

    async def list_own(self) -> list[Found]:
        """List every sandbox with this context's server and profile, where they can outlive the server."""
        return []

    async def list_outside(self, profiles: Collection[str]) -> list[Found]:
        """List this server's sandboxes that belong to none of these profiles, as after one is renamed."""
        return []

    async def adopt(self, found: Found, record: SessionRecord | None) -> Sandbox:
        """Return a handle on a listed sandbox, which may be dead, to connect to or to destroy."""
        raise NotImplementedError(f"{type(self).__name__} lists sandboxes, so it must also adopt them")

    async def close(self) -> None:
        """Release the backend's connections, and leave its sandboxes alone."""
