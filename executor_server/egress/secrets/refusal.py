"""An answer that the server gives in place of a secret's host."""

from __future__ import annotations


class HttpRefusal(Exception):
    """The code reads the message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def as_http(self, *, with_body: bool) -> bytes:
        """Many clients show only the status line of an error, so the message is there too."""
        message = " ".join(str(self).split()).encode("ascii", "backslashreplace")
        return (
            b"HTTP/1.1 %d %s\r\nSandgate-Error: secret\r\nContent-Type: text/plain\r\nContent-Length: %d\r\n"
            b"Connection: close\r\n\r\n%s"
            % (self.status, message, len(message), message if with_body else b"")
        )
