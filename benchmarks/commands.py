"""What a command costs beside `subprocess.run` in the same sandbox, and how its streams scale."""

from __future__ import annotations

import socket
import statistics
import sys
from functools import partial

from benchmarks.support.measuring import (
    MB,
    PeakGrowth,
    heading,
    milliseconds,
    repeat,
    row,
    seconds,
    shared_server,
)
from sandgate import Sandbox

ROUNDS, RUNS = 10, 50
SIZES = (5 << 20, 50 << 20)
INSIDE = f"""
import subprocess, time
times = []
for _ in range({RUNS}):
    began = time.perf_counter()
    subprocess.run(["true"], capture_output=True)
    times.append(time.perf_counter() - began)
times
"""
SINK = """
import socket
with socket.create_server(("127.0.0.1", 18000)) as server:
    while True:
        with server.accept()[0] as peer:
            while peer.recv(1 << 20):
                pass
"""


def overhead(backend: str) -> None:
    with Sandbox(backend) as box:
        first = seconds(lambda: box.exec(["true"]))
        inside, outside = [], []
        for _ in range(ROUNDS):
            inside += box.run(INSIDE).value
            outside += repeat(lambda: box.exec(["true"]), RUNS)
    floor, cost = statistics.median(inside), statistics.median(outside)
    row(backend, *map(milliseconds, (floor, cost, cost - floor, first)))


def through_a_port(box: Sandbox, data: bytes) -> None:
    with box.forward_port(18000) as address:
        host, port = address.split(":")
        with socket.create_connection((host, int(port))) as peer:
            peer.sendall(data)
            peer.shutdown(socket.SHUT_WR)
            peer.recv(1)


def streams(backend: str) -> None:
    config = f'[profiles.{backend}]\nbackend = "{backend}"'
    with shared_server(config) as server, Sandbox(backend, server=server.address) as box:
        box.spawn(["python", "-c", SINK])
        through_a_port(box, b"")
        for size in SIZES:
            data = bytes(size)
            for name, action in {
                "stdin": partial(box.exec, ["wc", "-c"], stdin=data),
                "stdout": partial(box.exec, ["head", "-c", str(size), "/dev/zero"]),
                "Both, through cat": partial(box.exec, ["cat"], stdin=data),
                "A forwarded port": partial(through_a_port, box, data),
            }.items():
                growth = PeakGrowth(server.process.pid)
                took = statistics.median(repeat(action, 3))
                rate = f"{size / MB / took:,.0f}"
                row(backend, name, size >> 20, milliseconds(took), rate, f"{growth.megabytes():.0f}")


def main() -> None:
    backends = sys.argv[1:] or ["native", "docker"]
    heading("A command", "Median, in ms", "subprocess.run inside", "exec", "More", "The first exec")
    for backend in backends:
        overhead(backend)
    heading("A command's streams", "Backend", "Stream", "MiB", "ms", "MB/s", "Server's growth, MB")
    for backend in backends:
        streams(backend)


if __name__ == "__main__":
    main()
