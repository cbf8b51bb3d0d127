"""One TCP connection that the server holds for a guest. No call on it waits."""

from __future__ import annotations

import asyncio
import os
import ssl
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, cast

from ..network_rule import endpoint
from .policy import Address, NetworkError

# Each direction buffers this much, plus one read or send.
BUFFER_BYTES = 256 * 1024
# For a look-up and a connection together, or for a handshake.
OPEN_SECONDS = 30.0
# An address that does not answer must leave time for the next.
_ATTEMPT_SECONDS = 5.0
# How long a closed connection may take to deliver what it was sent.
_LINGER_SECONDS = 10.0
_MAX_CERTIFICATE_BYTES = 32 * 1024


class Connection(asyncio.Protocol):
    """Calls `changed` whenever a call that was pending may now succeed."""

    def __init__(self, host: str, port: int, changed: Callable[[Connection], None]) -> None:
        self.host, self.port, self.label = host, port, endpoint(host, port)
        # Whether the guest has neither sent on it nor asked for TLS.
        self.fresh = True
        self.changed_at = 0
        self.changed = changed
        self._tcp: asyncio.Transport | None = None
        # The TCP transport, then None during a handshake, then the TLS transport.
        self._transport: asyncio.Transport | None = None
        self._opening: asyncio.Task[None] | None = None
        self._linger: asyncio.TimerHandle | None = None
        self._failure: NetworkError | None = None
        self._received = bytearray()
        self._secure = self._full = self._ended = self._shut = False

    @property
    def finished(self) -> bool:
        """Whether it holds no socket."""
        return self._tcp is None

    def begin(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a step of opening in the background. Until it ends, the connection is pending."""
        self._opening = asyncio.create_task(self._open(work))

    async def dial(self, addresses: Sequence[Address], port: int) -> None:
        loop = asyncio.get_running_loop()
        for address in addresses:
            last = address == addresses[-1]
            try:
                async with asyncio.timeout(None if last else _ATTEMPT_SECONDS):
                    await loop.create_connection(lambda: self, str(address), port)
                return
            except OSError:
                if last:
                    raise

    async def secure(self, context: ssl.SSLContext, name: str) -> None:
        # Bytes that came in the clear must not pass for part of the secure stream.
        if self._received or self._secure or self._ended or self._shut or self._tcp is None:
            raise NetworkError("tls", f"TLS cannot start on the connection to {self.label} at this point.")
        self._secure, self._transport = True, None
        self._transport = await asyncio.get_running_loop().start_tls(
            self._tcp, self, context, server_hostname=name
        )
        if self._transport is None:
            raise ConnectionResetError
        self._transport.set_write_buffer_limits(BUFFER_BYTES)
        self._regulate()

    def ready(self) -> bool:
        """Whether it is open. Raises its failure, if it has one."""
        if self._opening is None and self._failure is not None:
            raise NetworkError(self._failure.kind, str(self._failure))
        return self._opening is None

    def describe(self) -> dict[str, Any]:
        tls = self._transport.get_extra_info("ssl_object") if self._transport and self._secure else None
        fields: dict[str, Any] = {"writable": not self._full}
        if tls is not None:
            certificate = tls.getpeercert(binary_form=True) or b""
            fields["tls"] = {
                "version": tls.version(),
                "cipher": tls.cipher(),
                "protocol": tls.selected_alpn_protocol(),
            }
            if len(certificate) <= _MAX_CERTIFICATE_BYTES:
                fields["tls"].update(peer=tls.getpeercert(), der=certificate.hex())
        return fields

    def send(self, data: bytes) -> bool:
        """Take all of `data`, or none while the peer is behind."""
        if not self.ready() or self._full:
            return False
        if self._transport is None or self._transport.is_closing() or self._shut:
            raise NetworkError("reset", f"The connection to {self.label} is closed.")
        self.fresh = self.fresh and not data
        self._transport.write(data)
        return True

    def shut(self) -> None:
        """Send no more. TLS cannot close one direction alone."""
        if self.ready() and self._transport is not None and not self._secure:
            self._shut = True
            try:
                self._transport.write_eof()
            except OSError as error:
                raise self.explain(error) from None

    def receive(self) -> bytes | None:
        """Return what has come, b"" at the end, or None if there is nothing yet."""
        if self._opening is None and self._received:
            data = bytes(self._received)
            self._received.clear()
            self._regulate()
            return data
        return b"" if self.ready() and self._ended else None

    def close(self) -> None:
        """Deliver what was sent, for a while, and then release the socket."""
        if self._opening is not None or self._transport is None or self._tcp is None:
            self.abort()
            return
        self._received.clear()
        self._transport.close()
        self._linger = asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.abort)

    def fail(self, error: NetworkError) -> None:
        self._failure = error
        self._received.clear()
        self._drop()

    def abort(self) -> None:
        if self._opening is not None:
            self._opening.cancel()
        self._drop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if not self._secure:
            self._tcp = self._transport = cast(asyncio.Transport, transport)
            self._tcp.set_write_buffer_limits(BUFFER_BYTES)

    def data_received(self, data: bytes) -> None:
        news = not self._received
        self._received += data
        self._regulate()
        if news:
            self.changed(self)

    def eof_received(self) -> bool:
        self._ended = True
        self.changed(self)
        return not self._secure

    def connection_lost(self, exc: Exception | None) -> None:
        if exc is not None and not self._ended:
            self._failure = self._failure or self.explain(exc)
        self._ended, self._full = True, False
        self._drop()
        self.changed(self)

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self.changed(self)

    async def _open(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            async with asyncio.timeout(OPEN_SECONDS):
                await work()
        except (NetworkError, OSError, ValueError) as error:
            self.fail(self.explain(error))
        self._opening = None
        self.changed(self)

    def _drop(self) -> None:
        if self._linger is not None:
            self._linger.cancel()
        if self._tcp is not None:
            self._tcp.abort()
            self._tcp = None

    def _regulate(self) -> None:
        if self._transport is None or self._transport.is_closing():
            return
        if len(self._received) >= BUFFER_BYTES:
            self._transport.pause_reading()
        elif not self._received:
            self._transport.resume_reading()

    def explain(self, error: Exception) -> NetworkError:
        if isinstance(error, NetworkError):
            return error
        if isinstance(error, ssl.SSLCertVerificationError):
            return NetworkError(
                "certificate",
                f"[SSL: CERTIFICATE_VERIFY_FAILED] certificate verify failed for {self.label}: "
                f"{error.verify_message}",
            )
        if isinstance(error, ssl.SSLError):
            return NetworkError("tls", f"TLS with {self.label} failed: {error.reason or 'a protocol error'}")
        if isinstance(error, TimeoutError):
            return NetworkError("timeout", f"The connection to {self.label} timed out.")
        # asyncio's own text has the address in it.
        number = getattr(error, "errno", None)
        cause = os.strerror(number) if number else "the other side closed it"
        kind = "unreachable" if self._tcp is None else "reset"
        return NetworkError(kind, f"The connection to {self.label} failed: {cause}.")
