"""An agent's process in a fault run: it runs steps from several threads and records all that it sees.

Each line of its history is written at once, so that a SIGKILL loses none.
"""

import gc
import itertools
import json
import os
import random
import sys
import threading
import time

import psutil

from sandgate import SandboxExecutor, SandgateError, StepFailedError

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


class Worker:
    def __init__(self, name, address, profiles, history):
        self.name, self.address, self.profiles = name, address, profiles
        self.history = os.open(history, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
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
        except SandgateError as error:
            end = {"outcome": type(error).__name__, "message": str(error)}
        except BaseException as error:
            end = {"outcome": "untyped", "message": repr(error)}
        self.record("end", token=token, **end)
        return end["outcome"]

    def session(self, chance):
        streamed, executors, profile = [], [], chance.choice(self.profiles)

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
            self.session(chance)

    def holdings(self):
        gc.collect()
        return {"threads": threading.active_count(), "descriptors": psutil.Process().num_fds()}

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


if __name__ == "__main__":
    name, address, profiles, history, threads = sys.argv[1:]
    Worker(name, address, profiles.split(","), history).run(int(threads))
