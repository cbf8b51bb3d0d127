"""How much large calls that the server refuses make it grow."""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import sys

import grpc

from benchmarks.support.measuring import MB, PeakGrowth, heading, row, shared_server
from executor_api.v1.step_pb2 import RunRequest, Step

CONFIG = 'tokens_file = "tokens.json"\n[profiles.native]\nbackend = "native"'
BODY = RunRequest(step=Step(code="x" * 4 * MB)).SerializeToString()
RUN = "/executor_api.v1.ExecutorService/Run"
# The title of each case, its method, how many calls are under way at once, and on how many connections.
CASES = (
    ("No token", RUN, 160, 1),
    ("No token", RUN, 160, 160),
    ("No token", RUN, 500, 20),
    ("No such method", "/none/None", 160, 160),
    ("The health check, which needs no token", "/grpc.health.v1.Health/Check", 160, 160),
)


def send(address: str, method: str, calls: int, at_once: int, connections: int) -> collections.Counter[str]:
    """Count the status codes of the calls."""

    def call(number: int) -> str:
        try:
            channels[number % connections].unary_unary(method)(BODY, timeout=300)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(at_once) as threads:
        apart = [("grpc.use_local_subchannel_pool", 1)]
        channels = [stack.enter_context(grpc.insecure_channel(address, apart)) for _ in range(connections)]
        return collections.Counter(threads.map(call, range(calls)))


def main() -> None:
    calls = int(sys.argv[1]) if sys.argv[1:] else 1000
    columns = ("At once", "Connections", "Statuses", "Server's growth, MB")
    heading("Refused calls", f"{calls:,} calls of 4 MB", *columns)
    for title, method, at_once, connections in CASES:
        with shared_server(CONFIG) as server:
            growth = PeakGrowth(server.process.pid)
            codes = send(server.address, method, calls, at_once, connections)
            statuses = ", ".join(f"{count:,} {code}" for code, count in codes.most_common())
            row(title, at_once, connections, statuses, f"{growth.megabytes():.0f}")


if __name__ == "__main__":
    main()
