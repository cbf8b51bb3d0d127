"""Server processes for tests, and what to do when a service that a test needs is not there."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def missing(name, remedy):
    """Skip the test, or fail it if SANDGATE_TEST_REQUIRE names the service, as it does in CI."""
    required = name in os.environ.get("SANDGATE_TEST_REQUIRE", "").replace(",", " ").split()
    (pytest.fail if required else pytest.skip)(f"needs {name}: {remedy}")


def eventually(condition, seconds=60):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class ServerProcess:
    """A real shared server. `listen=None` leaves the address to the configuration."""

    def __init__(self, folder, config="", *, listen="127.0.0.1:0", env=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.env, self.address = folder, env or {}, listen
        self.config = folder / "sandgate.toml"
        self.config.write_text(config)
        self.start()

    def start(self):
        """Start it, or start it again on the same address."""
        command = [sys.executable, "-m", "executor_server", "--config", self.config]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command + (["--listen", self.address] if self.address else []),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **self.env},
                text=True,
            )
        with self.process.stdout:
            line = self.process.stdout.readline()
        if not line.startswith("listening on "):
            self.process.wait(30)
            raise RuntimeError(f"The server did not start: {self.log}")
        self.address = line.split()[2]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(90)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
