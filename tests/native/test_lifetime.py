"""Fork servers, and that nothing is left behind."""

import asyncio
import contextlib
import dataclasses
import signal
import subprocess
import sys

import psutil
import pytest

from executor_server.backends.base import Cause
from executor_server.backends.native import forks
from executor_server.errors import Reason, ServiceError
from executor_server.progress import no_progress
from sandgate import Sandbox, errors
from tests.native.direct import inner_pids, new_backend, spec_of
from tests.packages.loopback import build_wheel
from tests.processes import descriptors_left, running
from tests.services import eventually, missing, until
from tests.steps import value
from tests.wasm.direct import SPEC

pytestmark = pytest.mark.usefixtures("bubblewrap")

STUBBORN = "import subprocess\nsubprocess.Popen(['sleep', '600'], start_new_session=True).pid"
NATIVE = '[profiles.native]\nbackend = "native"\n'


def family(pid=None):
    """What a server started, or else this process itself, apart from its embedded server."""
    if pid:
        return set(psutil.Process(pid).children(recursive=True))
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.name() == "bwrap":
                found |= {child, *child.children(recursive=True)}
    return found


def send(number, processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def fork_servers(processes):
    return [process for process in running(processes) if inner_pids(process) == [3]]


def test_all_ends_with_a_killed_server_though_the_guest_is_stopped(serve, tmp_path):
    server = serve(NATIVE + '[profiles.control]\nbackend = "process"', env={"TMPDIR": str(tmp_path)})
    with Sandbox("native", server=server.address, retry_seconds=0) as box:
        value(box, STUBBORN)
        confined = family(server.process.pid)
        with Sandbox("control", server=server.address, retry_seconds=0) as other:
            value(other, STUBBORN)
            control = family(server.process.pid) - confined
            try:
                send(signal.SIGSTOP, [*control, *(each for each in confined if inner_pids(each)[1:] == [2])])
                server.stop(signal.SIGKILL)
                eventually(lambda: not running(confined))
                assert running(control)
            finally:
                send(signal.SIGKILL, control | confined)


def test_sandboxes_outlast_their_fork_server_and_the_next_gets_a_new_one(serve):
    server = serve(NATIVE)
    with Sandbox("native", server=server.address) as first:
        value(first, "kept = 1")
        # The one of the server's own check may not have ended yet.
        forkers = fork_servers(family(server.process.pid))
        send(signal.SIGKILL, forkers)
        assert forkers and eventually(lambda: not running(forkers))
        with Sandbox("native", server=server.address) as second:
            assert value(second, "2") == 2
        assert value(first, "kept") == 1


async def test_each_tenant_has_its_own_fork_server_and_a_warm_sandbox_shares_none(monkeypatch):
    before = family()
    async with new_backend(shared=True) as backend:
        sandboxes = [await backend.create(spec_of(tenant), no_progress) for tenant in "aab"]
        kept = fork_servers(family() - before)
        assert len(kept) == 2
        sandboxes += [await backend.create(SPEC, no_progress) for _ in range(2)]
        await until(lambda: set(fork_servers(family() - before)) == set(kept))
        firsts = [process for process in running(family() - before) if inner_pids(process)[1:] == [1]]
        assert len(firsts) == 5
        # Each passes to its fork server's keeper once the process that made its namespaces has exited.
        await until(lambda: len({process.ppid() for process in firsts}) == 4)
        monkeypatch.setattr(forks, "_MAX_FORK_SERVERS", 2)
        sandboxes.append(await backend.create(spec_of("c"), no_progress))
        await until(lambda: len(running(kept)) == 1)
        for sandbox in sandboxes:
            await sandbox.destroy()
    await until(lambda: not running(family() - before))


@pytest.mark.parametrize("warm", [False, True])
async def test_a_cancelled_start_leaves_nothing(warm):
    before, descriptors = family(), psutil.Process().num_fds()
    async with new_backend() as backend:
        for delay in (0, 0.001, 0.003, 0.006, 0.02):
            await (backend.check() if warm else backend.close())
            starting = asyncio.create_task(backend.create(SPEC, no_progress))
            await asyncio.sleep(delay)
            starting.cancel()
            await asyncio.wait([starting])
            if not starting.cancelled():
                await starting.result().destroy()
    await until(lambda: not running(family() - before) and psutil.Process().num_fds() <= descriptors)


async def test_endings_are_told_apart():
    async with new_backend() as backend:
        # On a busy machine, a short life can be over before the start is.
        for seconds in (0.5, 3, 30):
            with contextlib.suppress(ServiceError):
                brief = await backend.create(dataclasses.replace(SPEC, lifetime_seconds=seconds), no_progress)
                break
        assert await (await brief.connect()).read() == b""
        assert (await brief.why_ended()).cause == Cause.EXPIRED
        await brief.destroy()

        before = family()
        killed = await backend.create(SPEC, no_progress)
        (first,) = [process for process in family() - before if inner_pids(process)[1:] == [1]]
        first.kill()
        assert await (await killed.connect()).read() == b""
        assert (await killed.why_ended()).cause == Cause.VANISHED
        await killed.destroy()
        await killed.destroy()
        await killed.interrupt(1, 2)


@pytest.mark.parametrize("spare", [0, 2, 4])
async def test_a_lack_of_descriptors_names_the_limit(spare):
    async with new_backend() as backend:
        await backend.check()
        made = []
        try:
            # The watch lets go of earlier sandboxes' descriptors at a time of its own.
            with descriptors_left(spare), pytest.raises(ServiceError, match="ulimit") as caught:
                for _ in range(20):
                    made.append(await backend.create(SPEC, no_progress))
        finally:
            for sandbox in made:
                await sandbox.destroy()
        assert caught.value.reason is Reason.BACKEND_UNAVAILABLE
        await (await backend.create(SPEC, no_progress)).destroy()


DRAWS = "import random, ssl, uuid\n[random.random(), ssl.RAND_bytes(8), uuid.uuid4().int]"


def test_preloaded_modules_are_there_and_forks_draw_their_own_numbers(native):
    boxes = [native(preload=["random", "ssl", "decimal"]) for _ in range(2)]
    loaded = "import sys\n'decimal' in sys.modules"
    assert value(boxes[0], loaded) and not value(native(), loaded)
    # The same hash shows that they are forks of one process.
    assert value(boxes[0], "hash('a')") == value(boxes[1], "hash('a')")
    assert not set(value(boxes[0], DRAWS)) & set(value(boxes[1], DRAWS))


@pytest.mark.slow
def test_numpy_is_installed_for_preload_and_reseeded(native):
    boxes = [native(preload=["numpy.random"]) for _ in range(2)]
    code = "import numpy\n(numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum(), numpy.random.random()"
    first, second = (value(box, code) for box in boxes)
    assert first[0] == second[0] == 300**3 and first[1] != second[1]


@pytest.mark.slow
def test_a_tenant_cannot_choose_what_is_preloaded(serve, tmp_path):
    for name in ("operators", "tenants"):
        filename, data = build_wheel(name, "1.0")
        (tmp_path / filename).write_bytes(data)
    index = f"index.offline = true\nindex.find_links = ['{tmp_path}']\n"
    config = (
        f"cache_dir = 'cache'\n{NATIVE}{index}packages = ['operators==1.0']\nsettings.preload = ['operators']"
    )
    server = serve(config)
    code = "import sys\nbefore = 'operators' in sys.modules\nimport operators\nbefore"
    for packages, preloaded in (([], True), (["tenants"], False)):
        with Sandbox("native", server=server.address, packages=packages) as box:
            assert value(box, code) is preloaded


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"preload": ["json.absent"]}, errors.BackendNotReadyError, "importing json.absent raised ModuleNot"),
        ({"preload": ["pandas==2"]}, errors.InvalidRequestError, "not a module's name"),
        ({"preload": "pandas, numpy"}, errors.InvalidRequestError, "preload: write a list"),
        ({"python": "/absent/python"}, errors.BackendNotReadyError, "not a program"),
        ({"python": "/bin/true"}, errors.BackendNotReadyError, "did not answer as Python"),
        ({"pids": 1}, errors.InvalidRequestError, "pids"),
    ],
)
def test_wrong_settings_are_named(native, settings, kind, words):
    with pytest.raises(kind, match=words):
        native(**settings)


@pytest.mark.slow
def test_the_oldest_python_runs(native):
    if subprocess.run("command -v python3.9 && python3.9 -V", shell=True, capture_output=True).returncode:
        missing("python3.9", "put it on PATH")
    code = "import sqlite3, ssl, os, sys\nos.popen('python -V').read(), sys.version_info[1]"
    shown, minor = value(native(python="python3.9"), code)
    assert shown.startswith("Python 3.9") and minor == 9 != sys.version_info[1]
