"""The calls that need no session, for both clients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from executor_api.codec import EncodeError, encode
from executor_api.limits import CHUNK_BYTES
from executor_api.v1 import drain_pb2, watch_pb2
from executor_api.v1 import session_pb2 as pb

from ..errors import ConfigurationError, InvalidRequestError, SandgateError, UnenforceableError
from ..protocol import wire
from ..protocol.arguments import check_seconds, check_tool_concurrency, is_whole, names
from ..protocol.secret import Secret, check_secrets, lacking, with_values
from ..transport.connection import QUICK_SECONDS, Connection, RetryBudget
from ..transport.endpoint import Tls, shared_endpoint
from ..transport.waiting import Waiting
from .progress import OnProgress, watched
from .session.calls import SessionCalls
from .step_calls import HostTools

DEFAULT_RETRY_SECONDS = 60.0


class ServiceCalls:
    def __init__(
        self,
        waiting: Waiting,
        server: str | None,
        token: str | None,
        tls: Tls | bool | None,
        insecure: bool | None,
        retry_seconds: float,
    ) -> None:
        if not (isinstance(retry_seconds, int | float) and 0 <= retry_seconds < math.inf):
            raise ConfigurationError(f"retry_seconds must be a number, 0 or more, not {retry_seconds!r}.")
        self._waiting = waiting
        self.connection = Connection(shared_endpoint(server, token, tls, insecure), retry_seconds)

    async def create_session(
        self,
        profile: str | None = None,
        *,
        packages: Iterable[str] = (),
        timeout: float | None = None,
        memory_mb: int | None = None,
        network: bool | Sequence[str] | None = None,
        labels: Mapping[str, str] | None = None,
        backend_options: Mapping[str, object] | None = None,
        allow_pickle: bool = False,
        progress: bool | OnProgress = True,
        tool_concurrency: int = 1,
        secrets: Mapping[str, Secret] | None = None,
    ) -> SessionCalls:
        """Start a sandbox. An option that is None takes the profile's value."""
        secrets = check_secrets(secrets)
        tools = HostTools(check_tool_concurrency(tool_concurrency))
        limits, packages = _limits(timeout, memory_mb, network), names("packages", packages)
        try:
            request = pb.CreateSessionRequest(
                profile=profile or "", limits=limits, packages=packages, labels=labels
            )
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(
                f"The profile, hosts, packages and labels must be text: {error}"
            ) from None
        if backend_options:
            if not self.connection.embedded:
                raise ConfigurationError(
                    "backend_options work only with the embedded server. On a shared server, ask its "
                    "operator for a profile with those settings."
                )
            try:
                options = encode(dict(backend_options), fallback="pickle", max_bytes=CHUNK_BYTES)
            except EncodeError as error:
                raise ConfigurationError(f"backend_options cannot go to the server. {error}") from error
            request.owner_options.CopyFrom(wire.head(options))
        await self.connection.open(self._waiting)
        with watched(self.connection, progress) as request.request_id:
            response = await self.connection.unary(
                self._waiting, "CreateSession", with_values(request, secrets)
            )
        session = SessionCalls(
            self.connection, self._waiting, response.session, True, allow_pickle, progress, tools, secrets
        )
        session.creation = request
        if lacking(secrets, session.info.secrets):
            await session.close()
            raise UnenforceableError(
                "The server is from an earlier release, which has no secrets. Upgrade it."
            )
        return session

    async def attach(
        self,
        session_id: str,
        *,
        allow_pickle: bool = False,
        progress: bool | OnProgress = True,
        tool_concurrency: int = 1,
        secrets: Mapping[str, Secret] | None = None,
    ) -> SessionCalls:
        """Take up a session that exists. Closing the result leaves that session in place.

        `secrets` are those that it was made with, which the server needs again after a restart.
        """
        secrets = check_secrets(secrets)
        tools = HostTools(check_tool_concurrency(tool_concurrency))
        info = await self.get_session(session_id)
        if missing := lacking(secrets, info.secrets):
            raise ConfigurationError(
                f"The session was made without the secret {missing[0]}, and cannot gain it. Make a new one."
            )
        if secrets:
            request = with_values(pb.RenewSessionRequest(session_id=session_id), secrets)
            info = (
                await self.connection.unary(self._waiting, "RenewSession", request, QUICK_SECONDS)
            ).session
        return SessionCalls(
            self.connection, self._waiting, info, False, allow_pickle, progress, tools, secrets
        )

    async def get_session(self, session_id: str) -> pb.Session:
        """Describe a session."""
        request = pb.GetSessionRequest(session_id=session_id)
        info: pb.Session = (
            await self.connection.unary(self._waiting, "GetSession", request, QUICK_SECONDS)
        ).session
        return info

    async def list_sessions(
        self, *, page_size: int = 0, tenant: str | None = None, with_usage: bool = False
    ) -> list[pb.Session]:
        """The caller's sessions, oldest first. An admin gets every tenant's, or those of `tenant`."""
        request = pb.ListSessionsRequest(page_size=page_size, tenant=tenant or "", with_usage=with_usage)
        sessions: list[pb.Session] = []
        while True:
            page = await self.connection.unary(self._waiting, "ListSessions", request, QUICK_SECONDS)
            sessions += page.sessions
            if not page.next_page_token:
                return sessions
            request.page_token = page.next_page_token

    async def delete_session(self, session_id: str) -> None:
        """Destroy a session's sandbox, even in mid-step."""
        request = pb.DeleteSessionRequest(session_id=session_id)
        await self.connection.unary(self._waiting, "DeleteSession", request)

    async def get_status(self, *, tenant: str | None = None) -> watch_pb2.GetStatusResponse:
        """How the profiles stand, and the use of the caller's tenant. An admin gets every tenant's."""
        request = watch_pb2.GetStatusRequest(tenant=tenant or "")
        status: watch_pb2.GetStatusResponse = await self.connection.unary(
            self._waiting, "GetStatus", request, QUICK_SECONDS
        )
        return status

    async def watch_events(
        self,
        on_events: Callable[[watch_pb2.WatchEventsResponse], object],
        session_id: str = "",
        *,
        tenant: str | None = None,
        follow: bool = False,
    ) -> None:
        """Pass on a session's recent events, or those of all sessions. `follow` waits for more."""
        request = watch_pb2.WatchEventsRequest(session_id=session_id, tenant=tenant or "", follow=follow)
        await self.connection.open(self._waiting)
        retries, call = RetryBudget(self.connection), self.connection.listen("WatchEvents", request)
        try:
            while True:
                try:
                    news = await self._waiting.call(call.receive)
                except SandgateError as error:
                    await self._waiting.sleep(retries.delay(error))
                    call = self.connection.listen("WatchEvents", request)
                    continue
                if news is None:
                    return
                self.connection.reached, request.cursor = True, news.cursor
                retries.renew()
                await self._waiting.invoke(functools.partial(on_events, news))
        finally:
            call.cancel()

    async def list_profiles(self, *, check: bool = False) -> list[pb.Profile]:
        """The profiles, the default one first. `check` also asks each backend whether it is ready."""
        request = pb.ListProfilesRequest(check=check)
        return list((await self.connection.unary(self._waiting, "ListProfiles", request)).profiles)

    async def drain(self, draining: bool | None = True) -> drain_pb2.DrainResponse:
        """Stop a shared server from opening sessions. False lets it again, and None only asks."""
        request = drain_pb2.DrainRequest(draining=draining)
        state: drain_pb2.DrainResponse = await self.connection.unary(
            self._waiting, "Drain", request, QUICK_SECONDS
        )
        return state

    async def close(self) -> None:
        """Drop the connection. Sessions that were not closed last until their lease or server ends."""
        await self._waiting.call(self.connection.close)


def _limits(timeout: float | None, memory_mb: int | None, network: bool | Sequence[str] | None) -> pb.Limits:
    limits = pb.Limits(timeout_seconds=check_seconds(timeout))
    if memory_mb is not None:
        if not is_whole(memory_mb, 1, 2**32 - 1):
            raise InvalidRequestError(f"memory_mb must be a whole number above 0, not {memory_mb!r}.")
        limits.memory_mb = memory_mb
    if isinstance(network, bool):
        limits.network.mode = pb.NETWORK_MODE_OPEN if network else pb.NETWORK_MODE_CLOSED
    elif network is not None:
        limits.network.hosts.extend(names("network", network))
        limits.network.mode = pb.NETWORK_MODE_HOSTS if limits.network.hosts else pb.NETWORK_MODE_CLOSED
    return limits
