"""Limits that a delegated cgroup holds, with a plain folder in its place."""

import pytest

from executor_server.backends.native import cgroup
from executor_server.errors import ServiceError
from executor_server.progress import no_progress
from tests.native.direct import new_backend
from tests.wasm.direct import SPEC


async def test_a_folder_that_is_no_cgroup_is_refused(bubblewrap, tmp_path):
    async with new_backend(cgroup=tmp_path) as backend:
        with pytest.raises(ServiceError, match="version 2 cgroup"):
            await backend.check()
        (tmp_path / "cgroup.controllers").write_text("cpu pids\n")
        with pytest.raises(ServiceError, match="lacks the memory controller"):
            await backend.check()
    (tmp_path / "cgroup.controllers").write_text("memory\n")
    async with new_backend(cgroup=tmp_path, cpus=1) as backend:
        with pytest.raises(ServiceError, match="lacks the cpu controller"):
            await backend.check()
    with pytest.raises(ValueError, match="only a cgroup can enforce"):
        async with new_backend(cpus=1):
            pass


async def test_a_sandbox_joins_its_cgroup_and_hears_of_a_kill(bubblewrap, tmp_path, monkeypatch):
    """Plain files stand in for the kernel's, so this shows what is written and read, and no more."""
    (tmp_path / "cgroup.controllers").write_text("cpu memory\n")
    opened = cgroup.Cgroup.open_entrance
    monkeypatch.setattr(
        cgroup.Cgroup, "open_entrance", lambda own: (own._folder / "cgroup.procs").touch() or opened(own)
    )
    async with new_backend(cgroup=tmp_path, cpus=0.5) as backend:
        sandbox = await backend.create(SPEC, no_progress)
        (folder,) = tmp_path.glob("sandgate-*")
        written = {file.name: file.read_text() for file in folder.iterdir()}
        (folder / "memory.events").write_text("oom 1\noom_kill 2\n")
        await (await sandbox.connect()).close()
        ending = await sandbox.why_ended()
        for file in folder.iterdir():
            file.unlink()
        await sandbox.destroy()
    assert (tmp_path / "cgroup.subtree_control").read_text() == "+memory +cpu"
    assert written.pop("cpu.max") == "50000 100000"
    assert written == {"cgroup.procs": "0", "memory.max": str(256 << 20), "memory.oom.group": "1"}
    assert ending.cause == "out_of_memory" and not folder.exists()
