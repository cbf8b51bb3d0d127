"""The network of a sandbox that has none: its guest asks, and the server connects.

The requests work like non-blocking sockets. Only `net_wait` and `net_authorities` take time, so a
guest needs two open requests however many connections it has. The guest numbers its connections.

    net_connect      connection, host, port   Check the rule, and start to connect.
    net_tls          connection, name, verify, check_name, defaults, protocols
                                              Start a handshake, for a guest with no TLS. The payload
                                              is PEM to trust, as well as the server's own
                                              authorities if `defaults`. `protocols` is for ALPN.
    net_status       connection               Once it is open: `writable`, and after a handshake `tls`
                                              (`version`, `cipher`, `protocol`, `peer`, `der` in hex).
    net_send         connection               Send all of the payload, of at most 256 KiB, or none.
    net_shut         connection               Send no more.
    net_receive      connection               The payload is what has come. An empty one is the end.
    net_close        connections              Forget them, also those that have failed.
    net_wait         after, seconds           Wait until a connection has changed since the `clock` of
                                              an earlier reply (0 at first), or for the next
                                              `net_wait`. Replies `clock` and `changed` (connections).
    net_authorities                           The payload is the PEM that the server trusts.

A request that cannot be served yet replies `{"pending": true}`: wait, and send it again. A failure
replies `{"failed": KIND, "message": TEXT}`, where the kind is `refused` (by the rule), `limit`, `name`
(the look-up), `unreachable`, `timeout`, `reset`, `tls` or `certificate`. Only a malformed request
gets the protocol's `error`.

If a connection to a secret's host begins with `net_tls` or with a TLS handshake, an Interception takes
its place, and the options of `net_tls` are ignored.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import itertools
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, TypeVar

import pydantic
from pydantic import Field

from ..network_rule import NetworkRule, SecretRule, canonical_host, is_host
from .connection import BUFFER_BYTES, Connection
from .policy import Address, NetworkError, Policy, fixed_addresses
from .tls import TlsOptions, default_authorities

if TYPE_CHECKING:
    from .secrets.guest_tls import Identity
    from .secrets.interception import Interception
    from .secrets.vault import Vault

MAX_CONNECTIONS = 64
MAX_WAIT_SECONDS = 30.0
_MAX_ADDRESSES = 8
# A session has its own threads, so that its slow look-ups hold up no other.
_THREADS = 4
# A context that holds a whole bundle of authorities takes about 1 MB.
_CONTEXTS_KEPT = 4
_TLS_HANDSHAKE = b"\x16"

T = TypeVar("T")
Reply = tuple[dict[str, Any], bytes]
_Number = Annotated[int, Field(ge=0, lt=2**53)]
_Host = Annotated[str, Field(max_length=300)]


class _Request(pydantic.BaseModel, strict=True):
    pass


class _Connect(_Request):
    op: Literal["net_connect"]
    connection: _Number
    host: _Host
    port: int = Field(ge=1, le=65535)


class _Tls(_Request):
    op: Literal["net_tls"]
    connection: _Number
    name: _Host
    verify: bool
    check_name: bool
    defaults: bool
    protocols: list[Annotated[str, Field(pattern=r"^[!-~]{1,32}$")]] = Field(max_length=8)


class _Use(_Request):
    op: Literal["net_status", "net_send", "net_shut", "net_receive"]
    connection: _Number


class _Close(_Request):
    op: Literal["net_close"]
    connections: list[_Number] = Field(max_length=MAX_CONNECTIONS)


class _Wait(_Request):
    op: Literal["net_wait"]
    after: _Number
    seconds: float = Field(ge=0, allow_inf_nan=False)


class _Authorities(_Request):
    op: Literal["net_authorities"]


_AnyRequest = _Connect | _Tls | _Use | _Close | _Wait | _Authorities
_REQUEST: pydantic.TypeAdapter[_AnyRequest] = pydantic.TypeAdapter(
    Annotated[_AnyRequest, Field(discriminator="op")]
)


def look_up(name: str) -> list[Address]:
    """Ask the system's resolver. Blocks."""
    answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    return [ipaddress.ip_address(answer[4][0]) for answer in answers]


class Traffic(Protocol):
    """Hears of a guest's use of the network."""

    def refused(self, host: str, port: int) -> None: ...

    def carried(self, bytes_in: int, bytes_out: int) -> None: ...


class Egress:
    """Serves the `net_*` requests of one guest."""

    def __init__(
        self,
        rule: NetworkRule,
        *,
        shared: bool,
        private_allowed: Sequence[str],
        own_addresses: Sequence[tuple[str, int]],
        resolver: Callable[[str], Sequence[Address]] = look_up,
    ) -> None:
        self._policy = Policy(
            rule, shared=shared, private_allowed=private_allowed, own_addresses=own_addresses
        )
        self.traffic: Traffic | None = None
        self._resolver = resolver
        self._secrets = rule.secrets
        self._connections: dict[int, Connection | Interception] = {}
        self._lingering: list[Connection | Interception] = []
        self._contexts: dict[TlsOptions | Identity, ssl.SSLContext] = {}
        self._threads = ThreadPoolExecutor(_THREADS, "sandgate-egress")
        self._free_threads = asyncio.Semaphore(_THREADS)
        self._clock = 0
        self._news = asyncio.Event()
        self._closed = False

    async def handle(self, header: dict[str, Any], payload: bytes, vault: Vault | None = None) -> Reply:
        """Return the fields and the payload of the reply. `vault` has the values of the rule's secrets."""
        try:
            request = _REQUEST.validate_python(header)
        except pydantic.ValidationError as error:
            place = error.errors(include_input=False)[0]["loc"]
            return _malformed(f"A network request has a bad {place[1] if len(place) > 1 else 'op'}.")
        if request.op == "net_send" and len(payload) > BUFFER_BYTES:
            return _malformed(f"A network request sends more than {BUFFER_BYTES} bytes.")
        try:
            fields, data = await self._serve(request, payload, vault)
        except NetworkError as error:
            return {"failed": error.kind, "message": str(error)}, b""
        if self.traffic and request.op in ("net_send", "net_receive") and "pending" not in fields:
            self.traffic.carried(len(data), len(payload) if request.op == "net_send" else 0)
        return fields, data

    async def close(self) -> None:
        """Drop every connection. Safe to repeat."""
        self._closed = True
        for connection in (*self._connections.values(), *self._lingering):
            connection.abort()
        self._connections.clear()
        self._lingering.clear()
        self._news.set()
        self._threads.shutdown(wait=False)
        await asyncio.sleep(0)  # transports close their sockets on the loop's next turn

    async def _serve(self, request: _AnyRequest, payload: bytes, vault: Vault | None) -> Reply:
        if self._closed:
            raise NetworkError("reset", "The sandbox's network has been shut down.")
        match request:
            case _Connect():
                self._connect(request)
            case _Tls() if self._intercept(request.connection, vault, canonical_host(request.name)):
                pass
            case _Tls():
                return {} if self._secure(request, payload) else {"pending": True}, b""
            case _Use():
                if request.op == "net_send" and payload.startswith(_TLS_HANDSHAKE):
                    self._intercept(request.connection, vault, None)
                elif request.op == "net_send":
                    self._check_plain(request.connection, payload)
                return self._use(request, payload)
            case _Close():
                for number in request.connections:
                    self._forget(number)
            case _Wait():
                return await self._wait(request), b""
            case _Authorities():
                return {}, await self._in_thread(default_authorities)
        return {}, b""

    def _connect(self, request: _Connect) -> None:
        with self._reporting_refusal(request):
            name, port = self._policy.check_host(request.host, request.port), request.port
        self._forget(request.connection)
        if len(self._connections) >= MAX_CONNECTIONS:
            raise NetworkError(
                "limit", f"A sandbox can have {MAX_CONNECTIONS} connections open at once. Close some first."
            )
        while len(self._connections) + len(self._lingering) >= MAX_CONNECTIONS:
            self._lingering.pop(0).abort()
        connection = self._connections[request.connection] = Connection(name, port, self._note)

        async def work() -> None:
            # The name is looked up once, and only the addresses that were checked are dialled.
            addresses = fixed_addresses(name) or await self._resolve(name)
            with self._reporting_refusal(request):
                allowed = self._policy.check_addresses(name, port, addresses)
            await connection.dial(_alternating(allowed)[:_MAX_ADDRESSES], port)

        connection.begin(work)

    @contextlib.contextmanager
    def _reporting_refusal(self, request: _Connect) -> Iterator[None]:
        try:
            yield
        except NetworkError:
            if self.traffic:
                self.traffic.refused(request.host, request.port)
            raise

    async def _resolve(self, name: str) -> Sequence[Address]:
        with contextlib.suppress(OSError):
            if addresses := await self._in_thread(lambda: self._resolver(name)):
                return addresses
        raise NetworkError("name", f"No address was found for {name}. Check the spelling of the host.")

    def _secure(self, request: _Tls, authorities: bytes) -> bool:
        connection = self._find(request.connection)
        if not connection.ready():
            return False
        if not isinstance(connection, Connection):
            raise NetworkError("tls", "TLS has started on this connection already.")
        name = canonical_host(request.name)
        if not is_host(name):
            raise NetworkError("tls", f"{request.name[:100]!a} is not a valid server name.")
        options = TlsOptions(
            request.verify, request.check_name, authorities, request.defaults, tuple(request.protocols)
        )

        async def work() -> None:
            await connection.secure(await self._context(options), name)

        connection.fresh = False
        connection.begin(work)
        return True

    async def _context(self, options: TlsOptions | Identity) -> ssl.SSLContext:
        context = self._contexts.pop(options, None) or await self._in_thread(options.context)
        self._contexts[options] = context
        if len(self._contexts) > _CONTEXTS_KEPT:
            del self._contexts[next(iter(self._contexts))]
        return context

    def _to_secret_host(self, number: int) -> Connection | None:
        """Return the connection if it is open, leads to a secret's host, and is not intercepted."""
        found = self._find(number)
        return found if isinstance(found, Connection) and self._secrets_for(found) and found.ready() else None

    def _secrets_for(self, connection: Connection) -> list[SecretRule]:
        return [rule for rule in self._secrets if rule.covers(connection.host, connection.port)]

    def _intercept(self, number: int, vault: Vault | None, server_name: str | None) -> bool:
        connection = self._to_secret_host(number)
        if connection is None or not connection.fresh:
            return False
        if vault is None:
            connection.fail(NetworkError("reset", "The session is not ready for its secrets. Try again."))
            return False
        from .secrets.interception import Interception  # most sessions have no secret

        self._connections[number] = Interception(connection, vault, self._note, self._context, server_name)
        return True

    def _check_plain(self, number: int, data: bytes) -> None:
        if (connection := self._to_secret_host(number)) is not None:
            from .secrets.requests import check_plain

            try:
                check_plain(data, self._secrets_for(connection))
            except NetworkError as error:
                connection.fail(error)

    def _use(self, request: _Use, payload: bytes) -> Reply:
        connection = self._find(request.connection)
        if request.op == "net_receive":
            if (data := connection.receive()) is not None:
                return {}, data
        elif request.op == "net_send":
            if connection.send(payload):
                return {}, b""
        elif connection.ready():
            if request.op == "net_status":
                return connection.describe(), b""
            connection.shut()
            return {}, b""
        return {"pending": True}, b""

    async def _wait(self, request: _Wait) -> dict[str, Any]:
        # A guest that was interrupted leaves its wait behind, and those must not pile up.
        self._news.set()
        news = self._news = asyncio.Event()
        if request.after == self._clock:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(request.seconds, MAX_WAIT_SECONDS)):
                    await news.wait()
        # A clock that is ahead is that of a server that has since restarted.
        after = request.after if request.after <= self._clock else -1
        changed = [number for number, each in self._connections.items() if each.changed_at > after]
        return {"clock": self._clock, "changed": changed}

    def _note(self, connection: Connection | Interception) -> None:
        self._clock += 1
        connection.changed_at = self._clock
        self._news.set()

    def _find(self, number: int) -> Connection | Interception:
        if number not in self._connections:
            raise NetworkError("reset", "The connection was lost. Open a new one.")
        return self._connections[number]

    def _forget(self, number: int) -> None:
        if (connection := self._connections.pop(number, None)) is not None:
            connection.close()
            self._lingering = [each for each in (*self._lingering, connection) if not each.finished]

    async def _in_thread(self, work: Callable[[], T]) -> T:
        # A thread cannot be cancelled, so its place is free only once it has ended.
        def release(future: asyncio.Future[T]) -> None:
            self._free_threads.release()
            if not future.cancelled():
                future.exception()  # or asyncio logs it, if the caller has gone

        await self._free_threads.acquire()
        if self._closed:
            self._free_threads.release()
            raise NetworkError("reset", "The sandbox's network has been shut down.")
        future = asyncio.get_running_loop().run_in_executor(self._threads, work)
        future.add_done_callback(release)
        return await asyncio.shield(future)


def _alternating(addresses: Sequence[Address]) -> list[Address]:
    """Take the two families in turn, in case one has no working route."""
    first = [address for address in addresses if address.version == addresses[0].version]
    second = [address for address in addresses if address.version != addresses[0].version]
    return [address for pair in itertools.zip_longest(first, second) for address in pair if address]


def _malformed(message: str) -> Reply:
    return {"error": {"code": "network", "message": message}}, b""
