"""The errors of failed steps, written for a model that must decide what to do next."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from executor_api.notices import GONE, KEPT
from executor_api.v1 import step_pb2 as pb

from ..backends.base import Cause, Ending
from ..guest.fields import GuestFault, Message

_MAX_TOOLS_LISTED = 20


@dataclass(frozen=True)
class StopReason:
    """Why the server stops a step."""

    kind: pb.StepErrorKind.ValueType
    type: str
    what: str
    advice: str = ""


INTERRUPTED = StopReason(pb.STEP_ERROR_KIND_INTERRUPTED, "KeyboardInterrupt", "The step was interrupted")
ACCESS_ENDED = StopReason(
    pb.STEP_ERROR_KIND_INTERRUPTED, "KeyboardInterrupt", "The step was stopped, since its caller lost access"
)
# An earlier server stopped the step, and this one cannot know why.
_STOPPED_EARLIER = StopReason(
    pb.STEP_ERROR_KIND_INTERRUPTED, "KeyboardInterrupt", "The step was interrupted, or it timed out"
)


def timed_out(seconds: float) -> StopReason:
    what = f"The step timed out: it ran past its time limit of {seconds:g} s"
    return StopReason(
        pb.STEP_ERROR_KIND_TIMEOUT, "TimeoutError", what, "Do less in one step, or do it faster."
    )


def ran_too_long(seconds: float) -> StopReason:
    what = f"The step timed out: with its tool calls, it ran past the time limit of {seconds:g} s"
    return StopReason(
        pb.STEP_ERROR_KIND_TIMEOUT, "TimeoutError", what, "A tool that was running may yet finish."
    )


def too_many(what: str, limit: int) -> StopReason:
    return StopReason(
        pb.STEP_ERROR_KIND_LIMIT,
        "",
        f"The step passed its limit of {limit:,} {what}",
        "Use fewer in one step.",
    )


def failed(failure: Message, stop: StopReason | None, memory_mb: int, *, resumed: bool) -> pb.StepError:
    """The guest reported a failure, and lives on."""
    kind, type_name, account = failure.text("kind", 20), failure.text("type", 200), failure.text("message")
    if stop is None and kind == "interrupted" and resumed:
        stop = _STOPPED_EARLIER
    if stop is not None:
        message = _sentences(f"{stop.what}.", KEPT, stop.advice) + (f"\n{account}" if account else "")
        return pb.StepError(kind=stop.kind, type=stop.type, message=message)
    if kind == "memory":
        message = f"{account}\nThe sandbox ran out of memory. {_memory_advice(memory_mb)} {KEPT}"
        return pb.StepError(kind=pb.STEP_ERROR_KIND_OUT_OF_MEMORY, type=type_name, message=message)
    if kind not in ("exception", "interrupted"):
        raise GuestFault("an unknown kind of failure")
    # Without a stop, a KeyboardInterrupt is the code's own doing.
    hint = failure.text("hint", 2000)
    return pb.StepError(kind=pb.STEP_ERROR_KIND_EXCEPTION, type=type_name, message=account, summary=hint)


def effects(ending: Ending, calls: Mapping[str, int] | None, *, networked: bool) -> str:
    """What a lost step had done outside its sandbox. `calls` is None if an earlier server began it."""
    if calls is None:
        return "The step may have called tools already, and what they did stands."
    if calls:
        listed = [name if count == 1 else f"{name} ({count} times)" for name, count in calls.items()]
        more = " and others" if len(listed) > _MAX_TOOLS_LISTED else ""
        return (
            f"The step had already called {', '.join(listed[:_MAX_TOOLS_LISTED])}{more}. "
            "What those calls did stands, and running the step again would repeat them."
        )
    if networked:
        return "The step had called no tools, but what it did over the network stands."
    return "The step had called no tools, so it can be run again." if ending.cause is Cause.VANISHED else ""


def lost(ending: Ending, stop: StopReason | None, memory_mb: int, done: str) -> pb.StepError:
    """The sandbox ended while the step ran. `done` is the step's `effects`."""
    if ending.cause is Cause.OUT_OF_MEMORY:
        kind, type_name = pb.STEP_ERROR_KIND_OUT_OF_MEMORY, "MemoryError"
        message = _sentences(with_advice(ending, memory_mb), done, GONE)
    elif stop is not None and ending.cause is not Cause.UNREACHABLE:
        kind, type_name = stop.kind, stop.type
        message = _sentences(f"{stop.what}, and its code would not stop.", done, GONE, stop.advice)
    else:
        kind, type_name = pb.STEP_ERROR_KIND_SANDBOX_LOST, ""
        message = _sentences(ending.message, done, GONE)
    return pb.StepError(
        kind=kind, type=type_name, message=message, summary=ending.message, sandbox_replaced=True
    )


def with_advice(ending: Ending, memory_mb: int) -> str:
    """Why a sandbox ended, and how to avoid that. A backend says only what happened."""
    is_memory = ending.cause is Cause.OUT_OF_MEMORY
    return _sentences(ending.message, _memory_advice(memory_mb) if is_memory else "")


def unknown(*, replaced: bool) -> pb.StepError:
    message = _sentences(
        "The connection to the sandbox broke, and the outcome of this step is unknown.",
        "It was not run again: check what it did before you repeat it.",
        GONE if replaced else KEPT,
    )
    return pb.StepError(kind=pb.STEP_ERROR_KIND_OUTCOME_UNKNOWN, message=message, sandbox_replaced=replaced)


def _memory_advice(memory_mb: int) -> str:
    return f"Its memory limit, `memory_mb`, is {memory_mb} MB: keep less data, or work on smaller pieces."


def _sentences(*parts: str) -> str:
    return " ".join(part for part in parts if part)
