"""What both stand-ins share: their thread, their machines, and the faults that a test injects."""

import asyncio
import collections
import functools
import math
import shutil
import tempfile
import threading
from pathlib import Path

from tests.clouds import seal
from tests.clouds.stand_ins.machine import Machine

PAGE_SIZE = 3


def on_own_thread(method):
    """Let a test call an async method of a stand-in as a plain one."""

    @functools.wraps(method)
    def call(self, *args, **options):
        return asyncio.run_coroutine_threadsafe(method(self, *args, **options), self._loop).result(60)

    return call


class StandIn:
    """Serves one provider's protocol on its reserved loopback port.

    The operations are `create`, `list`, `remove`, `inspect`, `extend`, `start`, `write` and `read`.
    A fault set on `*` meets every operation.
    The faults are `rate_limit`, `quota`, `outage`, `hang` (never act), `late` (act once `release` is called),
    `late_reply` (act, and reply once it is called) and `lost_reply` (act, and drop the connection).
    Modal also has `throttle`, a rate limit that says how long to wait.
    """

    name = ""

    def __init__(self):
        self.machines = {}
        # How often each operation was asked for.
        self.calls = collections.Counter()
        self._faults = {}
        self._streams = collections.defaultdict(list)
        self._released = asyncio.Event()
        self.root = Path(tempfile.mkdtemp(prefix=f"sandgate-{self.name}-")).resolve()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._start()

    async def _listen(self, listener):
        raise NotImplementedError

    async def _stop_listening(self):
        raise NotImplementedError

    def _fail(self, fault):
        """Return the exception with which the service reports `fault`."""
        raise NotImplementedError

    @on_own_thread
    async def _start(self):
        await self._listen(seal.SOCKETS[self.name].dup())

    def close(self):
        self._stop()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        shutil.rmtree(self.root, ignore_errors=True)

    @on_own_thread
    async def _stop(self):
        await self._reset()
        await self._stop_listening()

    @on_own_thread
    async def reset(self):
        """End every machine, and forget every fault and call."""
        await self._reset()

    async def _reset(self):
        self._faults.clear()
        self.calls.clear()
        self._released.set()
        await asyncio.sleep(0.01)
        self._released = asyncio.Event()
        await asyncio.gather(*(machine.close() for machine in self.machines.values()))
        self.machines.clear()

    @property
    def running(self):
        return [machine for machine in list(self.machines.values()) if machine.ended is None]

    @on_own_thread
    async def inject(self, operation, fault, times=math.inf):
        self._faults[operation] = [fault, times]

    @on_own_thread
    async def heal(self):
        self._faults.clear()

    @on_own_thread
    async def release(self):
        self._released.set()

    @on_own_thread
    async def end(self, machine, reason="user_terminated"):
        machine.end(reason)

    @on_own_thread
    async def drop_streams(self, machine):
        """Cut the connections that carry a machine's output, and leave its processes running."""
        for drop in self._streams.pop(machine.id, ()):
            drop()

    @on_own_thread
    async def plant(self, labels):
        """Make a sandbox as some other program would."""
        return self._new_machine(self._new_id(), labels=labels)

    def _new_id(self):
        raise NotImplementedError

    def _new_machine(self, machine_id, **options):
        defaults = {"request": None, "env": {}, "seconds": 3600, "memory_mb": 0, "layers": []}
        self.machines[machine_id] = Machine(machine_id, self.root, **defaults | options)
        return self.machines[machine_id]

    def _page(self, labels, token):
        """Return a page of the running machines with these labels, and the next page's token."""
        ordered = list(self.machines.values())
        places = [
            place
            for place, machine in enumerate(ordered)
            if place >= int(token or 0) and machine.ended is None and labels.items() <= machine.labels.items()
        ]
        return [ordered[place] for place in places[:PAGE_SIZE]], "".join(map(str, places[PAGE_SIZE:][:1]))

    async def _perform(self, operation, act, drop):
        """Await `act()` under whatever fault is set. `drop` cuts the caller's connection."""
        self.calls[operation] += 1
        entry = self._faults.get(operation) or self._faults.get("*")
        if not entry or entry[1] <= 0:
            return await act()
        fault, released = entry[0], self._released
        entry[1] -= 1
        if fault == "hang":
            await released.wait()
            raise self._fail("outage")
        if fault == "late":

            async def act_later():
                await released.wait()
                return await act()

            # A service finishes its work whether or not the caller waits.
            return await asyncio.shield(act_later())
        if fault not in ("late_reply", "lost_reply"):
            raise self._fail(fault)
        reply = await act()
        if fault == "lost_reply":
            drop()
        else:
            await released.wait()
        return reply
