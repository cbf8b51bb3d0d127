"""What checkpoints, forks and `recover` cost, each beside its floor in the same sandbox."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable

from benchmarks.support.measuring import (
    first_result,
    heading,
    medians,
    milliseconds,
    row,
    seconds,
    shared_server,
    value,
)
from sandgate import Sandbox

RUNS = 5
SIZES_MB = (8, 80)
MEMORY_MB = 2048
# As long as a quick model thinks, which is ample for a small state to be saved.
PAUSE_SECONDS = 0.1
SETTLE_SECONDS = 0.75
FRAME = """
import pickle, time, numpy, pandas
frame = None
frame = pandas.DataFrame(numpy.random.default_rng(0).random(({megabytes} * 12_500, 10)))
"""
# pandas for Wasm comes only from Pyodide's own site, and a benchmark must run without it.
COLUMNS = """
import array, pickle, time
frame = None
frame = {{name: array.array("d", [0.5]) * ({megabytes} * 12_500) for name in "abcdefghij"}}
"""
PICKLE_BOTH_WAYS = """
began = time.perf_counter()
pickle.loads(pickle.dumps(frame, 5))
time.perf_counter() - began
"""
SMALL = "rows = list(range(1000))\nopen('notes.txt', 'w').write('notes')"


def warm_medians(measure: Callable[[], tuple[float, ...]], runs: int = RUNS) -> list[float]:
    measure()
    return medians(measure, runs)


def beside(duration: float, floor: float) -> str:
    return f"{milliseconds(duration)} ({duration / floor:.2f}x)"


def going_back(backend: str) -> None:
    ways = set()

    def measure() -> tuple[float, float, float]:
        floor = value(box, PICKLE_BOTH_WAYS)
        began = time.perf_counter()
        with box.checkpoint() as checkpoint:
            taking = time.perf_counter() - began
            ways.add("Exact" if checkpoint.exact else "By value")
            value(box, "del frame")
            restoring = seconds(lambda: (box.restore(checkpoint), value(box, "len(frame)")))
        # The processes that have ended would otherwise slow the floor.
        time.sleep(PAUSE_SECONDS)
        return floor, taking, restoring

    fill, packages = (COLUMNS, []) if backend == "wasm" else (FRAME, ["pandas"])
    with Sandbox(backend, packages=packages, memory_mb=MEMORY_MB) as box:
        for megabytes in SIZES_MB:
            value(box, fill.format(megabytes=megabytes))
            floor, *costs = warm_medians(measure)
            way = " and ".join(ways)
            row(backend, megabytes, way, milliseconds(floor), *(beside(cost, floor) for cost in costs))


def forking(backend: str, server: str | None) -> None:
    def settled(make: Callable[[], Sandbox]) -> float:
        # Each variant must find the last sandbox gone, and any spare one ready.
        time.sleep(SETTLE_SECONDS)
        return first_result(make)

    with (new := functools.partial(Sandbox, backend, server=server))() as box:
        value(box, SMALL)
        start, fork = warm_medians(lambda: (settled(new), settled(box.fork)))
    row(
        f"{backend}, {'no pool' if server else 'with a spare sandbox'}",
        milliseconds(start),
        beside(fork, start),
    )


def recovering(backend: str) -> None:
    def after_a_pause(box: Sandbox) -> float:
        value(box, "rows.append(0)")
        time.sleep(PAUSE_SECONDS)
        duration = seconds(lambda: value(box, "len(rows)"))
        time.sleep(PAUSE_SECONDS / 2)
        return duration

    with (
        Sandbox(backend) as plain,
        Sandbox(backend, recover=True) as saved,
        Sandbox(backend, rollback_on_error=True) as undone,
    ):
        for box in (plain, saved, undone):
            value(box, SMALL)
        floor, *costs = warm_medians(lambda: tuple(map(after_a_pause, (plain, saved, undone))), 11)
    row(backend, milliseconds(floor), *(beside(cost, floor) for cost in costs))


def main() -> None:
    os.environ["SANDGATE_PYODIDE_URL"] = "off"
    backends = sys.argv[1:] or ["native", "docker", "wasm"]
    columns = "Data, MB", "Way", "Pickled both ways inside", "checkpoint", "restore and a step"
    heading("Going back", "Median, in ms", *columns)
    for backend in backends:
        going_back(backend)
    heading("A fork of a small session", "Median to the first result, in ms", "A new sandbox", "fork")
    with shared_server("".join(f'[profiles.{name}]\nbackend = "{name}"\n' for name in backends)) as server:
        for backend in backends:
            forking(backend, server.address)
            forking(backend, None)
    heading("A step after a pause", "Median, in ms", "By default", "recover", "rollback_on_error")
    for backend in backends:
        recovering(backend)


if __name__ == "__main__":
    main()
