"""Times the kubernetes backend behind two replicas, and measures what a session costs each part.

scripts/kubernetes-cluster run python -m benchmarks.kubernetes [--sessions N] [--starts N] [--steps N]
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import math
import os
import secrets
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.support import measuring
from sandgate import Client

BULK_BYTES = 50_000_000
CONFIG = """
server_id = "{}"
telemetry.log_level = "warning"
[profiles.cold]
backend = "kubernetes"
[profiles.warm]
backend = "kubernetes"
pool_size = 1
"""
PARTS = ("kube-apiserver", "etcd", "kubelet", "containerd", "containerd-shim")
SESSIONS, SURVIVORS, PODS_A_NODE, STEP_SECONDS, LIFE_SECONDS = 10_000, 4, 100, 10, 600


class Cost(NamedTuple):
    base_mb: float
    session_mb: float
    start_seconds: float
    step_seconds: float


@contextlib.contextmanager
def replica(config: str) -> Iterator[tuple[psutil.Process, Client]]:
    with measuring.shared_server(config) as server, Client(server.address) as client:
        yield psutil.Process(server.process.pid), client


def kubectl(*arguments: str) -> str:
    return subprocess.check_output([os.environ["KUBECTL"], *arguments], text=True)


def report(name: str, action: Callable[[], object], runs: int, before: Callable[[], object] = int) -> None:
    times = []
    for _ in range(runs):
        before()
        times.append(measuring.seconds(action))
    measuring.row(name, measuring.summary(times), runs)


def usage(holder: psutil.Process, other: psutil.Process) -> dict[str, tuple[float, float]]:
    """Memory in MB and processor seconds so far, for the replicas and the test cluster's programs."""
    cluster = psutil.Process(int(Path(os.environ["KUBECONFIG"]).with_name("pid").read_text()))
    groups = {"holding replica": [holder], "other replica": [other], **{part: [] for part in PARTS}}
    for process in cluster.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            groups.get(process.name()[:15], []).append(process)
    totals = {}
    for name, processes in groups.items():
        memory = seconds = 0.0
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                memory += process.memory_full_info().pss / 1e6
                seconds += sum(process.cpu_times()[:2])
        totals[name] = (memory, seconds)
    return totals


def print_sizing(costs: dict[str, Cost], in_pod_mb: float, pod_kb: float, starts_a_second: float) -> None:
    """Scale the costs up to the deployment that docs/operators/kubernetes.md describes."""
    holder, other, api = costs["holding replica"], costs["other replica"], costs["kube-apiserver"]
    share, steps, starts = SESSIONS / SURVIVORS, SESSIONS / STEP_SECONDS, SESSIONS / LIFE_SECONDS
    node_mb = in_pod_mb + sum(costs[part].session_mb for part in PARTS[2:])
    memory = holder.base_mb + share * holder.session_mb + (SESSIONS - share) * other.session_mb
    own = (steps * holder.step_seconds + starts * holder.start_seconds) / SURVIVORS
    api_gb = SESSIONS * api.session_mb / 1000
    rows = {
        "Memory of a replica": f"{memory:.0f} MB",
        "Cores of a replica": f"{own + starts * (1 - 1 / SURVIVORS) * other.start_seconds:.2f}",
        "Memory added to the API servers": f"{api_gb:.1f} GB" if api_gb > 0 else "Lost in the noise",
        "Cores added to the API servers": f"{steps * api.step_seconds + starts * api.start_seconds:.1f}",
        "Pods, as JSON": f"{SESSIONS * pod_kb / 1000:.0f} MB",
        "Memory of a node's idle sandboxes": f"{PODS_A_NODE * node_mb / 1000:.1f} GB",
        "Nodes like this one that keep up with the starts": f"{math.ceil(starts / starts_a_second)}",
    }
    measuring.heading("Scaled up", f"{SESSIONS:,} sessions, extrapolated", "Need")
    for name, need in rows.items():
        measuring.row(name, need)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=40, help="in each of two batches")
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    server_id = f"benchmark-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        stack.callback(kubectl, "delete", "pods", "--wait=false", "-l", f"sandgate.server={server_id}")
        config = CONFIG.format(server_id)
        (holder, a), (other, b) = (stack.enter_context(replica(config)) for _ in "ab")
        made = []

        def start(profile: str = "cold") -> None:
            session = a.create_session(profile, progress=False)
            session.run("1")
            made.append(session)

        def rest() -> None:
            while made:
                made.pop().close()
            time.sleep(5)

        def start_batch() -> float:
            """Return the starts a second."""
            with ThreadPoolExecutor(8) as threads:
                seconds = measuring.seconds(lambda: list(threads.map(start, ["cold"] * options.sessions)))
            time.sleep(5)
            return int(options.sessions) / seconds

        print(f"{measuring.machine()}.")
        measuring.heading("Times on a cluster", "Through `Client`", "Median (p99), in ms", "Runs")
        report("First session of a profile, with the network check", start, 1, lambda: time.sleep(10))
        report("Cold start to first result", start, options.starts, rest)
        report("Warm start to first result", lambda: start("warm"), options.starts, rest)
        start()
        here, there = made[-1], b.attach(made[-1].id)
        report("Trivial step", lambda: here.run("1 + 1"), options.steps)
        report("Renewal through the other replica", there.renew, 20)
        turns = itertools.cycle((there, here))
        report("A call that moves the session", lambda: next(turns).list_files(), 20)
        data = bytes(BULK_BYTES)
        report("Write a 50 MB file", lambda: here.write_file("bulk", data), 3)
        report("Read a 50 MB file", lambda: here.read_file("bulk"), 3)
        here.delete_file("bulk")
        there.detach()

        before = usage(holder, other)
        for _ in range(options.steps):
            here.run("1 + 1")
        stepped = usage(holder, other)
        rest()
        # The first batch is not counted, since growth that comes only once must not be scaled up.
        start_batch()
        half = usage(holder, other)
        rate = start_batch()
        full = usage(holder, other)
        time.sleep(20)
        idle = usage(holder, other)

        count = options.sessions
        columns = (f"MB with {count}", "MB each", "CPU ms a start", "CPU ms a step", "Idle cores")
        measuring.heading("What a session costs", f"From {count} to {2 * count} sessions", *columns)
        costs = {}
        for part, (memory, seconds) in half.items():
            step = (stepped[part][1] - before[part][1]) / options.steps
            cost = costs[part] = Cost(
                memory, (full[part][0] - memory) / count, (full[part][1] - seconds) / count, step
            )
            print(
                f"| {part} | {memory:.0f} | {cost.session_mb:.2f} | {cost.start_seconds * 1000:.0f} "
                f"| {step * 1000:.2f} | {(idle[part][1] - full[part][1]) / 20:.3f} |"
            )
        used = "int(next(open(p).read() for p in ({!r}, {!r}) if __import__('os').path.exists(p)))"
        paths = ("/sys/fs/cgroup/memory.current", "/sys/fs/cgroup/memory/memory.usage_in_bytes")
        in_pod = statistics.median(session.run(used.format(*paths)).value for session in made) / 1e6
        selected = (
            "get",
            "pods",
            "-l",
            f"sandgate.session={made[0].id}",
            "-o",
            "json",
            "--show-managed-fields",
        )
        size = len(json.dumps(json.loads(kubectl(*selected))["items"][0], separators=(",", ":")))
        print(f"\nAn idle sandbox uses {in_pod:.1f} MB, and its Pod is {size / 1000:.1f} kB of JSON.")
        print(f"The node started {rate:.1f} sessions a second. The load average is {os.getloadavg()[1]:.1f}.")

        survivor = b.attach(made[0].id)
        for session in made:
            session.detach()
        holder.kill()
        began = time.perf_counter()
        survivor.run("1")
        print(f"After its holder was killed, a session's next step took {time.perf_counter() - began:.1f} s.")
        print_sizing(costs, in_pod, size / 1000, rate)


if __name__ == "__main__":
    main()
