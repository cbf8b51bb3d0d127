"""What a busy tenant costs a quiet one, on one shared server."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.synchronize import Barrier

from benchmarks.support import measuring
from benchmarks.support.measuring import heading, milliseconds, row, summary
from executor_server.auth.tokens import TokenFile
from sandgate import Client

SESSIONS = 24
NEIGHBOURS = 4
ROUNDS = 3
STEP_SECONDS = 0.7
BUSY_LOOP = "while True: pass"
FLOODS = {
    "Lines of 100 characters": "while True: print('x' * 99)",
    "Lines of 100,000": "while True: print('x' * 99_999)",
    "A progress line": "while True: print('\\r' + 'x' * 99, end='', flush=True)",
}
# The busy tenant has a process of its own, so that it does not compete for the quiet one's GIL.
PROCESSES = multiprocessing.get_context("spawn")


def open_sessions(address: str, token: str, meet: Barrier) -> None:
    with Client(address, token=token) as client, ThreadPoolExecutor(SESSIONS) as threads:
        for _ in range(ROUNDS):
            meet.wait()
            for session in list(
                threads.map(lambda _: client.create_session(progress=False), range(SESSIONS))
            ):
                threads.submit(session.close)
            while client.list_sessions():
                time.sleep(0.05)
            meet.wait()


def run_neighbours(address: str, token: str, meet: Barrier) -> None:
    with Client(address, token=token) as client, ThreadPoolExecutor(NEIGHBOURS) as threads:
        sessions = [client.create_session(progress=False) for _ in range(NEIGHBOURS)]
        for code in [BUSY_LOOP, *FLOODS.values()] * ROUNDS:
            steps = [threads.submit(session.run, code, on_output=len) for session in sessions]
            while not all(session.running for session in client.list_sessions()):
                time.sleep(0.01)
            meet.wait()
            meet.wait()
            for session in sessions:
                session.interrupt()
            for step in steps:
                assert step.result().error.kind == "interrupted"
        for session in sessions:
            session.close()


@contextlib.contextmanager
def two_tenants(backend: str, busy: object) -> Iterator[tuple[Client, Barrier]]:
    """Give the quiet tenant's client, and the barrier at which it meets the busy one."""
    config = f'tokens_file = "tokens.json"\nprofiles.{backend}.backend = "{backend}"'
    with measuring.shared_server(config) as server:
        tokens = TokenFile(server.folder / "tokens.json")
        quiet, loud = (tokens.add(name, admin=False, note="")[1] for name in ("quiet", "busy"))
        meet = PROCESSES.Barrier(2, timeout=300)
        process = PROCESSES.Process(target=busy, args=(server.address, loud, meet), daemon=True)
        process.start()
        with Client(server.address, token=quiet) as client:
            yield client, meet
        process.join()


def start(client: Client) -> float:
    began = time.perf_counter()
    with client.create_session(progress=False) as session:
        session.run("1")
        return time.perf_counter() - began


def starts(backend: str) -> None:
    usual, beside = [], []
    with two_tenants(backend, open_sessions) as (client, meet):
        start(client)
        while not meet.n_waiting:
            time.sleep(0.05)
        for _ in range(ROUNDS):
            usual += [start(client) for _ in range(2)]
            meet.wait()
            # Long enough for all the requests to arrive, and for few of them to end.
            time.sleep(max(min(usual), 0.03))
            beside.append(start(client))
            meet.wait()
    alone, crowded = statistics.median(usual), statistics.median(beside)
    row(backend, milliseconds(alone), milliseconds(crowded), f"{crowded / alone:.1f}")


def steps(backend: str) -> None:
    times: dict[str, list[float]] = {name: [] for name in ("", *FLOODS)}
    with two_tenants(backend, run_neighbours) as (client, meet), client.create_session() as session:
        for name in list(times) * ROUNDS:
            meet.wait()
            until = time.perf_counter() + STEP_SECONDS
            while time.perf_counter() < until:
                times[name] += measuring.repeat(lambda: session.run("1 + 1"), 1, pause=0.005)
            meet.wait()
    for name in FLOODS:
        ratio = statistics.median(times[name]) / statistics.median(times[""])
        row(name, summary(times[""]), summary(times[name]), f"{ratio:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["native", "docker"], help="the first runs the floods")
    backends = parser.parse_args().backends
    heading("A start beside a busy tenant", "Backend", "Alone, ms", f"Beside {SESSIONS} starts, ms", "Ratio")
    for backend in backends:
        starts(backend)
    heading("A step beside floods", "The floods print", "Beside busy loops, ms", "Beside floods, ms", "Ratio")
    steps(backends[0])


if __name__ == "__main__":
    main()
