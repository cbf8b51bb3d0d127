"""Passes values between gRPC messages and a guest, unread and a chunk at a time."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, TypeVar

from executor_api.limits import CHUNK_BYTES, MAX_VALUE_BYTES, MIB
from executor_api.v1.value_pb2 import Chunk, Chunked, Value, ValueOptions

from ..backends.base import Cause, Ending
from ..errors import Reason, ServiceError
from ..tasks import abandon
from .fields import GuestFault, GuestValue, Message
from .handle import Guest

T = TypeVar("T")

# Chunks that are asked for ahead, so that the guest and the client work at the same time.
_WINDOW = 3
SLACK_SECONDS = 120.0
SECONDS_A_CHUNK = 1.0
_TOO_SLOW = Ending(Cause.UNRESPONSIVE, "The sandbox was too slow in passing a value or a file.")


class TransferDeadline:
    """Ends a guest that drags a transfer out, which a limit on each chunk would not.

    Only the time spent waiting for the guest counts, so a slow client cannot cost a session its sandbox.
    """

    def __init__(self, guest: Guest) -> None:
        self._guest = guest
        self._left = SLACK_SECONDS

    async def chunk(self, passing: Awaitable[T]) -> T:
        loop = asyncio.get_running_loop()
        began, timer = loop.time(), loop.call_later(self._left, self._guest.end, _TOO_SLOW)
        try:
            return await passing
        finally:
            timer.cancel()
            self._left += SECONDS_A_CHUNK - (loop.time() - began)


def options_for_guest(options: ValueOptions) -> dict[str, bool]:
    return {"plain": options.plain_json, "pickle": options.pickle}


def check_chunk(data: bytes) -> bytes:
    if len(data) > CHUNK_BYTES:
        message = f"A chunk of {len(data):,} bytes is over the limit of 1 MiB. Send smaller ones."
        raise ServiceError(Reason.LIMIT_EXCEEDED, message)
    return data


class Upload:
    """A client's value on its way in. Once it is `whole`, `description` and `payload` go in a frame."""

    def __init__(self, guest: Guest, value: Value) -> None:
        self._guest = guest
        self._deadline = TransferDeadline(guest)
        if value.HasField("chunked"):
            json_size, binary_size = value.chunked.json_size, value.chunked.binary_size
            self.payload = b""
        else:
            json, binary = value.json.encode(), value.binary
            json_size, binary_size = len(json), len(binary)
            self.payload = json + binary
        size = json_size + binary_size
        if size > MAX_VALUE_BYTES:
            raise ServiceError(
                Reason.LIMIT_EXCEEDED,
                f"A value of {size // MIB:,} MiB is over the limit of {MAX_VALUE_BYTES // MIB} MiB. "
                "Send it in parts, or as a file.",
            )
        if len(self.payload) > CHUNK_BYTES:
            raise ServiceError(Reason.LIMIT_EXCEEDED, "A value of over 1 MiB must be sent in chunks.")
        if json_size == 0:
            raise ServiceError(Reason.INVALID_ARGUMENT, "A value has no JSON. For None, send 'null'.")
        self._size, self._missing = size, size - len(self.payload)
        self._slot = next(guest.slots) if self._missing else None
        self.description: dict[str, Any] = {"json": json_size, "binary": binary_size}
        if value.plain:
            self.description["plain"] = True
        if self._slot is not None:
            self.description["slot"] = self._slot

    @property
    def whole(self) -> bool:
        return not self._missing

    async def add(self, chunk: Chunk) -> None:
        data = check_chunk(chunk.data)
        if self._slot is None or len(data) > self._missing:
            raise ServiceError(Reason.INVALID_ARGUMENT, "A value's chunks are longer than its stated sizes.")
        self._missing -= len(data)
        await self._deadline.chunk(self._guest.stage(self._slot, data, self._size))

    def discard(self) -> None:
        if self._slot is not None:
            self._guest.link.post({"op": "discard", "slot": self._slot})


def to_message(value: GuestValue) -> Value:
    """For a value in a slot, the chunks of `download` must follow."""
    if value.slot is not None:
        sizes = Chunked(json_size=value.json_size, binary_size=value.binary_size)
        return Value(chunked=sizes, plain=value.plain)
    try:
        json = value.payload[: value.json_size].decode()
    except UnicodeDecodeError:
        raise GuestFault("a value that is not UTF-8") from None
    return Value(json=json, binary=value.payload[value.json_size :], plain=value.plain)


async def download(guest: Guest, value: GuestValue) -> AsyncGenerator[Chunk]:
    """Yield nothing for a value that came whole."""
    if value.slot is None:
        return
    offsets, deadline = deque(range(0, value.size, CHUNK_BYTES)), TransferDeadline(guest)
    asked: deque[tuple[int, asyncio.Task[Message]]] = deque()
    try:
        while offsets or asked:
            while offsets and len(asked) < _WINDOW:
                offset = offsets.popleft()
                fetch = guest.ask("fetch", {"slot": value.slot, "offset": offset})
                asked.append((offset, asyncio.create_task(fetch)))
            offset, reply = asked.popleft()
            data = (await deadline.chunk(reply)).payload
            if len(data) != min(CHUNK_BYTES, value.size - offset):
                raise GuestFault("a value that does not match its size")
            yield Chunk(data=data)
    finally:
        for _, reply in asked:
            abandon(reply)
