"""A client made from the stubs alone, as one in another language would be."""

import json
import queue

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from executor_api import status
from executor_api.v1 import namespace_pb2, service_pb2_grpc, session_pb2, step_pb2, value_pb2

PROCESS = '[profiles.process]\nbackend = "process"\n'
DEADLINE = 120


class Wire:
    def __init__(self, address, token=None, credentials=None):
        # Each gets a connection of its own, as separate programs would.
        options = [("grpc.use_local_subchannel_pool", 1)]
        if credentials is None:
            self.channel = grpc.insecure_channel(address, options)
        else:
            self.channel = grpc.secure_channel(address, credentials, options)
        self.stub = service_pb2_grpc.ExecutorServiceStub(self.channel)
        self.metadata = [("authorization", f"Bearer {token}")] if token else []

    def call(self, name, request):
        return getattr(self.stub, name)(request, metadata=self.metadata, timeout=DEADLINE)

    def health(self, service=""):
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(self.channel).Check(request, timeout=DEADLINE)
        return reply.ServingStatus.Name(reply.status)

    def create(self, **fields):
        return self.call("CreateSession", session_pb2.CreateSessionRequest(**fields)).session

    def get(self, session):
        return self.call("GetSession", session_pb2.GetSessionRequest(session_id=session.id)).session

    def delete(self, session):
        self.call("DeleteSession", session_pb2.DeleteSessionRequest(session_id=session.id))

    def ids(self):
        return [one.id for one in self.call("ListSessions", session_pb2.ListSessionsRequest()).sessions]

    def run(self, session, code, **fields):
        step = step_pb2.Step(code=code, **fields)
        return self.call("Run", step_pb2.RunRequest(session_id=session.id, step=step)).result

    def value(self, session, code):
        result = self.run(session, code)
        assert not result.HasField("error"), result.error
        return json.loads(result.value.json)

    def send_tools(self, session, *tools):
        requests = [namespace_pb2.SendToolsRequest(session_id=session.id, tool=tool) for tool in tools]
        self.call("SendTools", iter(requests))

    def attach(self, session):
        return Attached(self, session)


class Attached:
    def __init__(self, wire, session):
        self.requests = queue.SimpleQueue()
        self.events = wire.call("Attach", iter(self.requests.get, None))
        self.events.add_done_callback(lambda _: self.requests.put(None))
        self.send(session_id=session.id)

    def send(self, **fields):
        self.requests.put(step_pb2.AttachRequest(**fields))
        return self

    def step(self, code, **fields):
        return self.send(step=step_pb2.Step(code=code, **fields))

    def reply(self, call, value):
        value = value_pb2.Value(json=json.dumps(value))
        return self.send(tool_reply=step_pb2.ToolReply(step=call.step, call_id=call.call_id, value=value))

    def until(self, kind):
        for event in self.events:
            if event.HasField(kind):
                return getattr(event, kind)
            assert not event.HasField("result"), event
        raise AssertionError(f"the stream ended before a {kind}")


class refused:
    """Expects a status with this reason and the code that belongs to it, and keeps its details."""

    def __init__(self, reason, match=""):
        self.reason, self.match = status.Reason(reason), match

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if kind is None:
            pytest.fail(f"the call was not refused with {self.reason}")
        if not isinstance(error, grpc.RpcError):
            return False
        self.message, self.details = error.details(), status.from_trailers(error.trailing_metadata())
        assert self.details is not None, error
        assert (self.details.reason, error.code()) == (self.reason, self.reason.code), self.message
        assert self.match in self.message
        return True


def with_quick_pings(options):
    """The same gRPC options, with the intervals between pings 80 times shorter."""
    intervals = ("grpc.keepalive_time_ms", "grpc.http2.min_ping_interval_without_data_ms")
    return tuple((key, value // 80 if key in intervals else value) for key, value in options)
