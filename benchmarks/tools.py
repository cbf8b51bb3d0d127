"""Host tools that run side by side: how well they overlap, and how their cost grows with their number."""

from __future__ import annotations

import dataclasses
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.support.measuring import heading, milliseconds, repeat, row, seconds, value
from sandgate import Sandbox

SLOW_CALLS = 6
MANY_CALLS = 200
FORMS = {
    "threads": "with ThreadPoolExecutor(8) as pool:\n    list(pool.map({tool}, range({count})))",
    "gather": "await asyncio.gather(*[{tool}(n) for n in range({count})])",
}
GROWING = {
    "Plain calls": "for n in range({count}): {tool}(n)",
    "Calls from threads": FORMS["threads"],
    "Gathered calls": FORMS["gather"],
    "Records that come back as originals": "{tool}(orders({count}))",
}


@dataclasses.dataclass
class Order:
    number: int


def wait(_: object) -> None:
    time.sleep(1)


TOOLS = {"wait": wait, "quick": lambda _: None, "orders": lambda count: list(map(Order, range(count)))}


def median_of(box: Sandbox, code: str, runs: int) -> float:
    return statistics.median(repeat(partial(value, box, code), runs))


def in_this_process() -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(wait, range(SLOW_CALLS)))


def main() -> None:
    with Sandbox("docker", tools=TOOLS) as docker, Sandbox("wasm", tools=TOOLS) as wasm:
        boxes = {"Docker": docker, "Wasm": wasm}
        heading("Six tools of one second each", "In ms", "One run")
        row("Threads, with no sandbox", milliseconds(seconds(in_this_process)))
        for name, box in boxes.items():
            value(box, "import asyncio\nfrom concurrent.futures import ThreadPoolExecutor")
            for form, code in FORMS.items():
                value(box, code.format(tool="quick", count=SLOW_CALLS))
                taken = median_of(box, code.format(tool="wait", count=SLOW_CALLS), 1)
                row(f"{name}, {form}", milliseconds(taken))
        heading("Ten times the tool calls", "In ms", f"{MANY_CALLS:,}", f"{10 * MANY_CALLS:,}", "Ratio")
        for name, box in boxes.items():
            for what, code in GROWING.items():
                fill = partial(code.format, tool="quick")
                few = median_of(box, fill(count=MANY_CALLS), 3)
                many = median_of(box, fill(count=10 * MANY_CALLS), 1)
                row(f"{what}, {name}", milliseconds(few), milliseconds(many), f"{many / few:.1f}")


if __name__ == "__main__":
    main()
