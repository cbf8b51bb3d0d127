"""Each restriction as the code finds it, beside a container for which it is lifted."""

import pytest

from sandgate import Client
from tests.docker.steps import CHILDREN, STATUS, bridge_listener, failure, profile, reaches
from tests.steps import value


@pytest.fixture(scope="module")
def closed(engine):
    with Client() as client, client.create_session("docker") as session:
        yield session


@pytest.fixture(scope="module")
def lifted(engine):
    kwargs = {"read_only": False, "cap_drop": [], "security_opt": ["no-new-privileges:false"]}
    settings = {"user": "0:0", "environment": {"GREETING": "a b=$c"}, "container_run_kwargs": kwargs}
    with (
        Client() as client,
        client.create_session("docker", network=True, backend_options=settings) as session,
    ):
        yield session


@pytest.fixture
def neighbour(engine):
    with bridge_listener(engine) as listener:
        yield listener.getsockname()


def test_no_network(closed, lifted, neighbour):
    assert reaches(lifted, neighbour)
    assert not reaches(closed, neighbour)


def test_a_host_list_gives_no_network_to_go_round_it(start, neighbour):
    assert not reaches(start(network=["allowed.invalid"]), neighbour)


def test_a_shared_server_gives_no_network_of_the_engine(serve, image, neighbour):
    with (
        Client(serve(profile(image)).address) as client,
        client.create_session("box", network=True) as session,
    ):
        assert not reaches(session, neighbour)


def test_run_kwargs_do_not_open_a_closed_network(start, neighbour):
    kwargs = {"network": "bridge"}
    assert reaches(start(network=True, container_run_kwargs=kwargs), neighbour)
    assert not reaches(start(container_run_kwargs=kwargs), neighbour)


def test_no_port_is_published_and_nothing_is_logged(start, image, engine):
    image.extend("EXPOSE 8888")
    start(image=image.name, network=True)
    (plain,) = image.containers()
    assert not any("PublicPort" in port for port in plain["Ports"])
    assert engine.api.inspect_container(plain)["HostConfig"]["LogConfig"]["Type"] == "none"
    start(image=image.name, network=True, container_run_kwargs={"ports": {"8888/tcp": ("127.0.0.1", None)}})
    assert any("PublicPort" in port for found in image.containers() for port in found["Ports"])


def test_not_root(closed, lifted):
    code = "import os; os.getuid(), os.getgid()"
    assert value(lifted, code) == (0, 0)
    assert value(closed, code) == (65534, 65534)


def test_no_capabilities_even_for_root(closed, lifted, start):
    code = "import os; open('mine', 'w').close(); os.chown('mine', 1, 1)"
    value(lifted, code)
    assert "Operation not permitted" in failure(start(user="0:0"), code)
    assert int(value(closed, STATUS)["CapBnd"], 16) == 0


def test_no_new_privileges(closed, lifted):
    assert value(lifted, STATUS)["NoNewPrivs"] == "0"
    assert value(closed, STATUS)["NoNewPrivs"] == "1"


def test_read_only_root(closed, lifted):
    # Anyone may write here, so only the mount stands in the way.
    code = "open('/var/tmp/note', 'w').write('x')"
    assert value(lifted, code) == 1
    assert "Read-only file system" in failure(closed, code)


def test_only_the_profiles_environment(serve, image, lifted, tmp_path):
    assert value(lifted, "import os; os.environ['GREETING']") == "a b=$c"
    (tmp_path / "config.json").write_text(
        '{"proxies": {"default": {"httpProxy": "http://u:hunter2@proxy.invalid"}}}'
    )
    server = serve(profile(image), env={"GREETING": "hunter2", "DOCKER_CONFIG": str(tmp_path)})
    with Client(server.address) as client, client.create_session("box") as session:
        assert "hunter2" not in value(session, "import os; repr(os.environ)")


def test_mounts_are_read_only_unless_said(closed, start, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    folder.chmod(0o777)
    (folder / "in.txt").write_text("hello")
    mount = {"source": str(folder), "target": "/data"}
    session = start(mounts=[mount, {**mount, "target": "/out", "read_only": False}])
    assert value(session, "open('/data/in.txt').read()") == "hello"
    assert "Read-only file system" in failure(session, "open('/data/out.txt', 'w')")
    value(session, "open('/out/out.txt', 'w').close()")
    assert (folder / "out.txt").exists()
    assert {each.target: each.read_only for each in session.info.mounts} == {"/data": True, "/out": False}
    assert not value(closed, f"import os; os.path.exists('/data') or os.path.exists({str(folder)!r})")


def test_a_full_workspace(closed, start):
    code = "with open('big', 'wb') as file: file.write(bytes(20 << 20))"
    value(closed, code)
    session = start(workspace_mb=8)
    value(session, "kept = 1")
    message = failure(session, code)
    assert "full" in message and "8 MB" in message and "Delete" in message
    assert value(session, "import os; os.remove('big'); open('small', 'w').write('x') + kept") == 2


def test_programs_in_the_workspace_can_run(closed):
    code = "import shutil, subprocess; subprocess.check_output([shutil.copy('/bin/echo', './echo'), 'hi'])"
    assert value(closed, code) == b"hi\n"


def test_an_images_own_workspace_and_volumes(start, image):
    image.extend("WORKDIR /workspace", "VOLUME /spill /etc/apt", 'ENTRYPOINT ["false"]')
    session = start(image=image.name, memory_mb=128)
    assert value(session, "open('note', 'w').write('x')") == 1
    assert value(session, "import os, shutil; shutil.disk_usage('/spill').total") == 64 << 20
    assert value(session, "os.listdir('/etc/apt')")


def test_memory_limit(closed, start, image):
    code = "len(b'x' * (200 << 20))"
    assert value(closed, code) == 200 << 20
    session = start(image=image.name, memory_mb=100)
    message = failure(session, code)
    assert "memory limit of 100 MB" in message and "memory_mb" in message
    assert value(session, "1 + 1") == 2


def test_pid_limit(closed, start):
    code = CHILDREN.format(40)
    assert value(closed, code) == 40
    assert 0 < value(start(pids=24), code) < 24


def test_cpu_limit(closed, start):
    code = """
        import glob, time
        def throttled():
            (path,) = glob.glob("/sys/fs/cgroup/cpu.stat") or glob.glob("/sys/fs/cgroup/cpu/cpu.stat")
            return int(dict(line.split() for line in open(path))["nr_throttled"])
        before, began = throttled(), time.process_time()
        while throttled() == before and time.process_time() < began + {}:
            pass
        throttled() > before
    """
    assert value(start(cpus=0.1), code.format(2))
    assert not value(closed, code.format(0.3))


def test_smolagents_run_kwargs(start):
    kwargs = {"mem_limit": "200m", "cpu_quota": 50000, "pids_limit": 100, "cap_drop": ["ALL"]}
    kwargs |= {"environment": ["A=b=c"], "hostname": "box", "detach": True, "remove": True}
    session = start(container_run_kwargs=kwargs)
    assert value(session, "import os; os.environ['A'], os.uname().nodename") == ("b=c", "box")
    assert "memory limit" in failure(session, "b'x' * (300 << 20)")
