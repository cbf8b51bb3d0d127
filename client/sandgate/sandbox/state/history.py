"""Takes a sandbox back to an earlier state, and with it all that the client knows of that sandbox."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping

from executor_api.limits import MIB

from ...client.checkpoints.state import State
from ...client.session.calls import SessionCalls
from ...errors import (
    AuthenticationError,
    CheckpointNotFoundError,
    LimitExceededError,
    NotAllowedError,
    PackageUnavailableError,
    SandboxReplacedError,
    SandgateError,
    SessionBusyError,
    StateError,
    UnenforceableError,
)
from ...protocol.command import CommandProtocol
from ...transport.waiting import Blocking
from ..attempts import Blame
from ..files.workspace import Workspace, WorkspaceMark
from ..options import SandboxOptions, name_in
from ..variables import SentVariables
from . import notices
from .keeper import Keeper, Mark, Point

# After these, the sandbox is as it was.
REFUSALS = (CheckpointNotFoundError, StateError, LimitExceededError, UnenforceableError)
# It is after these too, but another try may work.
NOT_NOW = (SessionBusyError, AuthenticationError, NotAllowedError)

# Calls that send things often come in a row, and only the last needs a save.
_IDLE_SECONDS = 0.1
_logger = logging.getLogger("sandgate")

Telling = Callable[[Mapping[str, str]], str]


class History:
    def __init__(self, options: SandboxOptions, variables: SentVariables, files: Workspace) -> None:
        self.keeper = Keeper(copies=options.recover, checkpoints=options.rollback_on_error)
        self.rolls_back = options.rollback_on_error
        self.marks: dict[str, Mark] = {}
        # What the model has not been told yet about the latest going back.
        self.notice = ""
        # Those that may be changing files at any time.
        self.commands: set[CommandProtocol] = set()
        # Where the sandbox is to go back to. If the caller leaves halfway, the next call goes on with it.
        self.due: tuple[Point, Telling] | None = None
        self.times_gone_back = 0
        self._variables = variables
        self._files = files
        self._blame = Blame()
        variables.on_send = files.on_change = self.keeper.changed

    def mark(self, session: SessionCalls) -> Mark:
        keeper, packages = self.keeper, tuple(session.info.packages)
        return Mark(self._variables.copy(), self._files.mark(), packages, keeper.change, keeper.work)

    def unknown_mark(self) -> Mark:
        """For a checkpoint that another client took, before this one had sent anything."""
        return Mark(SentVariables(), WorkspaceMark(attached=True), (), None, None)

    def mark_replaced(self) -> None:
        self.marks.clear()
        self.commands.clear()
        self.due = self.keeper.checkpoint = None
        self.keeper.changed()

    def clear(self) -> None:
        self.keeper.clear()
        self.notice = ""

    async def let_go(self, session: SessionCalls) -> None:
        """The session stays without this client, but no failed step must, nor the checkpoint for one."""
        if self.due is not None and not session.closed:
            with contextlib.suppress(SandgateError):
                # This fails at once if the server is away, where going back would wait for it.
                await session.waiting.call(session.step_runs)
                await self.catch_up(session)
        if self.rolls_back and not session.closed:
            await self.keeper.wait(session.waiting)
            if (point := self.keeper.checkpoint) is not None:
                await session.waiting.call(lambda: session.state_requests().abandon(point.checkpoint))

    def take_notice(self) -> str:
        notice, self.notice = self.notice, ""
        failures = self.keeper.failures
        return notices.sentences(notice, *(failures.pop(0) for _ in range(len(failures))))

    def keep_soon(self, session: SessionCalls, *, at_once: bool = False) -> None:
        if self.keeper.behind and self.due is None and self._files.filled and not session.closed:
            delay = 0 if at_once else _IDLE_SECONDS
            self.keeper.memory_bytes = session.info.limits.memory_mb * MIB
            self.keeper.begin(session.state_requests(Blocking()), self.mark(session), delay)

    async def keep_now(self, session: SessionCalls) -> None:
        """Before work that may fail, do what the background has not done."""
        if self.keeper.active:
            if self.commands:
                self.commands -= {command for command in self.commands.copy() if command.exit is not None}
                self.keeper.changed()
            if self.keeper.behind:
                await session.settle()
                self.keep_soon(session, at_once=True)
                await self.keeper.wait(session.waiting)
            if (refusal := self.keeper.refusal) is not None:
                self.keeper.refusal = None
                raise refusal

    async def go_back(
        self, session: SessionCalls, final: tuple[type[SandgateError], ...] = REFUSALS
    ) -> dict[str, str]:
        """Do what is `due`, and return what was left out. It stays due after an error that is not `final`."""
        assert self.due is not None
        point, tell = self.due
        try:
            left_out = await self._put(session, point)
        except final:
            self.due = None
            raise
        self.times_gone_back += 1
        self._variables.go_to(point.mark.variables)
        await self._files.go_to(session, point.mark.files)
        self.due, self.notice = None, tell(left_out)
        return left_out

    async def catch_up(self, session: SessionCalls) -> bool:
        """Go back where no caller waits for an error, and return whether that worked."""
        try:
            await self.go_back(session)
        except REFUSALS as error:
            self.keeper.changed(work=True)
            self.notice = f"The sandbox could not go back, so the latest changes are still there. {error}"
            _logger.warning("%r", self.notice)
            return False
        return True

    async def _put(self, session: SessionCalls, point: Point) -> dict[str, str]:
        if point.state is None:
            return await session.go_back(point.checkpoint)
        if point.checkpoint:
            with contextlib.suppress(*REFUSALS):
                return await session.go_back(point.checkpoint)
        return await session.load_state(point.state)

    async def recover(self, session: SessionCalls) -> bool | None:
        """Fill a new sandbox from the copy. Return whether that was current, or None if none would do."""
        copy = self.keeper.copy
        if copy is None or copy.state is None:
            return None
        try:
            await session.install_packages(_lacking(session, copy.mark))
            left_out = await session.load_state(copy.state)
        except (*REFUSALS, PackageUnavailableError) as error:
            self._give_up(str(error))
            return await self.recover(session)
        await self._variables.restore(session, self._variables.sent_since(copy.mark.variables))
        await self._files.recover(session, copy.mark.files)
        current, self._blame = copy.mark.work is self.keeper.work, Blame()
        self.keeper.work = copy.mark.work
        self.notice = notices.recovered(left_out, current=current)
        _logger.warning("%r", self.notice)
        return current

    def count_failed_recovery(self, error: SandboxReplacedError) -> None:
        if self.keeper.copy is not None and self._blame.add(error):
            self._give_up("Each sandbox that tried was lost.")

    def _give_up(self, why: str) -> None:
        self.keeper.drop_copy()
        self._blame, notice = Blame(), f"{notices.NOT_RECOVERED} {why}"
        self.notice = "" if self.keeper.copy else notice
        _logger.warning("%r", notice)

    async def take_on(self, session: SessionCalls, state: State, mark: Mark, *, is_fork: bool) -> None:
        """Give a new sandbox another one's state."""
        await session.install_packages(_lacking(session, mark))
        left_out = await session.load_state(state)
        self._variables.go_to(mark.variables)
        await self._files.go_to(session, mark.files, is_copy=True)
        self.notice = notices.forked(left_out) if is_fork else notices.loaded(left_out)
        if left_out:
            _logger.warning("%r", notices.missing(left_out))


def _lacking(session: SessionCalls, mark: Mark) -> list[str]:
    """Packages that values brought along. Where the session has one in another version, that stays."""
    has = set(map(name_in, session.info.packages))
    return [entry for entry in mark.packages if name_in(entry) not in has]
