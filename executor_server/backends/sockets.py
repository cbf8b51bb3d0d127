"""Waits on a non-blocking Unix socket, in ways that are safe to cancel."""

from __future__ import annotations

import asyncio
import socket


async def readable(sock: socket.socket) -> None:
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def accept(listener: socket.socket) -> socket.socket:
    """If asyncio's `sock_accept` is cancelled just as a connection comes, it logs an error and drops that."""
    while True:
        try:
            return listener.accept()[0]
        except BlockingIOError:
            await readable(listener)
