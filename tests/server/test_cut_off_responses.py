"""A call that the server ends in the midst of its first response still gets its status."""

import grpc
import pytest

from executor_api.v1 import checkpoint_pb2, files_pb2, namespace_pb2, service_pb2_grpc
from tests.server.wire import DEADLINE, refused

# The client takes in no more than this until it reads, so a larger first message stays half sent.
SMALL_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]


@pytest.mark.parametrize(
    ("method", "asked"),
    [
        ("ReadFile", files_pb2.ReadFileRequest(path="big")),
        ("GetVariable", namespace_pb2.GetVariableRequest(name="big")),
        ("SaveState", checkpoint_pb2.SaveStateRequest()),
    ],
)
def test_a_session_that_is_deleted_meanwhile_is_named(server, wire, method, asked):
    session = wire.create()
    wire.value(session, "import os\nbig = os.urandom(300_000).hex()\nopen('big', 'w').write(big)")
    asked.session_id = session.id
    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        responses = getattr(service_pb2_grpc.ExecutorServiceStub(channel), method)(asked, timeout=DEADLINE)
        responses.initial_metadata()
        wire.delete(session)
        with refused("SESSION_NOT_FOUND"):
            list(responses)
