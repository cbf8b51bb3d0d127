"""Drives many sessions while it breaks things, then checks the history and looks for leaks.

    python -m tests.faults.fault_run --faults 1000 --seed 1

The seed fixes the faults and each thread's steps; the operating system still picks how they interleave.
"""

import argparse
import contextlib
import json
import os
import random
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import psutil

from executor_server.record import SessionRecord
from sandgate import Client
from tests.backends import native
from tests.backends.docker import connect
from tests.client.relay import Relay
from tests.faults import processes, project
from tests.faults.history import is_alarm, read_events, server_leaks, successes, untried, violations
from tests.faults.secret_site import exposures, noting_site
from tests.processes import running, runs
from tests.services import ROOT, ServerProcess, eventually

CONFIG = """
server_id = "{server_id}"
lifetimes = {{ lease_seconds = 15, shutdown_seconds = 1 }}
telemetry = {{ log_level = "debug", log_code = true }}
profiles.wasm = {{ backend = "wasm", private_addresses = ["127.0.0.1"] }}
profiles.native = {{ backend = "native", private_addresses = ["127.0.0.1"] }}
[profiles.docker]
backend = "docker"
pool_size = 1
private_addresses = ["127.0.0.1"]
settings.host = "{engine}"
"""
# What a worker's thread chooses its next session from. worker.py has the two kinds.
WORKLOADS = {
    "steps": "steps:docker,steps:docker,steps:wasm",
    "all": "steps:docker,steps:native,steps:wasm,"
    "project:docker,project:docker,project:native,project:native,project:native,project:wasm",
}
# `cut` and `stall` hit the clients' connections to the server; the engine's carry those to the containers.
WEIGHTS = {
    "kill_sandbox": 28,
    "kill_client": 7,
    "kill_server": 5,
    "stop_server": 3,
    "cut": 25,
    "stall": 12,
    "cut_engine": 12,
    "stall_engine": 8,
}
# Long enough for a killed client's lease to lapse, and for its sandbox to be removed.
LEAK_SECONDS = 90
# Each fault waits for this many calls to succeed. With more, sessions get further between faults.
CALLS_BETWEEN = 3


class FaultRun:
    def __init__(self, folder, seed, workload, threads=3):
        self.folder, self.seed, self.threads = folder, seed, threads
        self.sessions = WORKLOADS[workload]
        self.profiles = sorted(calls_of(workload))
        if "native" in self.profiles:
            native.require()
        self.chance = random.Random(seed)
        self.engine = connect()
        self.server_id = f"faults-{secrets.token_hex(4)}"
        # A socket's path must be short, and this one is as powerful as the engine's own.
        self.private = tempfile.TemporaryDirectory(prefix="sandgate-relay-")
        self.engine_relay = Relay(os.environ["DOCKER_HOST"], Path(self.private.name) / "engine")
        paths = [str(Path(__file__).with_name("census")), os.environ.get("PYTHONPATH") or str(ROOT)]
        self.server = ServerProcess(
            folder,
            CONFIG.format(server_id=self.server_id, engine=self.engine_relay.address),
            env={"PYTHONPATH": os.pathsep.join(paths), "FAULT_RUN_CENSUS": str(folder / "census")},
        )
        self.relay = Relay(self.server.address)
        self.workers, self.born = {}, 0
        (folder / "history").touch()
        self.history, self.done = (folder / "history").open("rb"), 0
        self.descendants = set()
        self.site = noting_site(folder).__enter__()
        # What the engine and the system tell anyone about each sandbox that was killed.
        self.descriptions = []

    def warm_up(self, profiles):
        """Have the server start what it keeps for each backend."""
        with Client(self.server.address) as client:
            for profile in profiles:
                client.create_session(profile, progress=False).close()

    def begin(self, workers=3):
        self.warm_up(self.profiles)
        eventually(lambda: len(self.containers()) == 1 and not self.sandbox_processes())
        self.baseline = eventually(self.steady_census)
        self.kept_children = len(self.children())
        for _ in range(workers):
            self.hire()

    def hire(self):
        self.born += 1
        name = f"s{self.seed}w{self.born}"
        arguments = [name, self.relay.address, self.site.host, self.sessions, self.folder, str(self.threads)]
        with (self.folder / "noise").open("ab") as noise:
            self.workers[name] = subprocess.Popen(
                [sys.executable, "-m", "tests.faults.worker", *arguments],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                stderr=noise,
            )

    def containers(self):
        return self.engine.api.containers(all=True, filters={"label": f"sandgate.server={self.server_id}"})

    def children(self):
        children = psutil.Process(self.server.process.pid).children(recursive=True)
        self.descendants.update(children)
        return children

    def sandbox_processes(self):
        return processes.sandboxes(self.server.process.pid)

    def census(self):
        path = self.folder / "census"
        path.unlink(missing_ok=True)
        self.server.process.send_signal(signal.SIGUSR1)
        eventually(path.exists)
        return json.loads(path.read_text())

    def steady_census(self):
        """Return nothing while the pool's container is starting, whose passing needs would hide a leak."""
        census = self.census()
        return "task Guest._keep_connected" in census and census == self.census() and census

    # Each fault returns what the judge must know of it.

    def kill_sandbox(self, luck):
        from docker.errors import APIError

        profile, victim = luck.choice(
            eventually(lambda: [("docker", one) for one in self.containers()] + self.sandbox_processes())
        )
        if profile == "docker":
            with contextlib.suppress(APIError):
                self.descriptions.append(json.dumps(self.engine.api.inspect_container(victim["Id"])))
                self.engine.api.kill(victim["Id"])
            return {"profile": profile, "victim": _session_of(victim)}
        with contextlib.suppress(psutil.NoSuchProcess):
            self.descriptions.append(str(victim.as_dict(["cmdline", "environ"])))
            victim.kill()
        # A native sandbox's code runs on until its first process has ended.
        eventually(lambda: not runs(victim))
        return {"profile": profile}

    def cut(self, luck):
        self.relay.cut()

    def cut_engine(self, luck):
        self.engine_relay.cut()

    def stall(self, luck, relay=None):
        relay = relay or self.relay
        relay.stall(luck.uniform(0.2, 2))
        return {"until": relay.stalled_until}

    def stall_engine(self, luck):
        return self.stall(luck, self.engine_relay)

    def kill_client(self, luck):
        name = luck.choice(list(self.workers))
        with self.workers.pop(name) as worker:
            worker.kill()
        self.hire()
        return {"victim": name}

    def kill_server(self, luck, how=signal.SIGKILL):
        self.children()
        self.server.stop(how)
        spared = [_session_of(one) for one in self.containers() if one["State"] == "running"]
        self.server.start()
        return {"spared": spared}

    def stop_server(self, luck):
        return self.kill_server(luck, signal.SIGTERM)

    def steps_done(self):
        self.done += self.history.read().count(b'"output"')
        return self.done

    def inject(self, count, calls_between):
        # Every kind comes at least once. The last third spares the server, so that its leaks add up.
        early = [*WEIGHTS, *self.chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)]
        mild = {kind: weight for kind, weight in WEIGHTS.items() if "server" not in kind}
        late = self.chance.choices(list(mild), list(mild.values()), k=count // 3)
        for kind in early[: count - len(late)] + late:
            # A fault counts for little unless work has resumed since the one before.
            due = self.steps_done() + calls_between
            eventually(lambda: self.steps_done() >= due, 180)  # noqa: B023 - called at once
            luck = random.Random(self.chance.random())
            time.sleep(luck.uniform(0, 0.2))
            fault = {"event": "fault", "kind": kind, "victim": None, "time": time.monotonic()}
            details = getattr(self, kind)(luck) or {}
            with (self.folder / "history").open("a") as history:
                history.write(json.dumps(fault | {"until": time.monotonic()} | details) + "\n")

    def finish(self):
        """Return the events and the violations."""
        for worker in self.workers.values():
            worker.stdin.close()
        found = [
            f"{name} exited with {status}" for name, one in self.workers.items() if (status := one.wait(300))
        ]
        events = read_events((self.folder / "history").read_text())
        found += violations(events)
        self.relay.close()
        # The baseline has the native backend's fork server, whose absence would hide a leak.
        self.warm_up({"native"}.intersection(self.profiles))
        with Client(self.server.address) as client:
            self.expect(found, "sessions", client.list_sessions)
        self.expect(found, "containers beside the pool's", lambda: self.containers()[1:])
        self.expect(found, "the server's children", lambda: self.children()[self.kept_children :])
        self.expect(found, "what the server holds", lambda: server_leaks(self.baseline, self.census()))
        self.final = self.census()
        if status := self.server.stop():
            found.append(f"the server exited with {status}")
        self.expect(found, "containers", self.containers)
        self.expect(found, "processes", lambda: running(self.descendants))
        found += [f"the server logged {line}" for line in self.server.log.splitlines() if is_alarm(line)]
        texts = {name: (self.folder / name).read_text() for name in ("history", "log", "client-log")}
        found += exposures(texts | {"a sandbox's description": "".join(self.descriptions)})
        if noise := (self.folder / "noise").read_text():
            found.append(f"a client printed {noise}")
        return events, found

    @staticmethod
    def expect(found, what, leftovers):
        try:
            eventually(lambda: not leftovers(), LEAK_SECONDS)
        except AssertionError:
            found.append(f"{what} leaked: {leftovers()}")

    def close(self):
        for worker in self.workers.values():
            with worker:
                worker.kill()
        self.relay.close()
        self.server.stop()
        self.engine_relay.close()
        self.private.cleanup()
        for container in self.containers():
            self.engine.api.remove_container(container["Id"], force=True)
        self.engine.close()
        self.history.close()
        self.site.__exit__()


def _session_of(container):
    note = container["Names"][0].partition(".")[2] if container["Names"] else ""
    return SessionRecord.from_text(note).session_id if note else None


def calls_of(workload):
    """The kinds of call that it makes on each profile."""
    calls = defaultdict(set)
    for choice in WORKLOADS[workload].split(","):
        kind, profile = choice.split(":")
        calls[profile] |= project.calls_on(profile) if kind == "project" else {"step"}
    return calls


def run(folder, faults, seed, workload="all", calls_between=CALLS_BETWEEN):
    """Return a summary, and the violations."""
    with contextlib.closing(FaultRun(folder, seed, workload)) as trial:
        trial.begin()
        started = time.monotonic()
        trial.inject(faults, calls_between)
        pace = (time.monotonic() - started) / faults
        events, found = trial.finish()
    begun = {event["token"]: event for event in events if event["event"] == "begin"}
    calls = [(begun[event["token"]], event) for event in events if event["event"] == "end"]
    summary = {
        "faults": dict(Counter(event["kind"] for event in events if event["event"] == "fault")),
        "sandboxes killed": dict(Counter(e["profile"] for e in events if e.get("kind") == "kill_sandbox")),
        "calls": dict(Counter(begin["kind"] for begin in begun.values())),
        "calls that succeeded": successes(events),
        "not put to the test": list(untried(events, calls_of(workload))),
        "steps": dict(Counter(end["outcome"] for begin, end in calls if begin["kind"] == "step")),
        "failures": dict(Counter(end["outcome"] for _, end in calls if end["outcome"] != "ok")),
        "seconds per fault": round(pace, 2),
        "longest call in seconds": round(max(end["time"] - begin["time"] for begin, end in calls), 1),
        "what the server's pools gained": dict(Counter(trial.final) - Counter(trial.baseline)),
    }
    return summary, found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--workload", choices=WORKLOADS, default="all")
    parser.add_argument("--calls-between", type=int, default=CALLS_BETWEEN)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="sandgate-faults-"))
    print(f"The history and the server's log are in {folder}", flush=True)
    summary, found = run(folder, options.faults, options.seed, options.workload, options.calls_between)
    print(json.dumps(summary, indent=2), *found, f"{len(found)} violations", sep="\n")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
