"""An engine, reached through the docker SDK off the event loop, with its errors translated."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import re
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ...errors import Reason, ServiceError, causes
from ..deferred import import_extra
from .attach import AttachStream
from .route import Route, SshRelay

if TYPE_CHECKING:
    from docker import DockerClient

T = TypeVar("T")
Event = dict[str, Any]

CALL_SECONDS = 120
_GREETING_SECONDS = 30
# A build step or a large layer may rightly say nothing for a long time.
_SILENCE_SECONDS = 1800
_THREADS = 24
# More would only queue inside the engine, and hold the threads that interrupts and removals need.
STARTS_AT_ONCE = 8


class EngineError(ServiceError):
    """The engine answered, with an error."""

    def __init__(self, status: int, explanation: str) -> None:
        self.status = status
        self.explanation = explanation.strip().rstrip(".")
        reason = Reason.BACKEND_NOT_READY if status < 500 else Reason.BACKEND_UNAVAILABLE
        remedy = "Check the profile's settings and the engine's log."
        if "no space left" in explanation:
            remedy = "Free some of the engine's disk; `docker system df` shows what takes it."
        super().__init__(reason, f"The Docker engine refused: {self.explanation}. {remedy}")


class Engine:
    """Connects at first use, and again after a failure."""

    def __init__(self, host: str | None = None, cert_path: Path | None = None, extra: str = "docker") -> None:
        self._host = host
        self._cert_path = cert_path
        self._extra = extra
        self._threads = ThreadPoolExecutor(_THREADS, "docker")
        self._ping_thread = ThreadPoolExecutor(1, "docker-ping")
        self._connecting = asyncio.Lock()
        self._route: Route | None = None
        self._relay: SshRelay | None = None
        self._client: DockerClient | None = None
        # Known once a call has succeeded.
        self.is_podman = False
        self.starts = asyncio.Semaphore(STARTS_AT_ONCE)

    @property
    def may_be_local(self) -> bool:
        """Whether it is reached by a socket of this machine's. Known once a call has been made."""
        return bool(self._route and self._route.url.startswith("http+unix:") and not self._relay)

    async def call(self, work: Callable[[DockerClient], T]) -> T:
        """Run `work` in a thread. A cancellation does not stop it; see `run_to_completion`."""
        client, _ = await self._connect()
        with self._translated():
            return await self._in_thread(lambda: work(client))

    async def ping(self) -> None:
        """Waits behind no other call, or an engine that is only busy would pass for one that has stalled."""
        client, _ = await self._connect()
        with self._translated():
            await asyncio.get_running_loop().run_in_executor(self._ping_thread, client.api.ping)

    async def find(self, work: Callable[[DockerClient], T]) -> T | None:
        """As `call`, but return None if the engine has no such container or image."""
        try:
            return await self.call(work)
        except EngineError as error:
            if error.status == 404:
                return None
            raise

    async def follow(
        self, work: Callable[[DockerClient], Iterable[Event]], on_event: Callable[[Event], None]
    ) -> None:
        """Pass on the events of a pull or a build, until they end or one reports an error."""
        client, _ = await self._connect()
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event | Exception | None] = asyncio.Queue()
        abandoned = threading.Event()

        def pump() -> None:
            last = None
            try:
                for event in work(client):
                    if abandoned.is_set():
                        return
                    loop.call_soon_threadsafe(events.put_nowait, event)
            except Exception as error:
                last = error
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(events.put_nowait, last)

        # The SDK sets no timeout on these, and a pool's thread would hold up the server's exit.
        threading.Thread(target=pump, name="docker-events", daemon=True).start()
        try:
            with self._translated():
                while True:
                    async with asyncio.timeout(_SILENCE_SECONDS):
                        event = await events.get()
                    if event is None:
                        return
                    if isinstance(event, Exception):
                        raise event
                    if "error" in event:
                        raise EngineError(500, str(event["error"]))
                    on_event(event)
        finally:
            abandoned.set()

    async def attach(self, container: str, *, stdin: bool = True) -> AttachStream:
        """Connect to a container's streams.

        The SDK would give a blocking socket, and lose the bytes that it read along with the headers.
        """
        client, route = await self._connect()
        query = f"stream=1&stdin={stdin:d}&stdout=1&stderr=1"
        path = f"/v{client.api.api_version}/containers/{container}/attach?{query}"
        request = route.request(
            "POST", path, "1.1", "Connection: Upgrade", "Upgrade: tcp", "Content-Length: 0"
        )
        with self._translated():
            async with asyncio.timeout(CALL_SECONDS):
                reader, writer = await route.dial()
                try:
                    writer.write(request)
                    await _expect_upgrade(reader)
                except BaseException:
                    writer.transport.abort()
                    raise
        return AttachStream(reader, writer)

    async def answers(self) -> bool:
        """Ask on a new connection, since an engine that is shutting down still serves its old ones."""
        try:
            _, route = await self._connect()
            async with asyncio.timeout(_GREETING_SECONDS):
                reader, writer = await route.dial()
                try:
                    writer.write(route.request("GET", "/_ping", "1.0"))
                    return b" 200 " in await reader.readline()
                finally:
                    writer.transport.abort()
        except (OSError, ServiceError):
            return False

    async def close(self) -> None:
        if self._client:
            self._client.close()
        if self._relay:
            await self._relay.close()
        self._threads.shutdown(wait=False)
        self._ping_thread.shutdown(wait=False)

    def _in_thread(self, work: Callable[[], T]) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def _connect(self) -> tuple[DockerClient, Route]:
        async with self._connecting:
            if self._route is None:
                # The package first: two threads that begin at a submodule break its circular imports.
                await import_extra(self._extra, "docker")
                self._route = await self._in_thread(self._find_route)
                if self._route.url.startswith("ssh:"):
                    self._relay = SshRelay(self._route)
                    self._route = self._relay.route
        route = self._route
        if self._client is None:
            # Outside the lock, or callers would wait for a silent engine one after another.
            with self._translated():
                client, self.is_podman = await self._in_thread(lambda: _open_client(route))
            if self._client is None:
                self._client = client
        return self._client, route

    def _find_route(self) -> Route:
        from docker.errors import DockerException

        try:
            return Route.find(self._host, self._cert_path)
        except (DockerException, OSError, ValueError) as error:
            # The SDK's message may quote an address with a password in it.
            said = re.sub(r"//\S*@", "//", getattr(error, "msg", None) or str(error))
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                f"The Docker engine's address or certificates cannot be used ({said}). Set DOCKER_HOST, or "
                "the profile's `host`, to unix:///PATH, tcp://HOST:PORT or ssh://USER@HOST. For TLS, "
                "DOCKER_CERT_PATH or `cert_path` names a folder with ca.pem, cert.pem and key.pem.",
            ) from error

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        from docker.errors import APIError, DockerException
        from urllib3.exceptions import HTTPError

        try:
            yield
        except APIError as error:
            raise EngineError(error.status_code or 500, str(error.explanation or error)) from error
        except DockerException as error:
            raise EngineError(400, str(error)) from error
        except (OSError, EOFError, HTTPError, asyncio.LimitOverrunError) as error:
            raise self._unreachable(error) from error

    def _unreachable(self, error: BaseException) -> ServiceError:
        assert self._route
        address = self._route.address
        # A timeout's own cause is a cancellation, which says nothing.
        chain = list(
            itertools.takewhile(lambda one: not isinstance(one, asyncio.CancelledError), causes(error))
        )
        if any(isinstance(cause, PermissionError) for cause in chain):
            return ServiceError(
                Reason.BACKEND_NOT_READY,
                f"This user has no permission to use the Docker engine at {address}. Add it to the socket's "
                "group (`sudo usermod -aG docker $USER`, then log in again), or use a rootless engine.",
            )
        if tls := next((cause for cause in chain if isinstance(cause, ssl.SSLError)), None):
            return ServiceError(
                Reason.BACKEND_NOT_READY,
                f"TLS with the Docker engine at {address} failed ({tls}). Check ca.pem, cert.pem and key.pem "
                "in DOCKER_CERT_PATH or the profile's `cert_path`.",
            )
        why = getattr(chain[-1], "strerror", None) or str(chain[-1]) or "it timed out"
        if self._relay:
            why = self._relay.complaint or why
        return ServiceError(
            # An engine that has answered before may come back.
            Reason.BACKEND_UNAVAILABLE if self._client else Reason.BACKEND_NOT_READY,
            f"No Docker engine answers at {address} ({why[:300]}). Start Docker, or point DOCKER_HOST or the "
            "profile's `host` at an engine that runs. The wasm backend needs none.",
        )


def _open_client(route: Route) -> tuple[DockerClient, bool]:
    """Return a client for the engine's own API version, and whether the engine is Podman."""
    import docker

    def client_for(version: str, timeout: int) -> DockerClient:
        client = docker.DockerClient(
            route.url, version=version, timeout=timeout, tls=route.tls or False, max_pool_size=_THREADS
        )
        # Streams go straight to the engine, so calls must not follow HTTP_PROXY or REQUESTS_CA_BUNDLE.
        client.api.trust_env = False
        if route.url.startswith("http+unix:"):
            # The SDK keeps a pool for each URL, so most calls would connect anew: slow, over ssh.
            adapter: Any = client.api.get_adapter(client.api.base_url)
            pool_for = adapter.get_connection
            adapter.get_connection = lambda url, proxies=None: pool_for("http+docker://localhost")
        return client

    with contextlib.closing(client_for("1.41", _GREETING_SECONDS)) as first:
        version = first.api.version(api_version=False)
    if not isinstance(version, dict) or not re.fullmatch(r"\d+\.\d+", str(version.get("ApiVersion"))):
        raise ConnectionError("something else listens there")
    if version.get("Os") == "windows":
        raise ServiceError(
            Reason.BACKEND_NOT_READY,
            f"The Docker engine at {route.address} runs Windows containers, and sandboxes need Linux. Choose "
            '"Switch to Linux containers" in Docker Desktop, or set the profile\'s `host` to another engine.',
        )
    return client_for(version["ApiVersion"], CALL_SECONDS), "Podman" in str(version.get("Components"))


async def _expect_upgrade(reader: asyncio.StreamReader) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    line = re.match(rb"HTTP/1\.\d (\d{3})", head)
    if not line:
        raise ConnectionError("its reply is not HTTP")
    # Podman answers 200, and hands the connection over all the same.
    if (status := int(line[1])) not in (101, 200):
        body = (await reader.read(2000)).decode(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            body = str(json.loads(body)["message"])
        raise EngineError(status, body)
