"""Tokens, certificates, and the walls between tenants."""

import json
import os
import subprocess
import sys

import grpc
import pytest
import trustme

from executor_api.v1 import service_pb2, session_pb2
from executor_api.v1.service_pb2_grpc import ExecutorServiceStub
from tests.server.wire import PROCESS, Wire, refused
from tests.services import ServerProcess, reload

pytestmark = pytest.mark.slow

CONFIG = f"""
tokens_file = "tokens.json"
{PROCESS}
[profiles.other]
backend = "process"
[tenants.red]
[tenants.blue]
profiles = ["Other"]
packages = ["bs4"]
"""
METHODS = service_pb2.DESCRIPTOR.services_by_name["ExecutorService"].methods


def operate(server, *words):
    command = [sys.executable, "-m", "executor_server.app.admin", *words, "--config", server.config]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def new_token(server, *words):
    done = operate(server, "token", "new", *words)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("hosted"), CONFIG) as server:
        for name, words in {"red": ["red"], "blue": ["blue"], "admin": ["ops", "--admin"]}.items():
            setattr(server, name, Wire(server.address, new_token(server, *words)))
        yield server


def invoke(wire, method, **fields):
    request = method.input_type._concrete_class(**fields)
    response = wire.call(method.name, iter([request]) if method.client_streaming else request)
    return list(response) if method.server_streaming else response


@pytest.mark.parametrize("token", [None, "sg_wrong"])
def test_every_call_needs_a_token(hosted, token):
    wire = Wire(hosted.address, token)
    for method in METHODS:
        with refused("UNAUTHENTICATED", "token"):
            invoke(wire, method)


def test_no_call_reaches_another_tenants_session(hosted):
    session = hosted.red.create()
    methods = [method for method in METHODS if "session_id" in method.input_type.fields_by_name]
    assert len(methods) == len(METHODS) - 6
    for method in methods:
        with refused("SESSION_NOT_FOUND"):
            invoke(hosted.blue, method, session_id=session.id)
        if method.name not in ("GetSession", "DeleteSession", "WatchEvents"):
            with refused("SESSION_NOT_FOUND"):
                invoke(hosted.admin, method, session_id=session.id)
    assert session.id in hosted.red.ids() and session.id not in hosted.blue.ids()
    assert hosted.red.value(session, "1") == 1


def test_request_ids_belong_to_a_tenant(hosted):
    assert hosted.red.create(request_id="same").id != hosted.blue.create(request_id="same").id


def test_an_admin_lists_and_deletes_across_tenants(hosted):
    sessions = [hosted.red.create(), hosted.blue.create()]
    assert {session.id for session in sessions} <= set(hosted.admin.ids())
    hosted.admin.delete(sessions[1])
    assert sessions[1].id not in hosted.blue.ids()


def test_a_tenant_keeps_to_its_profiles_and_packages(hosted):
    listed = hosted.blue.call("ListProfiles", session_pb2.ListProfilesRequest()).profiles
    assert [profile.name for profile in listed] == ["other"]
    with refused("NOT_ALLOWED", "profile 'process'"):
        hosted.blue.create(profile="process")
    with refused("NOT_ALLOWED", "beautifulsoup4"):
        hosted.blue.create(packages=["json", "PIL"])
    session = hosted.blue.create(packages=["os.path", "*"])
    with refused("NOT_ALLOWED", "tabulate"):
        hosted.blue.call(
            "InstallPackages",
            session_pb2.InstallPackagesRequest(session_id=session.id, packages=["tabulate"]),
        )


def test_a_token_is_stored_hashed_and_revoked_without_a_restart(hosted):
    token = new_token(hosted, "Red", "--note", "for the test")
    assert token.split("_", 2)[2] not in (hosted.folder / "tokens.json").read_text()
    wire = Wire(hosted.address, token)
    stream = wire.attach(wire.create())
    assert stream.step("1").until("result").text == "1"
    entry = json.loads(operate(hosted, "token", "list", "--json").stdout)[-1]
    assert (entry["tenant"], entry["note"]) == ("red", "for the test")
    assert operate(hosted, "token", "revoke", entry["id"]).returncode == 0
    with refused("UNAUTHENTICATED", "revoked"):
        stream.step("2").until("result")
    with refused("UNAUTHENTICATED", "revoked"):
        wire.ids()
    assert hosted.red.ids() and token not in hosted.log


def test_token_commands_explain_their_refusals(hosted):
    assert "red, blue" in operate(hosted, "token", "new", "green").stderr
    done = operate(hosted, "token", "revoke", "nope")
    assert done.returncode == 2 and "token list" in done.stderr


def test_a_damaged_tokens_file_admits_nobody_and_is_not_overwritten(serve):
    server = serve(CONFIG)
    wire = Wire(server.address, new_token(server, "red"))
    assert wire.ids() == []
    (server.folder / "tokens.json").write_text("{")
    with refused("UNAUTHENTICATED"):
        wire.ids()
    assert "not a tokens file" in operate(server, "token", "new", "red").stderr
    assert (server.folder / "tokens.json").read_text() == "{"


def test_a_tokens_file_that_could_not_be_read_is_tried_again(serve):
    """As after a chown, or a shortage of descriptors, the file's size and time are the same."""
    server = serve(CONFIG)
    wire = Wire(server.address, new_token(server, "red"))
    path = server.folder / "tokens.json"
    good = path.read_bytes()

    def overwrite(data):
        path.write_bytes(data)
        os.utime(path, (1, 1))

    overwrite(bytes(len(good)))
    for _ in range(2):
        with refused("UNAUTHENTICATED"):
            wire.ids()
    overwrite(good)
    assert wire.ids() == []
    assert server.log.count("No token is accepted") == 1


def test_the_first_tokens_format_still_opens(serve, tmp_path):
    sha256 = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"  # of "secret"
    stored = {"version": 1, "tokens": [{"id": "a", "sha256": sha256, "tenant": "red", "admin": False}]}
    (tmp_path / "old.json").write_text(json.dumps(stored))
    server = serve(f'tokens_file = "../old.json"\n{PROCESS}')
    assert Wire(server.address, "secret").create().tenant == "red"


def write_certificate(folder, authority):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    certificate.private_key_pem.write_to_path(folder / "server.key")


def credentials(authority, client=None):
    own = (client.private_key_pem.bytes(), client.cert_chain_pems[0].bytes()) if client else ()
    return grpc.ssl_channel_credentials(authority.cert_pem.bytes(), *own)


def assert_no_connection(wire):
    with pytest.raises(grpc.RpcError) as caught:
        ExecutorServiceStub(wire.channel).ListSessions(session_pb2.ListSessionsRequest(), timeout=30)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE


TLS = '[[listeners]]\ntls.certificate = "../server.pem"\ntls.key = "../server.key"\n'


def test_tls_and_a_renewed_certificate(serve, tmp_path):
    old, new = trustme.CA(), trustme.CA()
    write_certificate(tmp_path, old)
    server = serve(TLS + PROCESS)
    wire = Wire(server.address, credentials=credentials(old))
    assert wire.value(wire.create(), "1") == 1
    assert_no_connection(Wire(server.address))
    assert_no_connection(Wire(server.address, credentials=credentials(new)))
    write_certificate(tmp_path, new)
    reload(server)
    assert len(Wire(server.address, credentials=credentials(new)).ids()) == 1


def test_mutual_tls_names_the_tenant(serve, tmp_path):
    authority = trustme.CA()
    write_certificate(tmp_path, authority)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    tenants = '[tenants.red]\ncertificate_names = ["red.example"]\n'
    address = serve(f'{TLS}tls.client_ca = "../ca.pem"\n{PROCESS}{tenants}').address

    def client(certificate):
        return Wire(address, credentials=credentials(authority, certificate))

    assert client(authority.issue_cert("red.example")).create().tenant == "red"
    with refused("UNAUTHENTICATED", "no tenant"):
        client(authority.issue_cert("blue.example")).ids()
    assert_no_connection(client(trustme.CA().issue_cert("red.example")))
    assert_no_connection(client(None))
