"""The native backend through `Sandbox`: starts, memory and many sessions, each beside its floor."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import psutil

from benchmarks.support.measuring import (
    MB,
    first_result,
    heading,
    milliseconds,
    row,
    seconds,
    shared_server,
    summary,
)
from sandgate import AsyncSandbox, Sandbox

RUNS = 30
COLD_RUNS = 8
# A shared server keeps no spare sandbox unless it has a pool, and each profile has its own fork servers.
CONFIG = """
[profiles.native]
backend = "native"
[profiles.pandas]
backend = "native"
settings.preload = ["pandas"]
""" + "".join(f'[profiles.cold{n}]\nbackend = "native"\n' for n in range(COLD_RUNS))
EMPTY = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev"]
EMPTY += [sys.executable, "-I", "-S", "-c", ""]
IMPORT = [sys.executable, "-c", "import pandas"]


def compare(name: str, own: Callable[[], float], floor_name: str, floor: list[str], runs: int) -> None:
    times, floors = [], []
    for _ in range(runs):
        floors.append(seconds(lambda: subprocess.run(floor, check=True)))
        # The kernel takes a namespace apart after its processes have gone.
        time.sleep(0.05)
        times.append(own())
        time.sleep(0.05)
    ratio = statistics.median(times) / statistics.median(floors)
    verdict = f"{ratio:.1f} times as long" if ratio >= 1 else f"{1 / ratio:.1f} times faster"
    row(name, summary(times), floor_name, summary(floors), verdict)


def starts(address: str) -> None:
    def start(profile: str, code: str = "1 + 1") -> float:
        return first_result(partial(Sandbox, profile, server=address), code)

    heading("Native starts", "To the first result, with no pool", "ms", "Floor", "ms", "Ratio")
    plain, preloaded = partial(start, "native"), partial(start, "pandas", "import pandas\n1 + 1")
    cold, empty = iter(range(COLD_RUNS)), "An empty Python under bubblewrap"
    plain()
    preloaded()
    compare("A sandbox", plain, empty, EMPTY, RUNS)
    compare("With pandas preloaded", preloaded, '`python -c "import pandas"`', IMPORT, RUNS // 2)
    first = "A profile's first, which also starts its fork server"
    compare(first, lambda: start(f"cold{next(cold)}"), empty, EMPTY, COLD_RUNS)


def megabytes_each(processes: set[psutil.Process], count: int) -> tuple[str, str]:
    """The memory that is private, and that with a fair share of the rest."""
    used = [process.memory_full_info() for process in processes]
    return f"{sum(m.uss for m in used) / count / MB:.1f}", f"{sum(m.pss for m in used) / count / MB:.1f}"


def idle_memory(address: str, server: psutil.Process, count: int = 20) -> None:
    heading("Native memory", "For each, in MB", "Private", "With its share of the rest")
    before = set(server.children(recursive=True))
    with contextlib.ExitStack() as stack:
        boxes = [stack.enter_context(Sandbox("pandas", server=address)) for _ in range(count)]
        for name, code in (
            ("An idle sandbox with pandas, with its process 1", "import pandas"),
            (
                "The same after a groupby",
                "pandas.DataFrame({'a': [1, 1], 'b': [2, 3]}).groupby('a').sum().size",
            ),
        ):
            assert all(box.run(code).error is None for box in boxes)
            row(name, *megabytes_each(set(server.children(recursive=True)) - before, count))
    waiting = [*IMPORT[:2], "import pandas; print(flush=True); input()"]
    with subprocess.Popen(waiting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as plain:
        plain.stdout.readline()
        row("Floor: a plain Python with pandas", *megabytes_each({psutil.Process(plain.pid)}, 1))
        plain.communicate(b"\n")


def available() -> int:
    """Unlike any process's own figure, this also covers the kernel's part."""
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024


async def many(address: str, server: psutil.Process, count: int) -> None:
    heading("Native sessions", f"{count:,} at once on one server", "")
    slots = asyncio.Semaphore(16)
    boxes: list[AsyncSandbox] = []

    async def open_one(number: int) -> AsyncSandbox:
        async with slots:
            boxes.append(box := await AsyncSandbox("native", server=address).__aenter__())
            await box.run(f"mine = {number}; open('mine', 'w').write(str(mine))")
            return box

    async def is_right(number: int, box: AsyncSandbox) -> bool:
        async with slots:
            return (await box.run("mine, open('mine').read()")).value == (number, str(number))

    async def close(box: AsyncSandbox) -> None:
        async with slots:
            await box.close()

    async def run_isolated(number: int) -> None:
        async with slots, AsyncSandbox("native", server=address) as box:
            assert (await box.run(f"{number} * 2")).value == number * 2

    before, free, resident = set(server.children(recursive=True)), available(), server.memory_info().rss
    began = time.perf_counter()
    try:
        opened = await asyncio.gather(*map(open_one, range(count)))
        row("Time to open them all, and run a step in each", f"{time.perf_counter() - began:.1f} s")
        right = await asyncio.gather(*map(is_right, range(count), opened))
        row("Answered with their own variable and file", f"{sum(right):,}")
        private, _ = megabytes_each(set(server.children(recursive=True)) - before, count)
        row("Private memory of each", f"{private} MB")
        row("The server's growth for each", f"{(server.memory_info().rss - resident) / count / MB:.2f} MB")
        row("The machine's growth for each", f"{(free - available()) / count / MB:.1f} MB")
        row("The server's descriptors", f"{server.num_fds():,}")
        server.cpu_percent()
        await asyncio.sleep(5)
        row("The server's use of a core while they idle", f"{server.cpu_percent():.1f}%")
    finally:
        await asyncio.gather(*map(close, boxes))
    runs, began = count // 4, time.perf_counter()
    await asyncio.gather(*map(run_isolated, range(runs)))
    each = (time.perf_counter() - began) / runs
    row("Isolated runs a second: start, run and end", f"{1 / each:.0f} ({milliseconds(each)} ms each)")

    async def run_empty() -> None:
        async with slots:
            await asyncio.to_thread(subprocess.run, EMPTY, check=True)

    began = time.perf_counter()
    await asyncio.gather(*(run_empty() for _ in range(runs)))
    row("Floor: empty Pythons under bubblewrap a second", f"{runs / (time.perf_counter() - began):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    sessions = parser.parse_args().sessions
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with shared_server(CONFIG) as server:
        process = psutil.Process(server.process.pid)
        starts(server.address)
        idle_memory(server.address, process)
        asyncio.run(many(server.address, process, sessions))


if __name__ == "__main__":
    main()
