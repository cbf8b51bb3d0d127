"""The cache, filled from an npm mirror on loopback that serves the real Pyodide."""

import asyncio
import base64
import gzip
import hashlib
import http.server
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile

import pytest

from executor_server import cache, guest_source
from executor_server.backends.wasm import release
from executor_server.errors import Reason, ServiceError
from executor_server.packages import Wheel
from executor_server.progress import no_progress
from tests.services import ROOT
from tests.wasm.direct import SPEC, new_backend, usual_cache

pytestmark = pytest.mark.slow

PREPARE = [sys.executable, "-m", "tests.wasm.direct"]


@pytest.fixture(scope="module")
def prepared():
    async def prepare():
        backend = new_backend(usual_cache())
        await backend.prepare([], no_progress)
        return backend

    backend = asyncio.run(prepare())
    yield backend._runtime
    asyncio.run(backend.close())


@pytest.fixture
def copy(prepared, tmp_path, monkeypatch):
    """A cache of the test's own, already prepared. Its name would split a careless list of paths."""
    monkeypatch.setattr(guest_source, "modules", lambda: json.loads(prepared._guest)["modules"])
    root = tmp_path / "a, b #é"
    folder = root / "wasm" / release.VERSION
    (folder / "pyodide").mkdir(parents=True)
    for path in prepared._files():
        for each in (path, cache.seal_of(path)):
            shutil.copy2(each, folder / each.relative_to(prepared.folder))
    return root


@pytest.fixture
def mirror(prepared, tmp_path, monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            tarball = pack(server.files)
            digest = base64.b64encode(hashlib.sha512(tarball).digest()).decode()
            dist = {"tarball": f"{url}pyodide.tgz", "integrity": f"sha512-{digest}"}
            versions = {release.VERSION: {"name": "pyodide", "version": release.VERSION, "dist": dist}}
            listing = json.dumps({"name": "pyodide", "versions": versions, "dist-tags": {}}).encode()
            self.send_response(200 if server.files else 404)
            self.end_headers()
            self.wfile.write(tarball if self.path.endswith(".tgz") else listing)

        def log_message(self, *args):
            pass

    def pack(files):
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w") as archive:
            for name, data in {
                "package.json": b'{"name": "pyodide", "main": "pyodide.mjs"}',
                **files,
            }.items():
                member = tarfile.TarInfo(f"package/{name}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
        return gzip.compress(out.getvalue(), 0, mtime=0)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        server.requests = []
        server.files = {name: (prepared.pyodide / name).read_bytes() for name in release.SHA256}
        monkeypatch.setenv("NPM_CONFIG_REGISTRY", url)
        monkeypatch.setenv("HOME", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


async def start_once(root, **settings):
    """Start and end a sandbox, and return what had to be prepared for it."""
    activities = []
    backend = new_backend(root, **settings)
    try:
        sandbox = await backend.create(SPEC, lambda activity, fraction: activities.append(activity))
        await sandbox.destroy()
    finally:
        await backend.close()
    return list(dict.fromkeys(activities))


@pytest.mark.long
async def test_two_processes_finish_what_a_killed_one_began(mirror, tmp_path):
    root = tmp_path / "cache"
    with subprocess.Popen([*PREPARE, root], stdout=subprocess.PIPE, text=True, cwd=ROOT) as first:
        assert any("standard library 0." in line for line in first.stdout)
        first.kill()
    (abandoned,) = root.glob("wasm/work/*")
    os.utime(abandoned, (0, 0))

    both = [subprocess.Popen([*PREPARE, root], stdout=subprocess.PIPE, text=True, cwd=ROOT) for _ in range(2)]
    reports = [process.communicate()[0] for process in both]
    assert [process.returncode for process in both] == [0, 0]
    assert sum("standard library" in report for report in reports) == 1
    assert any("Waiting" in report for report in reports)
    assert not list(root.glob("wasm/work/*"))

    assert await start_once(root) == []
    assert mirror.requests.count("/pyodide.tgz") == 1


async def test_altered_pyodide_is_refused(mirror, tmp_path):
    mirror.files["pyodide.mjs"] += b"\n// altered"
    with pytest.raises(ServiceError, match=r"pyodide\.mjs.*SHA-256"):
        await start_once(tmp_path)
    assert not list(tmp_path.rglob("pyodide.mjs"))


async def test_failed_download_names_the_remedy(mirror, tmp_path):
    mirror.files = {}
    with pytest.raises(ServiceError, match="NPM_CONFIG_REGISTRY") as caught:
        await start_once(tmp_path)
    assert caught.value.reason == Reason.BACKEND_UNAVAILABLE


async def test_files_placed_by_hand_need_no_download(copy, mirror):
    for seal in copy.glob("wasm/*/pyodide/*.seal"):
        seal.unlink()
    assert await start_once(copy) == []
    assert mirror.requests == []


async def test_truncated_file_is_fetched_again(copy, mirror):
    os.truncate(next(copy.rglob("pyodide.asm.wasm")), 1000)
    assert await start_once(copy) == [f"Downloading Pyodide {release.VERSION}"]


@pytest.mark.long
async def test_damage_that_keeps_size_and_time_is_repaired(copy, mirror):
    snapshot = next(copy.rglob("snapshot-*.bin"))
    before = snapshot.stat()
    with snapshot.open("r+b") as file:
        file.write(b"junk")
    os.utime(snapshot, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert await start_once(copy) == ["Taking a snapshot of Python"]
    assert mirror.requests == []


async def test_new_guest_needs_only_a_snapshot_and_old_ones_go_unless_held(copy, monkeypatch):
    running = new_backend(copy)
    await running.prepare([], no_progress)
    (held,) = copy.rglob("snapshot-*.bin")
    for number in range(5):
        held.with_name(f"snapshot-{number}.bin").touch()
        held.with_name(f"snapshot-{number}.bin.seal").touch()

    modules = guest_source.modules()
    monkeypatch.setattr(guest_source, "modules", lambda: {**modules, "sandgate_guest.added": ""})
    assert await start_once(copy) == ["Taking a snapshot of Python"]
    assert cache.is_intact(held)
    assert len(list(copy.rglob("snapshot-*.bin"))) == len(list(copy.rglob("snapshot-*.seal"))) == 4
    await running.close()


async def test_wheel_is_compiled_once_and_a_bad_one_is_named(copy, tmp_path):
    def wheel(member):
        path = tmp_path / "sample.whl"
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, "raise SystemExit('this must not run')")
        return [Wheel("sample", "1.0", path, cache.file_sha256(path))]

    backend = new_backend(copy)
    await backend.prepare([], no_progress)
    wheels = wheel("sample.py")
    (pack,) = await backend._runtime.pack_wheels(wheels, no_progress)
    assert b"sample.cpython-314.pyc" in pack.read_bytes()
    assert await backend._runtime.pack_wheels(wheels, lambda *_: pytest.fail("compiled again")) == [pack]
    with pytest.raises(ServiceError, match=r"sample 1\.0.*outside") as caught:
        await backend._runtime.pack_wheels(wheel("../sample.py"), no_progress)
    assert caught.value.reason == Reason.PACKAGE_UNAVAILABLE
    await backend.close()


def test_least_recently_used_packs_go(tmp_path):
    for age, name in enumerate(["new", "old", "used"], 1):
        (tmp_path / name).write_bytes(bytes(100))
        cache.place(tmp_path / name, tmp_path / name)
        os.utime(tmp_path / f"{name}.seal", (0, 1000 - age))
    store = cache.Cache(tmp_path)
    store.note_use(tmp_path / "used.seal")
    store.trim([(seal, seal.with_suffix("")) for seal in tmp_path.glob("*.seal")], 450, 3600)
    assert [name for name in ("new", "old", "used") if (tmp_path / name).exists()] == ["new", "used"]


async def test_unwritable_cache_names_the_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ServiceError, match="SANDGATE_CACHE_DIR"):
        await start_once(tmp_path / "file")


@pytest.mark.parametrize("path", ["/no/such/deno", sys.executable])
async def test_wrong_deno_path_is_named(tmp_path, path):
    with pytest.raises(ServiceError, match="deno_path"):
        await new_backend(tmp_path, deno_path=path).check()
