"""An operator's gateway: what is refused, what is said when it fails, and what is left on it."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest
import trustme

from executor_server.backends.base import Cause, Context, SandboxSpec
from executor_server.backends.jupyter import JupyterBackend, JupyterSettings
from executor_server.network_rule import NetworkRule
from executor_server.packages import IndexSettings, PackageStore
from executor_server.progress import no_progress
from sandgate import Client
from sandgate.errors import BackendNotReadyError, BackendUnavailableError, SandgateError, UnenforceableError
from tests.docker.steps import failure
from tests.jupyter.gateway import Gateway
from tests.processes import has_ended
from tests.services import eventually
from tests.steps import value


def profile(gateway):
    lines = ["[profiles.lab]", 'backend = "jupyter"', "accept_unenforced_network = true"]
    return "\n".join([*lines, f"settings.url = {json.dumps(gateway.url)}", ""])


def kernel_of(session):
    """The server may also keep a warm kernel on the gateway."""
    path = value(session, "get_ipython().kernel.parent.connection_file")
    return Path(path).stem.removeprefix("kernel-")


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, "accept_unenforced_network"),
        ({"network": False}, "a closed network"),
        ({"network": ["allowed.invalid"]}, "a list of hosts"),
        ({"network": True, "memory_mb": 512}, "a memory limit"),
    ],
)
def test_limits_that_cannot_be_enforced_are_refused(gateway, start, limits, expected):
    with pytest.raises(UnenforceableError, match=expected):
        start(**limits, **gateway.settings)


def test_a_session_leaves_nothing(gateway, start):
    session = start(network=True, packages=["tabulate"], environment={"A": "b"}, **gateway.settings)
    kernel = kernel_of(session)
    assert kernel in gateway.kernels()
    code = """
        import os, subprocess, tabulate
        child = subprocess.Popen(["sleep", "200"])
        [os.getpid(), child.pid], [os.getcwd(), tabulate.__file__], dict(os.environ)
    """
    pids, paths, environment = value(session, code)
    assert environment["A"] == "b" and gateway.token not in repr(environment)
    assert all(Path(path).is_relative_to(gateway.folder) and Path(path).exists() for path in paths)
    session.close()
    eventually(lambda: kernel not in gateway.kernels())
    eventually(lambda: all(map(has_ended, pids)) and not any(map(os.path.exists, paths)))
    assert gateway.token not in gateway.log


def test_a_killed_or_deleted_kernel_is_replaced(gateway, start):
    session = start(network=True, **gateway.settings)
    first = kernel_of(session)
    assert first in gateway.kernels()
    result = session.run("import os\nprint('last words')\nos.kill(os.getpid(), 9)")
    assert "The kernel died" in result.error.message and result.logs == "last words\n"
    assert value(session, "1 + 1") == 2
    eventually(lambda: first not in gateway.kernels())
    second = kernel_of(session)
    # A gateway interrupts a kernel before it deletes it.
    code = "try:\n    print(1); time.sleep(50)\nfinally:\n    time.sleep(50)"
    result = session.run(code, on_output=lambda _: gateway.call("DELETE", f"/{second}"))
    assert "deleted from outside" in result.error.message
    assert value(session, "1 + 1") == 2


def test_a_kernel_ends_by_itself_once_its_server_is_gone(gateway, serve):
    config = f"lifetimes.orphan_seconds = 3\n{profile(gateway)}"
    server = serve(f'telemetry.log_level = "debug"\n{config}', env={"SANDGATE_JUPYTER_TOKEN": gateway.token})
    with Client(server.address) as client:
        (lab,) = [one for one in client.list_profiles() if one.name == "lab"]
        assert sorted(lab.unenforced) == ["memory", "network"]
        session = client.create_session("lab")
        pid, workspace = value(session, "import os; os.getpid(), os.getcwd()")
        kernel = kernel_of(session)
        assert kernel in gateway.kernels()
        session.detach()
    server.stop(signal.SIGKILL)
    eventually(lambda: has_ended(pid) and not os.path.exists(workspace))
    eventually(lambda: kernel not in gateway.kernels(), 120)
    assert gateway.token not in server.log


async def test_a_kernel_ends_at_its_lifetime(gateway, tmp_path):
    context = Context("server", "lab", False, tmp_path, PackageStore(tmp_path, IndexSettings()))
    backend = JupyterBackend(JupyterSettings(**gateway.settings), context)
    spec = SandboxSpec(256, NetworkRule(), (), orphan_seconds=600, lifetime_seconds=3)
    sandbox = await backend.create(spec, no_progress)
    try:
        assert await (await sandbox.connect()).read() == b""
        assert (await sandbox.why_ended()).cause is Cause.EXPIRED
    finally:
        await sandbox.destroy()
    assert sandbox.id not in gateway.kernels()


def test_wrong_settings_say_what_to_correct(gateway, start):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for change, expected in [
            ({"token": "not-the-token"}, "refused the token.*KG_AUTH_TOKEN"),
            ({"token": ""}, "refused the token"),
            ({"url": gateway.url + "/more"}, "base_url"),
            ({"url": f"http://127.0.0.1:{unused.getsockname()[1]}"}, "No Kernel Gateway at .* answers"),
            ({"kernel_name": "ir"}, "no Python kernel named 'ir'.*python3"),
        ]:
            with pytest.raises(BackendNotReadyError, match=expected) as caught:
                start(network=True, **gateway.settings | change)
            assert gateway.token not in str(caught.value) and "not-the-token" not in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"url": "http://127.0.0.1:1/?token=hunter2"}, "in `token`"),
        ({"url": "http://me:hunter2@127.0.0.1:1"}, "in `token`"),
        ({"url": "127.0.0.1:1"}, "http://HOST:PORT"),
        ({"url": "http://127.0.0.1:1/a b"}, "http://HOST:PORT"),
        ({"url": "http://127.0.0.1:1", "token": "hunter2\r\nX: y"}, "line break"),
        ({"url": "http://127.0.0.1:1", "image": "mine"}, "`image` is for a container"),
        ({"token": "hunter2"}, "needs `url`"),
    ],
)
def test_bad_settings(start, settings, expected):
    with pytest.raises(SandgateError, match=expected) as caught:
        start(network=True, **settings)
    assert "hunter2" not in str(caught.value)


def test_a_gateway_with_tls_and_one_kernel_that_then_stops(tmp_path, start):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "own.pem"
    )
    with Gateway(
        tmp_path, f"--certfile={pem}", f"--keyfile={pem}", "--KernelGatewayApp.max_kernels=1"
    ) as own:
        settings = {"network": True, "url": own.url.replace("http", "https"), "token": own.token}
        with pytest.raises(BackendNotReadyError, match=r"TLS.*ca_file"):
            start(**settings)
        session = start(ca_file=str(ca_file), **settings)
        assert value(session, "import sys; sys.prefix") == sys.prefix
        with pytest.raises(BackendUnavailableError, match="max_kernels"):
            start(ca_file=str(ca_file), **settings)
        message = failure(session, f"import os; os.kill({own.process.pid}, 9); time.sleep(50)")
        assert "No Kernel Gateway" in message
