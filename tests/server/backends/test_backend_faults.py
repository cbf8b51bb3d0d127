"""The core over a backend that fails at a chosen moment, mostly with both in this process."""

import asyncio
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from executor_api.v1 import session_pb2, step_pb2
from executor_server.auth.caller import Caller
from executor_server.backends import base
from executor_server.config import Config, Tenant
from executor_server.errors import Reason, ServiceError
from executor_server.guest.link import Link
from executor_server.network_rule import NetworkRule
from executor_server.observer import Observer
from executor_server.profiles.catalog import Catalog
from executor_server.profiles.profile import ServerInfo
from executor_server.progress import no_progress
from executor_server.record import SessionRecord
from executor_server.replicas.takeover import Takeover
from executor_server.rpc import unary_run
from executor_server.rpc.tickets import Ticket, Tickets, ticket
from executor_server.sessions.recovery import Sweeper
from executor_server.sessions.registry import Registry
from executor_server.tasks import finish_spawned
from tests.server.wire import PROCESS


@pytest.fixture
async def registry(tmp_path):
    config = Config.model_validate({"profiles": {"process": {"backend": "process"}}})
    catalog = Catalog(Observer())
    catalog.configure(config, ServerInfo("test", True, tmp_path, config.lifetimes))
    registry = Registry(config, catalog, Observer(), shared=True)
    yield registry
    await registry.close()
    await finish_spawned(30)


def create(registry):
    return registry.create(Caller("red", Tenant()), session_pb2.CreateSessionRequest(), no_progress, "")


async def test_a_sweep_does_not_restore_a_session_whose_creation_failed(registry, monkeypatch):
    backend = registry.catalog.pools["process"].profile.backend
    start, made, listed = backend.create, asyncio.get_running_loop().create_future(), asyncio.Event()

    async def fail_once_listed(spec, progress):
        sandbox = await start(spec, progress)
        made.set_result((sandbox, spec.record))
        await listed.wait()
        await sandbox.destroy()
        raise ServiceError(Reason.BACKEND_UNAVAILABLE, "It did not start.")

    async def list_own():
        sandbox, record = await made
        listed.set()
        return [base.Found(sandbox.id, record.to_text(), alive=False)]

    async def adopt(found, record):
        return made.result()[0]

    backend.create, backend.list_own, backend.adopt = fail_once_listed, list_own, adopt
    monkeypatch.setattr(type(backend), "capabilities", base.Capabilities(survives_restart=True))
    refusal, swept = await asyncio.gather(create(registry), Sweeper(registry).sweep(), return_exceptions=True)
    assert (refusal.reason, swept) == (Reason.BACKEND_UNAVAILABLE, None)
    assert registry.sessions == {}


async def test_a_backends_own_error_on_reconnecting_costs_only_the_sandbox(registry):
    session = await create(registry)

    async def still_runs():
        return None

    async def connect():
        raise KeyError("a fault in the backend")

    sandbox = session.guest.sandbox
    sandbox.reconnects, sandbox.why_ended, sandbox.connect = True, still_runs, connect
    ticket.set(Ticket(Tickets(Config), Caller("default", Tenant())))
    async with asyncio.timeout(20):
        lost = await unary_run.run(session, step_pb2.Step(code="import os\nos._exit(1)"))
    assert lost.result.error.kind == step_pb2.STEP_ERROR_KIND_SANDBOX_LOST
    assert (await unary_run.run(session, step_pb2.Step(code="1"))).result.text == "1"


async def test_a_pool_closes_though_its_backend_swallows_the_cancellation(registry, monkeypatch):
    pool, creating = registry.catalog.pools["process"], asyncio.Event()
    start = pool.profile.backend.create

    async def deaf(spec, progress):
        creating.set()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return await start(spec, progress)

    monkeypatch.setattr(pool.profile.backend, "create", deaf)
    pool._size = 1
    pool.start()
    await creating.wait()
    await asyncio.wait_for(pool.close(), 60)
    assert not pool.sandbox_ids


async def test_a_step_that_an_earlier_server_stopped_is_reported_as_interrupted(registry):
    session = await create(registry)
    step = await session.start_step(step_pb2.Step(code="print(1)\nwhile True: pass", stream_output=True))
    await anext(step.follow())
    session.interrupt(step_pb2.Interrupt())
    await step.task
    guest = session.guest
    guest.info = dataclasses.replace(guest.info, step=1)
    await session.resume(guest)
    await session.step.task
    assert session.step is not step and session.step.result.error.kind == step_pb2.STEP_ERROR_KIND_INTERRUPTED


async def test_a_link_closes_though_its_stream_swallows_the_cancellation():
    closed = asyncio.Event()

    class Deaf(base.Stream):
        write = None

        async def read(self):
            with contextlib.suppress(asyncio.CancelledError):
                await closed.wait()
            await closed.wait()
            return b""

        async def close(self):
            closed.set()

    link = Link(Deaf(), None)
    await asyncio.sleep(0)
    await asyncio.wait_for(link.close(), 20)
    assert closed.is_set()


@pytest.mark.parametrize(
    "arguments",
    [
        ["executor_server", "--listen", "127.0.0.1:0", "--config", "sandgate.toml"],
        ["executor_server.app.embedded", "--owner", "{pid}"],
    ],
    ids=["shared", "embedded"],
)
def test_a_server_exits_though_its_backend_never_closes(tmp_path, arguments):
    (tmp_path / "sandgate.toml").write_text(f"lifetimes.shutdown_seconds = 0\n{PROCESS}")
    paths = os.pathsep.join([str(Path(__file__).with_name("stuck_backend")), os.environ["PYTHONPATH"]])
    env = {**os.environ, "PYTHONPATH": paths, "SANDGATE_CONFIG": "sandgate.toml", "TMPDIR": str(tmp_path)}
    command = [sys.executable, "-m", *(word.format(pid=os.getpid()) for word in arguments)]
    with subprocess.Popen(
        command, cwd=tmp_path, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        try:
            assert server.stdout.readline()
            server.terminate()
            assert server.wait(30) == 1
        finally:
            server.kill()


async def test_a_warm_sandbox_that_has_waited_too_long_is_replaced(registry, monkeypatch):
    monkeypatch.setattr("executor_server.profiles.pool.MAX_WARM_SECONDS", 0.05)
    pool, kept = registry.catalog.pools["process"], asyncio.Queue()
    keep = pool._keep
    pool._size, pool._keep = 1, lambda guest: (keep(guest), kept.put_nowait(guest))
    pool.start()
    async with asyncio.timeout(60):
        first, second = await kept.get(), await kept.get()
    assert first.ending is not None and second is not first
    await pool.close()


class Leftovers:
    """A ledger in which another replica may take each sandbox first."""

    def __init__(self, wins):
        self.wins, self.destroyed = wins, 0

    async def take(self, entry):
        return self if self.wins else None

    async def destroy(self):
        self.destroyed += 1


@pytest.mark.parametrize("wins", [True, False])
async def test_a_dead_replicas_warm_sandbox_is_destroyed_by_whoever_takes_it(registry, wins):
    ledger, entry = Leftovers(wins), base.Entry("id", None, "dead", 1, ready=False, in_hand=False)
    await Takeover(registry)._settle(registry.catalog.pools["process"], ledger, entry)
    assert (ledger.destroyed, registry.sessions) == (wins, {})


async def test_a_takeover_that_another_replica_wins_leaves_no_session(registry):
    record = SessionRecord("id", "red", "process", 1, 0, 60, 128, NetworkRule())
    takeover, entry = Takeover(registry), base.Entry("id", record, "dead", 1, ready=True, in_hand=False)
    await takeover.take(registry.catalog.pools["process"], Leftovers(wins=False), entry)
    assert registry.sessions == {}


def test_the_embedded_server_names_the_mistake_in_its_configuration(tmp_path):
    (tmp_path / "sandgate.toml").write_text("no_such_key = 1")
    command = [sys.executable, "-m", "executor_server.app.embedded", "--owner", str(os.getpid())]
    env = {**os.environ, "SANDGATE_CONFIG": str(tmp_path / "sandgate.toml")}
    done = subprocess.run(command, env=env, input="", capture_output=True, text=True)
    assert done.returncode == 1 and "no_such_key" in json.loads(done.stdout)["error"]
