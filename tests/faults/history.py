"""Judges a fault run from what its workers and its faults recorded."""

import math
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

# A step's timeout and the client's patience with a server that is away, with room to spare.
CALL_SECONDS = 150
# How long a warm container may go without its session's name, if the engine is stalled or cut off.
CLAIM_SECONDS = 4
# A lost sandbox's replacement begins this much ahead of the step that waits for it, at most.
REPLACE_SECONDS = 1
# The server destroys a sandbox that has not obeyed an interrupt by then.
STOP_SECONDS = 3
# gRPC keeps a few descriptors for itself once used, and the client one thread for leases.
KEPT = {"threads": 2, "descriptors": 6}
# The server's pools, which grow with load up to these sizes. Of all else it may keep nothing.
POOLS = {"thread docker": 24, "thread asyncio": min(32, os.cpu_count() + 4), "thread event_engine": 32}
RESTARTS = ("kill_server", "stop_server")


def violations(events):
    by_kind = defaultdict(list)
    for event in events:
        by_kind[event["event"]].append(event)
    begun = {event["token"]: event for event in by_kind["begin"]}
    ended = {event["token"]: event for event in by_kind["end"]}
    marks = Counter(event["token"] for event in by_kind["mark"])
    killed = {fault["victim"] for fault in by_kind["fault"] if fault["kind"] == "kill_client"}
    losses = Losses(by_kind["fault"])

    yield from (f"{token} or its tool ran {count} times" for token, count in marks.items() if count > 1)
    for mark in by_kind["mark"]:
        if mark["session"] != begun[mark["token"]]["session"]:
            yield f"the tool call of {mark['token']} reached another session"
    for event in by_kind["streamed"]:
        if not _is_own(event["text"], event["token"]):
            yield f"{event['token']} was streamed {event['text']!r}"
    for token, end in ended.items():
        if token in begun:
            yield from _call_violations(begun[token], end, marks[token])
            yield from losses.violations(begun[token], end)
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
    # Only a thread of the engine's pool opens a connection, and only when none is idle.
    pools = POOLS | {"descriptor idle connection": after.get("thread docker", 0)}
    return dict(Counter(after) - Counter(before | pools))


@dataclass
class Life:
    """What is known of a session's present sandbox."""

    # When it was last seen to work. No fault before then explains its loss.
    seen: float
    # When its first step ended, and how many steps it has run.
    settled: float = math.inf
    steps: int = 0


class Losses:
    """Allows a failed call only where a fault explains it. It takes calls in the order of their ends."""

    def __init__(self, faults):
        self.faults = faults
        self.lives = {}
        # A Wasm process or a warm container bears no session's name, so it counts for the first that asks.
        self.owners = {}

    def violations(self, begin, end):
        token, outcome = begin["token"], end["outcome"]
        session = begin.get("session") or end.get("session") or token
        life = self.lives.setdefault(session, Life(begin["time"]))
        if outcome != "ok" and not self.explained(begin, end, session, life):
            yield f"{token} ({begin['kind']}) ended with {outcome}, which no fault explains: {end['message']}"
        if end.get("replaced"):
            life.settled, life.steps = math.inf, 0
        elif outcome == "ok" and begin["kind"] == "step":
            steps = end["output"][-1]
            if steps <= life.steps and not (
                "was replaced" in end["logs"] and self.killed(begin, end, session, life)
            ):
                yield f"{token} found the variables of earlier steps gone"
            settled = min(life.settled, end["time"]) if steps > life.steps else end["time"]
            self.lives[session] = Life(begin["time"], settled, steps)

    def between(self, since, until, *kinds):
        return [f for f in self.faults if f["kind"] in kinds and f["time"] <= until and f["until"] >= since]

    def explained(self, begin, end, session, life):
        def during(*kinds):
            return self.between(begin["time"], end["time"], *kinds)

        outcome, docker = end["outcome"], begin.get("profile") == "docker"
        if begin["kind"] not in ("start", "step"):
            return False
        if outcome == "interrupted" and begin.get("raced"):
            unheard = docker and during("stall_engine") and end["time"] - begin["time"] > STOP_SECONDS
            return not end["replaced"] or unheard or self.killed(begin, end, session, life)
        if outcome in ("sandbox_lost", "outcome_unknown"):
            return self.killed(begin, end, session, life)
        if outcome == "SessionNotFoundError":
            restarts = self.between(life.seen, end["time"], *RESTARTS)
            return any(not docker or self.unrecorded(fault, session, life) for fault in restarts) or (
                # Its container was the only record of it.
                any(session not in fault["spared"] for fault in restarts)
                and self.killed(begin, end, session, life)
            )
        if outcome == "ServerUnavailableError":
            # A client waits for a server that it has reached before.
            return begin["kind"] == "start" and during("cut", *RESTARTS)
        if outcome == "BackendUnavailableError":
            # Only the making of a sandbox may fail so. A start that fails never learns its session's id.
            if begin["kind"] == "start":
                kills = [fault for fault in during("kill_sandbox") if fault["profile"] == begin["profile"]]
                return kills or (docker and during("cut_engine"))
            cuts = self.between(begin["time"] - REPLACE_SECONDS, end["time"], "cut_engine")
            broken = during("kill_sandbox") or (docker and cuts)
            return broken and self.killed(begin, end, session, life)
        return False

    def killed(self, begin, end, session, life):
        kills = self.between(life.seen, end["time"], "kill_sandbox")
        kills = [fault for fault in kills if fault["profile"] == begin["profile"]]
        if any((fault["victim"] or self.owners.get(fault["time"])) == session for fault in kills):
            return True
        return any(
            self.owners.setdefault(fault["time"], session) == session
            for fault in kills
            if fault["victim"] is None and self.may_be_nameless(begin["profile"], fault, life)
        )

    @staticmethod
    def may_be_nameless(profile, fault, life):
        return profile == "wasm" or fault["time"] < life.settled + CLAIM_SECONDS

    @staticmethod
    def unrecorded(restart, session, life):
        """Whether its container was still being made or claimed. A server that is stopped ends its claims."""
        grace = CLAIM_SECONDS if restart["kind"] == "kill_server" else 0
        return session not in restart["spared"] and restart["time"] < life.settled + grace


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
