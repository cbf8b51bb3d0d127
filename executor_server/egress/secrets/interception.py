"""A connection to a secret's host, on which the server stands between the code and the host."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ..connection import BUFFER_BYTES, OPEN_SECONDS, Connection
from ..policy import NetworkError
from ..tls import TlsOptions
from .conversation import Conversation
from .guest_tls import GuestTls, Identity
from .refusal import HttpRefusal
from .vault import Key, Vault

# The code chooses what there is to parse and inflate, and must not keep the event loop with it.
_TURN_SECONDS = 0.005


class Interception:
    """Takes the place of a Connection that has carried nothing yet. No call on it waits.

    The host's TLS is the server's own. The guest's ends here, and on Wasm it has none.
    """

    def __init__(
        self,
        upstream: Connection,
        vault: Vault,
        changed: Callable[[Interception], None],
        context_for: Callable[[TlsOptions | Identity], Awaitable[ssl.SSLContext]],
        server_name: str | None,
    ) -> None:
        """`server_name` is given for a guest that has no TLS."""
        self.changed_at = 0
        self._upstream, self._vault, self._changed = upstream, vault, changed
        upstream.changed = lambda _: self._advance()
        self._conversation = Conversation(upstream.host, upstream.port, self._keys, vault.on_use)
        self._server_name = server_name
        self._guest_tls: GuestTls | None = None
        # What the host was verified against, or why requests cannot go to it.
        self._authorities = b""
        self._refusal: HttpRefusal | None = None
        self._failure: NetworkError | None = None
        self._for_host: bytes | None = None
        self._for_guest = bytearray()
        self._ended = False
        self._next_turn: asyncio.Handle | None = None
        self._opening: asyncio.Task[None] | None = asyncio.create_task(self._open(context_for))

    @property
    def finished(self) -> bool:
        return self._upstream.finished

    def ready(self) -> bool:
        if self._failure is not None:
            raise NetworkError(self._failure.kind, str(self._failure))
        return self._opening is None

    def describe(self) -> dict[str, Any]:
        return {**self._upstream.describe(), "writable": self._writable}

    def send(self, data: bytes) -> bool:
        if not (self.ready() and self._writable):
            return False
        if not self._ended:
            try:
                self._conversation.from_guest(self._guest_tls.decrypt(data) if self._guest_tls else data)
            except ssl.SSLError:
                self.abort()  # The alert says why.
            self._advance()
            self._changed(self)  # There may be a handshake to go on with.
        return True

    def shut(self) -> None:
        """TLS cannot close one direction alone."""

    def receive(self) -> bytes | None:
        data, ended = bytes(self._for_guest), self._ended and self._failure is None
        self._for_guest.clear()
        if self._guest_tls is not None:
            data = self._guest_tls.encrypt(data, last=ended)
        if data:
            self._advance()
            return data
        return b"" if self.ready() and ended else None

    def close(self) -> None:
        self._end()
        self._upstream.close()

    def abort(self) -> None:
        self._end()
        self._upstream.abort()

    @property
    def _writable(self) -> bool:
        return self._ended or (self._conversation.hungry and self._for_host is None)

    def _end(self) -> None:
        self._ended = True
        if self._opening is not None:
            self._opening.cancel()

    async def _open(self, context_for: Callable[[TlsOptions | Identity], Awaitable[ssl.SSLContext]]) -> None:
        upstream, vault = self._upstream, self._vault
        try:
            if self._server_name is None:
                self._guest_tls = GuestTls(await context_for(Identity(vault.seed, upstream.host)))
            await vault.wait_for_values(upstream.host, upstream.port)
            own = self._authorities = self._keys()[0].authorities
            options = TlsOptions(
                verify=True, check_name=True, authorities=own, defaults=not own, protocols=("http/1.1",)
            )
            async with asyncio.timeout(OPEN_SECONDS):
                await upstream.secure(await context_for(options), upstream.host)
        except HttpRefusal as refusal:
            self._refusal = refusal
        except (NetworkError, OSError, ValueError) as error:
            if self._server_name is None and self._guest_tls is None:
                self._failure = NetworkError(
                    "tls", "The server could not make a certificate for the sandbox."
                )
            problem = str(upstream.explain(error)).rstrip(".")
            self._refusal = HttpRefusal(
                502, f"{problem}. No secret was sent, and the code cannot waive this."
            )
        self._opening = None
        if self._refusal is not None:
            upstream.abort()
        self._changed(self)

    def _keys(self) -> Sequence[Key]:
        upstream = self._upstream
        if self._refusal is not None:
            raise self._refusal
        named = self._guest_tls.server_name if self._guest_tls else self._server_name
        if named not in (None, upstream.host):
            raise HttpRefusal(421, f"The connection is to {upstream.label}, so TLS must name that host too.")
        keys = self._vault.keys(upstream.host, upstream.port)
        if len({key.authorities for key in keys}) > 1:
            raise HttpRefusal(
                502, f"The secrets for {upstream.label} differ in their ca. Give them the same."
            )
        if self._opening is None and keys[0].authorities != self._authorities:
            raise HttpRefusal(503, f"The ca for {upstream.label} has changed. Send the request again.")
        return keys

    def _advance(self) -> None:
        """Move bytes both ways, as far as each side keeps up."""
        if self._next_turn is not None:
            self._next_turn.cancel()
        until, moved = time.monotonic() + _TURN_SECONDS, False
        while self._opening is None and not self._ended:
            before = self._writable
            if not (self._forward() | self._gather() or before != self._writable):
                break
            moved = True
            if time.monotonic() > until:
                self._next_turn = asyncio.get_running_loop().call_soon(self._advance)
                break
        if moved:
            self._changed(self)

    def _forward(self) -> bool:
        if self._for_host is None:
            self._for_host = self._conversation.for_host()
        try:
            if self._for_host is None or (self._for_host and not self._upstream.send(self._for_host)):
                return False
        except NetworkError:
            pass  # The host may have answered before it stopped reading.
        self._for_host = None
        return True

    def _gather(self) -> bool:
        if len(self._for_guest) >= BUFFER_BYTES:
            return False
        try:
            if (piece := self._conversation.for_guest()) is None:
                return self._refusal is None and self._listen()
            self._for_guest += piece
        except NetworkError as error:
            self._failure = error
        if self._conversation.ended or self._failure is not None:
            self.abort()
        return True

    def _listen(self) -> bool:
        try:
            if (data := self._upstream.receive()) is None:
                return False
            self._conversation.from_host(data)
        except NetworkError as error:
            self._conversation.refuse(HttpRefusal(502, str(error)))
        return True
