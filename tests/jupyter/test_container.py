"""The container's restrictions, each beside a control, and the ways in which it can fail."""

import inspect
import re
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from smolagents import DockerExecutor

from executor_server.backends.jupyter.settings import DEFAULT_IMAGE, JupyterSettings
from sandgate import Client
from sandgate.errors import BackendNotReadyError, InvalidRequestError
from tests.backends.docker import IMAGE as PLAIN_IMAGE
from tests.backends.jupyter import REQUIREMENTS
from tests.docker.steps import CHILDREN, STATUS, bridge_listener, failure, reaches
from tests.docker.wheelhouse import base_with_wheels
from tests.services import ServerProcess, eventually
from tests.steps import value


@pytest.fixture(scope="module")
def closed(engine, client):
    settings = {"pids": 64, "workspace_mb": 8, "cpus": 1}
    with client.create_session("jupyter", memory_mb=256, backend_options=settings) as session:
        yield session


@pytest.fixture(scope="module")
def lifted(engine, client):
    kwargs = {"read_only": False, "cap_drop": [], "security_opt": ["no-new-privileges:false"]}
    kwargs |= {"ports": {"8888/tcp": ("127.0.0.1", None)}, "environment": {"KG_AUTH_TOKEN": "guessable"}}
    settings = {"user": "0:0", "environment": {"GREETING": "a b=$c"}, "container_run_kwargs": kwargs}
    with client.create_session("jupyter", network=True, backend_options=settings) as session:
        yield session


def container_of(engine, session):
    return engine.containers.get(value(session, "import os; os.uname().nodename"))


def test_no_network(closed, lifted, engine):
    with bridge_listener(engine) as listener:
        code = f"import socket; socket.create_connection({listener.getsockname()!r}, 10).close()"
        value(lifted, code)
        assert "no network" in failure(closed, code)
        assert reaches(lifted, listener.getsockname()) and not reaches(closed, listener.getsockname())


def test_no_published_port_and_no_log(closed, lifted, engine):
    assert any(container_of(engine, lifted).ports.values())
    container = container_of(engine, closed)
    assert not container.ports and container.attrs["HostConfig"]["LogConfig"]["Type"] == "none"


def test_the_gateway_is_on_loopback_behind_a_token_that_the_code_lacks(closed, lifted, engine):
    code = """
        import http.client, json, os, psutil
        kernel = psutil.Process()
        (gateway,) = [p for p in psutil.Process(1).children() if p != kernel]
        (address,) = [c.laddr for c in gateway.net_connections() if c.status == "LISTEN"]
        def status(token):
            connection = http.client.HTTPConnection(*address, timeout=60)
            connection.request("GET", "/api/kernelspecs", headers={"Authorization": f"token {token}"})
            return connection.getresponse().status
        address.ip, status(""), status("guessable"), repr([os.environ, gateway.environ(), gateway.cmdline()])
    """
    for session in (closed, lifted):
        host, without, guessed, visible = value(session, code)
        assert (host, without, guessed) == ("127.0.0.1", 401, 401)
        assert not re.search(r"\b[0-9a-f]{48}\b", visible + repr(container_of(engine, session).attrs))


def test_no_root_capabilities_or_new_privileges(closed, lifted):
    def privileges(session):
        status = value(session, STATUS)
        return status["Uid"].split()[0], int(status["CapBnd"], 16) != 0, status["NoNewPrivs"]

    assert privileges(lifted) == ("0", True, "0")
    assert privileges(closed) == ("65534", False, "1")


def test_read_only_root(closed, lifted):
    code = "open('/var/tmp/note', 'w').write('x')"
    assert value(lifted, code) == 1
    assert "Read-only file system" in failure(closed, code)


def test_only_the_profiles_environment(closed, lifted):
    code = "import os; os.environ.get('GREETING'), os.environ.get('DOCKER_HOST')"
    assert value(lifted, code) == ("a b=$c", None)
    assert value(closed, code) == (None, None)


def test_a_full_workspace(closed, lifted):
    code = "with open('big', 'wb') as file: file.write(bytes(20 << 20))"
    value(lifted, code)
    assert "is full (8 MB)" in failure(closed, code)
    value(closed, "import os; os.remove('big')")


def test_pid_limit(closed, lifted):
    assert value(lifted, CHILDREN.format(60)) == 60
    assert 0 < value(closed, CHILDREN.format(60)) < 60


def test_cpu_limit(closed, lifted):
    code = """
        import glob
        (path,) = glob.glob("/sys/fs/cgroup/cpu.max") or glob.glob("/sys/fs/cgroup/cpu/cpu.cfs_quota_us")
        int(open(path).read().split()[0])
    """
    assert (value(closed, code), value(lifted, code)) == (100_000, 200_000)


def test_memory_limit(closed, lifted):
    code = "len(b'x' * (300 << 20))"
    assert value(lifted, code) == 300 << 20
    assert "memory limit of 256 MB" in failure(closed, code)
    assert value(closed, "1 + 1") == 2


@pytest.mark.parametrize(
    "victim",
    ["psutil.Process()", "next(p for p in psutil.Process(1).children() if p != psutil.Process())"],
    ids=["kernel", "gateway"],
)
def test_a_killed_process_takes_the_container_with_it(closed, engine, victim):
    container = container_of(engine, closed)
    assert "SIGKILL" in failure(closed, f"import psutil\n{victim}.kill()\ntime.sleep(50)")
    eventually(lambda: not engine.containers.list(all=True, filters={"id": container.id}, sparse=True))
    assert value(closed, "1 + 1") == 2


def test_a_container_removed_from_outside(closed, engine):
    container = container_of(engine, closed)
    result = closed.run("print('go'); time.sleep(50)", on_output=lambda _: container.remove(force=True))
    assert "removed from outside" in result.error.message
    assert value(closed, "1 + 1") == 2


@pytest.mark.long
def test_twenty_sessions_at_once(engine, start):
    with ThreadPoolExecutor(20) as threads:
        sessions = list(threads.map(lambda _: start(), range(20)))
        list(threads.map(value, sessions, [f"open('mine', 'w').write('{n}')" for n in range(20)]))
        assert [value(session, "int(open('mine').read())") for session in sessions] == list(range(20))
        list(threads.map(lambda session: session.close(), sessions))


def test_too_little_memory_to_start(engine, start):
    with pytest.raises(InvalidRequestError, match=r"more than memory_mb=40"):
        start(memory_mb=40)


def test_a_missing_image_says_how_to_build_it(engine, start, monkeypatch):
    monkeypatch.delenv("SANDGATE_JUPYTER_IMAGE")
    assert JupyterSettings().image == DEFAULT_IMAGE
    with pytest.raises(BackendNotReadyError, match=r"no image.*sandgate images build jupyter") as caught:
        start(image="sandgate-jupyter:absent")
    assert "pull" not in str(caught.value)


def test_an_image_without_a_gateway(engine, start):
    with pytest.raises(BackendNotReadyError, match=r"lacks jupyter-kernel-gateway.*pip install"):
        start(image=PLAIN_IMAGE)


def test_a_check_names_a_missing_volume_as_dockers_does(engine, tmp_path):
    mounts = 'settings.mounts = [{ source = "sandgate-absent", target = "/data" }]'
    config = "".join(f'[profiles.{name}]\nbackend = "{name}"\n{mounts}\n' for name in ("docker", "jupyter"))
    with ServerProcess(tmp_path, config) as server, Client(server.address) as client:
        problems = [profile.problem for profile in client.list_profiles(check=True)]
    assert len(problems) == 2 and all("docker volume create sandgate-absent" in one for one in problems)


def test_no_engine(start, tmp_path):
    with pytest.raises(BackendNotReadyError, match="No Docker engine answers"):
        start(host=f"unix://{tmp_path}/none")


@pytest.mark.long
def test_smolagents_own_dockerfile(engine, start):
    text = textwrap.dedent(re.search(r'( +FROM .*?)"""', inspect.getsource(DockerExecutor), re.DOTALL)[1])
    assert "pip install jupyter_kernel_gateway" in text
    # Only the base differs: tests reach no registry, and Debian's pip needs leave to install.
    base = f"FROM {base_with_wheels(engine, REQUIREMENTS)}\nENV PIP_BREAK_SYSTEM_PACKAGES=1"
    session = start(dockerfile_content=re.sub("FROM .*", base, text))
    session.send_tools({"twice": lambda n: n * 2})
    assert value(session, "%time twice(21)") == 42
    assert not any(container_of(engine, session).ports.values())
