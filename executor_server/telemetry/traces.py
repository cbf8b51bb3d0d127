"""OpenTelemetry spans, which continue the agent's trace through each step and tool call."""

from __future__ import annotations

import time

from executor_api.extras import how_to_install
from executor_api.v1.step_pb2 import Step, StepResult

from ..config.file import ConfigError
from ..observer import Observer, StepObserver, outcome_of
from ..record import SessionRecord

try:
    from opentelemetry import trace
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise ConfigError(f"telemetry.otlp_endpoint needs OpenTelemetry. {how_to_install('otel')}") from None

_W3C = TraceContextTextMapPropagator()


class _StepSpan(StepObserver):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._tools: dict[int, trace.Span] = {}

    def tool_started(self, call_id: int, name: str) -> str:
        parent = trace.set_span_in_context(self._span)
        span = self._tracer.start_span(
            "sandgate.tool", parent, trace.SpanKind.CLIENT, {"sandgate.tool": name}
        )
        self._tools[call_id] = span
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, trace.set_span_in_context(span))
        return carrier.get("traceparent", "")

    def tool_ended(self, call_id: int, *, failed: bool) -> None:
        if span := self._tools.pop(call_id, None):
            _end(span, failed=failed)

    def step_ended(self, result: StepResult) -> None:
        for call_id in list(self._tools):
            self.tool_ended(call_id, failed=True)
        self._span.set_attributes({"sandgate.step": result.step, "sandgate.outcome": outcome_of(result)})
        _end(self._span, failed=result.HasField("error"))


class Traces(Observer):
    def __init__(self, endpoint: str) -> None:
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider = TracerProvider(resource=Resource.create({"service.name": "sandgate"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=5)))
        self._tracer = self._provider.get_tracer("sandgate")

    def session_started(self, record: SessionRecord, how: str, seconds: float, traceparent: str) -> None:
        span = self._start(
            "sandgate.create_session", record, traceparent, time.time_ns() - int(seconds * 1e9)
        )
        span.set_attribute("sandgate.how", how)
        span.end()

    def step_started(self, record: SessionRecord, step: Step) -> StepObserver:
        return _StepSpan(self._tracer, self._start("sandgate.step", record, step.traceparent))

    def close(self) -> None:
        self._provider.shutdown()

    def _start(
        self, name: str, record: SessionRecord, traceparent: str, start_ns: int | None = None
    ) -> trace.Span:
        attributes = {
            "sandgate.tenant": record.tenant,
            "sandgate.session": record.session_id,
            "sandgate.profile": record.profile,
        }
        parent = _W3C.extract({"traceparent": traceparent})
        return self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes, start_time=start_ns)


def _end(span: trace.Span, *, failed: bool) -> None:
    if failed:
        span.set_status(trace.StatusCode.ERROR)
    span.end()
