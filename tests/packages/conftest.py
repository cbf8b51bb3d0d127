import os
import ssl
import subprocess

import pytest

from executor_server.packages import IndexSettings, PackageStore
from tests.packages.loopback import Index


@pytest.fixture
def no_user_settings(monkeypatch, tmp_path):
    """Hide this machine's settings for uv and pip, so that only the test's own index is asked."""
    for name in list(os.environ):
        if name.startswith(("UV_", "PIP_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("UV_NO_SYSTEM_CONFIG", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")


@pytest.fixture
def index(no_user_settings):
    with Index() as site:
        yield site


@pytest.fixture
def cache_dir(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def store(index, cache_dir):
    """Makes stores that share a cache, as the processes of one user do."""
    return lambda **settings: PackageStore(cache_dir, IndexSettings(**{"index_url": index.url, **settings}))


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """A private authority's certificate, and a server's context with a certificate from it."""
    folder = tmp_path_factory.mktemp("authority")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign",
        "-subj /CN=index -keyout index.key -out index.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{request} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "index.pem", folder / "index.key")
    return folder / "ca.pem", context
