"""What the benchmarks share: clocks, percentiles, memory readings and Markdown tables."""

from __future__ import annotations

import contextlib
import math
import os
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from sandgate import Sandbox
from tests.services import ServerProcess

MB = 1_000_000


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def repeat(action: Callable[[], object], runs: int, pause: float = 0) -> list[float]:
    times = []
    for _ in range(runs):
        if pause:
            time.sleep(pause)
        times.append(seconds(action))
    return times


def medians(measure: Callable[[], Sequence[float]], runs: int) -> list[float]:
    """`measure` times each variant once. So they take turns, and a busy moment slows all alike."""
    return [statistics.median(times) for times in zip(*(measure() for _ in range(runs)), strict=True)]


def value(box: Sandbox, code: str) -> Any:
    """A step that fails must not pass for a quick one."""
    result = box.run(code)
    if result.error is not None:
        raise RuntimeError(result.error.message)
    return result.value


def first_result(start: Callable[[], Sandbox], code: str = "1") -> float:
    """From asking for a sandbox to its first step's result."""
    began = time.perf_counter()
    with start() as box:
        value(box, code)
        return time.perf_counter() - began


def summary(times: Sequence[float]) -> str:
    """The median and the 99th percentile, which for under 100 runs is the slowest."""
    p99 = sorted(times)[math.ceil(len(times) * 0.99) - 1]
    return f"{milliseconds(statistics.median(times))} ({milliseconds(p99)})"


def milliseconds(duration: float) -> str:
    number = duration * 1000
    return f"{number:,.{0 if number >= 100 else 1 if number >= 10 else 2}f}"


def heading(title: str, *cells: str) -> None:
    """Start a table, under a title by which docs/benchmarks.md explains it."""
    print(f"\n### {title}\n")
    row(*cells)
    print("|" + "---|" * len(cells), flush=True)


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    # Machines with the same number of cores differ severalfold, and so do all the times that are CPU-bound.
    pace = statistics.median(repeat(lambda: sum(i * i for i in range(100_000)), 21))
    state = f"load {os.getloadavg()[0]:.1f} at the start; the yardstick takes {milliseconds(pace)} ms"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{os.cpu_count()} cores of {model[1] if model else 'an unnamed processor'}"
    return f"{cores}, {memory:.0f} GiB, {system}; {state}"


@contextlib.contextmanager
def shared_server(config: str = "") -> Iterator[ServerProcess]:
    with tempfile.TemporaryDirectory() as folder, ServerProcess(Path(folder), config) as server:
        yield server


class PeakGrowth:
    """How far a process's resident memory rises above where it is now, by Linux's high-water mark."""

    def __init__(self, pid: int) -> None:
        self._process = Path("/proc", str(pid))
        (self._process / "clear_refs").write_text("5")
        self._start = self._peak()

    def _peak(self) -> int:
        return int((self._process / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    def megabytes(self) -> float:
        return (self._peak() - self._start) / MB


def processor_seconds(process: psutil.Process) -> float:
    """Of all its threads, to the nanosecond. `cpu_times` counts in hundredths of a second."""
    # The id that clock_getcpuclockid gives on Linux.
    return time.clock_gettime(~process.pid << 3 | 2)


def container_of(box: Sandbox) -> str:
    """The engine names a container's host by the start of its id."""
    return str(value(box, "__import__('os').uname().nodename"))


def container_megabytes(engine: Any, container_id: str) -> float:
    """The anonymous memory of the container's cgroup, which version 1 calls RSS."""
    stats = engine.api.stats(container_id, stream=False)["memory_stats"]["stats"]
    return float(stats.get("anon", stats.get("total_rss"))) / MB
