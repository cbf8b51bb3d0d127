"""Conditions of other machines, imitated here: odd paths, few descriptors, macOS's memory, and no Deno."""

import asyncio
import ctypes
import errno
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from executor_server import cache
from executor_server.backends.wasm import deno, lifeline, macos, release, runtime
from executor_server.errors import Reason, ServiceError
from executor_server.packages import Wheel
from executor_server.progress import no_progress
from sandgate import Sandbox
from tests.packages.loopback import build_wheel
from tests.processes import descriptors_left
from tests.services import ROOT, ServerProcess
from tests.wasm.direct import SPEC, new_backend

# With a comma, Deno is allowed a folder above, which could hide a fault in following the links.
ODD = ["a b #é%41?", "a, b"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs links and resource limits")


def linked_folder(tmp_path, name, odd=ODD[0]):
    """A new folder with an odd name, reached through a link from elsewhere."""
    (real := tmp_path / "real" / f"{name} {odd}").mkdir(parents=True)
    (link := tmp_path / f"{name} é").symlink_to(real)
    return link


def link_files(files, source, target):
    for file in files:
        link = target / file.relative_to(source)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)


def linked_cache(prepared, tmp_path, odd=ODD[0]):
    """Each of its files is a link too, as in a store such as Nix's."""
    root, files = linked_folder(tmp_path, "cache", odd), prepared._runtime._files()
    link_files(
        [*files, *map(cache.seal_of, files)], prepared._runtime.folder, root / "wasm" / release.VERSION
    )
    return root


@pytest.mark.slow
@posix
@pytest.mark.parametrize("odd", ODD)
def test_a_link_in_the_cache_and_in_the_temporary_folder(prepared, tmp_path, tmp_path_factory, odd):
    # Short enough for the embedded server to consider a socket in it.
    short = tmp_path_factory.mktemp("t") / odd
    short.symlink_to(linked_folder(tmp_path, "temporary", odd))
    places = {"SANDGATE_CACHE_DIR": str(linked_cache(prepared, tmp_path, odd)), "TMPDIR": str(short)}
    program = "import sandgate\nwith sandgate.Sandbox() as box: print(box.run('6 * 7').value)"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | places, capture_output=True)
    assert done.stdout == b"42\n", done.stderr.decode()


@posix
@pytest.mark.slow
def test_deno_gives_up_both_ends_of_a_link(prepared, tmp_path):
    root = linked_cache(prepared, tmp_path)
    lock = root / "wasm" / release.VERSION / "pyodide" / "pyodide-lock.json"
    paths = [str(path) for path in (lock, lock.parent.resolve() / lock.name, lock.resolve())]
    query = "path => Deno.permissions.querySync({name: 'read', path}).state"
    code = f"import js\nlist(map(js.eval({query!r}), {paths}))"
    with (
        ServerProcess(
            tmp_path, '[profiles.wasm]\nbackend = "wasm"', env={"SANDGATE_CACHE_DIR": str(root)}
        ) as server,
        Sandbox(server=server.address) as box,
    ):
        states = box.run(code).value
    assert len(states) == 3 and "granted" not in states


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs /dev/shm")
async def test_folders_in_shared_memory(prepared, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        await (await prepared.create(SPEC, no_progress)).destroy()
        with pytest.raises(ServiceError, match="SANDGATE_CACHE_DIR"):
            await new_backend(Path(folder)).check()


@posix
@pytest.mark.slow
async def test_links_to_the_installation_to_deno_and_to_a_wheel(prepared, tmp_path, monkeypatch):
    programs = linked_folder(tmp_path, "installation")
    shutil.copytree(deno.PROGRAMS, programs, dirs_exist_ok=True)
    for module in (deno, runtime):
        monkeypatch.setattr(module, "PROGRAMS", programs)
    (program := linked_folder(tmp_path, "bin") / "deno").symlink_to(prepared._runtime.deno)
    name, data = build_wheel("sample", "1.0")
    (wheel := linked_folder(tmp_path, "wheels") / name).write_bytes(data)

    backend = new_backend(linked_cache(prepared, tmp_path), deno_path=program)
    await backend.prepare([], lambda *report: pytest.fail(f"prepared again: {report}"))
    wheels = [Wheel("sample", "1.0", wheel, cache.file_sha256(wheel))]
    (pack,) = await backend._runtime.pack_wheels(wheels, no_progress)
    await backend.close()
    assert b"__init__.cpython-314.pyc" in pack.read_bytes()


@posix
@pytest.mark.parametrize(("hard", "most", "expected"), [(4096, 4096, 4096), (-1, 10_240, 10_240)])
def test_a_server_raises_its_limit_of_open_files(monkeypatch, hard, most, expected):
    """The second case is macOS, which reports no hard limit and has one all the same."""
    import resource

    from executor_server.app import process

    limits = [256, resource.RLIM_INFINITY if hard < 0 else hard]

    def setrlimit(kind, wanted):
        if wanted[0] > most:
            raise ValueError("current limit exceeds maximum limit")
        limits[:] = wanted

    monkeypatch.setattr(resource, "getrlimit", lambda kind: tuple(limits))
    monkeypatch.setattr(resource, "setrlimit", setrlimit)
    process._allow_more_open_files()
    assert limits[0] == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_a_server_that_starts_with_256_descriptors_gets_more(serve):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        server = serve('[profiles.only]\nbackend = "process"')
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)[0] == min(hard, 65_536)


@posix
@pytest.mark.parametrize("spare", [0, 1, 4])
async def test_a_lack_of_descriptors_names_the_limit_and_spares_the_cache(prepared, tmp_path, spare):
    backend = new_backend(linked_cache(prepared, tmp_path))
    await backend.prepare([], no_progress)
    try:
        with descriptors_left(spare), pytest.raises(ServiceError, match="ulimit") as caught:
            await backend.create(SPEC, no_progress)
    finally:
        await backend.close()
    assert caught.value.reason is Reason.BACKEND_UNAVAILABLE
    assert all(map(cache.is_intact, backend._runtime._files()))


async def test_the_watch_on_macos_counts_compressed_memory(monkeypatch):
    # Offsets in `struct rusage_info_v0`, which is 96 bytes long.
    resident, footprint = 64, 72
    answers = iter([50 << 20, errno.EMFILE, 500 << 20, errno.ESRCH])

    def proc_pid_rusage(pid, flavor, usage):
        assert (pid, flavor, ctypes.sizeof(usage._obj)) == (123, 0, 96)
        if (answer := next(answers)) < 1 << 20:
            ctypes.set_errno(answer)
            return -1
        ctypes.c_uint64.from_buffer(usage._obj, resident).value = 1 << 20
        ctypes.c_uint64.from_buffer(usage._obj, footprint).value = answer
        return 0

    monkeypatch.setattr(macos, "_system", lambda: types.SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    monkeypatch.setattr(lifeline, "sys", types.SimpleNamespace(platform="darwin"))
    exceeded = []
    async with asyncio.timeout(60):
        await lifeline.watch_memory(123, 100 << 20, lambda: exceeded.append("grown"))
        await lifeline.watch_memory(123, 100 << 20, lambda: exceeded.append("gone"))
    assert exceeded == ["grown"] and not list(answers)


@posix
async def test_without_the_deno_package(prepared, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deno", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ServiceError, match=r"install Deno 2\.9.*PATH or set deno_path"):
        await new_backend(tmp_path).check()
    Path(tmp_path, "deno").symlink_to(prepared._runtime.deno)
    await (backend := new_backend(tmp_path)).check()
    assert backend._runtime.deno == tmp_path / "deno"


def test_deno_is_required_only_where_it_has_wheels():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (marker,) = [each.marker for each in map(Requirement, listed) if each.name == "deno"]
    served = ["linux x86_64", "linux aarch64", "darwin arm64", "darwin x86_64", "win32 AMD64"]
    others = ["win32 ARM64", "win32 x86", "linux armv7l", "linux ppc64le", "linux s390x", "freebsd14 amd64"]
    machines = {
        each: dict(zip(["sys_platform", "platform_machine"], each.split(), strict=True))
        for each in served + others
    }
    assert [name for name, machine in machines.items() if marker.evaluate(machine)] == served
