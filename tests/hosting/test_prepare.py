"""`sandgate prepare` leaves a cache with which a server needs no index."""

import subprocess
import sys

import pytest

from sandgate import Client, errors
from tests.packages.loopback import Index

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_prepared_packages_work_offline(serve, tmp_path):
    with Index() as index:
        for name in ("alpha", "beta", "gamma"):
            index.add(name, "1.0")
        config = f"""
            cache_dir = '{tmp_path / "cache"}'
            [profiles.process]
            backend = "process"
            packages = ["alpha"]
            index.index_url = "{index.url}"
        """
        (tmp_path / "online.toml").write_text(config)
        command = [sys.executable, "-m", "sandgate", "prepare", "--config", tmp_path / "online.toml"]
        subprocess.run([*command, "--package", "beta"], check=True)
        failed = subprocess.run([*command, "--package", "delta"], capture_output=True, text=True)
        assert failed.returncode == 1 and "delta" in failed.stderr
    with Client(serve(config + "index.offline = true").address) as client:
        assert client.create_session().run("import alpha").error is None
        assert client.create_session(packages=["beta"]).run("import alpha, beta").error is None
        with pytest.raises(errors.PackageUnavailableError, match="gamma"):
            client.create_session(packages=["gamma"])
