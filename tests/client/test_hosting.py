"""Addresses, tokens, TLS, trace context and progress, against a recording stand-in for the server."""

import concurrent.futures
import contextlib
import contextvars
import threading
import traceback

import grpc
import pytest
import trustme

from executor_api.v1 import namespace_pb2, service_pb2_grpc, session_pb2, step_pb2, value_pb2
from sandgate import Client, SandboxExecutor, Tls, errors
from sandgate.client import progress
from sandgate.transport.endpoint import Endpoint, shared_endpoint

TOKEN = "s3cret-token"
SERVER_SPAN = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class StandIn(service_pb2_grpc.ExecutorServiceServicer):
    def __init__(self):
        self.metadata, self.steps = [], []
        self.may_create = threading.Event()
        self.may_create.set()

    def CreateSession(self, request, context):
        self.metadata.append(dict(context.invocation_metadata()))
        self.may_create.wait(60)
        return session_pb2.CreateSessionResponse(session=session_pb2.Session(id="s", generation=1))

    def WatchProgress(self, request, context):
        yield session_pb2.WatchProgressResponse(activity="Fetching\x1b[2J", fraction=0.5)
        self.may_create.wait(60)

    def ListProfiles(self, request, context):
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "no")

    def SendTools(self, requests, context):
        list(requests)
        return namespace_pb2.SendToolsResponse()

    def Attach(self, requests, context):
        self.steps.append(next(requests).step)
        arguments = value_pb2.Value(json="{}")
        call = step_pb2.ToolCall(step=1, call_id=1, name="tool", arguments=arguments, traceparent=SERVER_SPAN)
        yield step_pb2.AttachResponse(tool_call=call)
        value = next(requests).tool_reply.value
        yield step_pb2.AttachResponse(result=step_pb2.StepResult(step=1, generation=1, value=value))


@contextlib.contextmanager
def standing_in(credentials=None):
    stand_in, server = StandIn(), grpc.server(concurrent.futures.ThreadPoolExecutor(4))
    service_pb2_grpc.add_ExecutorServiceServicer_to_server(stand_in, server)
    listen = "127.0.0.1:0"
    port = server.add_secure_port(listen, credentials) if credentials else server.add_insecure_port(listen)
    stand_in.address = f"127.0.0.1:{port}"
    server.start()
    try:
        yield stand_in
    finally:
        server.stop(0).wait()


def test_the_token_comes_from_the_environment_and_shows_nowhere(monkeypatch):
    with standing_in() as server:
        monkeypatch.setenv("SANDGATE_SERVER", server.address)
        monkeypatch.setenv("SANDGATE_TOKEN", TOKEN + "\n")
        with Client() as client, SandboxExecutor(token=TOKEN) as executor:
            with pytest.raises(errors.AuthenticationError) as caught:
                client.list_profiles()
            shown = [client, client.create_session(), executor, vars(executor), vars(client.connection)]
            assert TOKEN not in repr(shown) + "".join(traceback.format_exception(caught.value))
        assert [each["authorization"] for each in server.metadata] == [f"Bearer {TOKEN}"] * 2


# These only read an address: nothing connects.
@pytest.mark.parametrize(
    "address", ["localhost:1", "127.0.0.9:1", "[::1]:1", "unix:/s", "/s", "https://a.invalid"]
)
def test_a_token_may_go_over_loopback_sockets_and_tls(address):
    assert shared_endpoint(address, TOKEN, None, None).token == TOKEN


@pytest.mark.parametrize("address", ["a.invalid:1", "http://a.invalid", "localhost.invalid:1", "192.0.2.1:1"])
def test_a_token_goes_nowhere_else_in_clear_unless_told(address, monkeypatch):
    with pytest.raises(errors.ConfigurationError, match="in clear") as caught:
        shared_endpoint(address, TOKEN, None, None)
    assert TOKEN not in str(caught.value)
    assert shared_endpoint(address, TOKEN, None, True).tls is None
    monkeypatch.setenv("SANDGATE_INSECURE", "1")
    assert shared_endpoint(address, TOKEN, None, None).tls is None


@pytest.mark.parametrize(
    "options",
    [
        {"server": f"https://user:{TOKEN}@localhost:1"},
        {"server": "localhost:1", "token": f"{TOKEN}\nx: y"},
        {"server": "https://localhost:1", "tls": False},
        {"server": "localhost:1", "tls": Tls(ca="no/such/file")},
        {"server": "localhost:1", "tls": Tls(ca=__file__ + "x", cert=__file__)},
        {"server": "localhost:1", "tls": Tls(cert="c", key=f"-----BEGIN {TOKEN}")},
        {"token": TOKEN},
    ],
)
def test_bad_settings_are_refused_without_showing_secrets(options):
    with pytest.raises(errors.ConfigurationError) as caught:
        Client(**options)
    assert TOKEN not in str(caught.value)


def test_mutual_tls_by_argument_and_by_environment(tmp_path, monkeypatch):
    authority = trustme.CA()
    own, theirs = authority.issue_cert("agent.test"), authority.issue_cert("sandgate.test")
    files = {"ca": authority.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    paths = {name: str(tmp_path / name) for name in files}
    pair = (theirs.private_key_pem.bytes(), theirs.cert_chain_pems[0].bytes())
    with standing_in(grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)) as server:
        for lacking in (None, True, Tls(paths["ca"], server_name="sandgate.test"), Tls(**paths)):
            with Client(server.address, tls=lacking) as client, pytest.raises(errors.ServerUnavailableError):
                client.create_session()
        with Client(server.address, tls=Tls(**paths, server_name="sandgate.test")) as client:
            assert client.create_session().id == "s"
        for name, value in {**paths, "server_name": "sandgate.test"}.items():
            monkeypatch.setenv(f"SANDGATE_TLS_{name.upper()}", value)
        with Client(server.address) as client:
            assert client.create_session().id == "s"


def test_trace_context_goes_out_with_calls_and_steps_and_comes_back_into_tools():
    trace = pytest.importorskip("opentelemetry.trace")
    span = trace.NonRecordingSpan(trace.SpanContext(1, 2, False, trace.TraceFlags(1)))
    with standing_in() as server, Client(server.address) as client, trace.use_span(span):
        session = client.create_session()
        session.send_tools({"tool": lambda: f"{trace.get_current_span().get_span_context().span_id:x}"})
        assert session.run("").value == SERVER_SPAN.split("-")[2]
        assert trace.get_current_span() is span
    assert server.metadata[0]["traceparent"] == server.steps[0].traceparent == f"00-{1:032}-{2:016}-01"


def test_a_grpc_interceptor_sees_the_callers_span_and_no_other_context(monkeypatch):
    trace = pytest.importorskip("opentelemetry.trace")
    span = trace.NonRecordingSpan(trace.SpanContext(1, 2, False))
    other, seen, channel = contextvars.ContextVar("other", default=None), [], Endpoint.channel

    class Interceptor(grpc.UnaryUnaryClientInterceptor):
        def intercept_unary_unary(self, continuation, details, request):
            seen.append((trace.get_current_span(), other.get()))
            return continuation(details, request)

    def create():
        other.set("held")
        with trace.use_span(span):
            return client.create_session(progress=False)

    monkeypatch.setattr(
        Endpoint, "channel", lambda self: grpc.intercept_channel(channel(self), Interceptor())
    )
    with standing_in() as server, Client(server.address) as client:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            sessions = [create(), pool.submit(create).result()]
        assert seen == [(span, None)] * len(sessions)


def test_progress_shows_only_when_creation_is_slow(capsys, monkeypatch):
    seen, show = [], progress._Line.show

    def listen(*update):
        seen.append(update)
        server.may_create.set()

    with standing_in() as server, Client(server.address) as client:
        monkeypatch.setattr(progress, "_SLOW_SECONDS", 600)
        client.create_session()
        assert capsys.readouterr().err == ""
        server.may_create.clear()
        client.create_session(progress=listen)
        assert (seen, capsys.readouterr().err) == ([("Fetching[2J", 0.5)], "")
        monkeypatch.setattr(progress, "_SLOW_SECONDS", 0.01)
        monkeypatch.setattr(progress._Line, "show", lambda *given: show(*given) or server.may_create.set())
        server.may_create.clear()
        client.create_session()
        assert capsys.readouterr() == ("", "sandgate: Fetching[2J\n")
