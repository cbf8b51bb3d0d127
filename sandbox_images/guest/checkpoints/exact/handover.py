"""Sends objects, and the sockets in them, to another copy of the guest."""

from __future__ import annotations

import _socket
import io
import os
import sys
from _pickle import Pickler, Unpickler
from itertools import count

from ...residents import private_copy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The kernel takes 253 descriptors in one message.
_BATCH = 200
_NO_SIGNAL = getattr(_socket, "MSG_NOSIGNAL", 0)
_REDUCERS: dict[type, Any] = {
    count: lambda numbers: (count, (next(numbers),)),
    memoryview: lambda view: (_view, (bytearray(view),)),
}


def _view(data: bytearray) -> memoryview:
    return memoryview(data)


def moved_up(descriptor: int) -> int:
    """Renumber a descriptor clear of those that scripts redirect."""
    try:
        return private_copy(descriptor)
    finally:
        os.close(descriptor)


def socket_pair() -> tuple[_socket.socket, _socket.socket]:
    near, far = (_adopt(end.detach(), True, None) for end in _socket.socketpair())
    return near, far


def _adopt(descriptor: int, bare: bool, timeout: float | None) -> _socket.socket:
    kind = _socket.socket if bare else sys.modules["socket"].socket
    adopted: _socket.socket = kind(fileno=moved_up(descriptor))
    adopted.settimeout(timeout)  # The code may have set a default.
    return adopted


def send(line: _socket.socket, message: object, anchors: list[object] | None = None) -> None:
    addresses = set(map(id, anchors or ()))
    places: dict[int, int] = {}

    class Sender(Pickler):
        dispatch_table = _REDUCERS

        def persistent_id(self, value: object) -> object:
            if isinstance(value, _socket.socket):
                place = places.setdefault(value.fileno(), len(places))
                return place, type(value) is _socket.socket, value.gettimeout()
            return id(value) if id(value) in addresses else None

    Sender(data := io.BytesIO(), 5).dump(message)
    line.sendall(data.tell().to_bytes(8, "big") + len(places).to_bytes(4, "big"), _NO_SIGNAL)
    numbers = [descriptor.to_bytes(4, sys.byteorder) for descriptor in places]
    for start in range(0, len(numbers), _BATCH):
        rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, b"".join(numbers[start : start + _BATCH])
        line.sendmsg([b"\0"], [rights], _NO_SIGNAL)
    line.sendall(data.getbuffer(), _NO_SIGNAL)


def receive(line: _socket.socket, anchors: list[object] | None = None) -> Any:
    """Raises OSError if the other process has ended."""
    head = _read(line, 12)
    descriptors: list[int] = []
    for _ in range(0, int.from_bytes(head[8:], "big"), _BATCH):
        for _, _, numbers in line.recvmsg(1, _socket.CMSG_SPACE(4 * _BATCH))[1]:
            descriptors += memoryview(numbers).cast("i")
    by_address = {id(anchor): anchor for anchor in anchors or ()}
    sockets: dict[int, _socket.socket] = {}

    class Receiver(Unpickler):
        def persistent_load(self, key: Any) -> object:
            if isinstance(key, int):
                return by_address[key]
            if key[0] not in sockets:
                sockets[key[0]] = _adopt(descriptors[key[0]], *key[1:])
            return sockets[key[0]]

    try:
        return Receiver(io.BytesIO(_read(line, int.from_bytes(head[:8], "big")))).load()
    finally:
        # The class is in a cycle, which would keep the sockets open.
        sockets.clear()


def _read(line: _socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (more := line.recv(size - len(data))):
            raise ConnectionResetError("the other process has ended")
        data += more
    return data
