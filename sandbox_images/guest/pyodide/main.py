"""The guest on Pyodide. `warm_up` runs before the snapshot is taken, and `serve` in each sandbox.

sandbox_images/wasm/bridge.mjs is the other half.
"""

from __future__ import annotations

import array
import contextlib
import gc
import importlib
import io
import operator
import os
import random
import signal
import sys
import sysconfig
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

from ..drivers.inline import InlineDriver
from ..imports import after_import
from ..interrupts import Job
from . import loop, pools, stdlib

WORKSPACE = "/workspace"
_SITE_PACKAGES = "/lib/python{}.{}/site-packages".format(*sys.version_info)
_OUTPUT_WAITS, _FLUSH_WANTED, _INTERRUPTED_REQUEST = range(3)
# An import costs milliseconds in each sandbox, and nearly nothing in the snapshot.
_COMMON = "csv dataclasses datetime decimal fractions json pickle queue statistics unicodedata uuid"
_NOT_FOR_PYODIDE = {
    *("boot", "threaded", "processes", "workers", "main_copy", "transports"),
    *("proxy", "relay", "authorities", "ipython", "exact"),
}

_driver: PyodideDriver


class PyodideDriver(InlineDriver):
    def __init__(self) -> None:
        super().__init__(self._read_some, self._write_all, WORKSPACE)
        self._shared = array.array("d", [0, 0, -1])
        self._buffer = memoryview(bytearray(1 << 18))
        self._bridge: Any = None
        self.guest.interrupts.signalled_request = lambda: int(self._shared[_INTERRUPTED_REQUEST])

    def connect(self, bridge: Any) -> None:
        self._server = io.FileIO("/dev/server", "r+")
        os.unlink("/dev/server")
        self._bridge = bridge
        signal.signal(signal.SIGURG, self._on_output_due)
        bridge.connect(self._shared.buffer_info()[0])
        # The server limits the process from its size now, and then answers.
        self._server.write(b"R")
        self._server.read(1)

    def begin_step(self, job: Job) -> None:
        if self._shared[_INTERRUPTED_REQUEST] == job.id:
            self.guest.interrupts.ask(job)

    def signal_again(self) -> bool:
        self._shared[_INTERRUPTED_REQUEST] = -1  # The bridge then takes the server's flag for a new one.
        return True

    def flush_later(self) -> None:
        self._shared[_FLUSH_WANTED] = 1

    def collect_output(self) -> None:
        if self._shared[_OUTPUT_WAITS]:
            with self.guest.interrupts:
                taken = iter(self._bridge.takeOutput())
                for fd in taken:
                    self.guest.output.feed(fd, next(taken).to_bytes())

    def sleep(self, seconds: float, /) -> None:
        """Delay execution for a given number of seconds."""
        if not isinstance(seconds, float):
            seconds = float(seconds) if hasattr(type(seconds), "__float__") else operator.index(seconds)
        if not seconds >= 0:
            raise ValueError("sleep length must be non-negative")
        end = time.monotonic() + seconds
        self.guest.flush()
        while (left := end - time.monotonic()) > 0:
            self._bridge.sleep(min(left, 3600) * 1000)

    def _on_output_due(self, number: int, frame: FrameType | None) -> None:
        # The signal can land in the middle of a frame, and `deliver` waits for a safe point.
        interrupts = self.guest.interrupts
        interrupts.pending = interrupts.pending or self._flush_due
        interrupts.deliver(frame)

    def _flush_due(self) -> None:
        self._shared[_FLUSH_WANTED] = 0
        self.guest.flush()

    def end_step(self, job: Job) -> None:
        self._shared[_FLUSH_WANTED] = 0

    def _read_some(self) -> Any:
        # Reading allocates nothing, so it works when memory is full.
        return self._buffer[: self._server.readinto(self._buffer)]

    def _write_all(self, data: bytes) -> None:
        self._server.write(data)


def warm_up(guest_modules: Iterable[str]) -> None:
    global _driver
    del os.environ["PYTHONPATH"], os.environ["PYTHONINSPECT"]
    sys.path[:] = [entry for entry in sys.path if not entry.endswith(".zip")]
    _driver = PyodideDriver()
    vars(time)["sleep"] = _driver.sleep
    loop.install()
    stdlib.install()
    pools.install(_driver)
    # tqdm would warn that it cannot start the thread that watches its bars.
    after_import("tqdm.std", lambda module: setattr(module.tqdm, "monitor_interval", 0))
    for name in [*_COMMON.split(), *guest_modules]:
        if _NOT_FOR_PYODIDE.isdisjoint(name.split(".")):
            # The parts for NumPy and the like can wait until those are installed.
            with contextlib.suppress(ImportError):
                importlib.import_module(name.removesuffix(".__init__"))
    sysconfig.get_config_vars()
    gc.collect()
    gc.freeze()


def serve(bridge: Any) -> None:
    # The snapshot holds Python's memory, and neither the files nor the current folder.
    os.makedirs(WORKSPACE)
    os.chdir(WORKSPACE)
    # Every sandbox would otherwise draw the same numbers.
    random.seed()
    del sys.path[0]  # Pyodide has put the current folder ahead of the standard library again
    _driver.connect(bridge)
    # This runs the packages' .pth files, so it comes after `connect`, which has the memory limited.
    _driver.guest.environment.add_packages(_SITE_PACKAGES)
    _driver.serve()
