"""Logs, metrics and traces. None of them holds code, values or tokens, unless `log_code` is set."""

from __future__ import annotations

from collections.abc import Sequence

from executor_api.v1.step_pb2 import Step, StepResult

from ..config import Telemetry
from ..observer import Observer, StepObserver
from ..record import SessionRecord
from .audit import AuditLog


def start_telemetry(settings: Telemetry) -> Observer:
    observers: list[Observer] = [AuditLog(log_code=settings.log_code)]
    if settings.metrics_address:
        from .metrics import Metrics

        observers.append(Metrics(settings.metrics_address))
    if settings.otlp_endpoint:
        from .traces import Traces

        observers.append(Traces(settings.otlp_endpoint))
    return _All(observers)


class _AllSteps(StepObserver):
    def __init__(self, observers: Sequence[StepObserver]) -> None:
        self._observers = observers

    def tool_started(self, call_id: int, name: str) -> str:
        # Only the tracer, which comes last, changes the context.
        return [observer.tool_started(call_id, name) for observer in self._observers][-1]

    def tool_ended(self, call_id: int, *, failed: bool) -> None:
        for observer in self._observers:
            observer.tool_ended(call_id, failed=failed)

    def step_ended(self, result: StepResult) -> None:
        for observer in self._observers:
            observer.step_ended(result)


class _All(Observer):
    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers = observers

    def session_started(self, record: SessionRecord, how: str, seconds: float, traceparent: str) -> None:
        for observer in self._observers:
            observer.session_started(record, how, seconds, traceparent)

    def session_refused(self, tenant: str, reason: str) -> None:
        for observer in self._observers:
            observer.session_refused(tenant, reason)

    def session_ended(self, record: SessionRecord, why: str) -> None:
        for observer in self._observers:
            observer.session_ended(record, why)

    def sandbox_lost(self, record: SessionRecord, cause: str) -> None:
        for observer in self._observers:
            observer.sandbox_lost(record, cause)

    def pool_changed(self, profile: str, ready: int) -> None:
        for observer in self._observers:
            observer.pool_changed(profile, ready)

    def step_started(self, record: SessionRecord, step: Step) -> StepObserver:
        return _AllSteps([observer.step_started(record, step) for observer in self._observers])

    def step_resumed(self, record: SessionRecord, step: Step) -> StepObserver:
        return _AllSteps([observer.step_resumed(record, step) for observer in self._observers])

    def close(self) -> None:
        for observer in self._observers:
            observer.close()
