"""What the proxy does to the heads of HTTP messages. Bodies pass through unread."""

from __future__ import annotations

import errno

MAX_HEAD_BYTES = 128 * 1024
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_STATUSES = {errno.EINVAL: 400, errno.EACCES: 403, errno.EMFILE: 503, errno.ETIMEDOUT: 504}
_FOR_ONE_HOP = (b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")


def split(data: bytes) -> tuple[list[bytes], bytes] | None:
    """Return the lines of the head and what follows it, or None if the head is not whole yet."""
    ends = [(at, at + len(mark)) for mark in (b"\n\r\n", b"\n\n") if (at := data.find(mark)) >= 0]
    if not ends:
        if len(data) > MAX_HEAD_BYTES:
            raise OSError(errno.EINVAL, f"The HTTP headers are over the limit of {MAX_HEAD_BYTES} bytes.")
        return None
    end, rest = min(ends)
    return [line.removesuffix(b"\r") for line in data[:end].split(b"\n")], data[rest:]


def request(lines: list[bytes]) -> tuple[str, int, bytes | None]:
    """Return the host, the port and the head to send there, which is None for CONNECT."""
    from urllib.parse import urlsplit

    try:
        method, target, version = lines[0].decode("latin-1").split(" ")
        url = urlsplit("//" + target if method == "CONNECT" else target)
        host, port = url.hostname, url.port
        if not host or (port is None if method == "CONNECT" else url.scheme != "http"):
            raise ValueError
    except ValueError:
        raise OSError(
            errno.EINVAL, "The sandbox's proxy takes 'CONNECT host:port', or a request for an http:// URL."
        ) from None
    port = 80 if port is None else port
    if method == "CONNECT":
        return host, port, None
    path = target[len("http://") + len(url.netloc) :].partition("#")[0]
    first = f"{method} {path if path.startswith('/') else '/' + path} {version}".encode("latin-1")
    return host, port, _join(first, lines[1:], upgrade=any(_name(line) == b"upgrade" for line in lines[1:]))


def response(lines: list[bytes]) -> tuple[bytes, bool]:
    """Return the head to pass on, and whether it is the last."""
    status = b"".join(lines[0].split()[1:2])
    if status.startswith(b"1") and status != b"101":
        return b"\r\n".join([*lines, b"", b""]), False
    return _join(lines[0], lines[1:], upgrade=status == b"101"), True


def failure(error: OSError) -> bytes:
    """Clients show only the status line of a failed CONNECT, so the message is there too."""
    message = " ".join((error.strerror or str(error)).split()).encode("ascii", "backslashreplace")
    return (
        b"HTTP/1.1 %d %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s"
        % (_STATUSES.get(error.errno or 0, 502), message, len(message), message)
    )


def _join(first: bytes, headers: list[bytes], *, upgrade: bool) -> bytes:
    # A client's next request may be for another host, so each connection carries one.
    kept = [line for line in headers if _name(line) not in _FOR_ONE_HOP]
    return b"\r\n".join([first, *kept, b"Connection: upgrade" if upgrade else b"Connection: close", b"", b""])


def _name(line: bytes) -> bytes:
    return line.partition(b":")[0].lower()
