"""No Deno process is left behind."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import subprocess
import sys
import time

import psutil
import pytest

from executor_server.backends.base import Cause
from executor_server.backends.wasm.deno import DenoProcess
from executor_server.backends.wasm.lifeline import watch_memory
from executor_server.errors import ServiceError
from executor_server.progress import no_progress
from tests.processes import running
from tests.services import eventually
from tests.wasm.direct import SPEC

BUSY = """
import sandgate, sys
options = {'deno_permissions': sys.argv[1:]}
executor = sandgate.SandboxExecutor('wasm', backend_options=options, on_output=lambda t: print(t, flush=True))
executor("import time; print('busy'); time.sleep(0.1); sum(range(10**13))")
"""


# With a permission there is no bubblewrap, and the lifeline is all that ends Deno.
@pytest.mark.slow
@pytest.mark.parametrize("permissions", [[], ["allow-env=ABSENT"]])
def test_busy_deno_dies_with_a_killed_server(permissions):
    with subprocess.Popen([sys.executable, "-c", BUSY, *permissions], stdout=subprocess.PIPE) as owner:
        try:
            assert b"busy" in owner.stdout.readline()
            family = psutil.Process(owner.pid).children(recursive=True)
            (deno,) = [process for process in family if process.name() == "deno"]
            idle = deno.cpu_times().user
            eventually(lambda: deno.cpu_times().user >= idle + 0.3, 300)
            psutil.Process(owner.pid).children()[0].kill()
            try:
                eventually(lambda: not running(family), 30)
            finally:
                for process in running(family):
                    process.kill()
        finally:
            owner.kill()


@pytest.mark.parametrize("delay", [0, 0.002, 0.005, 0.01, 0.1])
async def test_cancelled_start_leaves_nothing(prepared, delay, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = set(psutil.Process().children())
    starting = asyncio.create_task(prepared.create(SPEC, no_progress))
    await asyncio.sleep(delay)
    starting.cancel()
    try:
        await (await starting).destroy()
    except asyncio.CancelledError:
        assert starting.cancelled()
    left = set(psutil.Process().children()) - before
    eventually(lambda: not running(left), 30)
    assert not list(tmp_path.iterdir())


async def test_a_cancelled_start_does_not_wait_for_a_child_that_holds_the_pipes(tmp_path):
    command = ["/bin/sh", "-c", "sleep 600 & wait"]
    for turns in itertools.count():
        starting = asyncio.create_task(DenoProcess.start(command, {"PATH": os.defpath}, cwd=tmp_path))
        for _ in range(turns):
            await asyncio.sleep(0)
        time.sleep(0.02)  # For the shell to fork.
        if not starting.cancel():
            break
        assert (await asyncio.wait([starting], timeout=60))[0] and starting.cancelled()
    await starting.result().close()


async def test_sandbox_ends_at_its_lifetime(prepared):
    sandbox = await prepared.create(dataclasses.replace(SPEC, lifetime_seconds=0.2), no_progress)
    assert await (await sandbox.connect()).read() == b""
    assert (await sandbox.why_ended()).cause == Cause.EXPIRED
    await sandbox.destroy()


async def test_kill_from_outside_is_told_apart(prepared):
    sandbox = await prepared.create(SPEC, no_progress)
    stream = await sandbox.connect()
    psutil.Process(int(sandbox.id.split("-")[1])).kill()
    assert await stream.read() == b""
    assert (await sandbox.why_ended()).cause == Cause.VANISHED
    with pytest.raises(OSError):
        await stream.write(b"late")
    await sandbox.destroy()
    await sandbox.destroy()
    await sandbox.interrupt(1, 0)


async def test_memory_watch_fires_only_past_its_limit():
    grow = "input(); held = b'x' * (80 << 20); input()"
    with subprocess.Popen([sys.executable, "-c", grow], stdin=subprocess.PIPE, bufsize=0) as process:
        watch = asyncio.create_task(watch_memory(process.pid, 60 << 20, process.kill))
        await asyncio.sleep(0.1)
        assert not watch.done()
        process.stdin.write(b"\n")
        await asyncio.wait_for(watch, 60)
        assert process.wait(60) != 0


async def test_a_deno_that_is_killed_as_it_starts_is_a_passing_fault(prepared):
    before = set(psutil.Process().children(recursive=True))
    creating = asyncio.create_task(prepared.create(SPEC, no_progress))
    while not creating.done():
        for process in set(psutil.Process().children(recursive=True)) - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name() == "deno":
                    process.kill()
        await asyncio.sleep(0.01)
    with pytest.raises(ServiceError, match="Try again") as caught:
        creating.result()
    assert caught.value.reason == "BACKEND_UNAVAILABLE"
