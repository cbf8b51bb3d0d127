"""Docker engines that are not at hand. A small server on loopback gives their answers to the real SDK."""

import base64
import json
import os
import threading
import types
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pydantic
import pytest

from executor_server.backends.base import Context
from executor_server.backends.docker import DockerBackend, DockerSettings, image, options, route
from executor_server.backends.docker.layers import REPOSITORY
from executor_server.backends.jupyter import JupyterBackend, JupyterSettings
from executor_server.errors import Reason, ServiceError
from executor_server.packages import PackageStore
from executor_server.progress import no_progress

pytestmark = pytest.mark.filterwarnings("ignore:docker-credential-")

FACTS = types.SimpleNamespace(executable="python3", empty_volumes=[], uid=1, gid=1)


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path).removeprefix("/v1.41")
        self.server.asked[f"{self.command} {path}"] = self.headers
        found = self.server.answers.get(f"{self.command} {path}")
        self.send_response(404 if found is None else 201 if path.endswith("/tag") else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"message": "no such thing"} if found is None else found).encode())

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def imitation(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers = {"GET /version": {"ApiVersion": "1.41", "Os": "linux"}, "GET /info": {}}
        server.asked = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
async def backend_with(imitation, tmp_path):
    made = []

    def make(kind=DockerBackend, **given):
        given = {"host": f"tcp://127.0.0.1:{imitation.server_port}", "image": "sample:1", **given}
        context = Context("test", "test", False, tmp_path, PackageStore(tmp_path))
        made.append(kind(kind.settings_type(**given), context))
        return made[-1]

    yield make
    for backend in made:
        await backend.close()


@pytest.mark.parametrize("kind", [DockerBackend, JupyterBackend])
async def test_an_engine_without_cgroups_is_refused_before_any_pull(imitation, backend_with, kind):
    imitation.answers["GET /info"] = {"MemoryLimit": False, "PidsLimit": False, "CpuCfsQuota": False}
    strict = backend_with(kind, accept_unenforced_limits=["cpus"])
    for call in (strict.check, lambda: strict.prepare((), no_progress)):
        with pytest.raises(
            ServiceError, match=r'memory or pids.*limits = \["cpus", "memory", "pids"\]'
        ) as caught:
            await call()
        assert caught.value.reason is Reason.UNENFORCEABLE
    assert "POST /images/create" not in imitation.asked

    lenient = backend_with(kind, accept_unenforced_limits=["cpus", "memory", "pids"])
    await lenient.check()
    assert strict.capabilities.memory_limit and not lenient.capabilities.memory_limit


async def test_unlimited_swap_and_a_lifted_limit_are_no_refusal(imitation, backend_with, caplog):
    imitation.answers["GET /info"] = {"MemoryLimit": True, "SwapLimit": False, "PidsLimit": False}
    await backend_with(container_run_kwargs={"pids_limit": -1}).check()
    assert "cannot limit swap" in caplog.text


async def test_the_containerd_store_keeps_the_layer_that_was_used_last(imitation, backend_with, monkeypatch):
    """There, a tag that changes nothing leaves `LastTagTime` as it was."""
    layers, listed = backend_with(package_sets=2)._layers, []
    imitation.answers["GET /images/json"] = listed

    async def build(base, wheels, tag, progress):
        name, made = f"{REPOSITORY}:{tag}", f"2020-01-0{len(listed) + 1}T00:00:00.123456789Z"
        listed.append({"Id": tag, "RepoTags": [name], "Labels": {"sandgate.layer": tag}})
        imitation.answers[f"POST /images/{name}/tag"] = {}
        details = {"Id": tag, "Created": made, "Metadata": {"LastTagTime": made}}
        imitation.answers[f"GET /images/{name}/json"] = details

    async def use(base):
        for age, noted in enumerate(sorted(layers._uses.glob("*"), key=os.path.getmtime)):
            os.utime(noted, (0, 1.7e9 + age))  # A file system's clock may be coarse.
        return (await layers._layered(options.Image(base, FACTS), [], no_progress)).id

    monkeypatch.setattr(layers, "_build", build)
    _, second, *_ = [await use(base) for base in ("first", "second", "first", "third")]
    assert [call for call in imitation.asked if call.startswith("DELETE")] == [f"DELETE /images/{second}"]


@pytest.mark.skipif(os.name != "posix", reason="its helpers are shell scripts")
@pytest.mark.parametrize("script", [None, "echo locked; exit 1", "echo not-json"])
async def test_a_credential_helper_that_fails(imitation, backend_with, tmp_path, monkeypatch, script):
    helpers = {"bad": script, "good": """echo '{"Username": "me", "Secret": "mine"}'"""}
    for name, text in helpers.items():
        if text:
            (tmp_path / f"docker-credential-{name}").write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / f"docker-credential-{name}").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    config = {"credsStore": "bad", "credHelpers": {"private.test": "good", "other.test": "bad"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engine = backend_with().engine

    def sent(call, header):
        return json.loads(base64.urlsafe_b64decode(imitation.asked[call].get(header, "e30=")))

    with pytest.raises(ServiceError, match=r"could not pull.*docker-credential-bad.*credsStore"):
        await image.pull(engine, "absent:1", no_progress)
    imitation.answers |= {"POST /images/create": {}, "POST /build": {}}
    await image.pull(engine, "public:1", no_progress)
    assert sent("POST /images/create", "X-Registry-Auth") == {}
    await image.pull(engine, "private.test/own:1", no_progress)
    assert sent("POST /images/create", "X-Registry-Auth")["Password"] == "mine"
    await image.build(engine, "FROM public:1", "built", no_progress)
    assert sent("POST /build", "X-Registry-Config")["private.test"]["Password"] == "mine"


@pytest.mark.parametrize(
    ("platform", "host"),
    [
        ("linux", "npipe:////./pipe/dockerDesktopLinuxEngine"),
        ("win32", "npipe:////./pipe/docker_engine"),
        ("win32", None),
        ("win32", "unix:///absent/engine"),
        ("win32", "ssh://me@127.0.0.1:1"),
    ],
)
def test_what_windows_cannot_dial_is_refused_with_the_remedy(imitation, monkeypatch, platform, host):
    monkeypatch.setattr(route, "sys", types.SimpleNamespace(platform=platform))
    monkeypatch.setattr("docker.context.ContextAPI.kwargs_from_context", dict)
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    with pytest.raises(ServiceError, match=r"WSL 2.*tcp://localhost:2375.*DOCKER_HOST") as caught:
        route.Route.find(host, None)
    assert caught.value.reason is Reason.BACKEND_NOT_READY


async def test_windows_reaches_an_engine_over_tcp_unless_it_runs_windows(
    imitation, backend_with, monkeypatch
):
    monkeypatch.setattr(route, "sys", types.SimpleNamespace(platform="win32"))
    imitation.answers["GET /_ping"] = "OK"
    assert await backend_with().engine.answers()
    imitation.answers["GET /version"]["Os"] = "windows"
    with pytest.raises(ServiceError, match="Switch to Linux containers"):
        await backend_with().prepare((), no_progress)
    assert "POST /images/create" not in imitation.asked


def test_windows_paths_are_mounted():
    sources = {r"C:\Users\me": "bind", "d:/data": "bind", r"\\server\share\x": "bind", "named": "volume"}
    settings = DockerSettings(
        mounts=[{"source": source, "target": "/data"} for source in sources],
        container_run_kwargs={"volumes": [r"C:\work:/workspace:rw"]},
    )
    made = options.for_sandbox(
        settings,
        options.Image("id", FACTS),
        ["python3"],
        memory_mb=64,
        networked=False,
        labels={},
        podman=False,
    )
    assert {mount["Source"]: mount["Type"] for mount in made["mounts"]} == sources
    assert list(made["tmpfs"]) == ["/tmp"]
    for source in ("C:data", r"data\x", r"\data", "./data"):
        with pytest.raises(pydantic.ValidationError, match="absolute path"):
            JupyterSettings(mounts=[{"source": source, "target": "/data"}])


async def test_a_start_that_needs_a_pull_or_a_build_says_so(imitation, backend_with):
    built = {"dockerfile_content": "FROM public:1"}
    assert "pull the image sample:1" in await backend_with().start_cost()
    assert "pull the image sample:1" in await backend_with(JupyterBackend).start_cost()
    assert "build the image" in await backend_with(**built, build_new_image=False).start_cost()
    imitation.answers["GET /images/sample:1/json"] = {"Id": "sha256:0"}
    assert await backend_with().start_cost() == ""
    assert await backend_with(**built, build_new_image=False).start_cost() == ""
    assert "build the image" in await backend_with(**built).start_cost()
