"""A session that works as a coding agent does, with commands, folders, checkpoints, forks and a secret."""

import json
import time
from pathlib import Path

from sandgate import Sandbox, Secret
from sandgate_conformance.keyed_site import VALUE
from tests.faults import in_sandbox

WEIGHTS = {"edit": 5, "ask": 2, "command": 4, "transfer": 3, "checkpoint": 2, "restore": 3, "fork": 1}
# After these the session is of no more use.
FINAL = ("SessionNotFoundError", "ServerUnavailableError", "untyped")


def weights_on(profile):
    return {kind: weight for kind, weight in WEIGHTS.items() if (kind, profile) != ("command", "wasm")}


def calls_on(profile):
    return {*weights_on(profile), "upload", "download"} - {"transfer"}


class StepEnded(Exception):
    """Carries a step's error to the history."""


class Project:
    """Each method that takes a token is one call of the history, and returns what to record."""

    def __init__(self, worker, chance, profile, folder):
        self.worker, self.chance, self.profile, self.folder = worker, chance, profile, folder
        self.recover = chance.random() < 0.4
        self.box, self.checkpoints = None, []

    def work(self):
        outcome = self.worker.call("start", self.start, profile=self.profile)
        if self.box is None:
            time.sleep(0.5)
            return
        weights = weights_on(self.profile)
        for kind in self.chance.choices(list(weights), list(weights.values()), k=self.chance.randint(10, 40)):
            if outcome in FINAL or self.worker.stopping.is_set():
                break
            outcome = self.act(kind)
            # The judge needs to see the state between any two changes.
            while outcome not in FINAL and not self.worker.stopping.is_set():
                if (outcome := self.call(self.look)) == "ok":
                    break
            time.sleep(self.chance.uniform(0, 0.1))
        self.worker.call("cleanup", lambda _: self.box.close() or {})

    def act(self, kind):
        if kind == "transfer":
            outcomes = map(self.call, (self.upload, self.rewrite, self.download))
            return next((outcome for outcome in outcomes if outcome != "ok"), "ok")
        if kind == "restore" and self.checkpoints:
            self.chosen = self.chance.choice(self.checkpoints)
            if (outcome := self.call(self.restore, checkpoint=self.chosen)) == "CheckpointNotFoundError":
                self.checkpoints.remove(self.chosen)
            return outcome
        return self.call(getattr(self, "checkpoint" if kind == "restore" else kind))

    def call(self, method, **fields):
        about = {"session": self.box.session_id, "profile": self.profile, "recover": self.recover}
        return self.worker.call(method.__name__, method, **about, **fields)

    def run(self, expression, box=None):
        result = (box or self.box).run(f"import asyncio, in_sandbox, time\n{expression}")
        if error := result.error:
            raise StepEnded(error, result.logs)
        return {"output": result.value, "logs": result.logs}

    def pause(self):
        return self.chance.choice([0, 0, 0.02, 0.3])

    def start(self, token):
        def effect(token, part):
            self.worker.record("effect", token=token, part=part)
            time.sleep(0.02 * (part % 3))
            return [token, part]

        site = self.worker.site
        self.box = Sandbox(
            self.profile,
            server=self.worker.address,
            tools={"effect": effect},
            secrets={"KEY": Secret(VALUE, hosts=[site], ca=self.worker.folder / "authority.pem")},
            files=[Path(in_sandbox.__file__)],
            output_dir=self.folder / "out",
            recover=self.recover,
            progress=False,
            timeout=30,
        )
        return {"session": self.box.session_id}

    def look(self, token):
        return self.run("in_sandbox.look(globals())") | {"delivered": self.delivered()}

    def delivered(self):
        return in_sandbox.read_edits(self.folder / "out" / in_sandbox.EDITS)

    def edit(self, token):
        code = (
            f"in_sandbox.edit(globals(), {token!r})\ntime.sleep({self.pause()})\n"
            f"await asyncio.gather(*[effect({token!r}, part) for part in range(in_sandbox.TOOL_CALLS)])"
        )
        return self.run(code) | ({} if token in self.delivered() else {"outcome": "undelivered"})

    def ask(self, token):
        return self.run(f"in_sandbox.ask('https://{self.worker.site}', {token!r})")

    def command(self, token):
        url, streamed = f"https://{self.worker.site}", []
        arguments = ["python3", "in_sandbox.py", url, token, str(self.pause())]
        result = self.box.exec(arguments, on_output=streamed.append)
        end = {"stdout": result.stdout.decode(), "streamed": b"".join(streamed).decode()}
        if result.exit_code:
            return end | {"outcome": f"exit {result.exit_code}", "message": result.stderr.decode()}
        return end | {"output": json.loads(result.stdout.splitlines()[-1])}

    def upload(self, token):
        in_sandbox.write_tree(self.folder / "repo", token)
        return {"output": self.box.upload(self.folder / "repo", str(in_sandbox.REPO))}

    def rewrite(self, token):
        return self.run(f"in_sandbox.write_tree(in_sandbox.REPO, {token!r})")

    def download(self, token):
        try:
            changes = self.box.download(str(in_sandbox.REPO), self.folder / "repo")
        finally:
            self.worker.record(
                "host_tree", token=token, files=(files := in_sandbox.read_tree(self.folder / "repo"))
            )
        return {"output": files, "left": [*changes.conflicts, *changes.skipped]}

    def checkpoint(self, token):
        self.checkpoints.append(self.box.checkpoint().id)
        return {"output": self.checkpoints[-1]}

    def restore(self, token):
        return {"output": self.box.restore(self.chosen)}

    def fork(self, token):
        with self.box.fork() as fork:
            # The original's next look shows whether this edit stayed in the fork.
            return self.run(f"[in_sandbox.look(globals()), in_sandbox.edit(globals(), {token!r})][0]", fork)
