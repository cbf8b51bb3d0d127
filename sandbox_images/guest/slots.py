"""Values on their way in and out. Those too large for one frame wait in numbered slots."""

from __future__ import annotations

from itertools import count

from executor_api.codec import decode
from executor_api.limits import CHUNK_BYTES

from .errors import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from executor_api.codec import Encoded
    from executor_api.framing import Header


class Parcel:
    """An encoded value: its description for a header, and its bytes."""

    def __init__(self, description: Header, pieces: list[bytes | bytearray | memoryview]) -> None:
        self.description = description
        self.pieces = pieces

    @classmethod
    def of(cls, encoded: Encoded, plain: bool = False) -> Parcel:
        description = {"json": len(encoded.json), "binary": encoded.binary_size}
        if plain:
            description["plain"] = True
        pieces: list[bytes | bytearray | memoryview] = [encoded.json, *encoded.binary]
        # Joining also lets go of the views, which stop the code from changing their owners.
        return cls(description, [b"".join(pieces)] if encoded.size <= CHUNK_BYTES else pieces)

    def decode(self) -> object:
        """Read a value from the host, which is trusted with pickle."""
        view, size = memoryview(self.pieces[0]), self.description["json"]
        return decode(
            bytes(view[:size]), view[size:], plain=bool(self.description.get("plain")), allow_pickle=True
        )


class _Room:
    """Memory for a value of a known size. Growing a buffer would cost more than receiving the value."""

    def __init__(self, size: int) -> None:
        self._view, self._filled = memoryview(_allocate(size)), 0

    def extend(self, data: bytes) -> None:
        start, self._filled = self._filled, self._filled + len(data)
        self._view[start : self._filled] = data

    def filled(self) -> memoryview:
        return self._view[: self._filled]


def _allocate(size: int) -> Any:
    try:
        from mmap import MADV_HUGEPAGE, MAP_PRIVATE, mmap

        # As NumPy asks for its own arrays: one page fault in place of 512.
        memory = mmap(-1, size, MAP_PRIVATE)
        memory.madvise(MADV_HUGEPAGE)
    except (ImportError, OSError):
        return bytearray(size)
    return memory


class Slots:
    def __init__(self) -> None:
        # None marks a slot for which memory ran out.
        self._staged: dict[int, bytearray | _Room | None] = {}
        self._held: dict[int, Parcel] = {}
        self._numbers = count(1)

    def stage(self, slot: int, data: bytes, size: int) -> None:
        """`size` is that of the whole, or 0 if the server did not say."""
        try:
            if slot not in self._staged:
                self._staged[slot] = _Room(size) if size else bytearray()
            if (staged := self._staged[slot]) is not None:
                staged.extend(data)
        except MemoryError:
            self._staged[slot] = None

    def discard(self, slot: int) -> None:
        self._staged.pop(slot, None)

    def take(self, slot: int) -> Any:
        """A bytearray, or a view if the size was given."""
        data = self._staged.pop(slot, bytearray())
        if data is None:
            raise MemoryError
        return data.filled() if isinstance(data, _Room) else data

    def receive(self, description: Header, payload: bytes) -> Parcel:
        description = dict(description)
        data = self.take(description.pop("slot")) if "slot" in description else payload
        expected = description["json"] + description["binary"]
        if len(data) != expected:
            raise RequestError("protocol", f"A value of {expected} bytes arrived as {len(data)}.")
        return Parcel(description, [data])

    def offer(self, parcel: Parcel) -> tuple[Header, bytes]:
        """The description and the payload of a frame that carries `parcel`."""
        if sum(map(len, parcel.pieces)) <= CHUNK_BYTES:
            return parcel.description, b"".join(parcel.pieces)
        slot = next(self._numbers)
        self._held[slot] = parcel
        return {**parcel.description, "slot": slot}, b""

    def fetch(self, slot: int, offset: int) -> bytes | memoryview:
        parcel = self._held.get(slot)
        if parcel is None:
            raise RequestError("not_found", "The sandbox no longer holds that value.")
        views, room = [], CHUNK_BYTES
        for piece in parcel.pieces:
            if offset < len(piece) and room:
                views.append(memoryview(piece)[offset : offset + room])
                room -= len(views[-1])
            offset = max(offset - len(piece), 0)
        return views[0] if len(views) == 1 else b"".join(views)

    def release(self, slot: int | None) -> None:
        if slot is not None:
            self._held.pop(slot, None)

    def reset(self, keep: set[int | None]) -> None:
        """Forget what belonged to an earlier connection."""
        self._staged.clear()
        self._held = {slot: parcel for slot, parcel in self._held.items() if slot in keep}
