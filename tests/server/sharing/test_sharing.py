"""What one tenant, one client or one backend can cost the others, with the server in this process."""

import asyncio
import dataclasses

import pytest

from executor_api.v1 import files_pb2, namespace_pb2, session_pb2, step_pb2
from executor_server.auth.caller import Caller
from executor_server.backends.base import Capabilities
from executor_server.config import Config, Tenant
from executor_server.errors import Reason, ServiceError
from executor_server.observer import Observer
from executor_server.profiles import health, turns
from executor_server.profiles.catalog import Catalog
from executor_server.profiles.profile import ServerInfo
from executor_server.progress import no_progress
from executor_server.rpc import namespace
from executor_server.rpc.workspace import files
from executor_server.sessions.limits import guest_lock, pace
from executor_server.sessions.registry import Registry
from executor_server.sessions.shutdown import finish_starts, wind_down
from executor_server.sessions.status import describe_status
from executor_server.tasks import finish_spawned
from tests.services import until

pytestmark = pytest.mark.slow

BRIEF = {"defaults": {"timeout_seconds": 0.3}, "ceilings": {"timeout_seconds": 0.3}}
CONFIG = {
    "profiles": {"process": {"backend": "process"}, "brief": {"backend": "process", **BRIEF}},
    "tenants": {"capped": {"caps": {"creations_per_minute": 2}}},
}


class Findings(Observer):
    def __init__(self):
        self.health = []

    def backend_health(self, profile, problem):
        self.health.append(problem)


@pytest.fixture
async def registry(tmp_path):
    config, findings = Config.model_validate(CONFIG), Findings()
    catalog = Catalog(findings)
    catalog.configure(config, ServerInfo("test", True, tmp_path, config.lifetimes))
    registry = Registry(config, catalog, Observer(), shared=True)
    registry.findings = findings.health
    yield registry
    await registry.close()
    await finish_spawned(30)


def create(registry, tenant="red", **fields):
    caller = Caller(tenant, registry.config.tenants.get(tenant, Tenant()))
    return registry.create(caller, session_pb2.CreateSessionRequest(**fields), no_progress, "")


async def run(session, code, **fields):
    step = await session.start_step(step_pb2.Step(code=code, **fields))
    await step.task
    return step.result


async def stream(*messages, then=None):
    for message in messages:
        yield message
    if then is not None:
        await then.wait()


async def refusal(work):
    with pytest.raises(ServiceError) as raised:
        await work
    return raised.value


async def test_tenants_take_turns_at_starts(registry, monkeypatch):
    backend, begun, gates = registry.catalog.pools["process"].profile.backend, [], []
    monkeypatch.setattr(type(backend), "starts_at_once", 2)
    monkeypatch.setattr(turns, "_TURN_SECONDS", 600)

    async def held(spec, progress):
        begun.append(spec.record.tenant)
        gates.append(asyncio.Event())
        await gates[-1].wait()
        raise ServiceError(Reason.PACKAGE_UNAVAILABLE, "It is over.")

    backend.create = held
    starts = [asyncio.create_task(create(registry, name)) for name in ["red"] * 24 + ["blue"] * 2]
    await until(lambda: len(begun) >= 3)
    assert begun == ["red", "red", "blue"]
    # One that is cancelled while it waits takes no turn.
    starts[2].cancel()
    for count in range(3, 26):
        gates[count - 3].set()
        gates[count - 2].set()
        await until(lambda: len(begun) >= min(count + 1, 25))  # noqa: B023 - called at once
    assert begun[:6].count("blue") == 2 and len(begun) == 25
    gates[-1].set()
    await asyncio.gather(*starts, return_exceptions=True)


async def test_a_start_that_waits_for_a_download_gives_up_its_turn(monkeypatch):
    monkeypatch.setattr(turns, "_TURN_SECONDS", 0.01)
    line = turns.StartTurns(lambda: 1)
    async with asyncio.timeout(60), line.take("red"), line.take("red"):
        await until(lambda: not line._running)


async def test_replacements_count_against_the_rate_of_creation(registry):
    session = await create(registry, "capped")
    for _ in range(2):
        assert (await run(session, "import os\nos._exit(1)")).error.sandbox_replaced
    for work in (run(session, "1"), session.beside_steps(0), create(registry, "capped")):
        error = await refusal(work)
        assert error.reason is Reason.RATE_LIMITED and error.details.retry_after > 0
    assert session.guest is None and session._starting.done()
    session._paused_until = 0
    assert (await run(session, "1")).text == "1"


async def test_code_outside_a_step_is_held_to_the_ceiling(registry):
    session = await create(registry, profile="brief")
    slow = "import time\ntime.sleep(100)\n"
    source = namespace_pb2.ToolSource(code=f"{slow}def tool(): ...", entry="tool")
    request = namespace_pb2.SendToolsRequest(tool=namespace_pb2.Tool(name="tool", source=source))
    error = await refusal(namespace.send_tools(session, 0, stream(request)))
    assert error.reason is Reason.TOOL_REJECTED and "0.3 s, the ceiling" in error.message

    # Many short sources share one allowance.
    source.code = "import time\ntime.sleep(0.2)\ndef tool(): ..."
    tools = [namespace_pb2.Tool(name=f"tool{n}", source=source) for n in range(5)]
    requests = [namespace_pb2.SendToolsRequest(tool=tool) for tool in tools]
    assert "the ceiling" in (await refusal(namespace.send_tools(session, 0, stream(*requests)))).message

    code = "import time\nclass Slow:\n    def __repr__(self): time.sleep(100)\nx = Slow()\nNone"
    async with asyncio.timeout(60):
        # On a busy machine, even this can pass the ceiling.
        while (await run(session, code)).HasField("error"):
            pass
    error = await refusal(namespace.get_variable(session, namespace_pb2.GetVariableRequest(name="x"), None))
    assert "the ceiling" in error.message


async def test_a_stalled_transfer_blocks_nobody_and_lapses(registry, monkeypatch):
    monkeypatch.setattr(guest_lock, "STALL_SECONDS", 0.05)
    session, never = await create(registry), asyncio.Event()
    await run(session, "open('old', 'w').write('kept')")
    lifetimes = registry.config.lifetimes.model_copy(update={"lease_seconds": 0.2})
    registry.config = registry.config.model_copy(update={"lifetimes": lifetimes})

    first = files_pb2.WriteFileRequest(path="old", data=b"new")
    upload = asyncio.create_task(files.write_file(session, first, stream(first, then=never)))
    await until(lambda: session.serving)
    assert (await refusal(run(session, "1"))).reason is Reason.SESSION_BUSY
    # While another client renews the lease, only the transfer lapses.
    await until(lambda: session.renew() or registry.reap() or upload.done())
    assert "silent for 0.2 s" in (await refusal(upload)).message
    assert (await run(session, "open('old').read()")).text == "kept"

    request = files_pb2.ReadFileRequest(path="old")
    download = asyncio.create_task(files.read_file(session, request, lambda _: never.wait()))
    await until(lambda: session.lock.client_silent_for)
    await until(lambda: registry.reap() or session.id not in registry.sessions)
    assert "lease lapsed" in (await refusal(download)).message


async def test_a_flood_is_slowed_only_beside_other_steps_and_can_still_be_stopped(registry, monkeypatch):
    monkeypatch.setattr(pace, "BYTES_A_SECOND", 1)
    flooder, quiet = await create(registry), await create(registry, "blue")
    assert (await run(flooder, "print('x' * 3_000_000)\n1")).text == "1"
    step = await flooder.start_step(step_pb2.Step(code="while True: print('x' * 100_000)"))
    assert (await run(quiet, "print('y' * 100_000)\n2")).text == "2"
    await until(lambda: step._pace._pause is not None)
    flooder.interrupt(step_pb2.Interrupt())
    await step.task
    assert step.result.error.kind == step_pb2.STEP_ERROR_KIND_INTERRUPTED
    assert not step.result.error.sandbox_replaced


async def test_a_shutdown_serves_sessions_that_survive_while_it_waits_for_others(
    registry, monkeypatch, tmp_path
):
    doomed, kept = await create(registry), await create(registry, "blue", profile="brief")
    profile = kept.profile
    profile.config = registry.config.profiles["process"]
    kept.record = dataclasses.replace(kept.record, timeout_seconds=600)
    survives = property(lambda backend: Capabilities(survives_restart=backend is profile.backend))
    monkeypatch.setattr(type(profile.backend), "capabilities", survives)
    sandbox, go = kept.guest.sandbox, tmp_path / "go"
    waits = f"import os, time\nwhile not os.path.exists({str(go)!r}): time.sleep(0.01)\n7"
    step = await doomed.start_step(step_pb2.Step(code=waits))
    try:
        stopping = asyncio.create_task(wind_down(registry, 600))
        await until(lambda: doomed.refusal)
        assert (await refusal(create(registry))).reason is Reason.SHUTTING_DOWN
        assert (await run(kept, "1")).text == "1"
        await kept.start_step(step_pb2.Step(code="import time\ntime.sleep(600)"))
        go.touch()
        await asyncio.wait_for(stopping, 60)
        assert step.result.text == "7" and list(registry.sessions) == [doomed.id]
    finally:
        await sandbox.destroy()


async def test_a_shutdown_lets_a_cancelled_creation_clean_up(registry):
    done = []

    async def slow_to_undo(spec, progress):
        done.append("began")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            done.append("undone")

    registry.catalog.pools["process"].profile.backend.create = slow_to_undo
    creation = asyncio.create_task(create(registry))
    await until(lambda: done)
    creation.cancel()
    await finish_starts(registry)
    assert done == ["began", "undone"]


async def test_health_follows_starts_where_a_backend_has_no_ping(registry, monkeypatch):
    profile = registry.catalog.pools["process"].profile
    assert (await profile.health.check(), registry.findings) == ("", [])
    for reason in (Reason.PACKAGE_UNAVAILABLE, Reason.BACKEND_UNAVAILABLE):

        async def fail(spec, progress, reason=reason):
            raise ServiceError(reason, reason.lower())

        with monkeypatch.context() as patch:
            patch.setattr(profile.backend, "create", fail)
            await refusal(create(registry))
    await create(registry)
    assert registry.findings == ["backend_unavailable", ""]


async def test_only_an_admin_reads_why_another_tenants_start_failed(registry, tmp_path):
    def shown(tenant, *, admin=False):
        status = describe_status(registry, Caller(tenant, Tenant(), admin), tenant)
        assert status.profiles[0].HasField("healthy") and not status.profiles[0].healthy
        return status.profiles[0].problem

    registry.tallies.backend_health("process", "No room for the layer of red-merger-model.")
    assert "red-merger-model" in shown("default")
    registry.reconfigure(registry.config.model_copy(update={"tokens_file": tmp_path / "tokens.json"}))
    assert "red-merger-model" in shown("ops", admin=True)
    assert "red-merger-model" not in shown("blue") and "Ask the operator" in shown("blue")


async def test_a_delete_that_fails_says_so(registry, monkeypatch):
    monkeypatch.setattr(health, "DOUBT_SECONDS", 0.01)
    session = await create(registry)
    destroy = session.guest.sandbox.destroy

    async def fail():
        await destroy()
        raise ServiceError(Reason.BACKEND_UNAVAILABLE, "The service is down.")

    session.guest.sandbox.destroy = fail
    assert "not removed yet. The service is down." in (await refusal(registry.delete(session))).message
    assert not registry.sessions
