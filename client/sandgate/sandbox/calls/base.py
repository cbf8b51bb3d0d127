"""Opens a Sandbox's session, and fills each new sandbox before a call uses it."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...client.session.calls import SessionCalls
from ...client.stop import Stop
from ...errors import ClosedError, ForkedError, SandboxReplacedError
from ...results import Stats
from ...transport.endpoint import Endpoint
from ...transport.waiting import Waiting
from ..attempts import ATTEMPTS, giving_up
from ..contents import Contents
from ..finalizer import Finalizer
from ..options import SandboxOptions
from ..state.notices import sentences
from ..toolbox import Toolbox

T = TypeVar("T")


class LostError(Exception):
    """Passes by the retries that a SandboxReplacedError would get."""


class SandboxBase:
    def __init__(self, waiting: Waiting, options: SandboxOptions, attach_to: str | None = None) -> None:
        self.options = options
        self.contents = Contents(options)
        self.session_id = ""
        self.closed = False
        # The server that made the latest session, or a fork's original. The next session waits for it.
        self.answered: Endpoint | None = None
        self._waiting = waiting
        self._attach_to = attach_to
        self._live: tuple[SessionCalls, Finalizer] | None = None
        self._stop: Stop | None = None
        self._pid = os.getpid()
        self._calls_under_way = 0
        self._attached = False
        # For each kind of call, what stands for the latest sandbox that it has called a new one.
        self._refused_in: dict[str, object] = {}

    @property
    def session(self) -> SessionCalls | None:
        live = self._live
        return live[0] if live else None

    def check(self) -> None:
        if self._pid != os.getpid():
            raise ForkedError(
                "This sandbox was made before a fork and belongs to the parent process. "
                "Make a new one in the child."
            )
        if self.closed:
            raise ClosedError("This sandbox was closed or cleaned up. Make a new one.")

    def step_runs(self) -> bool:
        return (session := self.session) is not None and session.step_runs()

    async def stats(self) -> Stats:
        """Measure what the sandbox uses now. It also works while a step runs, and starts no sandbox."""
        self.check()
        return Stats() if (session := self.session) is None else await session.stats()

    async def _open(self) -> SessionCalls:
        service, attach_to = self.options.connect(self._waiting), self._attach_to
        service.connection.reached = service.connection.endpoint == self.answered
        try:
            if attach_to is None:
                session = await self.options.create(service)
            else:
                session = await self.options.attach(service, attach_to)
        except BaseException:
            service.connection.close()
            raise
        self.answered = service.connection.endpoint
        self.contents.follow(session, attached=attach_to is not None)
        self.session_id, self._attach_to, self._attached = session.id, None, attach_to is not None
        self._live = session, Finalizer(self, service.connection, session.id if attach_to is None else None)
        if self.closed:  # By another thread, while the sandbox was starting.
            await self._release()
            self.check()
        return session

    async def _release(self, *, delete: bool = True) -> None:
        live, self._live, history = self._live, None, self.contents.history
        if live is not None:
            try:
                # A background command or thread may have written files since the last step.
                if not self._calls_under_way:
                    await self.contents.deliver_unasked(live[0])
                    if self._attached or not delete:
                        await history.let_go(live[0])
            finally:
                self.contents.mark_replaced()
                await live[0].detach()
                await self._waiting.call(lambda: live[1].release(delete=delete))
                await history.keeper.wait(self._waiting)
        if self.closed:
            history.clear()

    def _refuse_once_after_loss(self, kind: str, what_happened: str) -> None:
        """For `_restored` work: a new sandbox must not pass for the one that held the caller's work."""
        token = self.contents.files.token
        if self.contents.lost and self._refused_in.get(kind) is not token:
            self._refused_in[kind] = token
            losses = self.contents.files.report_losses()
            raise LostError(sentences(what_happened, losses, "Call again for what the new sandbox holds."))

    async def _restored(
        self,
        work: Callable[[SessionCalls], Awaitable[T]],
        *,
        files: bool = False,
        tools: Toolbox | None = None,
        is_step: bool = False,
    ) -> T:
        """Do `work` on a sandbox that has all it was sent, even if that sandbox turns out to be new.

        A session raises SandboxReplacedError only for a call that had no effect, so nothing runs twice.
        """
        attempts_left, history = ATTEMPTS, self.contents.history
        while True:
            await history.keeper.wait(self._waiting)
            session = self.session or await self._open()
            self._calls_under_way += 1
            try:
                await self.contents.restore(session, tools)
                if files:
                    await self.contents.files.send(session)
                result = await work(session)
                # Not in a tool's call, whose step is still changing the state.
                if self._calls_under_way == 1 and self.contents.filled:
                    history.keep_soon(session, at_once=is_step)
                return result
            except LostError as lost:
                raise SandboxReplacedError(*lost.args) from None
            except SandboxReplacedError as error:
                if not (attempts_left := attempts_left - 1):
                    raise giving_up(error) from None
            finally:
                self._calls_under_way -= 1
