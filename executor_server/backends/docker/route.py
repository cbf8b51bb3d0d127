"""The way to an engine, for the SDK's blocking calls and for asynchronous streams alike."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
import socket
import ssl
import sys
import tempfile
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from executor_api.limits import CHUNK_BYTES

from ...errors import Reason, ServiceError
from .. import sockets

if TYPE_CHECKING:
    from pathlib import Path

    from docker.tls import TLSConfig


@dataclass(frozen=True)
class Route:
    # As the operator wrote it, for messages.
    address: str
    # In the SDK's form: http+unix, http, https or ssh.
    url: str
    tls: TLSConfig | None = None
    context: ssl.SSLContext | None = None

    @classmethod
    def find(cls, host: str | None, cert_path: Path | None) -> Route:
        """Follow the docker command: the setting, then DOCKER_HOST, then its context. It reads files."""
        from docker.context import ContextAPI
        from docker.utils import kwargs_from_env, parse_host

        environment = dict(os.environ)
        if host:
            environment = {"DOCKER_HOST": host}
            if cert_path:
                environment |= {"DOCKER_CERT_PATH": str(cert_path.expanduser()), "DOCKER_TLS_VERIFY": "1"}
        found = {**kwargs_from_env(environment)}
        if "base_url" not in found:
            found = ContextAPI.kwargs_from_context() | found
        usual = "npipe:////./pipe/docker_engine" if sys.platform == "win32" else "unix:///var/run/docker.sock"
        address, tls = str(found.get("base_url") or usual), found.get("tls")
        url = str(parse_host(address, tls=bool(tls)))
        # Python has no Unix sockets on Windows, and the relay for ssh is one too.
        if url.startswith("npipe:") or (sys.platform == "win32" and not url.startswith(("http:", "https:"))):
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                f"Sandgate cannot use the Docker engine at {address}: on Windows it reaches an engine only "
                "over TCP. Run Sandgate inside WSL 2, with Docker Desktop's WSL integration on. Or turn on "
                'Docker Desktop\'s "Expose daemon on tcp://localhost:2375 without TLS", which opens it '
                "to every program on this machine, and set DOCKER_HOST or the profile's `host` to that "
                "address. The wasm backend needs no engine.",
            )
        if not url.startswith("https:"):
            return cls(address, url)
        return cls(address, url, tls, _ssl_context(tls))  # type: ignore[arg-type]

    async def dial(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if sys.platform != "win32" and self.url.startswith("http+unix://"):
            path = "/" + self.url.removeprefix("http+unix://").lstrip("/")
            return await asyncio.open_unix_connection(path, limit=CHUNK_BYTES)
        parts = urlsplit(self.url)
        return await asyncio.open_connection(parts.hostname, parts.port, ssl=self.context, limit=CHUNK_BYTES)

    def request(self, method: str, path: str, version: str, *headers: str) -> bytes:
        parts = urlsplit("//localhost" if self.url.startswith("http+unix://") else self.url)
        first = f"{method} {parts.path.rstrip('/')}{path} HTTP/{version}"
        return "\r\n".join([first, f"Host: {parts.netloc}", *headers, "", ""]).encode()


def _ssl_context(tls: TLSConfig | None) -> ssl.SSLContext:
    """Trust what the SDK trusts for the same configuration."""
    context = ssl.create_default_context(cafile=tls.ca_cert if tls and tls.verify else None)
    # Certificates made as Docker's own guide says lack extensions that Python 3.13 asks for by default.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if tls and not tls.verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if tls and tls.cert:
        context.load_cert_chain(*tls.cert)
    return context


def _unix_socket() -> socket.socket:
    if sys.platform == "win32":
        raise NotImplementedError("Route.find refuses ssh on Windows")
    return socket.socket(socket.AF_UNIX)


class SshRelay:
    """A private socket whose every connection becomes an `ssh HOST docker system dial-stdio`.

    The docker command does the same. The SDK's own ssh transport cannot be read asynchronously.
    """

    def __init__(self, remote: Route) -> None:
        parts = urlsplit(remote.address)
        self._command = ["ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=30"]
        self._command += ["-l", parts.username] if parts.username else []
        self._command += ["-p", str(parts.port)] if parts.port else []
        self._command += ["--", parts.hostname or "", "docker", "system", "dial-stdio"]
        self._folder = tempfile.mkdtemp(prefix="sandgate-ssh-")
        self._listener = _unix_socket()
        self._listener.bind(f"{self._folder}/engine")
        self._listener.listen(128)
        self._listener.setblocking(False)
        self._tasks = {asyncio.create_task(self._accept())}
        self.route = Route(remote.address, f"http+unix://{self._folder}/engine")
        # What ssh said when it last failed.
        self.complaint = ""

    async def _accept(self) -> None:
        while True:
            connection = await sockets.accept(self._listener)
            task = asyncio.create_task(self._relay(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _relay(self, connection: socket.socket) -> None:
        # The connection closes last, so that whoever sees it end also finds the complaint.
        with connection:
            connection.setblocking(True)
            descriptor = connection.fileno()
            try:
                ssh = await asyncio.create_subprocess_exec(
                    *self._command, stdin=descriptor, stdout=descriptor, stderr=asyncio.subprocess.PIPE
                )
            except OSError as error:
                self.complaint = f"ssh could not be run: {error.strerror}"
                return
            try:
                _, said = await ssh.communicate()
                self.complaint = said.decode(errors="replace").strip()[-300:] if ssh.returncode else ""
            finally:
                with contextlib.suppress(ProcessLookupError):
                    ssh.kill()
                await ssh.wait()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()
        shutil.rmtree(self._folder, ignore_errors=True)
