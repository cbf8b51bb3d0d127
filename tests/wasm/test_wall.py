"""The second wall. Deno gets every permission here, as if code had got past its checks."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

from executor_server.backends.wasm.deno import DenoProcess
from sandgate import Sandbox
from tests.backends import native
from tests.wasm.direct import new_backend, usual_cache

ATTEMPTS = """
const [path, port, pid] = Deno.args;
const attempts = {
  read: () => Deno.readTextFileSync(path),
  write: () => Deno.writeTextFileSync(path + ".new", ""),
  connect: async () => (await Deno.connect({hostname: "127.0.0.1", port: Number(port)})).close(),
  signal: () => Deno.kill(Number(pid), "SIGCONT"),
  run: () => new Deno.Command("/bin/true").outputSync(),
};
const worked = [];
for (const [name, attempt] of Object.entries(attempts)) {
  try { await attempt(); worked.push(name); } catch {}
}
console.log(JSON.stringify(worked));
"""


@pytest.fixture(autouse=True)
def bubblewrap():
    native.require()


async def test_a_deno_with_every_permission_still_reaches_nothing(tmp_path):
    backend = new_backend(usual_cache())
    await backend.check()
    assert await backend.remark() == "bubblewrap is a second wall around Deno."
    (secret := tmp_path / "secret").write_text("the test's own")
    (program := tmp_path / "attempts.mjs").write_text(ATTEMPTS)

    async def worked(wall):
        arguments = [secret, str(listener.getsockname()[1]), str(other.pid)]
        command = [backend._runtime.deno, "run", "--allow-all", "--no-config", program, *arguments]
        env = {"DENO_DIR": str(secret / "none")}
        deno = await DenoProcess.start(command, env, cwd=Path("/"), wall=wall, files=[program])
        try:
            return json.loads(await deno.process.stdout.readline())
        finally:
            await deno.close()

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other,
    ):
        assert await worked(backend._runtime.wall) == []
        if not os.geteuid():
            # Root can still start from files that are private to another user.
            os.chown(program, 65534, 65534)
            program.chmod(0o600)
            assert await worked(backend._runtime.wall) == []
        assert await worked(None) == ["read", "write", "connect", "signal", "run"]


@pytest.mark.slow
async def test_sandboxes_are_inside_it_unless_permissions_open_the_host(run, tmp_path):
    first_process = "import js\njs.Deno.pid == 1"
    assert run(first_process)
    options = {"deno_permissions": [f"--allow-read={tmp_path}"]}
    with Sandbox("wasm", backend_options=options) as box:
        assert box.run(first_process).value is False
    backend = new_backend(usual_cache(), **options)
    await backend.check()
    assert "no second wall: `deno_permissions`" in await backend.remark()
