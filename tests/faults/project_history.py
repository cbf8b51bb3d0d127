"""Judges the calls of projects, against a model of what each one's sandbox and host folders must hold."""

import copy
import json
import math
from collections import Counter
from dataclasses import dataclass, field

from tests.faults.in_sandbox import TOOL_CALLS
from tests.faults.losses import LOST, RESTARTS, Life, unexplained

PLACEHOLDER = "Bearer sandgate-KEY-placeholder"
# The other ways in which a call meets the loss of its sandbox.
ALSO_LOST = ("SandboxReplacedError", "CommandNotFoundError", "exit 137", "undelivered")


@dataclass
class Model:
    life: Life
    # The token of the edit that the variables and files hold, or None before any. A failed call adds one.
    version: set = field(default_factory=lambda: {None})
    # The versions that the session has had. A loss can take it back to one of them, and to no other.
    past: set = field(default_factory=lambda: {None})
    # The edits that reached the host, and those of them that no restore has undone.
    delivered: set = field(default_factory=set)
    standing: set = field(default_factory=set)
    # The version that the last transfer left on both sides, and the one that the next download must bring.
    repo: str | None = None
    rewritten: str | None = None
    # Whether an error or a notice has told of a loss since the last look.
    told: bool = False
    # The model at each checkpoint, and the id of one that the next look describes.
    checkpoints: dict = field(default_factory=dict)
    newest: str | None = None


class Projects:
    """It takes calls in the order of their ends. The method with a call's name judges its success."""

    def __init__(self, losses, by_kind):
        self.losses, self.by_kind, self.models = losses, by_kind, {}
        self.effects = Counter((event["token"], event["part"]) for event in by_kind["effect"])

    def event_violations(self):
        for (token, part), count in self.effects.items():
            if count > 1:
                yield f"{token} ran twice: its effect {part!r} came {count} times"
        for event in self.by_kind["effect"]:
            if event.get("authorized") is False:
                yield f"the request of {event['token']} came without the secret"
        for event in self.by_kind["host_tree"]:
            if {None, "torn"} & set(event["files"]):
                yield f"{event['token']} left a file on the host that is not whole: {event['files']}"

    def violations(self, begin, end):
        session, kind = begin["session"], begin["kind"]
        model = self.models.setdefault(session, Model(self.losses.lives.get(session) or Life(begin["time"])))
        notice = kind != "fork" and "was replaced" in end.get("logs", "")
        if notice and not self.killed(begin, end, model):
            yield f"{begin['token']} ({kind}) found its sandbox replaced, which no fault explains"
        if notice or end["outcome"] != "ok":
            model.told, model.life.settled = True, math.inf
        if kind == "edit":
            model.past.add(begin["token"])
        if kind in ("upload", "rewrite", "restore"):
            model.repo = None
        if end["outcome"] == "ok":
            yield from (
                f"{begin['token']} ({kind}) {what}" for what in getattr(self, kind)(begin, end, model)
            )
        elif not self.explained(begin, end, model):
            yield unexplained(begin, end)
        elif kind == "edit":
            model.version.add(begin["token"])
        elif kind == "restore" and end["outcome"] != "CheckpointNotFoundError":
            # It may have gone back before it failed.
            model.standing &= model.checkpoints[begin["checkpoint"]].standing

    def killed(self, begin, end, model):
        return self.losses.killed(begin, end, begin["session"], model.life)

    def explained(self, begin, end, model):
        outcome = end["outcome"]

        def as_if(outcome, life=model.life, **changes):
            return self.losses.explained(begin | changes, end | {"outcome": outcome}, begin["session"], life)

        if outcome == "CheckpointNotFoundError":
            return as_if("sandbox_lost", model.checkpoints[begin["checkpoint"]].life)
        if begin["kind"] == "fork":
            # The fork is a session that is just starting, and whose id a failure does not give.
            if outcome in (*LOST, *ALSO_LOST) and self.fork_was_hit(begin, end):
                return True
            if outcome == "SessionNotFoundError" and self.losses.between(
                begin["time"], end["time"], *RESTARTS
            ):
                return True
            if outcome == "BackendUnavailableError" and as_if(outcome, kind="start"):
                return True
        if outcome == "undelivered" and as_if("SessionNotFoundError"):
            return True
        return as_if("sandbox_lost" if outcome in ALSO_LOST else outcome)

    def fork_was_hit(self, begin, end):
        kills = self.losses.between(begin["time"], end["time"], "kill_sandbox")
        return any(fault["profile"] == begin["profile"] for fault in kills)

    def state_violations(self, seen, model, may_have_gone_back):
        versions = set(seen["state"])
        if len(versions) > 1 or "torn" in versions:
            yield f"found a mixture of states: {seen['state']}"
        elif not versions <= model.version and not (versions <= model.past and may_have_gone_back()):
            yield f"found the state {versions}, not {model.version}"

    def look(self, begin, end, model):
        seen = end["output"]

        def was_lost():
            return model.told and self.killed(begin, end, model)

        yield from self.state_violations(seen, model, was_lost)
        if lost := model.delivered - set(end["delivered"]):
            yield f"found delivered edits gone from the host: {sorted(lost)}"
        # Recovery may go back to an older state, and says so. Without it, the host's copies come back.
        if begin["recover"] and seen["state"][0] not in model.version:
            model.standing &= set(seen["edits"])
        if lost := model.standing - set(seen["edits"]):
            yield f"found delivered edits gone from the sandbox: {sorted(lost)}"
        if model.repo and set(seen["repo"]) != {model.repo}:
            yield f"found a downloaded edit lost: {seen['repo']}, not {model.repo}"
        model.version, model.standing = {seen["state"][0]}, model.standing & set(seen["edits"])
        if model.newest:
            kept = Model(copy.copy(model.life), set(model.version), standing=set(model.standing))
            model.checkpoints[model.newest], model.newest = kept, None
        model.life, model.told = Life(begin["time"], min(model.life.settled, end["time"])), False

    def edit(self, begin, end, model):
        token, parts = begin["token"], range(TOOL_CALLS)
        model.version = {token}
        model.delivered.add(token)
        model.standing.add(token)
        if end["output"] != [[token, n] for n in parts] or not all(self.effects[token, n] for n in parts):
            yield f"got {end['output']} from its tools"

    def ask(self, begin, end, model):
        answer = end["output"]
        if "failure" not in answer:
            if answer["got"] != PLACEHOLDER or not self.effects[begin["token"], "request"]:
                yield "got an answer that is not the site's, with the placeholder"
            return
        # The tunnel ends with the connection between the server and the sandbox.
        cuts = ("cut_engine", *RESTARTS) if begin["profile"] == "docker" else RESTARTS
        if not self.losses.between(begin["time"], end["time"], *cuts):
            yield f"could not use the secret, which no fault explains: {answer['failure']}"

    def command(self, begin, end, model):
        if end["output"]["runs"] != 1:
            yield f"ran {end['output']['runs']} times"
        whole = f"{begin['token']}\n{json.dumps(end['output'])}\n"
        if not end["stdout"] == end["streamed"] == whole:
            yield f"lost or repeated output: {end['stdout']!r}, streamed as {end['streamed']!r}"
        yield from self.ask(begin, end, model)

    def upload(self, begin, end, model):
        if end["output"]:
            yield f"left out {end['output']}"

    def rewrite(self, begin, end, model):
        model.rewritten = begin["token"]
        return ()

    def download(self, begin, end, model):
        if set(end["output"]) == {model.rewritten} and not end["left"]:
            model.repo = model.rewritten
        elif not (begin["recover"] and self.killed(begin, end, model)):
            yield f"did not deliver {model.rewritten}: the host has {end['output']}. Left: {end['left']}"

    def checkpoint(self, begin, end, model):
        model.newest = end["output"]
        return ()

    def restore(self, begin, end, model):
        kept = model.checkpoints[begin["checkpoint"]]
        model.version, model.standing = set(kept.version), set(kept.standing)
        if end["output"]:
            yield f"left out {end['output']}"

    def fork(self, begin, end, model):
        yield from self.state_violations(
            end["output"], model, lambda: self.killed(begin, end, model) or self.fork_was_hit(begin, end)
        )
