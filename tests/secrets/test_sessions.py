"""Secrets through a session's life: forks, restores, replacements, reloads and restarts."""

import signal

import grpc
import pytest
from cryptography import x509

from executor_api.v1.service_pb2_grpc import ExecutorServiceStub
from executor_api.v1.watch_pb2 import WatchEventsRequest
from executor_server.egress.secrets.authority import Authority
from executor_server.record import SessionRecord
from sandgate import Client, Sandbox, Secret, errors
from sandgate_conformance.keyed_site import ASK, VALUE, KeyedSite
from tests.hosting.conftest import host  # noqa: F401 - a fixture
from tests.secrets.conftest import assert_works
from tests.server.test_records import fields_of
from tests.services import reload, restart
from tests.steps import value

LOOPBACK = 'private_addresses = ["127.0.0.1"]\n'
NEVER_PREPARES = """
import asyncio
from executor_server.sessions import session
session.equip = lambda guest, *_: asyncio.sleep(0, guest)
"""
OPERATORS = f"""
telemetry.log_level = "debug"
telemetry.watch_content = true
[profiles.process]
backend = "process"
pool_size = 1
{LOOPBACK}
[profiles.process.secrets.KEY]
value = {{{{ from_file = "../key" }}}}
hosts = ["{{}}"]
ca = "../authority.pem"
"""


@pytest.mark.slow
def test_secrets_work_after_a_restore_a_fork_a_crash_and_a_load(site, secrets, tmp_path):
    with Sandbox("process", secrets=secrets) as box:
        assert "KEY holds a placeholder" in box.instructions
        value(box, "import os; kept = os.environ['KEY']")
        checkpoint = box.checkpoint()
        assert_works(box, site)
        box.restore(checkpoint)
        assert_works(box, site)
        box.save(saved := tmp_path / "saved")
        with box.fork() as fork:
            assert_works(fork, site)
        assert box.run("os._exit(1)").error.sandbox_replaced
        assert_works(box, site)
    with Sandbox.load(saved, secrets=secrets) as loaded:
        assert value(loaded, "kept == os.environ['KEY']")
        assert_works(loaded, site)
    assert VALUE.encode() not in saved.read_bytes()


@pytest.mark.slow
def test_each_session_has_its_own_authority_which_its_id_does_not_give_away(secrets):
    read = "import os; open(os.environ['SSL_CERT_FILE'], 'rb').read(4096)"
    with Sandbox("process", secrets=secrets) as one, Sandbox("process", secrets=secrets) as two:
        pems = [value(one, read), value(two, read), Authority(one.session_id).certificate([])]
    assert len({x509.load_pem_x509_certificate(pem).public_key().public_numbers() for pem in pems}) == 3


def test_a_backend_whose_connections_bypass_the_server_refuses_secrets(secrets):
    with pytest.raises(errors.UnenforceableError, match="cannot have secrets"):
        Sandbox("process", secrets=secrets, backend_options={"tunnelled": False})


@pytest.mark.slow
def test_the_clients_calls_carry_secrets_and_refuse_other_ones(site, secrets, caplog):
    with Client() as client, client.create_session("process", secrets=secrets) as session:
        with session.fork() as fork:
            assert_works(fork, site)
        with client.attach(session.id) as bare, bare.fork():
            assert "The fork lacks the secrets KEY" in caplog.text
        with pytest.raises(errors.InvalidRequestError, match="for those hosts"):
            client.attach(session.id, secrets={"KEY": Secret("another-key", hosts=["other.test"])})
        with pytest.raises(errors.ConfigurationError, match="without the secret MORE"):
            client.attach(session.id, secrets={"MORE": secrets["KEY"]})
        assert VALUE not in repr([session.info, client.list_sessions(), vars(session._calls)])


@pytest.mark.slow
def test_tenants_use_an_operators_key_which_a_reload_changes_or_withdraws(serve, site, tmp_path):
    site.write_authority(tmp_path)
    (tmp_path / "key").write_text(VALUE + "\n")
    server = serve(OPERATORS.format(site.host))

    with Sandbox("process", server=server.address) as box, Client(server.address) as client:
        assert_works(box, site)
        described = [box.info, client.list_profiles()[0]]
        assert [(each.secrets[0].name, each.secrets[0].from_profile) for each in described] == [
            ("KEY", True)
        ] * 2
        (tmp_path / "key").write_text("the-next-key")
        reload(server)
        assert_works(box, site, "the-next-key")
        reload(server, server.config.read_text().partition("[profiles.process.secrets")[0])
        assert "the operator has withdrawn it" in box.run(f"ask({site.url!r})").error.message
        with grpc.insecure_channel(server.address) as channel:
            events = repr(list(ExecutorServiceStub(channel).WatchEvents(WatchEventsRequest())))
    assert "secret_used" in server.log and "secret_used" in events
    assert VALUE not in server.log + events + repr(described)


@pytest.mark.docker
def test_secrets_work_after_a_restart_and_no_record_or_log_has_a_value(host, site, secrets):  # noqa: F811
    server = host(after=LOOPBACK)
    with Sandbox("docker", secrets=secrets, **server.red) as box:
        assert_works(box, site)
        (container,) = server.containers()
        record = container["Names"][0].partition(".")[2]
        assert [secret.name for secret in SessionRecord.from_text(record).network.secrets] == ["KEY"]
        stored = [fields_of(record), server.engine.api.inspect_container(container["Id"])]

        restart(server, signal.SIGKILL)
        with Client(**server.red) as client:
            assert client.get_session(box.session_id).secrets[0].lacks_value
        assert_works(box, site)

        restart(server, signal.SIGTERM)
        site.requests.clear()
        assert box.exec(["python", "-c", f"{ASK}\nask({site.url!r})"]).exit_code == 0
        assert site.last_key == f"Bearer {VALUE}" and value(box, "callable(ask)")
    assert VALUE not in repr(stored) + server.log
    assert stored[0]["authority_seed"] not in server.log and record not in server.log


@pytest.mark.docker
def test_the_next_server_prepares_a_sandbox_that_a_killed_one_had_not(host, site, secrets, tmp_path):  # noqa: F811
    (tmp_path / "sitecustomize.py").write_text(NEVER_PREPARES)
    server = host(after=LOOPBACK, env={"PYTHONPATH": str(tmp_path)})
    with Sandbox("docker", secrets=secrets, **server.red) as box:
        assert box.exec(["printenv", "KEY"]).exit_code == 1
        server.env = {}
        seen = set()
        for _ in range(2):
            restart(server, signal.SIGKILL)
            seen.add(box.exec('printenv KEY && cksum < "$SSL_CERT_FILE"').stdout)
        (printed,) = seen
        assert b"placeholder" in printed
        assert_works(box, site)


@pytest.mark.docker
def test_an_open_network_goes_through_the_server_if_it_has_a_secret(arguments_for, site, secrets):
    with Sandbox(**arguments_for("docker"), network=True, secrets=secrets) as box, KeyedSite() as other:
        assert_works(box, site)
        assert "a sandbox that has a secret" in box.run(f"ask({other.url!r})").error.message
