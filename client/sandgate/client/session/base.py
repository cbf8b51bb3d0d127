"""What all of a session's calls share: its connection, its stream, and the generation that it knows of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from executor_api.v1 import session_pb2

from ... import errors
from ...protocol.secret import Secret
from ...protocol.step import Ended
from ...protocol.tools import Tools
from ...protocol.usage import usage_fields
from ...results import Stats
from ...transport.connection import QUICK_SECONDS, Connection, Rpc
from ...transport.waiting import Waiting
from ..methods import queued
from ..progress import OnProgress
from ..step_calls import HostTools
from ..step_stream import StepStream
from .leases import Lease

T = TypeVar("T")
P = ParamSpec("P")
S = TypeVar("S", bound="SessionBase")

# For tidying up after a caller who is leaving, and who will not wait for a server that is away.
ABANDON_SECONDS = 5.0


class Position:
    """The generation that the caller knows of, and its latest step. Nothing else tracks them."""

    def __init__(self, info: session_pb2.Session) -> None:
        self.generation, self.last_step = info.generation, info.last_step
        self.on_replaced: Callable[[], None] = lambda: None

    def enter(self, generation: int) -> None:
        self.generation, self.last_step = generation, 0
        self.on_replaced()

    def after(self, ended: Ended) -> None:
        self.last_step = ended.result.step
        if ended.result.error.sandbox_replaced:
            self.enter(ended.result.generation + 1)


def in_generation(
    call: Callable[Concatenate[S, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """For a call that uses the sandbox: it has no effect, and raises, if the sandbox was replaced."""

    @queued
    @functools.wraps(call)
    async def guarded(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        known = self.position.generation
        await self._stream.settle()
        if self.position.generation != known:
            raise errors.SandboxReplacedError("The last step would not stop, so its sandbox was replaced.")
        try:
            return await call(self, *args, **kwargs)
        except errors.SandboxReplacedError as error:
            if "generation" in error.metadata:
                self.position.enter(int(error.metadata["generation"]))
            raise

    return guarded


class SessionBase:
    def __init__(
        self,
        connection: Connection,
        waiting: Waiting,
        info: session_pb2.Session,
        owned: bool,
        allow_pickle: bool,
        progress: bool | OnProgress,
        tools: HostTools,
        secrets: dict[str, Secret],
    ) -> None:
        self.id = info.id
        self.info = info
        self.position = Position(info)
        self._connection = connection
        # Its own, so that this session's async tools keep their event loop.
        self.waiting = type(waiting)()
        self._owned = owned
        self._allow_pickle = allow_pickle
        self._progress = progress
        self._closed = False
        self._zones_refused = False
        self.tools = tools
        self._secrets = secrets
        # What a fork needs, and the server does not give back.
        self.creation: session_pb2.CreateSessionRequest | None = None
        self._env: dict[str, str] = {}
        self._sent_tools: Tools | None = None
        self._stream = StepStream(connection, waiting, self.position.after, secrets)
        self._lease = (
            Lease(connection, info.id, info.lease_seconds, secrets) if info.lease_seconds > 0 else None
        )

    @property
    def closed(self) -> bool:
        return self._closed or self._connection.closed

    def check(self) -> None:
        self._connection.check()
        if self._closed:
            raise errors.ClosedError(f"The session {self.id} is closed. Make a new one.")

    def step_runs(self) -> bool:
        request = session_pb2.GetSessionRequest(session_id=self.id)
        return bool(self._connection.call_once("GetSession", request, QUICK_SECONDS).session.running)

    async def stats(self) -> Stats:
        """Measure what the session uses now. It also works while a step runs."""
        request = session_pb2.GetSessionRequest(session_id=self.id, with_usage=True)
        info = (await self._unary("GetSession", request, QUICK_SECONDS)).session
        return Stats(**usage_fields(info.usage), steps=info.steps, failed_steps=info.failed_steps)

    def _about(self, kind: Callable[..., T], **fields: Any) -> T:
        return kind(session_id=self.id, generation=self.position.generation, **fields)

    async def _unary(self, method: str, request: Any, timeout: float | None = None) -> Any:
        self.check()
        return await self._connection.unary(self.waiting, method, request, timeout)

    async def _download(self, method: str, request: Any, read: Callable[[Rpc], T]) -> T:
        return await self._connection.download(self.waiting, method, request, read)
