"""Loaded into a fault run's server. On SIGUSR1 it writes down what it holds, by kind."""

import asyncio
import contextlib
import gc
import json
import os
import re
import signal
import socket
import sys
import threading
from collections import Counter
from pathlib import Path


def threads():
    names = {thread.native_id: thread.name for thread in threading.enumerate()}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            name = names.get(int(task.name)) or (task / "comm").read_text().strip()
            yield "thread " + re.sub(r"[-_]\d+", "", name)


def idle_connections():
    """The descriptors that wait in the docker SDK's pool. One that was never given back is not among them."""
    pool_type = getattr(sys.modules.get("urllib3"), "HTTPConnectionPool", ())
    # Other threads go on meanwhile, so a pool may be half made, and a connection may close.
    pools = [getattr(one, "pool", None) for one in gc.get_objects() if issubclass(type(one), pool_type)]
    sockets = [each.sock for pool in pools if pool for each in list(pool.queue) if each]
    return {one.fileno() for one in sockets if one}


def descriptors():
    idle = idle_connections()
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            kind = re.sub(r":\[\d+\]", "", os.readlink(f"/proc/self/fd/{number}"))
            if number in idle:
                kind = "idle connection"
            elif kind == "socket":
                borrowed = socket.socket(fileno=number)
                kind = borrowed.family.name
                borrowed.detach()
            yield f"descriptor {kind}"


def tasks():
    for coroutine in (task.get_coro() for task in asyncio.all_tasks()):
        # What closes an asynchronous generator has no name of its own.
        yield "task " + getattr(coroutine, "__qualname__", type(coroutine).__name__)


def report(*_):
    gc.collect()
    path = Path(os.environ["FAULT_RUN_CENSUS"])
    path.with_suffix(".part").write_text(json.dumps(Counter([*threads(), *descriptors(), *tasks()])))
    path.with_suffix(".part").rename(path)


signal.signal(signal.SIGUSR1, report)
