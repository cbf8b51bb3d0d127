"""An agent's process in a fault run: it runs steps from several threads and records all that it sees.

Each line of its history is written at once, so that a SIGKILL loses none.
"""

import gc
import itertools
import json
import logging
import os
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from sandgate import SandboxExecutor, SandgateError, StepFailedError
from sandgate.transport import tool_loop
from tests.faults.project import Project, StepEnded

# The sandbox counts the runs of each token, and the tool call leaves a mark that outlives the sandbox.
STEP = """
ran = globals().setdefault("ran", [])
ran.append({token!r})
print({token!r})
echo = mark({token!r}, "x" * {size})
time.sleep({pause})
print({token!r})
[{token!r}, owner, echo[:{length}], len(echo), len(ran) - len(set(ran)), len(ran)]
"""
SIZES = [0] * 8 + [100_000, 2_500_000]
# The client's modules that warn of lost files and of a state that went back, as they should after a fault.
TELL_OF_LOST_WORK = ("workspace", "history", "keeper", "contents")


class Worker:
    def __init__(self, name, address, site, sessions, folder):
        self.name, self.address, self.site, self.folder = name, address, site, folder
        # Each is a kind of session and a profile.
        self.choices = [choice.split(":") for choice in sessions.split(",")]
        self.history = os.open(folder / "history", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self.tokens = (f"{name}.{number}" for number in itertools.count())
        self.token_lock = threading.Lock()
        self.stopping = threading.Event()

    def record(self, event, **fields):
        # The monotonic clock is the same in every process.
        line = {"event": event, "worker": self.name, "time": time.monotonic(), **fields}
        os.write(self.history, json.dumps(line).encode() + b"\n")

    def call(self, kind, work, **fields):
        """Record a call's start and end. `work` gets its token, and returns what to record."""
        with self.token_lock:
            token = next(self.tokens)
        self.record("begin", token=token, kind=kind, **fields)
        try:
            end = {"outcome": "ok", **work(token)}
        except StepFailedError as error:
            end = {"outcome": error.kind, "logs": error.logs, "message": str(error)}
            end["replaced"] = error.sandbox_replaced
        except StepEnded as ended:
            error, logs = ended.args
            end = {"outcome": error.kind, "logs": logs, "message": error.message}
        except SandgateError as error:
            end = {"outcome": type(error).__name__, "message": str(error)}
        except BaseException as error:
            end = {"outcome": "untyped", "message": repr(error)}
        self.record("end", token=token, **end)
        return end["outcome"]

    def project(self, chance, profile):
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            Project(self, chance, profile, Path(folder)).work()

    def steps(self, chance, profile):
        streamed, executors = [], []

        def mark(token, padding):
            self.record("mark", token=token, session=executors[0].session_id)
            return token + padding

        def start(token):
            options = {"server": self.address, "on_output": streamed.append, "progress": False, "timeout": 30}
            executors.append(SandboxExecutor(profile, **options))
            executors[0].send_tools({"mark": mark})
            executors[0].send_variables({"owner": executors[0].session_id})
            return {"session": executors[0].session_id}

        def step(token, size, pause, interrupt_after):
            code = STEP.format(token=token, size=size, pause=pause, length=len(token))
            timer = threading.Timer(interrupt_after or 0, self.interrupt, executors)
            streamed.clear()
            try:
                if interrupt_after is not None:
                    timer.start()
                result = executors[0](code)
                return {"output": result.output, "logs": result.logs}
            finally:
                if interrupt_after is not None:
                    timer.join()
                self.record("streamed", token=token, text="".join(streamed))

        outcome = self.call("start", start, profile=profile)
        for _ in range(chance.randint(5, 60)):
            if outcome[0].isupper() or self.stopping.is_set():
                break
            size, pause = chance.choice(SIZES), chance.choice([0, 0, 0.02, 0.3])
            # Aimed at the moment when the step ends.
            after = pause + chance.uniform(0, 0.02) if chance.random() < 0.1 else None
            outcome = self.call(
                "step",
                lambda token: step(token, size, pause, after),  # noqa: B023 - called at once
                session=executors[0].session_id,
                profile=profile,
                size=size,
                raced=after is not None,
            )
            time.sleep(chance.uniform(0, 0.1))
        if executors:
            self.call("cleanup", lambda _: executors[0].cleanup() or {})
        else:
            time.sleep(0.5)

    def interrupt(self, executor):
        self.call("interrupt", lambda _: {"stopped": bool(executor.interrupt())})

    def sessions(self, seed):
        chance = random.Random(seed)
        while not self.stopping.is_set():
            kind, profile = chance.choice(self.choices)
            getattr(self, kind)(chance, profile)

    def holdings(self):
        gc.collect()
        # An event loop has a selector and a pair of sockets.
        loops = len(tool_loop._loops)
        descriptors = psutil.Process().num_fds() - 3 * loops
        return {"threads": threading.active_count(), "descriptors": descriptors, "loops": loops}

    def run(self, threads):
        """Work until stdin closes."""
        self.record("holdings", **self.holdings())
        running = [threading.Thread(target=self.sessions, args=[f"{self.name}/{n}"]) for n in range(threads)]
        for thread in running:
            thread.start()
        sys.stdin.read()
        self.stopping.set()
        for thread in running:
            thread.join()
        time.sleep(2)
        self.record("holdings", **self.holdings())


def keep_log(path):
    """Write all that the client logs to `path`. A warning goes to stderr too, unless it is of lost work."""
    logger, alarms = logging.getLogger("sandgate"), logging.StreamHandler()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.FileHandler(path))
    alarms.setLevel(logging.WARNING)
    alarms.addFilter(lambda record: record.module not in TELL_OF_LOST_WORK)
    logger.addHandler(alarms)


if __name__ == "__main__":
    name, address, site, sessions, folder, threads = sys.argv[1:]
    keep_log(Path(folder) / "client-log")
    Worker(name, address, site, sessions, Path(folder)).run(int(threads))
