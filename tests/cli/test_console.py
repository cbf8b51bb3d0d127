"""The console's guards and refusals. tests/browser has its page."""

import importlib.util
import socket

import httpx
import psutil
import pytest

from sandgate.cli.console.guards import Keys
from sandgate.cli.console.highlighting import highlight
from sandgate.transport.embedded_console import EmbeddedConsole
from sandgate.transport.endpoint import Endpoint
from tests.browser.consoles import console_of
from tests.cli.command import refused, sandgate

ROUTES = [("GET", name) for name in ("overview", "session", "events", "files", "file")]
ROUTES += [("POST", "interrupt"), ("POST", "delete")]


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    """A console whose server is not there, so a request that passes the guards gets 503."""
    with console_of(f"unix:{tmp_path_factory.mktemp('no') / 'server'}") as link:
        address, _, secret = link.partition("#secret=")
        with httpx.Client(base_url=address, trust_env=False, verify=False, timeout=60) as client:
            client.key = {"Authorization": f"Bearer {secret}"}
            yield client


@pytest.mark.parametrize(("method", "route"), ROUTES)
def test_every_route_needs_the_secret_and_the_consoles_own_host_and_origin(web, method, route):
    def status(**headers):
        return web.request(method, f"api/{route}?id=a", headers=headers).status_code

    own = web.base_url.netloc.decode()
    assert status(**web.key) == status(**web.key, Origin=f"http://{own}") == 503
    assert status(**web.key, Host="localhost:8000", Origin="http://localhost:8000") == 503
    assert status() == status(Authorization="Bearer") == status(Authorization=b"Bearer \xff") == 401
    for host in ("console.test", "127.0.0.1.console.test", "localhost@console.test", ""):
        assert status(**web.key, Host=host) == 403
    for origin in ("http://console.test", "null", "http://127.0.0.1:1", f"https://{own}"):
        assert status(**web.key, Origin=origin) == 403


def test_a_displays_address_opens_only_that_display(web):
    keys = Keys()
    keys.secret = web.key["Authorization"].removeprefix("Bearer ")
    query = keys.signed(id="a", time="1")
    for route in ("content/display", "content/display/saved"):
        answer = web.get(f"{route}?{query}")
        assert answer.status_code == 503 and answer.headers["content-security-policy"].startswith("sandbox;")
        for forged in ("id=a&time=1", query.replace("id=a", "id=b"), f"{query}&id=b", Keys().signed(id="a")):
            assert web.get(f"{route}?{forged}").status_code == 401
    assert web.get(f"api/file?{query}").status_code == 401


def test_it_listens_on_loopback_and_serves_only_its_page_under_a_strict_policy(web):
    bound = {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"}
    assert [host for host, port in bound if port == web.base_url.port] == [web.base_url.host] == ["127.0.0.1"]
    page = web.get("")
    policy = page.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert web.get("main.js").headers["content-type"].startswith("text/javascript")
    assert web.get("%2e%2e/guards.py").status_code == 404
    assert web.get("api/delete?id=a", headers=web.key).status_code in (404, 405)


@pytest.mark.parametrize("query", ["", "id=a&cursor=-1", "id=a&cursor=²", f"id=a&cursor={2**64}"])
def test_a_malformed_request_is_refused_with_its_cause(web, query):
    answer = web.get(f"api/events?{query}", headers=web.key)
    assert answer.status_code == 400 and ("cursor" if query else "no session") in answer.json()["problem"]


@pytest.mark.parametrize("code", ["def f():\n\treturn '<b>' # é", "'''never closed", "x = 1\n" * 2000 + "y"])
def test_highlighting_keeps_every_character(code):
    assert "".join(text for _, text in highlight(code)) == code


def test_a_program_without_the_extra_is_told_and_goes_on(monkeypatch, capsys):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "uvicorn" and find_spec(name))
    EmbeddedConsole().show(Endpoint("unused"))
    assert "`sandgate[console]`, run: pip install" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_says_what_is_in_its_way(tmp_path):
    absent = ["--server", f"unix:{tmp_path / 'absent'}"]
    refused(sandgate("console"), 2, "--server", "SANDGATE_CONSOLE=1")
    refused(sandgate("console", *absent), 1, "Cannot reach")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused(sandgate("console", *absent, "--port", taken.getsockname()[1]), 1, "in use", "--port")
