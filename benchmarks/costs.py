"""Where the time goes: the processor time that each process spends on one operation."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil

from benchmarks.support import measuring
from benchmarks.support.floor import bare_round_trip, bare_upload
from benchmarks.support.measuring import heading, repeat, row
from sandgate import Sandbox
from tests.backends.docker import connect

CALLS = 100
STEPS = 2000
# The processes of the client, the server, the engine and the guest.
Groups = list[list[psutil.Process]]


def local_processes() -> Groups:
    (server,) = psutil.Process().children()
    return [[psutil.Process()], [server], [], server.children(recursive=True)]


def docker_processes(container: str) -> Groups:
    first = psutil.Process(connect().api.inspect_container(container)["State"]["Pid"])
    daemons = [process for process in psutil.process_iter(["name"]) if process.info["name"] == "dockerd"]
    shim = psutil.Process(first.ppid())
    return [*local_processes()[:2], [*daemons, shim], [first, *first.children(recursive=True)]]


def measure(name: str, groups: Groups, action: Callable[[], object], runs: int, per_run: int = 1) -> None:
    def used() -> list[float]:
        return [sum(map(measuring.processor_seconds, group)) for group in groups]

    repeat(action, runs // 4)
    before, times, after = used(), repeat(action, runs), used()
    costs = [(end - start) / runs for start, end in zip(before, after, strict=True)]
    row(name, *(measuring.milliseconds(cost / per_run) for cost in (statistics.median(times), *costs)))


def send_changed(box: Sandbox, array: np.ndarray) -> None:
    array[0] += 1
    box.send_variables({"array": array})


def measure_all(place: str, box: Sandbox, groups: Groups) -> None:
    measure(f"Trivial step, {place}", groups, lambda: box.run("1 + 1"), STEPS)
    box.send_tools({"tool": lambda: None})
    calls = f"for _ in range({CALLS}): tool()"
    measure(f"Host tool call, {place}", groups, lambda: box.run(calls), 12, CALLS)
    for megabytes, runs in ((0.8, 100), (100, 4)):
        array = np.ones(int(megabytes * measuring.MB) // 8)
        measure(f"Send a {megabytes} MB array, {place}", groups, partial(send_changed, box, array), runs)


def main() -> None:
    connect().close()
    heading("Where the time goes", "In ms", "Median", "Client's CPU", "Server's", "Engine's", "Guest's")
    with bare_round_trip() as round_trip:
        measure("Bare transport", local_processes(), round_trip, STEPS)
    with bare_upload(100 * measuring.MB) as upload:
        measure("Bare upload of 100 MB", local_processes(), upload, 4)
    with Sandbox("wasm") as box:
        measure("Trivial step, Wasm", local_processes(), lambda: box.run("1 + 1"), STEPS)
    with Sandbox("native", packages=["numpy"]) as box:
        measure_all("native", box, local_processes())
    with Sandbox("docker", packages=["numpy"]) as box:
        measure_all("Docker", box, docker_processes(measuring.container_of(box)))
    with Sandbox("docker", backend_options={"direct_socket": False}) as box:
        groups = docker_processes(measuring.container_of(box))
        measure("Trivial step, Docker, attached", groups, lambda: box.run("1 + 1"), STEPS)


if __name__ == "__main__":
    main()
