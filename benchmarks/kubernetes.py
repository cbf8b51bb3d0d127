"""Times the kubernetes backend behind two replicas, and measures what a session costs each part.

scripts/kubernetes-cluster run python benchmarks/kubernetes.py [--sessions N] [--starts N] [--steps N]
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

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


@contextlib.contextmanager
def replica(config: Path) -> Iterator[tuple[psutil.Process, Client]]:
    command = [sys.executable, "-m", "executor_server", "--config", config, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            with Client(server.stdout.readline().split()[2]) as client:
                yield psutil.Process(server.pid), client
        finally:
            server.terminate()


def kubectl(*arguments: str) -> str:
    return subprocess.check_output([os.environ["KUBECTL"], *arguments], text=True)


def report(name: str, action: Callable[[], object], runs: int, before: Callable[[], object] = int) -> None:
    times = []
    for _ in range(runs):
        before()
        began = time.perf_counter()
        action()
        times.append((time.perf_counter() - began) * 1000)
    print(
        f"| {name} | {statistics.median(times):.1f} | {min(times):.1f} | {max(times):.1f} | {runs} |",
        flush=True,
    )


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=50)
    parser.add_argument("--starts", type=int, default=7)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    server_id = f"benchmark-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as stack:
        stack.callback(kubectl, "delete", "pods", "--wait=false", "-l", f"sandgate.server={server_id}")
        config = Path(stack.enter_context(tempfile.TemporaryDirectory()), "sandgate.toml")
        config.write_text(CONFIG.format(server_id))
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

        print("| Kubernetes, in ms | Median | Least | Most | Runs |\n|---|---|---|---|---|")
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
        empty, began = usage(holder, other), time.perf_counter()
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(start, ["cold"] * options.sessions))
        rate = options.sessions / (time.perf_counter() - began)
        time.sleep(5)
        full = usage(holder, other)
        time.sleep(20)
        idle = usage(holder, other)

        count = options.sessions
        print(
            f"\n| {count} sessions | MB with none | MB each | CPU ms a start | CPU ms a step | Idle cores |"
        )
        print("|---|---|---|---|---|---|")
        for part, (memory, seconds) in empty.items():
            print(
                f"| {part} | {memory:.0f} | {(full[part][0] - memory) / count:.2f} "
                f"| {(full[part][1] - seconds) * 1000 / count:.0f} "
                f"| {(stepped[part][1] - before[part][1]) * 1000 / options.steps:.2f} "
                f"| {(idle[part][1] - full[part][1]) / 20:.3f} |"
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


if __name__ == "__main__":
    main()
