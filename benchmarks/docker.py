"""Measures the Docker backend through SandboxExecutor, beside a bare container on the same engine.

eval "$(scripts/docker-engine env)"
python benchmarks/docker.py [--starts N] [--sessions 100] [--packages pandas] [--smolagents IMAGE]
"""

from __future__ import annotations

import sys

# This file's folder comes first on the path, where its name would hide the SDK.
sys.path.pop(0)

import argparse
import contextlib
import itertools
import os
import secrets
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import docker

from executor_server.backends.docker import DockerSettings
from sandgate import SandboxExecutor

BULK_BYTES = 50_000_000
MARK = f"benchmark={secrets.token_hex(4)}"
# The embedded server keeps a spare for a run of equal sessions, and these starts are to be cold.
MEMORY_MB = itertools.count(1024)


def executor(packages: Sequence[str] = ()) -> SandboxExecutor:
    options = {"container_run_kwargs": {"labels": [MARK]}}
    return SandboxExecutor(
        "docker", packages=packages, memory_mb=next(MEMORY_MB), backend_options=options, progress=False
    )


def first_result(packages: Sequence[str] = (), code: str = "1") -> float:
    began = time.perf_counter()
    with executor(packages) as sandbox:
        sandbox(code)
        return time.perf_counter() - began


def bare_container(engine: docker.DockerClient) -> float:
    """The engine's own share: from creation to the first byte that Python prints."""
    began = time.perf_counter()
    container = engine.containers.create(
        DockerSettings().image, ["python3", "-c", "print()"], network_mode="none"
    )
    try:
        output = container.attach(stream=True)
        container.start()
        next(output)
        return time.perf_counter() - began
    finally:
        container.remove(force=True)


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def megabytes(container: Any) -> float:
    """As `docker stats` counts it."""
    memory = container.stats(stream=False, one_shot=True)["memory_stats"]
    return float(memory["usage"] - memory["stats"].get("inactive_file", 0)) / 1e6


def report(name: str, samples: Sequence[float], unit: str = "ms") -> None:
    figures = [sample * 1000 if unit == "ms" else sample for sample in samples]
    cells = " | ".join(f"{pick(figures):.2f}" for pick in (statistics.median, min, max))
    print(f"| {name}, {unit} | {cells} | {len(figures)} |", flush=True)


def many_at_once(engine: docker.DockerClient, count: int) -> None:
    def work(number: int) -> SandboxExecutor:
        sandbox = executor()
        sandbox(f"mine = {number}")
        return sandbox

    with ThreadPoolExecutor(count) as threads:
        began = time.perf_counter()
        sandboxes = list(threads.map(work, range(count)))
        report(f"Start {count} sessions at once", [time.perf_counter() - began], "s")
        answers = list(threads.map(lambda sandbox: sandbox("mine").output, sandboxes))
        idle = engine.containers.list(filters={"label": MARK}, sparse=True)
        report("Memory of an idle container", [megabytes(container) for container in idle], "MB")
        report("End them all", [timed(lambda: list(threads.map(SandboxExecutor.cleanup, sandboxes)))], "s")
    if answers != list(range(count)):
        sys.exit("A result was lost or crossed.")


def smolagents(image: str, starts: int) -> None:
    from smolagents import AgentLogger, DockerExecutor, LogLevel

    firsts, steps, memory = [], [], []
    for _ in range(starts):
        began = time.perf_counter()
        theirs = DockerExecutor([], AgentLogger(LogLevel.OFF), image_name=image, build_new_image=False)
        with contextlib.ExitStack() as stack:
            stack.callback(theirs.container.remove, force=True)
            theirs("1")
            firsts.append(time.perf_counter() - began)
            steps += [timed(lambda theirs=theirs: theirs("1 + 1")) for _ in range(20)]
            memory.append(megabytes(theirs.container))
    report("smolagents' DockerExecutor: cold start", firsts)
    report("smolagents' DockerExecutor: trivial step", steps)
    report("smolagents' DockerExecutor: idle container", memory, "MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--starts", type=int, default=9)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--sessions", type=int, default=20, help="how many run at once")
    parser.add_argument("--packages", nargs="*", default=["pandas"], help="import names")
    parser.add_argument(
        "--smolagents", metavar="IMAGE", help="also time DockerExecutor on this gateway image"
    )
    options = parser.parse_args()
    engine = docker.from_env()

    first_result()
    print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores\n")
    print("| Docker | Median | Least | Most | Runs |\n|---|---|---|---|---|")
    bare, cold = zip(*((bare_container(engine), first_result()) for _ in range(options.starts)), strict=True)
    report("A bare container's first byte", bare)
    report("Cold start to first result, server running", cold)
    for name in options.packages:
        first_result([name])
        report(f"Cold start with {name}", [first_result([name]) for _ in range(options.starts)])
        imported = [first_result([name], f"import {name}") for _ in range(options.starts)]
        report(f"Cold start and `import {name}`", imported)
    with executor() as sandbox:
        report("Trivial step", [timed(lambda: sandbox("1 + 1")) for _ in range(options.steps)])
        data = bytes(BULK_BYTES)
        report("Write a 50 MB file", [timed(lambda: sandbox.write_file("bulk", data)) for _ in range(5)])
        report("Read a 50 MB file", [timed(lambda: sandbox.read_file("bulk")) for _ in range(5)])
    many_at_once(engine, options.sessions)
    if options.smolagents:
        smolagents(options.smolagents, min(options.starts, 3))

    deadline = time.monotonic() + 60
    while left := engine.api.containers(all=True, filters={"label": MARK}):
        if time.monotonic() > deadline:
            sys.exit(f"{len(left)} containers were left behind.")
        time.sleep(0.2)


if __name__ == "__main__":
    main()
