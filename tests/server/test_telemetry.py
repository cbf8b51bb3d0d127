"""Logs, metrics and traces, read as their collectors would read them."""

import http.server
import json
import threading

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client.parser import text_string_to_metric_families

from executor_api.v1.namespace_pb2 import Tool
from executor_server.auth.tokens import TokenFile
from sandgate import SandboxExecutor
from tests.server.wire import PROCESS, Wire, refused
from tests.services import free_port, scrape

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
FORGERY = '"}\n{"event": "forged"}\x1b[2J\u2028'


@pytest.fixture
def collector():
    bodies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def spans_in(bodies, trace_id):
    return [
        span
        for body in bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for span in resource.scope_spans[0].spans
        if span.trace_id.hex() == trace_id
    ]


def test_all_three_tell_what_happened_and_hold_no_secret(serve, collector):
    (endpoint, bodies), metrics = collector, f"127.0.0.1:{free_port()}"
    telemetry = f'[telemetry]\nmetrics_address = "{metrics}"\notlp_endpoint = "{endpoint}"'
    server = serve(f'tokens_file = "t"\n{telemetry}\n{PROCESS}')
    token = TokenFile(server.folder / "t").add("red", admin=False, note="")[1]
    wire = Wire(server.address, token)
    session = wire.create(labels={"note": FORGERY})
    wire.send_tools(session, Tool(name="look_up"))
    stream = wire.attach(session).step("print(look_up('SECRET'))", traceparent=f"00-{TRACE}-{PARENT}-01")
    call = stream.until("tool_call")
    assert stream.reply(call, "SECRET").until("result").logs == "SECRET\n"
    wire.run(session, "class SECRET(Exception): pass\nraise SECRET('SECRET')")
    wire.run(session, "import os\nos._exit(1)")
    with refused("PROFILE_NOT_FOUND"):
        wire.create(profile="SECRET")
    scraped = scrape(metrics)
    wire.delete(session)
    server.stop()

    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(scraped)
        for sample in family.samples
    }
    assert samples["sandgate_sessions", "process", "red"] == 1
    assert samples["sandgate_session_start_seconds_count", "cold", "process"] == 1
    for outcome in ("ok", "exception"):
        assert samples["sandgate_step_seconds_count", outcome, "process"] == 1
    assert samples["sandgate_sandboxes_lost_total", "crashed", "process"] == 1
    assert samples["sandgate_sessions_refused_total", "profile_not_found", "red"] == 1
    assert samples["sandgate_tool_calls_total", "red"] == 1
    assert samples["sandgate_sandbox_seconds_total", "process", "red"] > 0

    tool, step = spans_in(bodies, TRACE)
    assert (step.name, step.parent_span_id.hex()) == ("sandgate.step", PARENT)
    assert (tool.name, tool.parent_span_id) == ("sandgate.tool", step.span_id)
    assert call.traceparent.startswith(f"00-{TRACE}-{tool.span_id.hex()}")

    audit = [line for line in map(json.loads, server.log.splitlines()) if "event" in line]
    assert [line["outcome"] if line["event"] == "step" else line["event"] for line in audit] == [
        *("session_started", "tools_sent", "step_started", "ok", "step_started", "exception"),
        *("step_started", "sandbox_lost", "sandbox_lost", "session_refused", "session_ended"),
    ]
    assert {line["tenant"] for line in audit} == {"red"}
    assert audit[0]["labels"] == {"note": FORGERY} and "\x1b" not in server.log

    for record in (scraped.encode(), b"".join(bodies), server.log.encode()):
        assert b"secret" not in record.lower() and token.encode() not in record


def test_code_is_logged_on_request(serve):
    server = serve(f"telemetry.log_code = true\n{PROCESS}")
    wire = Wire(server.address)
    wire.run(wire.create(), "x = 'a'\ny = 2")
    assert json.loads(server.log.splitlines()[-1])["code"] == "x = 'a'\ny = 2"


def test_the_tools_span_descends_from_the_agents(serve, collector):
    endpoint, bodies = collector
    server = serve(f'telemetry.otlp_endpoint = "{endpoint}"\n{PROCESS}')
    with (
        TracerProvider().get_tracer("agent").start_as_current_span("run") as run,
        SandboxExecutor("process", server=server.address) as executor,
    ):
        executor.send_tools({"parent": lambda: trace.get_current_span().get_span_context().span_id})
        seen_by_tool = executor("parent()").output
    server.stop()
    agent = run.get_span_context()
    spans = {span.name: span for span in spans_in(bodies, f"{agent.trace_id:032x}")}
    for name in ("sandgate.create_session", "sandgate.step"):
        assert int.from_bytes(spans[name].parent_span_id) == agent.span_id
    assert spans["sandgate.tool"].parent_span_id == spans["sandgate.step"].span_id
    assert int.from_bytes(spans["sandgate.tool"].span_id) == seen_by_tool
