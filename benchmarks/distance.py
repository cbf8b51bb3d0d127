"""How fast files reach a shared server that is far away."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os

from benchmarks.support.measuring import MB, heading, repeat, row, shared_server
from sandgate import Sandbox

CONFIG = '[profiles.native]\nbackend = "native"'
ROUND_TRIP_SECONDS = 0.05
SIZES = (50_000, 500_000, 32 * MB)


async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Pass bytes on half a round trip late, with no limit on their rate."""
    late: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
    now = asyncio.get_running_loop().time

    async def deliver() -> None:
        while (item := await late.get())[1]:
            await asyncio.sleep(item[0] - now())
            writer.write(item[1])
        writer.close()

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(MB):
            late.put_nowait((now() + ROUND_TRIP_SECONDS / 2, data))
    late.put_nowait((0, b""))
    await delivering


def transfer(address: str) -> None:
    with Sandbox("native", server=address) as box:
        for size in SIZES:
            up = min(repeat(functools.partial(box.write_file, "data", os.urandom(size)), 3))
            down = min(repeat(lambda: box.read_file("data"), 3))
            row(f"{size / MB:g}", *(f"{took:.2f} s, {size / MB / took:.1f} MB/s" for took in (up, down)))


async def main() -> None:
    heading("A distant server", "File over a round trip of 50 ms, MB", "Upload", "Download")
    with shared_server(CONFIG) as server:
        closed = asyncio.Event()

        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            onward = await asyncio.open_connection(*server.address.rsplit(":", 1))
            await asyncio.gather(carry(reader, onward[1]), carry(onward[0], writer))
            closed.set()

        async with await asyncio.start_server(relay, "127.0.0.1", 0) as listener:
            await asyncio.to_thread(transfer, f"127.0.0.1:{listener.sockets[0].getsockname()[1]}")
            await closed.wait()


if __name__ == "__main__":
    asyncio.run(main())
