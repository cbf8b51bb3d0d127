"""Sandgate beside smolagents' DockerExecutor and the bare transport, on one engine and one base image."""

from __future__ import annotations

import argparse
import contextlib
import io
import re
import socket
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import smolagents
from smolagents import DockerExecutor
from smolagents.monitoring import AgentLogger, LogLevel

from benchmarks.support import measuring
from benchmarks.support.floor import bare_round_trip, bare_upload
from benchmarks.support.measuring import MB, heading, repeat, row, seconds, summary
from sandgate import Sandbox
from tests.backends.docker import IMAGE, connect
from tests.docker.wheelhouse import base_with_wheels

THEIRS, OURS, FLOOR = "smolagents on Docker", "Sandgate", "Bare transport"
PLACES = {"native": "native", "docker": "Docker", "wasm": "Wasm"}
# As with a remote engine, or after the server's restart.
ATTACHED = "Docker, attached"
THEIR_IMAGE = "sandgate-benchmark-smolagents"
THEIR_PACKAGES = ["jupyter_kernel_gateway", "jupyter_client", "ipykernel", "numpy"]
POOLED = 'profiles.docker = { backend = "docker", pool_size = 2 }'
# Long enough for the engine to finish removing a container.
REST_SECONDS = 0.4
SHORT_REST_SECONDS = 0.1

Results = dict[str, dict[str, list[float]]]


def build_their_image(engine: Any) -> None:
    """DockerExecutor's own Dockerfile, but for the base and NumPy."""
    lines = [
        f"FROM {base_with_wheels(engine, THEIR_PACKAGES)}",
        f"RUN pip install --break-system-packages {' '.join(THEIR_PACKAGES)}",
        'CMD ["jupyter", "kernelgateway", "--KernelGatewayApp.ip=0.0.0.0", "--KernelGatewayApp.port=8888"]',
    ]
    engine.images.build(fileobj=io.BytesIO("\n".join(lines).encode()), tag=THEIR_IMAGE, rm=True)


@contextlib.contextmanager
def theirs() -> Iterator[Any]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logger = AgentLogger(LogLevel.OFF)
    executor = DockerExecutor([], logger, port=port, image_name=THEIR_IMAGE, build_new_image=False)
    try:
        yield executor
    finally:
        executor.cleanup()


def value_of(box: Any, code: str) -> Any:
    return box.run(code).value if isinstance(box, Sandbox) else box(code).output


def first_result(start: Callable[[], contextlib.AbstractContextManager[Any]]) -> float:
    began = time.perf_counter()
    with start() as box:
        answer = value_of(box, "6 * 7")
        taken = time.perf_counter() - began
    assert str(answer) == "42"
    return taken


def first_result_in_new_process(backend: str) -> float:
    """The clock starts after the imports, as it does for smolagents, and covers the embedded server."""
    return float(subprocess.check_output([sys.executable, "-m", __spec__.name, "--start-once", backend]))


def bare_container(engine: Any) -> float:
    """The engine's own share of a start: from creation to the first byte that Python prints."""
    began = time.perf_counter()
    container = engine.containers.create(IMAGE, ["python3", "-c", "print()"], network_mode="none")
    try:
        output = container.attach(stream=True)
        container.start()
        next(output)
        return time.perf_counter() - began
    finally:
        container.remove(force=True)


def then_rest(start: Callable[[], float], *, of_container: bool = True) -> float:
    taken = start()
    time.sleep(REST_SECONDS if of_container else SHORT_REST_SECONDS)
    return taken


def measure_starts(results: Results, engine: Any, runs: int) -> None:
    with measuring.shared_server() as server, measuring.shared_server(POOLED) as pooled:

        def served(backend: str, by: Any = server, **options: Any) -> Callable[[], float]:
            return partial(first_result, partial(Sandbox, backend, server=by.address, **options))

        starts: dict[str, Callable[[], float]] = {
            "Cold start, native": served("native"),
            "Cold start, native, with NumPy": served("native", packages=["numpy"]),
            "Cold start, native, new server": partial(first_result_in_new_process, "native"),
            "Cold start, Docker": served("docker"),
            "Cold start, Docker, with NumPy": served("docker", packages=["numpy"]),
            "Cold start, Docker, new server": partial(first_result_in_new_process, "docker"),
            "Cold start, Wasm": served("wasm"),
            "Cold start, Wasm, with NumPy": served("wasm", packages=["numpy"]),
            "Cold start, Wasm, new server": partial(first_result_in_new_process, "wasm"),
            # Last, since the pool's refill would slow the start that came next.
            "Warm start, Docker": served("docker", pooled),
        }
        for name, start in starts.items():
            start()
            results[name] = defaultdict(list)
        time.sleep(REST_SECONDS)
        # In turns, so that a change in the machine's speed reaches all alike.
        for _ in range(runs):
            results["Cold start, Docker"][FLOOR].append(then_rest(partial(bare_container, engine)))
            taken = then_rest(partial(first_result, theirs))
            for name, start in starts.items():
                results[name][OURS].append(then_rest(start, of_container="Docker" in name))
                results[name][THEIRS].append(taken)
            time.sleep(REST_SECONDS)


def measure_help(results: Results) -> None:
    for who, arguments in ((OURS, ["-m", "sandgate", "--help"]), (FLOOR, ["-c", "pass"])):
        run = partial(subprocess.check_output, [sys.executable, *arguments])
        results["`sandgate --help`"][who] = repeat(run, 10)


def measure_steps(results: Results, other: Any) -> None:
    with contextlib.ExitStack() as stack:
        boxes = {place: stack.enter_context(Sandbox(backend)) for backend, place in PLACES.items()}
        boxes[ATTACHED] = stack.enter_context(Sandbox("docker", backend_options={"direct_socket": False}))
        to_child, to_container = (stack.enter_context(bare_round_trip(image)) for image in ("", IMAGE))
        ours = {place: partial(box.run, "1 + 1") for place, box in boxes.items()}
        their_step = partial(other, "1 + 1")
        steps: list[Callable[[], object]] = [to_child, *ours.values(), to_container, their_step]
        # In short turns, so that a change in the machine's speed reaches all alike.
        times = {step: (list[float](), list[float]()) for step in steps}
        for step in steps:
            repeat(step, 3 if step is their_step else 100)
        for _ in range(20):
            for step, (at_once, after_pause) in times.items():
                at_once += repeat(step, 3 if step is their_step else 100)
                after_pause += repeat(step, 1, pause=0.1)
        for index, name in enumerate(("Trivial step", "Trivial step after a 100 ms pause")):
            for place, step in ours.items():
                floor = to_container if place == ATTACHED else to_child
                for who, each in ((OURS, step), (FLOOR, floor), (THEIRS, their_step)):
                    results[f"{name}, {place}"][who] = times[each][index]
        calls = "[(time.perf_counter(), tool(), time.perf_counter()) for _ in range(1000)]"
        for place in PLACES.values():
            boxes[place].send_tools({"tool": lambda: None})
            results[f"Host tool call, {place}"] |= {
                OURS: [end - start for start, _, end in boxes[place].run(calls).value],
                FLOOR: times[to_child][0],
            }


def send_array(box: Any, array: np.ndarray) -> float:
    array[-1] += 1
    taken = seconds(lambda: box.send_variables({"array": array}))
    assert float(value_of(box, "float(array[-1])")) == array[-1]
    return taken


def measure_arrays(results: Results, other: Any) -> list[tuple[str, str, str]]:
    small, middling, large = (
        np.random.default_rng().random(size // 8) for size in (800_000, 8 * MB, 100 * MB)
    )
    with measuring.shared_server() as server, contextlib.ExitStack() as stack:
        boxes = {
            PLACES[backend]: stack.enter_context(Sandbox(backend, server=server.address, packages=["numpy"]))
            for backend in ("native", "docker")
        }
        their_times = [send_array(other, small) for _ in range(4)][1:]
        for place, box in boxes.items():
            times = [send_array(box, small) for _ in range(101)][1:]
            results[f"Send a 0.8 MB array, {place}"] |= {OURS: times, THEIRS: their_times}
        upload = stack.enter_context(bare_upload(large.nbytes))
        upload()
        growth = measuring.PeakGrowth(server.process.pid)
        for _ in range(9):
            for place, box in boxes.items():
                results[f"Send a 100 MB array, {place}"][OURS].append(send_array(box, large))
                results[f"Send a 100 MB array, {place}"][FLOOR].append(seconds(upload))
        grown = growth.megabytes()
    try:
        at_eight = f"{8 / send_array(other, middling):.1f} MB/s at 8 MB"
    except Exception as error:
        at_eight = f"{type(error).__name__} at 8 MB"
    rate = 100 / statistics.median(results["Send a 100 MB array, Docker"][OURS])
    return [
        ("Rate of sending a 100 MB array, Docker", at_eight, f"{rate:.0f} MB/s"),
        ("The server's growth meanwhile", "", f"{grown:.0f} MB"),
    ]


def measure_idle(engine: Any, other: Any) -> tuple[str, str, str]:
    with Sandbox("docker") as box:
        ours = measuring.container_of(box)
        other("1 + 1")
        sizes = [f"{measuring.container_megabytes(engine, one):.1f} MB" for one in (other.container.id, ours)]
    return ("Idle Docker sandbox, the cgroup's RSS", *sizes)


@contextlib.contextmanager
def reported(all_results: Results) -> Iterator[Results]:
    """Print the rows that the block measures, and add them to `all_results`."""
    results: Results = defaultdict(lambda: defaultdict(list))
    yield results
    all_results |= results
    for name, times in results.items():
        median = {who: statistics.median(runs) for who, runs in times.items()}
        cells = {who: summary(runs) for who, runs in times.items()}
        faster = f"{median[THEIRS] / median[OURS]:.1f}" if THEIRS in median else ""
        slower = f"{median[OURS] / median[FLOOR]:.1f}" if FLOOR in median else ""
        runs = f"{len(times[OURS]):,}"
        row(name, cells.get(THEIRS, ""), cells[OURS], faster, cells.get(FLOOR, ""), slower, runs)


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    shown = {
        name: times
        for name, times in results.items()
        if THEIRS in times and not re.search("pause|NumPy|attached", name)
    }
    figure = Figure(figsize=(9, 0.55 * len(shown) + 1), layout="constrained")
    axes = figure.subplots()
    for offset, who, colour in ((-0.2, THEIRS, "#9aa5b1"), (0.2, OURS, "#c8691c")):
        medians = [statistics.median(times[who]) for times in shown.values()]
        places = [index + offset for index in range(len(shown))]
        bars = axes.barh(places, [median * 1000 for median in medians], 0.38, color=colour, label=who)
        axes.bar_label(bars, [measuring.milliseconds(median) for median in medians], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="Median in milliseconds, on a logarithmic scale", xlim=(0.1, 20_000))
    axes.set_yticks(range(len(shown)), list(shown))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "sandgate"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=3, help="runs of each kind of start")
    parser.add_argument("--chart", type=Path, help="where to save a chart, as .svg or .png")
    parser.add_argument("--start-once", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.start_once:
        print(first_result(lambda: Sandbox(options.start_once)))
        return

    engine = connect()
    build_their_image(engine)
    print(
        f"{measuring.machine()}; Docker {engine.version()['Version']}; smolagents {smolagents.__version__}."
    )
    titles = THEIRS, OURS, "Times faster", FLOOR, "Times the bare", "Runs"
    heading("Beside smolagents", "Median (p99), in ms", *titles)
    results: Results = {}
    with theirs() as other:
        idle = measure_idle(engine, other)
        with reported(results) as part:
            measure_steps(part, other)
        with reported(results) as part:
            others = [*measure_arrays(part, other), idle]
    with reported(results) as part:
        measure_starts(part, engine, options.starts)
        measure_help(part)
    heading("Rate and memory", "Measure", THEIRS, OURS)
    for cells in others:
        row(*cells)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
