"""A real Kernel Gateway on loopback, as an operator would run one."""

import os
import secrets
import subprocess
import sys

import httpx

from tests.services import eventually, free_port


class Gateway:
    def __init__(self, folder, *arguments):
        self.folder, self.token = folder, secrets.token_hex(12)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/base"
        self.settings = {"url": self.url, "token": self.token}
        variables = {"KG_AUTH_TOKEN": self.token, "KG_LIST_KERNELS": "True", "KG_BASE_URL": "/base"}
        variables |= {"HOME": str(folder), "TMPDIR": str(folder), "PATH": os.environ["PATH"]}
        # Frequent pings and checks of the kernels, so that short tests meet them.
        options = ["--KernelGatewayApp.ws_ping_interval=1", "--KernelRestarter.time_to_dead=0.3", *arguments]
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "kernel_gateway", f"--port={self.port}", "--port_retries=0", *options],
                env=variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def call(self, method, path=""):
        headers = {"Authorization": f"token {self.token}"}
        address = f"{self.url}/api/kernels{path}"
        return httpx.request(method, address, headers=headers, timeout=60, trust_env=False).raise_for_status()

    def kernels(self):
        return {kernel["id"] for kernel in self.call("GET").json()}

    def __enter__(self):
        try:
            eventually(lambda: "is available at" in self.log or self.process.poll() is not None, 200)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *error):
        self.process.terminate()
        try:
            self.process.wait(60)
        finally:
            self.process.kill()
