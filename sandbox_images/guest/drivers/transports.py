"""The byte streams that the threaded driver can talk on."""

from __future__ import annotations

import os
from os import read, write
from select import PIPE_BUF, POLLIN, POLLOUT, poll
from stat import S_ISFIFO, S_ISSOCK

from executor_api.framing import FromText, to_text
from executor_api.limits import CHUNK_BYTES

from ..residents import private_copy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket
    from typing import Any

    from ..residents import Turn

# Larger reads would each map fresh memory, which costs more than a small frame does.
_READ_BYTES = 120 * 1024


class Transport:
    """One thread reads and another writes. Both block."""

    # Once there are checkpoints, the reader holds this except in `_wait`, where it has taken no bytes.
    turn: Turn | None = None

    def _wait(self, sources: Any) -> dict[int, int]:
        return dict(sources.poll() if self.turn is None else self.turn.wait(sources.poll))

    def read(self) -> bytes | None:
        """Some bytes; None when a new connection takes over; or b"" at the end, when the guest exits."""
        raise NotImplementedError

    def write(self, data: bytes) -> None:
        """Write all of `data`, or raise OSError, which drops it."""
        raise NotImplementedError

    def write_now(self, data: bytes) -> bool:
        """Write all of `data` in one system call that does not wait, or write none and return False."""
        return False

    def close(self) -> None:
        """Called in a forked child, which must not keep the stream open."""

    def accepted(self) -> socket | None:
        """The connection, if it is one that may be replaced."""
        return None

    def hand_over(self) -> Any:
        """What has changed since the transport was made, for a restored guest's `take_over`."""

    def take_over(self, state: Any) -> None:
        pass


def widen(fd: int) -> None:
    """Give a pipe room for a whole chunk, where the system allows."""
    import fcntl

    try:  # noqa: SIM105 - contextlib would slow the start
        fcntl.fcntl(fd, 1031, CHUNK_BYTES)  # F_SETPIPE_SZ, which Python 3.9 does not name.
    except OSError:
        pass


def _readable(*sources: Any) -> Any:
    ready = poll()
    for source in filter(None, sources):
        ready.register(source, POLLIN)
    return ready


class _Room:
    """Tells whether a write would be taken whole, as a small one is by a pipe or a socket with room."""

    def __init__(self, fd: int) -> None:
        mode = os.fstat(fd).st_mode
        self._bytes = PIPE_BUF if S_ISFIFO(mode) or S_ISSOCK(mode) else 0
        self._writable = [(fd, POLLOUT)]
        self._poll = poll()
        self._poll.register(fd, POLLOUT)

    def fits(self, data: bytes) -> bool:
        return len(data) <= self._bytes and self._poll.poll(0) == self._writable


class Stdio(Transport):
    """Takes over descriptors 0 and 1. `unread` was read from the first already."""

    def __init__(self, unread: bytes = b"") -> None:
        self._unread = unread
        self._in, self._out = private_copy(0), private_copy(1)
        for fd in (self._in, self._out):
            os.set_blocking(fd, True)
            widen(fd)
        self._room = _Room(self._out)

    def fileno(self) -> int:
        return self._in

    def read(self) -> bytes:
        data, self._unread = self._unread, b""
        if self.turn is not None and not data:
            self._wait(_readable(self._in))
        return data or read(self._in, _READ_BYTES)

    def write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[write(self._out, view) :]

    def write_now(self, data: bytes) -> bool:
        try:
            return self._room.fits(data) and write(self._out, data) > 0
        except OSError:
            return False

    def close(self) -> None:
        os.close(self._in)
        os.close(self._out)


class Dialled(Transport):
    """A connection to the server's socket. Once that ends, or a server speaks on stdin, Stdio takes over."""

    def __init__(self, path: str, stdio: Stdio) -> None:
        import _socket

        first = _socket.socket(_socket.AF_UNIX)
        try:
            first.connect(path)
            self._socket = _socket.socket(fileno=private_copy(first.fileno()))
        finally:
            first.close()
        self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, CHUNK_BYTES)
        # The code may have given SIGPIPE its default action, which would end the guest with its server.
        self._flags = _socket.MSG_NOSIGNAL
        self._stdio = stdio
        self._connected = True
        self._room = _Room(self._socket.fileno())
        self._readable = _readable(self._socket, stdio)

    def read(self) -> bytes | None:
        if not self._connected:
            return self._stdio.read()
        try:
            taken_over = self._stdio.fileno() in self._wait(self._readable)
            if not taken_over and (data := self._socket.recv(_READ_BYTES)):
                return data
            self._socket.shutdown(2)  # SHUT_RDWR, which frees a blocked writer.
        except OSError:
            pass
        self._connected = False
        _announce(self._stdio)
        return None

    def write(self, data: bytes) -> None:
        if self._connected:
            self._socket.sendall(data, self._flags)
        else:
            self._stdio.write(data)

    def write_now(self, data: bytes) -> bool:
        if not self._connected:
            return self._stdio.write_now(data)
        try:
            return self._room.fits(data) and self._socket.send(data, self._flags) > 0
        except OSError:
            return False

    def close(self) -> None:
        self._socket.close()
        self._stdio.close()

    def hand_over(self) -> bool:
        return self._connected

    def take_over(self, state: bool) -> None:
        # The old object is still in use by a thread that the fork lost.
        self._connected, self._readable = state, _readable(self._socket, self._stdio)


def dial(path: str, stdio: Stdio) -> Transport:
    try:
        return Dialled(path, stdio)
    except (ImportError, OSError):
        _announce(stdio)
        return stdio


def _announce(stdio: Stdio) -> None:
    """Any byte on stdout tells the server that the guest lives, and is not on the socket."""
    stdio.write(b"\n")


class Text(Transport):
    """Carries the bytes as lines of text."""

    def __init__(self, lines: Transport) -> None:
        self._lines = lines
        self._decoder = FromText()

    def read(self) -> bytes | None:
        while text := self._lines.read():
            if data := self._decoder.feed(text):
                return data
        self._decoder = FromText()
        return text

    def write(self, data: bytes) -> None:
        self._lines.write(to_text(data))

    def close(self) -> None:
        self._lines.close()

    def accepted(self) -> socket | None:
        return self._lines.accepted()

    def hand_over(self) -> Any:
        return self._decoder, self._lines.hand_over()

    def take_over(self, state: Any) -> None:
        self._decoder = state[0]
        self._lines.take_over(state[1])


class Listener(Transport):
    """A Unix socket on which the newest connection wins."""

    def __init__(self, path: str) -> None:
        import _socket

        self._new_socket = _socket.socket
        self._connection: socket | None = None
        self._listener = _socket.socket(_socket.AF_UNIX)
        # The path appears only once it accepts connections.
        unready = path + "~"
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        if os.path.lexists(unready):
            os.unlink(unready)
        self._listener.bind(unready)
        os.chmod(unready, 0o600)
        self._listener.listen(8)
        os.rename(unready, path)

    def read(self) -> bytes | None:
        while True:
            connection = self._connection
            if self._listener.fileno() in self._wait(_readable(self._listener, connection)):
                accepted = self._new_socket(fileno=self._listener._accept()[0])  # type: ignore[attr-defined]
                accepted.settimeout(None)  # The code may have set a default.
                self._replace(accepted)
                return None
            try:
                if connection is not None and (data := connection.recv(_READ_BYTES)):
                    return data
            except OSError:
                pass
            self._replace(None)

    def _replace(self, connection: socket | None) -> None:
        old, self._connection = self._connection, connection
        # This frees a blocked writer. The socket closes when the writer, too, lets go of it.
        if old is not None:
            try:  # noqa: SIM105 - contextlib would slow the start
                old.shutdown(2)  # SHUT_RDWR
            except OSError:
                pass

    def write(self, data: bytes) -> None:
        connection = self._connection
        if connection is not None:
            connection.sendall(data)

    def close(self) -> None:
        for each in filter(None, (self._listener, self._connection)):
            each.close()

    def accepted(self) -> socket | None:
        return self._connection

    def hand_over(self) -> socket | None:
        return self._connection

    def take_over(self, state: socket | None) -> None:
        self._connection = state
