"""Times the Wasm backend through SandboxExecutor, after preparation.

python benchmarks/wasm.py [--starts N] [--steps N] [--packages bs4 numpy]
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from sandgate import SandboxExecutor

BULK_BYTES = 50_000_000


def first_result(packages: Sequence[str] = (), code: str = "1") -> float:
    began = time.perf_counter()
    with SandboxExecutor("wasm", packages=packages) as executor:
        executor(code)
        return time.perf_counter() - began


def first_result_in_new_process() -> float:
    """The clock starts after the imports, and covers the embedded server's own start."""
    return float(subprocess.check_output([sys.executable, __file__, "--once"]))


def timed(action: Callable[[], object], pause: float = 0) -> Callable[[], float]:
    def measure() -> float:
        time.sleep(pause)
        began = time.perf_counter()
        action()
        return time.perf_counter() - began

    return measure


def report(name: str, measure: Callable[[], float], runs: int) -> None:
    times = sorted(measure() * 1000 for _ in range(runs))
    print(
        f"| {name} | {statistics.median(times):.2f} | {times[0]:.2f} | {times[-1]:.2f} | {runs} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=9)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--packages", nargs="*", default=["bs4", "numpy"], help="import names")
    parser.add_argument("--once", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.once:
        print(first_result())
        return

    first_result()
    print("| Wasm, in ms | Median | Least | Most | Runs |\n|---|---|---|---|---|")
    report("Cold start to first result, server running", first_result, options.starts)
    report("The same, with the embedded server's start", first_result_in_new_process, options.starts)
    for name in options.packages:
        first_result([name])
        report(f"Cold start with {name}", lambda name=name: first_result([name]), options.starts)
        imported = lambda name=name: first_result([name], f"import {name}")  # noqa: E731
        report(f"Cold start and `import {name}`", imported, options.starts)

    with SandboxExecutor("wasm") as executor:
        step = timed(lambda: executor("1 + 1"))
        for _ in range(200):
            step()
        report("Trivial step, back to back", step, options.steps)
        report("Trivial step, after a 100 ms pause", timed(lambda: executor("1 + 1"), 0.1), 30)
        data = bytes(BULK_BYTES)
        report("Write a 50 MB file", timed(lambda: executor.write_file("bulk", data)), 5)
        report("Read a 50 MB file", timed(lambda: executor.read_file("bulk")), 5)


if __name__ == "__main__":
    main()
