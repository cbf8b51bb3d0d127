"""Takes the values out of a response from a secret's host. No I/O."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping

import h11

from .refusal import HttpRefusal
from .scrubber import Scrubber

# A body up to this size is read whole, so that its new length is known.
_SMALL_BYTES = 64 * 1024
_INFLATED_BYTES = 64 * 1024
_ABOUT_THE_BODY = (b"content-length", b"content-encoding", b"transfer-encoding")


def scrubbed_head(
    head: h11.Response | h11.InformationalResponse, replacements: Mapping[bytes, bytes]
) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """Return the reason and the headers."""
    scrubber = Scrubber(replacements)
    headers = [
        (scrubber.feed(name, last=True), scrubber.feed(value, last=True))
        for name, value in head.headers.raw_items()
    ]
    return scrubber.feed(head.reason, last=True), headers


class Incoming:
    """A response as the code gets it. Raises HttpRefusal."""

    def __init__(self, head: h11.Response, method: bytes, replacements: Mapping[bytes, bytes]) -> None:
        self._status = head.status_code
        self._reason, self._headers = scrubbed_head(head, replacements)
        self._inflater: _Inflater | None = None
        self._whole: bytearray | None = None
        given, keep_length = dict(head.headers), False
        length = None if b"transfer-encoding" in given else given.get(b"content-length")
        if method != b"HEAD" and head.status_code not in (204, 304) and length != b"0":
            self._inflater = _Inflater.of(head)
            if length is not None and self._inflater is None:
                keep_length = int(length) > _SMALL_BYTES
                self._whole = None if keep_length else bytearray()
            if not keep_length:
                self._headers = [each for each in self._headers if each[0].lower() not in _ABOUT_THE_BODY]
        self._scrubber = Scrubber(replacements, keep_length=keep_length)

    def start(self, *, last: bool) -> Iterator[h11.Event]:
        """`last` means that the connection takes no more requests."""
        if last:
            self._headers.append((b"Connection", b"close"))
        if self._whole is None:
            yield self._head()

    def feed(self, data: bytes) -> Iterator[h11.Event]:
        """Empty data marks a place at which the caller can pause."""
        if self._whole is not None:
            self._whole += data
            yield h11.Data(b"")
            return
        for piece in self._inflater.feed(data) if self._inflater else (data,):
            yield h11.Data(self._scrubber.feed(piece))

    def finish(self) -> Iterator[h11.Event]:
        """Only for a body that came whole. One that broke off may end in part of a value."""
        if self._inflater is not None and not self._inflater.whole:
            raise HttpRefusal(502, "The host's compressed response broke off.")
        rest = self._scrubber.feed(bytes(self._whole or b""), last=True)
        if self._whole is not None:
            self._headers.append((b"Content-Length", b"%d" % len(rest)))
            yield self._head()
        yield h11.Data(rest)
        yield h11.EndOfMessage()  # Without the host's trailers.

    def _head(self) -> h11.Response:
        return h11.Response(status_code=self._status, reason=self._reason, headers=self._headers)


class _Inflater:
    """For a host that compresses although it was asked not to."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # gzip or zlib, by its first bytes
        self.whole = True

    @classmethod
    def of(cls, head: h11.Response) -> _Inflater | None:
        listed = b",".join(value for name, value in head.headers if name == b"content-encoding")
        codings = [each for each in listed.lower().replace(b",", b" ").split() if each != b"identity"]
        if codings not in ([], [b"gzip"], [b"x-gzip"], [b"deflate"]):
            raise HttpRefusal(
                502, "The host's Content-Encoding is not gzip or deflate, so it could be hiding a secret."
            )
        return cls() if codings else None

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data or not self.whole:
            if self._stream.eof:  # A gzip body can have several parts.
                self._stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
            try:
                piece = self._stream.decompress(data, _INFLATED_BYTES)
            except zlib.error:
                raise HttpRefusal(502, "The host's compressed response is damaged.") from None
            self.whole = self._stream.eof
            data = self._stream.unused_data if self.whole else self._stream.unconsumed_tail
            yield piece
            if not (piece or data):
                return
