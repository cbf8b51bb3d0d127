"""A channel to one server: its calls, their retries, and its end at exit or in a forked child."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import queue
import random
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, TypeVar

import grpc

from executor_api.v1.service_pb2_grpc import ExecutorServiceStub

from ..errors import ClosedError, ForkedError, SandgateError, ServerUnavailableError
from .ctrl_c import release_interrupted_locks, shielded
from .embedded import embedded_endpoint, stop_embedded
from .endpoint import Endpoint
from .statuses import to_error
from .tracing import trace_headers, trace_only_context
from .waiting import Waiting

T = TypeVar("T")

# For calls that need no sandbox. The others can take minutes, and keepalive notices a dead server.
QUICK_SECONDS = 60.0

# gRPC gives up on a connection attempt after 20 s, so a call that lasts longer did reach the server.
_HELD_SECONDS = 25.0
# Each costs one of gRPC's threads.
_KEPT_STREAMS = 8

_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
_calls: weakref.WeakSet[Rpc] = weakref.WeakSet()


class Rpc:
    """One RPC under way. `result` and `receive` block; the rest does not, and suits any thread."""

    def __init__(self, connection: Connection, rpc: Any, to_send: SendQueue | None = None) -> None:
        self._connection = connection
        self._rpc = rpc
        self._queue = to_send
        self.opened = time.monotonic()
        # A list that the callback can hold without keeping the call alive.
        ended: list[bool] = []
        self._ended = ended

        def on_end() -> None:
            ended.append(True)
            if to_send is not None:
                to_send.put(None)

        if not rpc.add_callback(on_end):
            on_end()
        _calls.add(self)

    def result(self) -> Any:
        try:
            response = self._rpc.result()
        except (grpc.RpcError, grpc.FutureCancelledError):
            raise self.error() from None
        except BaseException as error:
            raise release_interrupted_locks(error) from None
        self._connection.reached = True
        return response

    def receive(self) -> Any:
        """The next message, or None at the end."""
        try:
            return next(self._rpc, None)
        except (grpc.RpcError, ValueError):  # ValueError: another thread has closed the channel.
            self._rpc.cancel()
            raise self.error() from None
        except BaseException as error:
            raise release_interrupted_locks(error) from None

    def send(self, messages: Iterable[Any]) -> None:
        assert self._queue is not None
        self._queue.put(messages)

    @property
    def ended(self) -> bool:
        return bool(self._ended)

    def error(self) -> SandgateError:
        return self._connection.explain(self._rpc)

    def cancel(self) -> None:
        try:
            self._rpc.cancel()
        except BaseException as error:
            raise release_interrupted_locks(error) from None
        if self._queue is not None:
            self._queue.put(None)


# Batches of messages. gRPC's sending thread draws on them only as fast as the server reads.
SendQueue = queue.SimpleQueue[Iterable[Any] | None]


def _drain(to_send: SendQueue) -> Iterator[Any]:
    while (batch := to_send.get()) is not None:
        yield from batch
        del batch


class RetryBudget:
    """Decides whether to try again after an error, and how soon."""

    def __init__(self, connection: Connection, seconds: float | None = None) -> None:
        self._connection = connection
        self._seconds = connection.retry_seconds if seconds is None else seconds
        self._deadline: float | None = None
        self._pause = 0.02

    def renew(self) -> None:
        self._deadline, self._pause = None, 0.02

    def outlasted(self, opened: float) -> None:
        """A call that began at `opened` has failed. If it held for a while, this is a new outage."""
        if time.monotonic() - opened > _HELD_SECONDS:
            self.renew()

    def delay(self, error: SandgateError) -> float:
        """Raise `error` if waiting would not help."""
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._seconds
        self._pause = min(1.0, self._pause * 2)
        # An address that has never answered is more likely wrong than restarting.
        lost = isinstance(error, ServerUnavailableError) and self._connection.may_return
        if error.retry_after is None and not lost:
            raise error
        # The jitter keeps clients that were refused together from returning together.
        delay = (error.retry_after or 0) + self._pause * random.SystemRandom().uniform(0.5, 1)
        if now + delay > self._deadline:
            raise error
        return delay


class Connection:
    """With no endpoint, the first call starts the embedded server."""

    def __init__(self, endpoint: Endpoint | None, retry_seconds: float) -> None:
        self.embedded = endpoint is None
        self.endpoint = endpoint or Endpoint("")
        self.retry_seconds = retry_seconds
        self.reached = False
        self.closed = False
        self.inherited = False
        self._channel: grpc.Channel | None = None
        self._stub: Any = None
        self._command_streams: list[Rpc] = []
        self._lock = threading.Lock()
        _connections.add(self)
        if endpoint is not None:
            self._connect()

    def __str__(self) -> str:
        return (
            "the embedded Sandgate server"
            if self.embedded
            else f"the Sandgate server at {self.endpoint.address}"
        )

    def _connect(self) -> None:
        with self._lock:
            self.check()
            if self._stub is None:
                if self.embedded:
                    self.endpoint = embedded_endpoint()
                self._channel = self.endpoint.channel()
                self._stub = ExecutorServiceStub(self._channel)

    async def open(self, waiting: Waiting) -> None:
        self.check()
        if self._stub is None:
            await waiting.call(self._connect)

    @property
    def may_return(self) -> bool:
        return self.reached and not (self.endpoint.exit_reason and self.endpoint.exit_reason())

    def check(self) -> None:
        if self.inherited:
            raise ForkedError(
                "This Sandgate object was made before a fork and belongs to the parent process. "
                "Make a new one in the child."
            )
        if self.closed:
            raise ClosedError("This Sandgate client is closed. Make a new one.")

    def explain(self, failed: Any) -> SandgateError:
        if self.closed:
            return ClosedError("The Sandgate client was closed during the call.")
        error = to_error(failed, str(self))
        if error.reason:
            self.reached = True
        elif self.endpoint.exit_reason and (exit_reason := self.endpoint.exit_reason()):
            return ServerUnavailableError(exit_reason)
        return error

    def _metadata(self) -> tuple[tuple[str, str], ...]:
        headers = trace_headers()
        if self.endpoint.token:
            headers["authorization"] = f"Bearer {self.endpoint.token}"
        return tuple(headers.items())

    def _begin(
        self, method: Any, request: Any, timeout: float | None, to_send: SendQueue | None = None
    ) -> Rpc:
        self.check()
        begin = functools.partial(method, request, timeout=timeout, metadata=self._metadata())
        # gRPC's threads outlive the call, and would keep all that the caller's own context refers to.
        context = trace_only_context()
        try:
            return shielded(lambda: Rpc(self, context.run(begin), to_send))
        except ValueError:
            self.check()
            raise

    def start(self, method: str, request: Any, timeout: float | None = None) -> Rpc:
        """Begin a call that has one response. `request` is a message, or an iterator of them."""
        return self._begin(getattr(self._stub, method).future, request, timeout)

    def listen(self, method: str, request: Any) -> Rpc:
        """Begin a call that has a stream of responses."""
        return self._begin(getattr(self._stub, method), request, None)

    def attach(self) -> Rpc:
        return self._converse(self._stub.Attach)

    def _converse(self, method: Any) -> Rpc:
        to_send = SendQueue()
        return self._begin(method, _drain(to_send), None, to_send)

    def take_command_stream(self) -> Rpc:
        """A RunCommand stream that nobody else is using. Opening one costs more than a short command does."""
        with contextlib.suppress(IndexError):
            while True:
                if not (stream := self._command_streams.pop()).ended:
                    return stream
        return self._converse(self._stub.RunCommand)

    def keep_command_stream(self, stream: Rpc) -> None:
        if len(self._command_streams) < _KEPT_STREAMS:
            self._command_streams.append(stream)
        else:
            stream.cancel()

    def call_once(self, method: str, request: Any, timeout: float) -> Any:
        """Block for one attempt. It starts no thread, which Python may refuse at exit."""
        self.check()
        try:
            return getattr(self._stub, method)(request, timeout=timeout, metadata=self._metadata())
        except grpc.RpcError as failed:
            raise self.explain(failed) from None
        except ValueError:
            self.check()
            raise
        except BaseException as error:
            raise release_interrupted_locks(error) from None

    async def retrying(self, waiting: Waiting, attempt: Callable[[], Awaitable[T]]) -> T:
        """Only for what is safe to repeat."""
        await self.open(waiting)
        retries = RetryBudget(self)
        while True:
            try:
                return await attempt()
            except SandgateError as error:
                delay = retries.delay(error)
            await waiting.sleep(delay)

    async def unary(self, waiting: Waiting, method: str, request: Any, timeout: float | None = None) -> Any:
        return await self.retrying(
            waiting, lambda: self._answer(waiting, self.start(method, request, timeout))
        )

    async def download(self, waiting: Waiting, method: str, request: Any, read: Callable[[Rpc], T]) -> T:
        """`read` may block, and is called for each attempt."""

        async def attempt() -> T:
            call = self.listen(method, request)
            try:
                return await waiting.call(lambda: read(call))
            finally:
                call.cancel()

        return await self.retrying(waiting, attempt)

    async def upload(self, waiting: Waiting, method: str, requests: Callable[[], Iterator[Any]]) -> Any:
        return await self.retrying(waiting, lambda: self._upload(waiting, method, requests()))

    async def _upload(self, waiting: Waiting, method: str, requests: Iterator[Any]) -> Any:
        failures: list[Exception] = []
        started: queue.SimpleQueue[Rpc] = queue.SimpleQueue()

        def guarded() -> Iterator[Any]:
            # gRPC would log the exception and hide it. Merely ending would pass for a whole upload.
            try:
                yield from requests
            except Exception as failure:
                failures.append(failure)
                started.get().cancel()

        call = self.start(method, guarded())
        started.put(call)
        try:
            return await self._answer(waiting, call)
        except SandgateError:
            if failures:
                raise failures[0] from None
            raise

    async def _answer(self, waiting: Waiting, call: Rpc) -> Any:
        try:
            return await waiting.call(call.result)
        finally:
            call.cancel()

    def close(self) -> None:
        if self.inherited:
            return
        with self._lock:
            was_closed, self.closed = self.closed, True
            if self._channel is not None and not was_closed:
                self._channel.close()


@atexit.register
def _close_all() -> None:
    # gRPC's threads must be out of its C core before the interpreter stops them.
    for connection in list(_connections):
        connection.close()
    stop_embedded()


def _disown_all() -> None:
    for connection in _connections:
        connection.inherited = True
    # Never finalised, not even at exit: gRPC would cancel the parent's calls on the shared socket.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*_connections, *_calls]))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
