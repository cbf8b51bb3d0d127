"""`network=`, against servers on loopback that the tests start. No other host is ever named."""

import hashlib
import threading
import types

import pytest
import trustme
from smolagents.utils import AgentError

from sandgate import SandboxExecutor
from sandgate_conformance.sites import PATIENCE, Site, noise

# A stand-in's code shares the tests' loopback, so it could reach the sites with no help.
NEEDS = "isolation", "tunnel", "closed_network", "host_list"
pytestmark = pytest.mark.needs(*NEEDS)

AUTHORITY = trustme.CA()
PRELUDE = """
import hashlib, http.client, json, socket, ssl, urllib.request
trusting = ssl.create_default_context(cafile="authority.pem")

def with_urllib(url, data=None, timeout=100):
    with urllib.request.urlopen(url, data, timeout, context=trusting) as response:
        return response.read()

def with_requests(url, data=None, timeout=100):
    import requests
    method = "POST" if data else "GET"
    response = requests.request(method, url, data=data, timeout=timeout, verify="authority.pem")
    response.raise_for_status()
    return response.content

def with_httpx(url, data=None, timeout=100, library="httpx"):
    with __import__(library).Client(verify=trusting, follow_redirects=True, timeout=timeout) as client:
        return client.request("POST" if data else "GET", url, content=data).raise_for_status().content
"""
GET = "import urllib.request\nurllib.request.urlopen({!r}, timeout=100).read()"
clients = pytest.mark.parametrize("get", ["with_urllib", "with_requests", "with_httpx"])
schemes = pytest.mark.parametrize("name", ["plain", "secure"])


@pytest.fixture(scope="module")
def sites():
    certificate = AUTHORITY.issue_cert("localhost")
    with (
        Site("plain") as plain,
        Site("secure", certificate) as secure,
        Site("other") as other,
        Site("misnamed", AUTHORITY.issue_cert("elsewhere.test")) as misnamed,
        Site("unlisted") as unlisted,
    ):
        yield types.SimpleNamespace(
            plain=plain, secure=secure, other=other, misnamed=misnamed, unlisted=unlisted
        )


@pytest.fixture
def site(sites, name):
    site = getattr(sites, name)
    for event in (site.go_on, site.hanging, site.hung_up):
        event.clear()
    yield site
    site.go_on.set()


@pytest.fixture(scope="module")
def executor(backend, arguments_for, require, sites):
    # The marker acts only after a module's fixtures are made.
    require(*NEEDS)
    hosts = [site.host for site in vars(sites).values() if site is not sites.unlisted]
    packages = ["requests", "httpx", "httpx2"]
    with SandboxExecutor(**arguments_for(backend), network=hosts, packages=packages, timeout=200) as executor:
        executor.write_file("authority.pem", AUTHORITY.cert_pem.bytes())
        executor(PRELUDE)
        yield executor


@pytest.fixture
def run(executor):
    return lambda code: executor(code).output


@pytest.mark.transport
@clients
@schemes
def test_a_listed_host_is_reached(run, get, site):
    assert run(f"{get}('{site.url}')") == site.name.encode()


@pytest.mark.transport
@clients
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_unlisted_host_is_refused_also_after_a_redirect(run, get, sites, scheme):
    redirect = f"{sites.plain.url}/redirect?to="
    assert run(f"{get}('{redirect}{sites.secure.url}')") == b"secure"
    for prefix in ("", redirect):
        with pytest.raises(
            AgentError, match=f"{sites.unlisted.host} is not allowed.* only {sites.plain.host}"
        ):
            run(f"{get}('{prefix}{scheme}://{sites.unlisted.host}')")
    assert sites.unlisted.connections == 0


@clients
def test_certificates_are_verified(run, get, sites):
    assert run(f"{get}('{sites.secure.url}')") == b"secure"
    with pytest.raises(AgentError, match=r"(?i)hostname.*match"):
        run(f"{get}('{sites.misnamed.url}')")


@pytest.mark.parametrize(
    ("call", "waiver"),
    [
        ("urllib.request.urlopen({}).status", "context=ssl._create_unverified_context()"),
        ("__import__('requests').get({}).status_code", "verify=False"),
        ("__import__('httpx').get({}).status_code", "verify=False"),
    ],
)
def test_an_unknown_authority_is_not_trusted(run, sites, call, waiver):
    with pytest.raises(AgentError, match="CERTIFICATE_VERIFY_FAILED"):
        run(call.format(repr(sites.secure.url)))
    assert run(call.format(f"{sites.secure.url!r}, {waiver}")) == 200


@pytest.mark.slow
@clients
@schemes
def test_large_bodies_cross_both_ways(run, get, site):
    size = 12_000_000
    code = f"""
body = {get}("{site.url}/noise?size={size}")
hashlib.sha256(body).hexdigest(), json.loads({get}("{site.url}/echo", body))["sha256"]
"""
    assert run(code) == (hashlib.sha256(noise(size)).hexdigest(),) * 2


@pytest.mark.parametrize("get", ["with_requests", "with_httpx"])
def test_the_request_arrives_as_it_was_made(run, get, sites):
    seen = run(f"json.loads({get}('{sites.plain.url}/echo?q=a%20b', iter([b'in ', b'pieces'])))")
    assert (seen["path"], seen["headers"]["Host"]) == ("/echo?q=a%20b", sites.plain.host)
    assert seen["sha256"] == hashlib.sha256(b"in pieces").hexdigest()


@pytest.mark.transport
@schemes
def test_a_body_streams_and_outlasts_a_step(run, site):
    assert (
        run(f"stream = urllib.request.urlopen('{site.url}/stream', context=trusting)\nstream.readline()")
        == b"first\n"
    )
    site.go_on.set()
    assert run("stream.read()") == b"second\n"


@pytest.mark.parametrize("name", ["plain"])
def test_a_cut_off_body_is_an_error(run, site):
    assert run(f"stream = urllib.request.urlopen('{site.url}/cut')\nstream.read(4)") == b"half"
    site.go_on.set()
    with pytest.raises(AgentError, match="ConnectionResetError"):
        run("stream.read()")


def test_a_pool_reuses_connections_and_keeps_hosts_apart(run, sites):
    before = sites.secure.connections
    urls = [sites.plain.url, sites.other.url, sites.secure.url] * 3
    code = f"""
import requests
with requests.Session() as pool:
    texts = [pool.get(url, verify="authority.pem").text for url in {urls}]
texts
"""
    assert run(code) == ["plain", "other", "secure"] * 3
    assert sites.secure.connections == before + 1


def test_connections_are_given_back(run, sites):
    code = f"""
for _ in range(80):
    urllib.request.urlopen("{sites.plain.url}/noise?size=100000")  # never read or closed
with_urllib("{sites.plain.url}")
"""
    assert run(code) == b"plain"


@clients
@schemes
def test_a_timeout_is_the_librarys_own_and_hangs_up(run, get, site):
    with pytest.raises(AgentError, match=r"(?i)timeout"):
        run(f"{get}('{site.url}/hang', timeout=0.5)")
    # On a slow machine the time can run out before the request is sent.
    assert not site.hanging.is_set() or site.hung_up.wait(PATIENCE)


@pytest.mark.transport
@schemes
def test_an_interrupt_stops_a_wait_and_keeps_the_network(executor, run, site):
    thread = threading.Thread(target=lambda: site.hanging.wait(PATIENCE) and executor.interrupt())
    thread.start()
    with pytest.raises(AgentError, match=r"(?i)interrupt"):
        run(f"kept = 7\nwith_urllib('{site.url}/hang')")
    thread.join()
    assert site.hung_up.wait(PATIENCE)
    assert run(f"kept, with_urllib('{site.url}')") == (7, site.name.encode())


def test_httpx2_and_async_clients(run, sites):
    assert run(f"with_httpx('{sites.secure.url}', library='httpx2')") == b"secure"
    code = f"""
import asyncio, httpx
async with httpx.AsyncClient(verify=trusting) as client:
    responses = await asyncio.gather(client.get("{sites.plain.url}"), client.get("{sites.secure.url}"))
[response.text for response in responses]
"""
    assert run(code) == ["plain", "secure"]


@pytest.mark.only_on("wasm")
def test_http_client_and_plain_sockets_on_wasm(run, sites):
    code = f"""
connection = http.client.HTTPSConnection("{sites.secure.host}", context=trusting)
connection.request("GET", "/last")
names = connection.sock.getpeercert()["subjectAltName"]
text = connection.getresponse().read()
import select
ended = select.select([connection.sock], [], [], 100)[0] == [connection.sock]
with socket.create_connection(("localhost", {sites.plain.port})) as raw:
    idle = select.select([raw], [raw], [], 0) == ([], [raw], [])
    raw.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    answer = raw.makefile("rb").read()
names, text, ended, idle, answer[-5:]
"""
    assert run(code) == ((("DNS", "localhost"),), b"secure", True, True, b"plain")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("socket.create_server(('127.0.0.1', 0))", "only make outgoing TCP"),
        ("import asyncio\nawait asyncio.open_connection('localhost', 1)", "Use urllib, requests or httpx"),
        ("from pyodide.http import pyfetch\nawait pyfetch('http://localhost:1')", "Use urllib"),
        ("socket.socket(type=socket.SOCK_DGRAM)", "only make outgoing TCP"),
        ("ssl.create_default_context().load_cert_chain('authority.pem')", "client certificate"),
    ],
)
@pytest.mark.only_on("wasm")
def test_what_wasm_cannot_do_is_named(run, code, message):
    with pytest.raises(AgentError, match=message):
        run(code)


@pytest.mark.transport
@pytest.mark.needs("processes")
def test_child_processes_use_the_network(run, sites):
    code = f"""
import multiprocessing, subprocess, sys
program = {PRELUDE!r} + "print(with_urllib('{sites.secure.url}'))"
child = subprocess.check_output([sys.executable, "-c", program])
with multiprocessing.get_context("fork").Pool(2) as workers:
    forked = workers.map(with_urllib, ["{sites.plain.url}", "{sites.secure.url}"])
child.strip(), forked
"""
    assert run(code) == (b"b'secure'", [b"plain", b"secure"])


@pytest.mark.needs("processes")
def test_many_threads_at_once(run, sites):
    code = f"""
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(32) as threads:
    pages = list(threads.map(with_urllib, ["{sites.plain.url}", "{sites.secure.url}"] * 100))
pages
"""
    assert run(code) == [b"plain", b"secure"] * 100


@pytest.mark.needs("processes")
def test_the_codes_own_server_is_reached(run):
    code = """
import http.server, threading
with open("page.bin", "wb") as file:
    file.write(bytes(range(256)) * 20_000)
with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as own:
    threading.Thread(target=own.serve_forever).start()
    pages = [with_urllib(f"http://{host}:{own.server_port}/page.bin") for host in ("localhost", "127.0.0.1")]
    own.shutdown()
pages == [bytes(range(256)) * 20_000] * 2
"""
    assert run(code) is True


@pytest.mark.transport
@pytest.mark.needs("processes")
def test_there_is_no_way_round_the_proxy(run, sites):
    assert run(f"with_urllib('{sites.plain.url}')") == b"plain"
    with pytest.raises(AgentError, match="ConnectionRefusedError"):
        run(f"socket.create_connection(('127.0.0.1', {sites.plain.port}))")


@pytest.mark.needs("processes")
@pytest.mark.parametrize(
    "head",
    [
        "b'nonsense\\n\\n'",
        "b'GET / HTTP/1.1\\r\\n\\r\\n'",
        "b'CONNECT localhost:x HTTP/1.1\\n\\n'",
        "b'x' * 200_000",
    ],
)
def test_the_proxy_explains_a_bad_request(run, sites, head):
    code = f"""
import os
with socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2]))) as raw:
    raw.sendall({head})
    answer = raw.makefile("rb").read()
answer[:16], with_urllib("{sites.plain.url}")
"""
    assert run(code) == (b"HTTP/1.1 400 The", b"plain")


@pytest.mark.transport
def test_the_network_is_closed_by_default(backend, shared, run, sites):
    before = sites.other.connections
    with pytest.raises(AgentError, match="no network access" if backend == "wasm" else "URLError"):
        shared(GET.format(sites.other.url))
    assert sites.other.connections == before
    assert run(GET.format(sites.other.url)) == b"other"


# Other sandboxes have a network of their own, with their own loopback.
@pytest.mark.only_on("wasm")
def test_an_open_network_on_an_embedded_server(bare, sites):
    assert bare(network=True)(GET.format(sites.plain.url)).output == b"plain"


@pytest.mark.slow
def test_a_shared_server_refuses_private_addresses_unless_its_operator_lists_them(
    backend, arguments_for, serve, sites, tmp_path
):
    if arguments_for(backend) != {"backend": backend}:
        pytest.skip("this backend needs a server of its own")
    AUTHORITY.cert_pem.write_to_path(tmp_path / "authority.pem")
    config = f"""
[profiles.strict]
backend = "{backend}"
[profiles.listed]
backend = "{backend}"
private_addresses = ["127.0.0.1"]
"""
    server = serve(config, env={"SSL_CERT_FILE": str(tmp_path / "authority.pem")})
    itself = f"localhost:{server.address.rpartition(':')[2]}"
    options = {"server": server.address, "network": [sites.other.host, sites.secure.host, itself]}
    before = sites.other.connections
    with SandboxExecutor("strict", **options) as strict, pytest.raises(AgentError, match="private_addresses"):
        strict(GET.format(sites.other.url))
    # A container sends this spelling of 127.0.0.1 to the server, and not to its own loopback.
    mapped = GET.format(f"http://[::ffff:127.0.0.1]:{sites.other.port}")
    with (
        SandboxExecutor("strict", server=server.address, network=True) as strict,
        pytest.raises(AgentError, match="private_addresses"),
    ):
        strict(mapped)
    assert sites.other.connections == before
    with SandboxExecutor("listed", server=server.address, network=True) as listed:
        assert listed(mapped).output == b"other"
    with SandboxExecutor("listed", **options) as listed:
        assert listed(GET.format(sites.other.url)).output == b"other"
        with pytest.raises(AgentError, match="the Sandgate server itself"):
            listed(GET.format(f"http://{itself}"))
        # A sandbox with no authorities of its own trusts the server's.
        if not listed("import os\nos.path.exists('/etc/ssl/certs/ca-certificates.crt')").output:
            assert listed(GET.format(sites.secure.url)).output == b"secure"
