"""Many sessions at once, and how time and memory grow with ten times the work."""

from __future__ import annotations

import argparse
import os
import secrets
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from benchmarks.support import measuring
from benchmarks.support.measuring import MB, heading, row, seconds, summary
from sandgate import Sandbox
from tests.backends.docker import connect

LOAD_SECONDS = 4
SESSIONS = {"native": [8, 200], "docker": [8, 40]}
Work = Callable[[Sandbox, int], Callable[[], object]]


def drive(box: Sandbox, until: float) -> tuple[list[float], int]:
    """Return each step's time, and how many results were not this session's next."""
    times, wrong = [], 0
    while (began := time.perf_counter()) < until:
        result = box.run("count += 1\nprint(owner)\n[owner, count]")
        times.append(time.perf_counter() - began)
        wrong += (result.value, result.logs) != (
            [box.session_id, len(times)],
            f"{box.session_id}\n",
        )
    return times, wrong


def load(backend: str, sessions: int) -> int:
    """Return the number of wrong results and sandboxes left."""
    name = f"load-{secrets.token_hex(4)}"
    config = f'server_id = "{name}"\nprofiles.{backend}.backend = "{backend}"'
    boxes: list[Sandbox] = []

    def start(_: int) -> None:
        boxes.append(box := Sandbox(backend, server=server.address, progress=False))
        box.send_variables({"owner": box.session_id, "count": 0})
        # A session's first step also opens its stream.
        box.run("pass")

    with measuring.shared_server(config) as server, ThreadPoolExecutor(sessions) as threads:
        process = psutil.Process(server.process.pid)
        Sandbox(backend, server=server.address, progress=False).close()
        idle = len(process.children(recursive=True))
        try:
            opening = seconds(lambda: list(threads.map(start, range(sessions))))
            before, began = measuring.processor_seconds(process), time.perf_counter()
            outcomes = list(threads.map(partial(drive, until=began + LOAD_SECONDS), boxes))
            used, lasted = measuring.processor_seconds(process) - before, time.perf_counter() - began
            resident = process.memory_info().rss / MB
        finally:
            list(threads.map(Sandbox.close, boxes))
        left = len(connect().api.containers(all=True, filters={"label": f"sandgate.server={name}"}))
        left += max(len(process.children(recursive=True)) - idle, 0)
    times = [taken for each, _ in outcomes for taken in each]
    wrong = sum(count for _, count in outcomes)
    rates = (f"{len(times) / spent:,.0f}" for spent in (lasted, used))
    row(f"{sessions}, {backend}", f"{opening:.1f}", *rates, summary(times), f"{resident:.0f}", wrong, left)
    return wrong + left


def echo(make: Callable[[int], object]) -> Work:
    def prepare(box: Sandbox, size: int) -> Callable[[], object]:
        value = make(size)

        def there_and_back() -> None:
            box.send_variables({"value": value})
            assert box.get_variable("value") == value

        return there_and_back

    return prepare


def copy_file(box: Sandbox, size: int) -> Callable[[], object]:
    data = os.urandom(size)

    def there_and_back() -> None:
        box.write_file("file", data)
        assert box.read_file("file") == data

    return there_and_back


def print_lines(box: Sandbox, lines: int) -> Callable[[], object]:
    return lambda: box.run(f"for _ in range({lines}): print('x' * 99)", on_output=len)


def run_steps(box: Sandbox, steps: int) -> Callable[[], object]:
    return lambda: all(box.run("1 + 1") for _ in range(steps))


GROWTH: list[tuple[str, int, Work]] = [
    ("A value of bytes, there and back", 10 * MB, echo(os.urandom)),
    (
        "A list of rows, there and back",
        20_000,
        echo(lambda rows: [{"id": n, "name": f"n{n}"} for n in range(rows)]),
    ),
    ("A file of bytes, there and back", 20 * MB, copy_file),
    ("Lines of streamed output", 50_000, print_lines),
    ("Steps", 200, run_steps),
]


def grow(name: str, usual: int, work: Work) -> None:
    times, peaks = [], []
    # A long trial varies little.
    for size, runs in ((usual, 3), (10 * usual, 1)):
        trials = [trial(work, size) for _ in range(runs)]
        taken, *grown = (statistics.median(column) for column in zip(*trials, strict=True))
        times.append(taken)
        peaks.append(grown)
    memory = [f"{small:.0f}; {large:.0f}" for small, large in zip(*peaks, strict=True)]
    row(
        name,
        f"{usual:,}",
        "; ".join(map(measuring.milliseconds, times)),
        f"{times[1] / times[0]:.1f}",
        *memory,
    )


def trial(work: Work, size: int) -> tuple[float, float, float]:
    with measuring.shared_server() as server, Sandbox("native", server=server.address) as box:
        work(box, 10)()
        action = work(box, size)
        client, served = measuring.PeakGrowth(os.getpid()), measuring.PeakGrowth(server.process.pid)
        return seconds(action), client.megabytes(), served.megabytes()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for backend, counts in SESSIONS.items():
        parser.add_argument(f"--{backend}", type=int, nargs="*", default=counts, metavar="SESSIONS")
    options = parser.parse_args()
    connect().close()
    heading(
        "Many sessions",
        "Sessions",
        "Opening all, s",
        "Steps a second",
        "Steps a second of the server's CPU",
        "Step, ms (p99)",
        "Server, MB",
        "Wrong results",
        "Containers or processes left",
    )
    faults = sum(load(backend, count) for backend in SESSIONS for count in getattr(options, backend))
    heading(
        "Ten times the work",
        "Work",
        "Usual size",
        "ms at 1 and 10 times",
        "Ratio",
        "Client's growth, MB",
        "Server's growth, MB",
    )
    for name, usual, work in GROWTH:
        grow(name, usual, work)
    return 1 if faults else 0


if __name__ == "__main__":
    raise SystemExit(main())
