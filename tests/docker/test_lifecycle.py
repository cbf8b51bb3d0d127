"""Containers belong to one server, outlive its restart, and end without it."""

import asyncio
import signal
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from executor_api import framing
from executor_server.backends import docker
from executor_server.backends.base import Cause
from executor_server.network_rule import NetworkRule
from executor_server.progress import no_progress
from executor_server.record import SessionRecord
from sandgate import Client
from tests.docker.steps import profile
from tests.services import eventually
from tests.steps import value


def record(generation, **changes):
    return SessionRecord(
        "s", "tenant", "docker", generation, 1.5, 60, 256, **{"network": NetworkRule(), **changes}
    )


def test_twenty_sessions_at_once(serve, image):
    client = Client(serve(profile(image)).address)
    all_started = threading.Barrier(20, timeout=200)

    def work(number):
        session = client.create_session("box")
        value(session, f"mine = {number}; open('mine', 'w').write('{number}')")
        all_started.wait()
        return session, value(session, "mine, open('mine').read()")

    with client, ThreadPoolExecutor(20) as threads:
        sessions, answers = zip(*threads.map(work, range(20)), strict=True)
        assert list(answers) == [(number, str(number)) for number in range(20)]
        assert len(image.containers()) == 20
        list(threads.map(lambda session: session.close(), sessions))
    eventually(lambda: not image.containers())


async def test_listing_claiming_and_adopting(backend_with, spec, image):
    ours, theirs = backend_with(), backend_with()
    warm = await ours.create(spec(), no_progress)
    foreign = await theirs.create(spec(record=record(7)), no_progress)
    (found,) = await ours.list_own()
    assert (found.sandbox_id, found.record, found.alive) == (warm.id, None, True)

    large = record(2, network=NetworkRule.parse([f"host-{n * 7919}.example.com" for n in range(100)]))
    for claimed in (record(1), record(1), large):
        await warm.claim(claimed)
        (found,) = await ours.list_own()
        assert SessionRecord.from_text(found.record) == claimed

    adopted = await ours.adopt(found, large)
    assert adopted.tunnelled and await adopted.why_ended() is None
    await adopted.destroy()
    await warm.destroy()
    await warm.interrupt(1, 2)
    await (await ours.adopt(found, None)).destroy()
    assert await ours.list_own() == []
    assert [SessionRecord.from_text(found.record) for found in await theirs.list_own()] == [record(7)]
    await foreign.destroy()
    assert not image.containers()


async def test_a_new_stream_reaches_the_same_guest_after_half_a_frame(backend_with, spec):
    sandbox = await backend_with().create(spec(), no_progress)
    pids = set()
    for nonce in ("first", "second", "third"):
        stream = await sandbox.connect()
        await stream.write(framing.filler() + framing.pack({"op": "open", "id": 1, "nonce": nonce}))
        parser = framing.Parser(marker=framing.sync_marker(nonce))
        while not (frame := parser.next_frame()):
            data = await stream.read()
            assert data
            parser.feed(data)
        pids.add(frame[0]["pid"])
        await stream.write(framing.pack({"op": "ping"}, bytes(1000))[:500])
        await stream.close()
        assert await stream.read() == b""
        with pytest.raises(OSError):
            await stream.write(b"x")
    assert len(pids) == 1
    await sandbox.destroy()


async def test_a_cancelled_creation_leaves_nothing(backend_with, spec, image):
    backend, delay, cancelled = backend_with(), 0.001, 0
    # The delay grows until a creation wins, so the cancellations fall in the probe and in the start.
    while True:
        creation = asyncio.create_task(backend.create(spec(), no_progress))
        await asyncio.wait([creation], timeout=delay)
        while not creation.done():
            creation.cancel()
            await asyncio.sleep(0.01)
        if not creation.cancelled():
            break
        assert not image.containers()
        delay, cancelled = delay * 1.7, cancelled + 1
    await creation.result().destroy()
    assert cancelled > 3 and not image.containers()


async def test_the_lifetime_holds_whatever_the_code_does(backend_with, spec, image):
    code = """
import os, signal, sys
for number in (signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM):
    os.kill(1, number)
try:
    open("/proc/1/mem", "r+b")
except PermissionError:
    print("refused", flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
"""
    backend = backend_with()
    ready = await backend.image_with((), no_progress)
    # The first process guards itself while its child starts.
    command = ["python3", "-c", "import time; time.sleep(1)" + code]
    container, stream = await backend.start_container(spec(lifetime_seconds=4), ready, command)
    assert await stream.read() == b"refused\n"
    assert await stream.read() == b""
    await stream.close()
    assert (await docker.ending.why_ended(container, None)).cause is Cause.EXPIRED
    eventually(lambda: not image.containers())


def test_a_signal_reaches_code_that_holds_the_interpreter(start):
    session = start()
    value(session, "kept = 1")
    assert session.run("import re; re.match('(a+)+$', 'a' * 60 + 'b')", timeout=0.3).error
    assert value(session, "kept") == 1


def test_orphans_are_reaped(start):
    session = start(pids=32)
    value(session, "import os\nfor _ in range(60): assert os.system('true &') == 0")


def test_a_container_removes_itself_once_its_server_is_gone(serve, image):
    server = serve(profile(image) + "[lifetimes]\norphan_seconds = 3\n")
    with Client(server.address, retry_seconds=0) as client:
        client.create_session("box")
        assert len(image.containers()) == 1
        server.stop(signal.SIGKILL)
        eventually(lambda: not image.containers())


async def test_a_container_that_never_started_is_swept(backend_with, spec, image, engine, monkeypatch):
    name = f"sandgate-{image.mark}"
    engine.api.create_container(image.name, "true", name=name, labels={"sandgate.role": "probe"})
    backend = backend_with()
    await (await backend.create(spec(), no_progress)).destroy()
    await backend._sweep
    assert len(image.containers()) == 1

    # Only this test's containers may seem old.
    monkeypatch.setattr(docker.backend, "_NEVER_STARTED", {"status": "created", **image.filters})
    monkeypatch.setattr(docker.backend, "time", types.SimpleNamespace(time=lambda: time.time() + 7200))
    backend = backend_with()
    await (await backend.create(spec(), no_progress)).destroy()
    await backend._sweep
    assert not image.containers()


def test_a_session_survives_its_server_and_another_leaves_it_alone(serve, image):
    server = serve(profile(image))
    with Client(server.address) as client, client.create_session("box") as session:
        value(session, "kept = 42")
        with Client(serve(profile(image)).address) as other, other.create_session("box") as own:
            assert [found.id for found in other.list_sessions()] == [own.id]
        server.stop(signal.SIGKILL)
        server.start()
        assert value(session, "kept") == 42
    eventually(lambda: not image.containers())
