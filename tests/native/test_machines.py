"""Other users, installations and systems, and what `doctor` makes of them."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest

from executor_server import cache
from executor_server.app import cache_limit
from executor_server.backends import bubblewrap as system
from executor_server.backends.native import view
from executor_server.backends.native.python import Python
from executor_server.errors import Reason, ServiceError
from executor_server.packages import Wheel
from executor_server.progress import no_progress
from tests.native.direct import NOBODY, as_ordinary_user, new_backend
from tests.packages.loopback import build_wheel
from tests.services import until
from tests.wasm.direct import SPEC

AS_A_USER = """
import os, sandgate
assert os.getuid()
open(own := os.path.expanduser("~/own"), "w").close()
with sandgate.Sandbox("native", memory_mb=64, backend_options={"pids": 16}) as box:
    print(box.run(f"import os; os.path.exists({own!r})").value)
    print(box.run("import subprocess; [subprocess.Popen(['sleep', '60']) for _ in range(20)]").error.type)
    # A process that cannot be traced hides some of /proc from its own user.
    hog = "import ctypes, time; ctypes.CDLL(None).prctl(4, 0); held = b'x' * 10**8; time.sleep(50)"
    print(box.run(hog).error.kind)
"""


@pytest.mark.slow
def test_a_user_who_is_not_root(bubblewrap):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        if not os.geteuid():
            os.chown(home, NOBODY, NOBODY)
        env = {"HOME": home, "PATH": os.environ["PATH"]}
        command = [*as_ordinary_user(), sys.executable, "-c", AS_A_USER]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "BlockingIOError", "out_of_memory"], done.stderr


def test_of_a_python_in_a_private_folder_only_python_is_shown(tmp_path, monkeypatch):
    """Here the home is Python's prefix, and the server's working folder is inside a system's folder."""
    home, shared = tmp_path / "home", tmp_path / "share"
    stdlib = home / "lib/python3.11"
    for folder in (stdlib / "site-packages", shared / "project"):
        folder.mkdir(parents=True)
    monkeypatch.setattr(view, "_SYSTEM", (str(shared),))
    monkeypatch.setattr(view, "WRITABLE", ())
    monkeypatch.chdir(shared / "project")
    facts = dict.fromkeys(("version", "build", "platform", "libc"), "")
    python = Python(executable=f"{home}/bin/python", stdlib=[str(stdlib)], libraries=[], **facts)
    words = view.View(python, tmp_path).mounts

    def after(flag):
        return {Path(words[place + 1]) for place, word in enumerate(words) if word == flag}

    assert after("--ro-bind") == {shared, home / "bin/python", stdlib}
    assert after("--tmpfs") == after("--remount-ro") == {shared / "project", stdlib / "site-packages"}


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n", "AppArmor profile"),
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "0\n", "unshare --user"),
        ("proc/sys/kernel/unprivileged_userns_clone", "0\n", "unprivileged_userns_clone=1"),
        (".dockerenv", "", "seccomp=unconfined"),
    ],
)
def test_each_restriction_has_its_remedy(tmp_path, monkeypatch, name, text, words):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "_ROOT", tmp_path)
    message = system.refusal("bwrap: its own\nwords.\n").message
    assert words in message and "(bwrap: its own words)" in message


@pytest.mark.parametrize(
    ("platform", "words"),
    [("linux", "apt install bubblewrap"), ("darwin", "this is macOS"), ("win32", "WSL 2")],
)
async def test_without_bubblewrap(tmp_path, monkeypatch, platform, words):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(system, "sys", types.SimpleNamespace(platform=platform))
    async with new_backend() as backend:
        for call in (backend.check(), backend.create(SPEC, no_progress)):
            with pytest.raises(ServiceError, match=f"{words}.*docker or wasm") as caught:
                await call
            assert caught.value.reason is Reason.BACKEND_NOT_READY


async def test_a_sweep_needs_no_bubblewrap(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    async with new_backend() as backend:
        assert await backend.list_own() == await backend.list_outside(["native"]) == []


# The limit belongs to the new namespace, so the machine's own stays as it is.
NO_NAMESPACES = [
    *("unshare", "--map-user=1000", "--map-group=1000", "--keep-caps", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --inh-caps=-all --ambient-caps=-all "$@"',
    "sh",
]


@pytest.mark.slow
def test_doctor_names_the_remedy_and_passes_where_user_namespaces_are_off(bubblewrap, tmp_path):
    doctor = [*NO_NAMESPACES, sys.executable, "-m", "sandgate", "doctor", "--json"]
    env = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/absent"}
    done = subprocess.run(doctor, env=env, capture_output=True, check=True)
    reports = {report["name"]: report for report in json.loads(done.stdout)}
    assert not reports["native"]["ready"] and "max_user_namespaces=" in reports["native"]["problem"]
    assert reports["wasm"]["ready"] and "no second wall" in reports["wasm"]["remark"]
    assert reports["auto"]["ready"] and reports["auto"]["remark"] == "It uses wasm."


@pytest.mark.slow
def test_root_who_cannot_become_another_user_is_refused(bubblewrap):
    start = [sys.executable, "-c", "import sandgate; sandgate.Sandbox('native')"]
    done = subprocess.run(["unshare", "--map-root-user", *start], capture_output=True, text=True)
    assert done.returncode and "Run it as an ordinary user" in done.stderr


async def test_root_hears_when_nobody_cannot_read_python(bubblewrap, tmp_path, monkeypatch):
    if os.geteuid():
        pytest.skip("needs root")
    (private := tmp_path / "lib").mkdir(0o700)
    found = Python.find
    monkeypatch.setattr(
        Python, "find", lambda *given: found(*given).model_copy(update={"stdlib": [str(private)]})
    )
    monkeypatch.setattr("executor_server.backends.native.launcher.PYTHON", "/bin/false")
    async with new_backend() as backend:
        with pytest.raises(ServiceError, match=r"nobody, who cannot read .*/lib'\. .*chmod"):
            await backend.check()
        private.chmod(0o755)
        with pytest.raises(ServiceError, match="cannot confine"):
            await backend.check()


async def test_packages_stay_in_a_full_cache_while_a_sandbox_has_them(bubblewrap, tmp_path, monkeypatch):
    async def resolve(store, names, target, progress):
        return [wheels[name] for name in names]

    wheels = {}
    for name in ("one", "two"):
        filename, data = build_wheel(name, "1.0")
        (path := tmp_path / filename).write_bytes(data)
        wheels[name] = Wheel(name, "1.0", path, cache.file_sha256(path))
    root = tmp_path / "native"
    monkeypatch.setattr("executor_server.packages.PackageStore.resolve", resolve)
    monkeypatch.setattr(cache_limit, "_PACK_IN_USE_SECONDS", 0)

    def sets_after_a_trim():
        cache_limit.trim(types.SimpleNamespace(cache_dir=tmp_path, cache_limit_mb=0))
        return list(root.glob("sets/*/one"))

    told = []
    async with new_backend(cache_dir=tmp_path) as backend:
        await backend.prepare(["one"], lambda activity, _: told.append(activity))
        spec = dataclasses.replace(SPEC, packages=("one", "two"))
        sandbox = await backend.create(spec, lambda activity, _: told.append(activity))
    assert told == ["Compiling one 1.0", "Compiling two 1.0"]
    assert len(sets_after_a_trim()) == 1
    await sandbox.destroy()
    await until(lambda: not sets_after_a_trim())
