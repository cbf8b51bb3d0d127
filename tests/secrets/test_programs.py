"""Real libraries and programs with a secret, and the `sandgate` command."""

import base64
import json
import subprocess

import pytest

from sandgate import Sandbox, Secret
from sandgate_conformance.keyed_site import ASK, VALUE, KeyedPages, KeyedSite
from tests.cli.command import sandgate
from tests.cli.test_mcp import connected
from tests.secrets.client import PLACEHOLDER
from tests.steps import value

pytestmark = pytest.mark.slow

BASIC = "Basic " + base64.b64encode(f"me:{VALUE}".encode()).decode()
PRELUDE = """
import certifi, httpx, os, requests, ssl
bearer = {"Authorization": "Bearer " + os.environ["KEY"]}
"""


class Pages(KeyedPages):
    def do_GET(self):
        """Also serve a repository as plain files, to those who have the key."""
        if not self.path.startswith("/repository/"):
            return super().do_GET()
        if self.headers["Authorization"] != BASIC:
            return self.answer(b"", 401, **{"WWW-Authenticate": 'Basic realm="git"'})
        path = self.server.repository / self.path.removeprefix("/repository/").partition("?")[0]
        return self.answer(path.read_bytes()) if path.is_file() else self.answer(b"", 404)


@pytest.fixture(scope="module")
def site():
    with KeyedSite(pages=Pages) as site:
        yield site


@pytest.fixture(scope="module")
def other():
    with KeyedSite() as site:
        yield site


@pytest.fixture(scope="module")
def boxes(arguments_for, site, other, tmp_path_factory):
    secret = Secret(VALUE, hosts=[site.host], ca=site.write_authority(tmp_path_factory.mktemp("ca")))
    options = {"secrets": {"KEY": secret}, "network": [site.host, other.host], "timeout": 200}
    made = {}

    def box(name):
        if name not in made:
            made[name] = Sandbox(**arguments_for(name), packages=["requests", "httpx"], **options)
            made[name].send_variables({"url": site.url, "other": other.url})
            made[name].write_file("other.pem", other.authority.cert_pem.bytes())
            value(made[name], PRELUDE)
        site.requests.clear()
        return made[name]

    yield box
    for each in made.values():
        each.close()


@pytest.mark.parametrize("name", ["native", "wasm"])
@pytest.mark.parametrize(
    "call",
    [
        "requests.get(url + '/key', headers=bearer)",
        "httpx.get(url + '/key', headers=bearer)",
        "requests.get(url + '/key', headers=bearer, verify='other.pem')",
        "httpx.get(url + '/key', headers=bearer, verify=ssl.create_default_context(cafile='other.pem'))",
    ],
)
def test_libraries_work_whichever_authorities_the_code_names(boxes, site, name, call):
    assert value(boxes(name), f"{call}.json()") == {"got": f"Bearer {PLACEHOLDER}"}
    assert site.last_key == f"Bearer {VALUE}"


@pytest.mark.parametrize("name", ["native", "wasm"])
def test_a_redirect_to_another_host_carries_only_the_placeholder(boxes, other, name):
    options = "headers={'X-Key': os.environ['KEY']}, verify='other.pem'"
    call = f"requests.get(url + '/redirect?to=' + other, {options})"
    assert value(boxes(name), f"{call}.status_code") == 200
    assert other.requests[-1]["X-Key"] == PLACEHOLDER


@pytest.mark.parametrize("name", ["native", "wasm"])
def test_a_response_streams(boxes, site, name):
    site.go_on.clear()
    box = boxes(name)
    assert (
        value(box, "raw = requests.get(url + '/stream', headers=bearer, stream=True).raw\nraw.read(6)")
        == b"first\n"
    )
    site.go_on.set()
    assert value(box, "raw.read()") == b"second\n"


@pytest.mark.parametrize("name", ["native", "wasm"])
def test_plain_http_with_a_placeholder_says_why_it_fails(boxes, site, name):
    result = boxes(name).run("requests.get(url.replace('https', 'http'), headers=bearer).raise_for_status()")
    assert "KEY is sent only over TLS" in result.error.message and not site.requests


def test_the_trust_variables_keep_the_usual_authorities(boxes):
    count = "open(os.environ[{!r}]).read().count('BEGIN CERTIFICATE')"
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO"):
        assert value(boxes("native"), count.format(name)) > 1


def test_curl(boxes, site):
    result = boxes("native").exec(f'curl -fsS --compressed -u "me:$KEY" {site.url}/key')
    assert result.exit_code == 0, result.stderr
    echoed = json.loads(result.stdout)["got"].removeprefix("Basic ")
    assert (site.last_key, base64.b64decode(echoed).decode()) == (BASIC, f"me:{PLACEHOLDER}")


def test_git(boxes, site, tmp_path):
    (tmp_path / "note").write_text("private")
    for line in ("init -q", "add note", "commit -qm first --no-gpg-sign", "update-server-info"):
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.test", *line.split()]
        subprocess.run(git, cwd=tmp_path, check=True)
    site.repository = tmp_path / ".git"
    box = boxes("native")
    result = box.exec(f'git clone -q "https://me:$KEY@{site.host}/repository" copy')
    assert result.exit_code == 0, result.stderr
    assert box.read_file("copy/note") == b"private" and PLACEHOLDER.encode() in box.read_file(
        "copy/.git/config"
    )


@pytest.fixture
def flags(site, tmp_path, monkeypatch, arguments_for):
    arguments_for("native")
    site.requests.clear()
    monkeypatch.setenv("KEY", VALUE)
    monkeypatch.setenv("SSL_CERT_FILE", str(site.write_authority(tmp_path)))
    return ["--backend", "native", "--secret", f"KEY@{site.host}"]


def test_the_command_line(flags, site):
    done = sandgate("run", *flags, "-c", f"{ASK}\nprint(ask({site.url!r}), os.environ)")
    assert done.out.startswith(f"Bearer {PLACEHOLDER}") and VALUE not in done.out + done.err
    assert site.last_key == f"Bearer {VALUE}"


async def test_the_mcp_server(flags, site):
    async with connected(*flags) as tools:
        assert await tools.run(f"{ASK}\nask({site.url!r})") == f"Bearer {PLACEHOLDER}"
        described = await tools.session.call_tool("describe_sandbox", {})
        assert "KEY holds a placeholder" in described.content[0].text
    assert site.last_key == f"Bearer {VALUE}"
