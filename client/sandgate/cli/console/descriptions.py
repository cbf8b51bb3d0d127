"""The server's messages as JSON for the page, under the protocol's own names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from executor_api.v1 import session_pb2, watch_pb2

from ...protocol.usage import state_of, usage_fields
from ...results import Display
from .content import form_of
from .highlighting import highlight


def describe(message: Message) -> dict[str, Any]:
    """As protobuf's JSON has it: a 64-bit number is a string, and a time is RFC 3339."""
    return MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)


def describe_row(session: session_pb2.Session) -> dict[str, Any]:
    """Only what the table shows. `describe` takes ten times as long, which tells with 1,000 sessions."""
    usage, ended = usage_fields(session.usage), session.HasField("end_time")
    return {
        "id": session.id,
        "tenant": session.tenant,
        "profile": session.profile,
        "labels": sorted(session.labels.items()),
        "state": state_of(session),
        "end_reason": session.end_reason,
        "created": session.create_time.ToMilliseconds(),
        "ended": session.end_time.ToMilliseconds() if ended else None,
        "steps": session.steps,
        "failed_steps": session.failed_steps,
        "memory_mb": session.limits.memory_mb,
        "memory_bytes": None if ended else usage["memory_bytes"],
        "cpu_cores": None if ended else usage["cpu_cores"],
    }


def describe_event(event: watch_pb2.Event, address_of: Callable[[watch_pb2.Event], str]) -> dict[str, Any]:
    kind = event.WhichOneof("kind")
    facts = describe(getattr(event, kind)) if kind else {}
    if kind == "step_started":
        facts["code"] = highlight(event.step_started.code)
    elif kind == "step_display" and facts.pop("data"):
        shown = Display(event.step_display.mime_type, event.step_display.data)
        facts |= {"form": form_of(shown), "address": address_of(event), "rows": shown.data.count(b"<tr")}
    return {"kind": kind, "time": event.time.ToMilliseconds(), "generation": event.generation, **facts}
