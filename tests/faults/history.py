"""Judges a fault run from what its workers and its faults recorded."""

import json
import os
import re
from collections import Counter, defaultdict

from tests.faults.losses import Losses
from tests.faults.project_history import Projects

# A step's timeout and the client's patience with a server that is away, with room to spare.
CALL_SECONDS = 150
# gRPC keeps a few descriptors for itself once used, and the client one thread for leases.
# The client also pools an event loop for each thread whose tools run at once. A worker has three threads.
KEPT = {"threads": 2, "descriptors": 6, "loops": 3}
# The server's pools, which grow with load up to these sizes. Of all else it may keep nothing.
POOLS = {
    "thread docker": 24,
    "thread docker-ping": 1,
    "thread asyncio": min(32, os.cpu_count() + 4),
    "thread event_engine": 32,
}


def read_events(text):
    """A kill can cut a worker's write short, and the next record then follows on the same line."""
    return [json.loads(line[line.rindex('{"event": ') :]) for line in text.splitlines()]


def violations(events):
    by_kind = defaultdict(list)
    for event in events:
        by_kind[event["event"]].append(event)
    begun = {event["token"]: event for event in by_kind["begin"]}
    ended = {event["token"]: event for event in by_kind["end"]}
    marks = Counter(event["token"] for event in by_kind["mark"])
    killed = {fault["victim"] for fault in by_kind["fault"] if fault["kind"] == "kill_client"}
    on_docker = (ended.get(token) for token, begin in begun.items() if begin.get("profile") == "docker")
    losses = Losses(by_kind["fault"], [end["time"] for end in on_docker if end and end["outcome"] == "ok"])
    projects = Projects(losses, by_kind)

    yield from (f"{token} or its tool ran {count} times" for token, count in marks.items() if count > 1)
    for mark in by_kind["mark"]:
        if mark["session"] != begun[mark["token"]]["session"]:
            yield f"the tool call of {mark['token']} reached another session"
    for event in by_kind["streamed"]:
        if not _is_own(event["text"], event["token"]):
            yield f"{event['token']} was streamed {event['text']!r}"
    yield from projects.event_violations()
    for token, end in ended.items():
        if begin := begun.get(token):
            yield from _call_violations(begin, end, marks[token])
            # Only a project's calls say whether their sandbox recovers.
            yield from (projects if "recover" in begin else losses).violations(begin, end)
    for token, begin in begun.items():
        if token not in ended and begin["worker"] not in killed:
            yield f"{token} never ended"
    first = {}
    for now in by_kind["holdings"]:
        before = first.setdefault(now["worker"], now)
        for kind, kept in KEPT.items():
            if now[kind] > before[kind] + kept:
                yield f"{now['worker']} leaked {kind}: from {before[kind]} to {now[kind]}"


def server_leaks(before, after):
    """Compare two censuses of an idle server, and return the excess of each kind."""
    # Only a thread that calls the engine opens a connection, and only when none is idle.
    callers = after.get("thread docker", 0) + after.get("thread docker-ping", 0)
    pools = POOLS | {"descriptor idle connection": callers}
    return dict(Counter(after) - Counter(before | pools))


def is_alarm(line):
    """Whether a line of the server's log is an error, or text that got past its logger."""
    return not line.startswith("{") or '"level": "error"' in line


def successes(events):
    """By profile, how many calls of each kind succeeded."""
    succeeded = {event["token"] for event in events if event.get("outcome") == "ok"}
    counts = defaultdict(Counter)
    for event in events:
        if event["event"] == "begin" and "profile" in event and event["token"] in succeeded:
            counts[event["profile"]][event["kind"]] += 1
    return dict(counts)


def untried(events, calls):
    """Name what a run never put to the test. `calls` has the kinds of call that are due on each profile."""
    done = successes(events)
    killed = {event["profile"] for event in events if event.get("kind") == "kill_sandbox"}
    for profile, kinds in calls.items():
        yield from (
            f"no {kind} succeeded on {profile}" for kind in sorted(kinds - set(done.get(profile, ())))
        )
        if profile not in killed:
            yield f"no {profile} sandbox was killed"


def _is_own(text, token):
    """A fault can drop a step's pieces of output, but never repeat one or bring in another step's."""
    return re.fullmatch(f"({re.escape(token)})?\n?" * 2, text) is not None


def _call_violations(begin, end, marks):
    token, ok = begin["token"], end["outcome"] == "ok"
    if (seconds := end["time"] - begin["time"]) > CALL_SECONDS:
        yield f"{token} took {seconds:.0f} s"
    if begin["kind"] != "step":
        return
    # Sandgate's own notes are in brackets.
    logs = re.sub(r"\[.*\]\n", "", end.get("logs", ""))
    if not (logs == f"{token}\n" * 2 if ok else _is_own(logs, token)):
        yield f"{token} has the logs {end['logs']!r}"
    right = [token, begin["session"], token, len(token) + begin["size"], 0]
    if ok and (end["output"][:-1], marks) != (right, 1):
        yield f"{token} gave {end['output']} after {marks} tool calls, not {right}"
