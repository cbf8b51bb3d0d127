"""Every call comes in here. It is identified and counted before its body is read.

gRPC reads a unary call's whole message before it runs the handler. So each method is served as if its
requests were a stream, which looks the same on the wire, and the door reads the message itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeAlias, cast

import grpc
from google.protobuf.message import DecodeError

from executor_api import status
from executor_api.v1 import service_pb2

from ..auth.caller import Caller, Gate, Refusal, RpcContext
from ..errors import Reason, ServiceError
from ..observer import Actor, Observer, actor
from .sending import SendingCall
from .tickets import RETRY_SECONDS, Ticket, Tickets, ticket

SERVICE_NAME = service_pb2.DESCRIPTOR.services_by_name["ExecutorService"].full_name

_UNCOUNTED = {
    # A tenant at its cap needs these to get below it, and to keep its sessions meanwhile.
    *("Interrupt", "KillCommand", "RenewSession", "GetSession", "ListSessions", "DeleteSession", "GetStatus"),
    # Nor may a full server turn its operator away.
    "Drain",
    # These stay open while nothing happens. A step or a command on one takes a place for itself.
    *("Attach", "RunCommand", "ForwardPort", "WatchProgress", "WatchEvents"),
    # Health and reflection.
    "",
}
# The calls that no cap counts are bounded for each tenant and host, so that no flood shuts others out.
_OPEN_CALLS = 10_000
_OPEN_CALLS_OF_STRANGERS = 512
# A stranger's message can be 4 MiB, and its size is unknown until it is read.
_READS_AT_ONCE = 2
_READ_SECONDS = 10
# Requests for health and reflection hold only a name, which the server keeps or sends back.
_STRANGERS_MESSAGE_BYTES = 4096

# gRPC's RpcMethodHandler, whose four behaviours have four different types.
Handler: TypeAlias = Any


class _Lane:
    """The uncounted calls that one host has open, for one tenant or as a stranger."""

    def __init__(self) -> None:
        self.calls = 0
        self._turns = asyncio.Semaphore(_READS_AT_ONCE)

    async def small_requests(self, call: RpcContext) -> AsyncIterator[Any]:
        while (request := await self._read_small(call)) is not grpc.aio.EOF:
            yield request

    async def _read_small(self, call: RpcContext) -> Any:
        try:
            async with self._turns, asyncio.timeout(_READ_SECONDS):
                request = await call.read()
        except TimeoutError:
            message = f"Without a token, a request must come within {_READ_SECONDS} s. Call again."
            raise Refusal(Reason.LIMIT_EXCEEDED, message) from None
        if request is not grpc.aio.EOF and request.ByteSize() > _STRANGERS_MESSAGE_BYTES:
            message = f"Without a token, a request has a limit of {_STRANGERS_MESSAGE_BYTES} bytes."
            raise Refusal(Reason.LIMIT_EXCEEDED, message)
        return request


class Door(grpc.aio.ServerInterceptor):
    def __init__(self, gate: Gate, tickets: Tickets, observer: Observer) -> None:
        self._gate = gate
        self._tickets = tickets
        self._observer = observer
        self._handlers: dict[str, Handler] = {}
        self._lanes: dict[tuple[object, str], _Lane] = {}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Handler]], handler_call_details: Any
    ) -> Handler:
        path = handler_call_details.method
        if path not in self._handlers and (inner := await continuation(handler_call_details)):
            service, _, name = path.lstrip("/").partition("/")
            self._handlers[path] = self._guard(name if service == SERVICE_NAME else "", inner)
        return self._handlers.get(path)

    def _guard(self, method: str, inner: Handler) -> Handler:
        """`method` is empty for health and reflection, which are open to strangers."""

        async def handle(requests: AsyncIterator[Any], call: RpcContext) -> Any:
            actor.set(Actor(peer=call.peer()))
            sending = SendingCall(call)
            try:
                return await self._admit(method, inner, requests, cast(RpcContext, sending))
            except ServiceError as error:
                self._report(method, error)
                code, message = error.reason.code, status.fit_message(error.message)
                trailers = status.to_trailers(code, message, error.details)
                # A traceback holds the request, and may be in a cycle that only a collection frees.
                error.__traceback__ = error.__context__ = None
            await sending.ready_for_status()
            # gRPC keeps the exception of an abort in such a cycle, so this frame holds no request.
            return await call.abort(code, message, trailers)

        make: Any = grpc.stream_unary_rpc_method_handler
        if inner.response_streaming:
            make = grpc.stream_stream_rpc_method_handler
        return make(handle, inner.request_deserializer, inner.response_serializer)

    def _report(self, method: str, error: ServiceError) -> None:
        if isinstance(error, Refusal):
            who = actor.get()
            if error.tenant:
                who = who._replace(tenant=error.tenant, token_id=error.token_id)
            self._observer.call_refused(method, error.reason, who)
        else:
            self._observer.call_failed(method, error.reason)

    async def _admit(
        self, method: str, inner: Handler, requests: AsyncIterator[Any], call: RpcContext
    ) -> Any:
        try:
            caller = self._gate(call)
        except Refusal:
            if method:
                raise
            # Each method has its own lane, so that idle streams of reflection cannot hold health up.
            with self._lane(inner, _OPEN_CALLS_OF_STRANGERS) as lane:
                return await _serve(inner, lane.small_requests(call), call)
        actor.set(actor.get()._replace(tenant=caller.tenant, token_id=caller.token_id))
        ticket.set(admitted := Ticket(self._tickets, caller))
        with self._while_allowed(caller), contextlib.ExitStack() as held:
            if method in _UNCOUNTED:
                held.enter_context(self._lane(caller.tenant, _OPEN_CALLS))
            else:
                held.callback(admitted.take_place())
            return await _serve(inner, requests, call)

    @contextlib.contextmanager
    def _while_allowed(self, caller: Caller) -> Iterator[None]:
        """Cancel the call's work if its caller loses access, and raise the reason."""
        task, refusals = asyncio.current_task(), []
        assert task is not None

        def stop(refusal: Refusal) -> None:
            refusals.append(refusal)
            task.cancel()

        self._tickets.own(caller, task, stop)
        try:
            yield
        except asyncio.CancelledError:
            if not refusals or task.uncancel():
                raise
            raise refusals[0] from None
        finally:
            self._tickets.disown(task)

    @contextlib.contextmanager
    def _lane(self, whose: object, limit: int) -> Iterator[_Lane]:
        key = (whose, actor.get().peer.rpartition(":")[0])
        lane = self._lanes.get(key) or self._lanes.setdefault(key, _Lane())
        if lane.calls >= limit:
            message = f"This host has {limit} calls open, which is the limit. Close some."
            raise Refusal(Reason.QUOTA_EXCEEDED, message, retry_after=RETRY_SECONDS)
        lane.calls += 1
        try:
            yield lane
        finally:
            lane.calls -= 1
            if not lane.calls:
                del self._lanes[key]


async def _serve(inner: Handler, requests: AsyncIterator[Any], call: RpcContext) -> Any:
    """Run the handler that the method was registered with, whichever of the four kinds it is."""
    behaviour = inner.unary_unary or inner.unary_stream or inner.stream_unary or inner.stream_stream
    try:
        asked = requests if inner.request_streaming else await anext(requests, None)
        if asked is None:
            raise ServiceError(Reason.INVALID_ARGUMENT, "The call has no request.")
        answer = behaviour(asked, call)
        if not inspect.isasyncgen(answer):
            return await answer
        async for response in answer:
            await call.write(response)
    except DecodeError:
        message = "The request is not this method's message. Check the client's .proto files."
        raise ServiceError(Reason.INVALID_ARGUMENT, message) from None
