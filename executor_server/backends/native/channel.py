"""The server's end of a socket to a fork server or to a sandbox's process 1."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ..sockets import readable

assert sys.platform == "linux"


class Message(NamedTuple):
    # Empty once the other end has closed.
    kind: str
    detail: str
    # The receiver must close it.
    descriptor: int | None


class Channel:
    """Close `far_end` once it has been passed on."""

    def __init__(self) -> None:
        self._socket, self.far_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)

    def send(self, data: bytes, descriptors: Sequence[int] = ()) -> None:
        socket.send_fds(self._socket, [data], descriptors)

    async def receive(self) -> Message:
        while True:
            try:
                data, passed, flags, _ = socket.recv_fds(self._socket, 4096, 1)
            except BlockingIOError:
                await readable(self._socket)
                continue
            except ConnectionResetError:
                continue  # The other end left a message unread. Its own last ones follow.
            if flags & socket.MSG_CTRUNC:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            for descriptor in passed:
                os.set_inheritable(descriptor, False)
            kind, _, detail = data.decode(errors="replace").partition(" ")
            return Message(kind, detail, passed[0] if passed else None)

    def hang_up(self) -> None:
        """Send no more, but go on receiving."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.far_end.close()
        self._socket.close()
