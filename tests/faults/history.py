"""Judges a fault run from what its workers recorded."""

import re
from collections import Counter, defaultdict

# A step's timeout and the client's patience with a server that is away, with room to spare.
CALL_SECONDS = 150
# gRPC keeps a few descriptors for itself once used, and the client one thread for leases.
KEPT = {"threads": 2, "descriptors": 6}
# What the faults can explain. An exception in the code, a timeout or a server's own fault is none of it.
OUTCOMES = {
    *("ok", "interrupted", "sandbox_lost", "outcome_unknown"),
    *("SessionNotFoundError", "ServerUnavailableError", "BackendUnavailableError"),
}


def violations(events, killed):
    """`killed` names the workers whose last calls could not end."""
    by_kind = defaultdict(list)
    for event in events:
        by_kind[event["event"]].append(event)
    begun = {event["token"]: event for event in by_kind["begin"]}
    ended = {event["token"]: event for event in by_kind["end"]}
    marks = Counter(event["token"] for event in by_kind["mark"])

    yield from (f"{token} or its tool ran {count} times" for token, count in marks.items() if count > 1)
    for mark in by_kind["mark"]:
        if mark["session"] != begun[mark["token"]]["session"]:
            yield f"the tool call of {mark['token']} reached another session"
    for event in by_kind["streamed"]:
        if not _is_own(event["text"], event["token"]):
            yield f"{event['token']} was streamed {event['text']!r}"
    for token, begin in begun.items():
        if token in ended:
            yield from _call_violations(begin, ended[token], marks[token])
        elif begin["worker"] not in killed:
            yield f"{token} never ended"
    first = {}
    for now in by_kind["holdings"]:
        before = first.setdefault(now["worker"], now)
        for kind, kept in KEPT.items():
            if now[kind] > before[kind] + kept:
                yield f"{now['worker']} leaked {kind}: from {before[kind]} to {now[kind]}"


def _is_own(text, token):
    """A fault can drop a step's pieces of output, but never repeat one or bring in another step's."""
    return re.fullmatch(f"({re.escape(token)})?\n?" * 2, text) is not None


def _call_violations(begin, end, marks):
    token, outcome = begin["token"], end["outcome"]
    if end["seconds"] > CALL_SECONDS:
        yield f"{token} took {end['seconds']:.0f} s"
    if outcome not in OUTCOMES or (outcome == "interrupted" and not begin["raced"]):
        yield f"{token} ({begin['kind']}) ended with {outcome}: {end['message']}"
    if begin["kind"] != "step":
        return
    # Sandgate's own notes are in brackets.
    if not _is_own(re.sub(r"\[.*\]\n", "", end.get("logs", "")), token):
        yield f"{token} has the logs {end['logs']!r}"
    right = [token, begin["session"], token, len(token) + begin["size"], 0]
    if outcome == "ok" and (end["output"], marks) != (right, 1):
        yield f"{token} gave {end['output']} after {marks} tool calls, not {right}"
