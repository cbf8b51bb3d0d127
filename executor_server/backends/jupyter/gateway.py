"""An operator's gateway, reached by its address, with its errors translated."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import ssl
import sys
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from executor_api.limits import CHUNK_BYTES

from ...errors import Reason, ServiceError
from ..base import AsyncioStream, Stream
from .settings import JupyterSettings
from .web import Endpoint, Rejected, request

_CONNECT_SECONDS = 20
_CALL_SECONDS = 120


class _Connection(AsyncioStream):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        super().__init__(reader, writer)
        self._socket = writer.get_extra_info("socket")

    async def read(self) -> bytes:
        data = await super().read()
        # A gateway holds a small message back until the one before it is acknowledged.
        if sys.platform == "linux" and data:
            with contextlib.suppress(OSError, AttributeError):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return data


class Gateway:
    def __init__(self, settings: JupyterSettings) -> None:
        assert settings.url
        self.endpoint = Endpoint(settings.url, settings.token.get_secret_value())
        self._ca_file = settings.ca_file
        self._has_answered = False

    async def dial(self) -> Stream:
        parts = urlsplit(self.endpoint.url)
        tls = await asyncio.to_thread(lambda: self._tls) if parts.scheme == "https" else None
        port = parts.port or (443 if tls else 80)
        async with asyncio.timeout(_CONNECT_SECONDS):
            ends = await asyncio.open_connection(parts.hostname, port, ssl=tls, limit=CHUNK_BYTES)
        return _Connection(*ends)

    async def call(self, method: str, path: str, body: Any = None) -> Any:
        """Use it within `translated`."""
        connection = await self.dial()
        try:
            reply = await request(connection, self.endpoint, method, path, body)
        finally:
            await connection.close()
        self._has_answered = True
        return reply

    async def call_on_kernel(self, method: str, kernel_id: str, action: str = "") -> bool:
        """Return False if the gateway has no such kernel."""
        async with self.translated():
            try:
                await self.call(method, f"/api/kernels/{kernel_id}{action}")
            except Rejected as rejection:
                if rejection.status != 404:
                    raise
                return False
        return True

    @contextlib.asynccontextmanager
    async def translated(self) -> AsyncIterator[None]:
        """Also sets a deadline."""
        gateway = f"Kernel Gateway at {self.endpoint.url}"
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                yield
        except Rejected as rejection:
            reason, problem = _explain(rejection)
            if self.endpoint.token:
                problem = problem.replace(f"token {self.endpoint.token}", "token ...")
            raise ServiceError(reason, f"The {gateway} {problem}") from rejection
        except ssl.SSLError as error:
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                f"TLS with the {gateway} failed ({error}). Check that it serves HTTPS, and name the "
                "certificate of its authority in the profile's `ca_file`.",
            ) from error
        except OSError as error:
            raise ServiceError(
                # A gateway that has answered before may come back.
                Reason.BACKEND_UNAVAILABLE if self._has_answered else Reason.BACKEND_NOT_READY,
                f"No {gateway} answers ({error.strerror or str(error) or 'it timed out'}). Start it, or "
                "correct the profile's `url`.",
            ) from error

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self._ca_file and self._ca_file.expanduser())
        except OSError as error:
            message = f"The profile's `ca_file` cannot be used ({error}). Name a file of PEM certificates."
            raise ServiceError(Reason.BACKEND_NOT_READY, message) from error


def _explain(rejection: Rejected) -> tuple[Reason, str]:
    if rejection.status == 403 and "Resource Limit" in rejection.said:
        remedy = "End a session, or raise the gateway's `max_kernels`."
        return Reason.BACKEND_UNAVAILABLE, f"runs as many kernels as it may. {remedy}"
    if rejection.status in (401, 403):
        remedy = "Set the profile's `token`, or SANDGATE_JUPYTER_TOKEN, to the gateway's KG_AUTH_TOKEN."
        return Reason.BACKEND_NOT_READY, f"refused the token. {remedy}"
    if rejection.status < 500:
        remedy = "Check the profile's `url`, which includes the gateway's `base_url`."
        return Reason.BACKEND_NOT_READY, f"does not serve kernels there ({rejection}). {remedy}"
    return Reason.BACKEND_UNAVAILABLE, f"failed ({rejection}). See the gateway's log."
