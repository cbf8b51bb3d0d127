"""Each fault of a provider has its own error, and no call waits for ever."""

import asyncio
import socket
import subprocess
import sys
import time
import traceback

import pytest

from executor_server.backends.base import Cause
from executor_server.errors import Reason, ServiceError

# Above the highest that Linux gives out.
ABSENT_PID = 2**22 + 1


async def failure_of(call):
    with pytest.raises(ServiceError) as caught:
        await call
    return caught.value


def fault_of(error):
    return error.reason, error.details.metadata["fault"]


async def test_good_credentials_pass_the_check_and_create_nothing(cloud, backend_with):
    await backend_with().check()
    assert cloud.calls and not cloud.machines


async def test_missing_key(cloud, backend_with, create):
    backend = backend_with(keys={})
    for call in (backend.check, backend.list_own, lambda: create(backend)):
        error = await failure_of(call())
        assert fault_of(error) == (Reason.BACKEND_NOT_READY, "missing_key")
        assert all(variable in error.message for variable in cloud.environment)
    assert not cloud.calls


@pytest.mark.parametrize("ending", ["-wrong", "-wr\nong"])
async def test_wrong_key_is_not_repeated_even_if_the_service_quotes_it(cloud, backend_with, create, ending):
    keys = {name: f"{key[:-1]}{ending}" for name, key in cloud.credentials.items()}
    backend = backend_with(keys=keys)
    for call in (backend.check, lambda: create(backend)):
        error = await failure_of(call())
        assert fault_of(error) == (Reason.BACKEND_NOT_READY, "wrong_key")
        logged = "".join(traceback.format_exception(error)) + repr(backend.settings)
        assert not any(key[:-1] in logged for key in cloud.credentials.values())


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("rate_limit", Reason.RATE_LIMITED),
        ("quota", Reason.QUOTA_EXCEEDED),
        ("outage", Reason.BACKEND_UNAVAILABLE),
    ],
)
async def test_lasting_fault(cloud, backend_with, create, fault, reason):
    cloud.inject("create", fault)
    error = await failure_of(create(backend_with()))
    assert fault_of(error) == (reason, fault)
    assert (error.details.retry_after is not None) == (fault == "rate_limit")
    assert error.__cause__ is not None
    assert 1 <= cloud.calls["create"] <= 4
    assert not cloud.machines


@pytest.mark.parametrize("provider", ["modal"])
async def test_a_long_throttle_is_a_rate_limit(cloud, backend_with, create):
    cloud.inject("create", "throttle")
    assert fault_of(await failure_of(create(backend_with()))) == (Reason.RATE_LIMITED, "rate_limit")
    assert cloud.calls["create"] == 1


async def test_a_service_that_refuses_connections(cloud, backend_with, create, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        variable = "E2B_API_URL" if cloud.name == "e2b" else "MODAL_SERVER_URL"
        monkeypatch.setenv(variable, f"http://127.0.0.1:{deaf.getsockname()[1]}")
        backend = backend_with(request_seconds=0.5, create_seconds=0.5)
        errors = await asyncio.gather(*(failure_of(create(backend)) for _ in range(3)))
    assert {fault_of(error) for error in errors} == {(Reason.BACKEND_UNAVAILABLE, "outage")}


async def test_a_brief_outage_is_ridden_out(cloud, backend_with, create):
    cloud.inject("create", "outage", times=2)
    sandbox = await create(backend_with())
    assert [machine.id for machine in cloud.running] == [sandbox.id]


async def test_no_call_waits_for_ever(cloud, backend_with, create):
    backend = backend_with(request_seconds=1.5, create_seconds=1.5)
    sandbox = await create(backend)
    cloud.inject("*", "hang")
    calls = [backend.check(), backend.list_own(), create(backend), sandbox.connect(), sandbox.destroy()]
    calls += [sandbox.interrupt(1, ABSENT_PID), *([sandbox.extend(60)] if cloud.name == "e2b" else [])]
    *errors, ending = await asyncio.gather(*map(failure_of, calls), sandbox.why_ended())
    assert {fault_of(error) for error in errors} == {(Reason.BACKEND_UNAVAILABLE, "outage")}
    assert ending is None, "an outage says nothing of the guest"
    cloud.heal()
    await sandbox.destroy()
    assert not cloud.running


async def test_a_write_that_hangs_ends_the_stream(cloud, backend_with, create, monkeypatch):
    monkeypatch.setattr("executor_server.backends.cloud.stream._EXIT_STATUS_SECONDS", 0.1)
    sandbox = await create(backend_with(request_seconds=2))
    stream = await sandbox.connect()
    cloud.inject("write", "hang")
    with pytest.raises(ConnectionError):
        await stream.write(b"\0")
    assert await stream.read() == b""
    assert await sandbox.why_ended() is None
    await sandbox.destroy()


@pytest.mark.parametrize("provider", ["e2b"])
async def test_a_write_can_be_cancelled_at_any_moment(cloud, backend_with, create):
    sandbox = await create(backend_with())
    stream = await sandbox.connect()
    for attempt in range(120):
        writing = asyncio.create_task(stream.write(b"\0"))
        for _ in range(1 + attempt % 40):
            await asyncio.sleep(0)
            time.sleep(0.0001)
        if writing.cancel():
            await asyncio.wait([writing])
            assert writing.cancelled()
    await sandbox.destroy()


async def test_vanished_sandbox(cloud, backend_with, create):
    sandbox = await create(backend_with())
    stream = await sandbox.connect()
    cloud.end(cloud.machines[sandbox.id])
    assert await stream.read() == b""
    ending = await sandbox.why_ended()
    assert ending.cause is Cause.VANISHED and "removed" in ending.message
    await sandbox.destroy()
    await sandbox.destroy()


@pytest.mark.parametrize("provider", ["modal"])
@pytest.mark.parametrize(
    ("reason", "cause", "word"),
    [
        ("memory_limit", Cause.OUT_OF_MEMORY, "memory"),
        ("preempted", Cause.VANISHED, "preempted"),
        ("spend_limit", Cause.VANISHED, "spend_limit"),
        ("start_failed", Cause.CRASHED, "start_failed"),
    ],
)
async def test_modal_says_why_it_ended_a_sandbox(cloud, backend_with, create, reason, cause, word):
    sandbox = await create(backend_with())
    cloud.end(cloud.machines[sandbox.id], reason)
    ending = await sandbox.why_ended()
    assert ending.cause is cause and word in ending.message


@pytest.mark.parametrize("provider", ["e2b"])
async def test_a_paused_sandbox_is_lost_and_can_be_removed(cloud, backend_with, create):
    backend = backend_with()
    sandbox = await create(backend)
    cloud.machines[sandbox.id].paused = True
    assert "paused" in (await sandbox.why_ended()).message
    [found] = await backend.list_own()
    assert not found.alive
    await (await backend.adopt(found, None)).destroy()
    assert not cloud.running


async def test_an_unknown_template_or_image(cloud, backend_with, create):
    settings = {"template": "im-absent"} if cloud.name == "e2b" else {"image": "im-absent"}
    error = await failure_of(create(backend_with(**settings)))
    assert fault_of(error) == (Reason.BACKEND_NOT_READY, "refused")
    assert "im-absent" in error.message


WITHOUT_SDKS = """
import asyncio, sys
from importlib.metadata import entry_points
kind = entry_points(group="sandgate.backends")[sys.argv[1]].load()
backend = kind(kind.settings_type(), None)
assert backend.capabilities.processes and not {"e2b", "modal"} & sys.modules.keys()
sys.modules.update(e2b=None, modal=None)
asyncio.run(backend.check())
"""


def test_the_sdk_loads_late_and_a_missing_one_gives_the_command(provider):
    result = subprocess.run([sys.executable, "-c", WITHOUT_SDKS, provider], capture_output=True, text=True)
    assert f"`sandgate[{provider}]`, run: pip install" in result.stderr.splitlines()[-1]
