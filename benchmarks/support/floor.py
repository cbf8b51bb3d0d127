"""The bare transport: a blocking gRPC stream to an asyncio server, which relays to a process that echoes.

The same server takes an upload, and drops it.

Run as a program, this is that server. Its peer is a container if an image is given, and else a child.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import queue
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc

from executor_api.limits import CHUNK_BYTES
from sandgate.transport.endpoint import Endpoint

MESSAGE = b"x" * 64
# Docker puts this many bytes ahead of each piece of a container's output.
DOCKER_HEADER = 8


@contextlib.contextmanager
def bare_round_trip(image: str = "") -> Iterator[Callable[[], object]]:
    with _connected(image) as (_, round_trip):
        yield round_trip


@contextlib.contextmanager
def bare_upload(size: int) -> Iterator[Callable[[], object]]:
    """The bytes are cut up beforehand, have no message around them, and go no further than the server."""
    chunks = [os.urandom(min(CHUNK_BYTES, size - start)) for start in range(0, size, CHUNK_BYTES)]
    with _connected("") as (channel, _):
        call = channel.stream_unary("/floor/Upload")

        def upload() -> None:
            assert int(call(iter(chunks), timeout=600)) == size

        yield upload


@contextlib.contextmanager
def _connected(image: str) -> Iterator[tuple[grpc.Channel, Callable[[], object]]]:
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/socket"
        command = [sys.executable, "-m", __spec__.name, address, image]
        # With the client's own options, so that they cannot pass for a gain over the floor.
        with subprocess.Popen(command), Endpoint(address).channel() as channel:
            grpc.channel_ready_future(channel).result(timeout=60)
            requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
            replies = channel.stream_stream("/floor/Echo")(iter(requests.get, None), timeout=600)

            def round_trip() -> object:
                requests.put(MESSAGE)
                return next(replies)

            try:
                yield channel, round_trip
            finally:
                requests.put(None)
                list(replies)


@contextlib.contextmanager
def echoing_peer(image: str) -> Iterator[socket.socket]:
    if not image:
        near, far = socket.socketpair()
        with subprocess.Popen(["cat"], stdin=far, stdout=far) as child:
            yield near
            child.kill()
        return
    import docker

    options = {"stdin_open": True, "network_mode": "none", "log_config": {"type": "none"}}
    container = docker.from_env().containers.run(image, ["cat"], detach=True, **options)
    try:
        yield container.attach_socket(params={"stdin": 1, "stdout": 1, "stream": 1})._sock
    finally:
        container.remove(force=True)


async def serve(address: str, peer: socket.socket, header: int) -> None:
    reader, writer = await asyncio.open_connection(sock=peer)
    done = asyncio.Event()

    async def echo(requests: AsyncIterator[bytes], call: Any) -> None:
        async for request in requests:
            writer.write(request)
            await call.write((await reader.readexactly(header + len(request)))[header:])
        done.set()

    async def upload(requests: AsyncIterator[bytes], call: Any) -> bytes:
        return b"%d" % sum([len(request) async for request in requests])

    server = grpc.aio.server()
    handlers: dict[str, Any] = {
        "Echo": grpc.stream_stream_rpc_method_handler(echo),
        "Upload": grpc.stream_unary_rpc_method_handler(upload),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("floor", handlers)])
    server.add_insecure_port(address)
    await server.start()
    await done.wait()
    await server.stop(1)


if __name__ == "__main__":
    with echoing_peer(sys.argv[2]) as connection:
        asyncio.run(serve(sys.argv[1], connection, DOCKER_HEADER if sys.argv[2] else 0))
