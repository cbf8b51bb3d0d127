"""HTTP/1.1 between a sandbox and a secret's host: bytes in, bytes out. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import h11

from ...network_rule import endpoint
from ..policy import NetworkError
from .refusal import HttpRefusal
from .requests import Outgoing
from .responses import Incoming, scrubbed_head
from .vault import Key

_MAX_HEAD_BYTES = 128 * 1024


class Conversation:
    """Both sides are parsed, so the code cannot send or get a byte that has not been looked at.

    `for_host` and `for_guest` each do a little work. They return None if there is none to do.
    """

    def __init__(
        self, host: str, port: int, keys: Callable[[], Sequence[Key]], on_use: Callable[[str, str], None]
    ) -> None:
        """`keys` is called for each request, and may raise HttpRefusal."""
        self._name, self._port, self._keys, self._on_use = host, port, keys, on_use
        self._where = endpoint(host, port)
        self._guest = h11.Connection(h11.SERVER, _MAX_HEAD_BYTES)
        self._host = h11.Connection(h11.CLIENT, _MAX_HEAD_BYTES)
        self._outgoing: Outgoing | None = None
        self._method = b""
        self._refusal: HttpRefusal | None = None
        self._answers = self._answer_all()
        self._reused = False
        # All that the code has sent is dealt with, so it may send more.
        self.hungry = True
        self.ended = False

    def from_guest(self, data: bytes) -> None:
        if data and self._refusal is None:
            self._guest.receive_data(data)
            self.hungry = False

    def from_host(self, data: bytes) -> None:
        """Empty `data` is the end."""
        self._host.receive_data(data)

    def refuse(self, refusal: HttpRefusal) -> None:
        """From now on, what the code sends is dropped."""
        self._refusal, self.hungry = self._refusal or refusal, True

    def for_host(self) -> bytes | None:
        if self._refusal is not None:
            return None
        try:
            event = self._guest.next_event()
            self.hungry = event is h11.NEED_DATA
            if isinstance(event, h11.Request):
                event = self._begin(event)
            elif isinstance(event, h11.EndOfMessage):
                event = h11.EndOfMessage()  # Trailers are headers that nothing has checked.
            return self._host.send(event) if isinstance(event, h11.Event) else None
        except HttpRefusal as refusal:
            self.refuse(refusal)
        except h11.ProtocolError:
            self.refuse(
                HttpRefusal(400, f"{self._where} has a secret, so it takes only well-formed HTTP/1.1.")
            )
        return b""

    def for_guest(self) -> bytes | None:
        """Raises NetworkError if a response cannot be finished."""
        return next(self._answers, None)

    def _begin(self, request: h11.Request) -> h11.Request:
        self._method = request.method
        self._outgoing = Outgoing(request, self._name, self._port, self._keys())
        for name in sorted(self._outgoing.used):
            self._on_use(name, self._name)
        return self._outgoing.request

    def _answer_all(self) -> Iterator[bytes | None]:
        last = b""
        try:
            while (yield from self._answer()):
                self._guest.start_next_cycle()
                self._host.start_next_cycle()
                self._outgoing, self._method, self._reused = None, b"", True
                yield b""
        except HttpRefusal as refusal:
            last = self._explain(refusal)
        except h11.ProtocolError:
            silent = self._host.trailing_data == (b"", True)
            # A client tries again by itself if a connection that it has kept closes without an answer.
            if not (silent and self._reused and self._guest.our_state is h11.SEND_RESPONSE):
                # h11's own message quotes what the host sent.
                last = self._explain(
                    HttpRefusal(502, f"{self._where} broke its response off, or sent bad HTTP.")
                )
        finally:
            self.refuse(HttpRefusal(400, "The connection has ended."))
        self.ended = True
        yield last

    def _answer(self) -> Generator[bytes | None, None, bool]:
        """Pass one response on, and return whether another may follow."""
        while True:
            head = yield from self._next()
            # A host may say why it closes an idle connection, but nobody has asked.
            if self._outgoing is None or not isinstance(head, h11.Response | h11.InformationalResponse):
                return False
            if isinstance(head, h11.Response):
                break
            reason, headers = scrubbed_head(head, self._outgoing.replacements)
            yield from self._send(
                [h11.InformationalResponse(status_code=head.status_code, reason=reason, headers=headers)]
            )
        incoming = Incoming(head, self._method, self._outgoing.replacements)
        yield from self._send(incoming.start(last=self._host.our_state is not h11.DONE))
        while isinstance(event := (yield from self._next()), h11.Data):
            yield from self._send(incoming.feed(bytes(event.data)))
        yield from self._send(incoming.finish())
        return all(state is h11.DONE for side in (self._guest, self._host) for state in side.states.values())

    def _next(self) -> Generator[None, None, h11.Event]:
        while not isinstance(event := self._host.next_event(), h11.Event):
            if self._refusal is not None:
                raise self._refusal
            yield None
        return event

    def _send(self, events: Iterable[h11.Event]) -> Iterator[bytes]:
        for event in events:
            # An empty chunk would end the body.
            is_empty = isinstance(event, h11.Data) and not event.data
            yield b"" if is_empty else self._guest.send(event) or b""

    def _explain(self, refusal: HttpRefusal) -> bytes:
        if self._guest.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise NetworkError("reset", str(refusal))
        return refusal.as_http(with_body=self._method != b"HEAD")
