"""Decides which recorded fault, if any, explains a failed call."""

import math
from dataclasses import dataclass

from sandgate.sandbox.attempts import ATTEMPTS

# How long a warm container may go without its session's name, if the engine is stalled or cut off.
CLAIM_SECONDS = 4
# A lost sandbox's replacement begins this much ahead of the step that waits for it, at most.
REPLACE_SECONDS = 1
# The server destroys a sandbox that has not obeyed an interrupt by then.
STOP_SECONDS = 3
RESTARTS = ("kill_server", "stop_server")
LOST = ("sandbox_lost", "outcome_unknown")


def unexplained(begin, end):
    what = f"{begin['token']} ({begin['kind']}) ended with {end['outcome']}"
    return f"{what}, which no fault explains: {end.get('message')}"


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

    def __init__(self, faults, docker_successes):
        self.faults = faults
        # When calls on Docker succeeded.
        self.docker_successes = docker_successes
        self.lives = {}
        # A process or a warm container bears no session's name, so it counts for the first that asks.
        self.owners = {}

    def violations(self, begin, end):
        token, outcome = begin["token"], end["outcome"]
        session = begin.get("session") or end.get("session") or token
        life = self.lives.setdefault(session, Life(begin["time"]))
        if outcome != "ok" and not self.explained(begin, end, session, life):
            yield unexplained(begin, end)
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
        if begin["kind"] in ("interrupt", "cleanup"):
            return False
        if outcome == "interrupted" and begin.get("raced"):
            unheard = docker and during("stall_engine") and end["time"] - begin["time"] > STOP_SECONDS
            return not end["replaced"] or unheard or self.killed(begin, end, session, life)
        if outcome in LOST:
            return self.killed(begin, end, session, life)
        if outcome == "SessionNotFoundError":
            restarts = self.between(life.seen, end["time"], *RESTARTS)
            return any(not docker or self.unrecorded(fault, session, life) for fault in restarts) or (
                # Its container was the only record of it.
                any(session not in f["spared"] or self.killed_unseen(f, session) for f in restarts)
                and self.killed(begin, end, session, life)
            )
        if outcome == "ServerUnavailableError":
            # A client waits for a server that it has reached before.
            return begin["kind"] == "start" and during("cut", *RESTARTS)
        # A start that fails never learns its session's id.
        kills = [fault for fault in during("kill_sandbox") if fault["profile"] == begin["profile"]]
        if outcome == "SandboxReplacedError" and begin["kind"] == "start":
            # The client gives up after so many sandboxes. A container also ends if its guest comes in part.
            return len(kills + (during("cut_engine", "kill_server") if kills and docker else [])) >= ATTEMPTS
        if outcome == "BackendUnavailableError":
            # Only the making of a sandbox may fail so.
            if begin["kind"] == "start":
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

    def killed_unseen(self, restart, session):
        """Whether its container was killed before the new server had shown that it reaches the engine."""
        reached = min((time for time in self.docker_successes if time > restart["until"]), default=math.inf)
        return any(
            kill["victim"] == session for kill in self.between(restart["until"], reached, "kill_sandbox")
        )

    @staticmethod
    def may_be_nameless(profile, fault, life):
        return profile != "docker" or fault["time"] < life.settled + CLAIM_SECONDS

    @staticmethod
    def unrecorded(restart, session, life):
        """Whether its container was still being made or claimed. A server that is stopped ends its claims."""
        grace = CLAIM_SECONDS if restart["kind"] == "kill_server" else 0
        return session not in restart["spared"] and restart["time"] < life.settled + grace
