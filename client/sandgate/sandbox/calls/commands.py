"""What Sandbox and AsyncSandbox do around a command: fill the sandbox first, and deliver files afterwards.

A command holds no turn while it runs. It takes one for those two jobs, but never waits for a step.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ...client.session import commands
from ...client.session.calls import SessionCalls
from ...client.turns import TakenError, Turns
from ...errors import CommandNotFoundError, SandboxReplacedError
from ...protocol.command import CommandProtocol
from ..attempts import ATTEMPTS, giving_up
from ..state.notices import sentences
from .base import SandboxBase

T = TypeVar("T")

_LOOK_SECONDS = 0.002
_NOT_RUN = (
    "This command did not run: the sandbox was replaced, so earlier variables are gone, and so are changes "
    "to files that had not reached the host."
)


class CommandCalls(SandboxBase):
    # The session and the generation of the latest sandbox that a command's error has called a new one.
    _told_of: tuple[str, int] | None = None

    async def with_sandbox(
        self,
        turns: Turns,
        work: Callable[[commands.CommandCalls], Awaitable[T]],
        command: CommandProtocol | None,
    ) -> T:
        """Do `work`, which starts `command`, on a sandbox that has all it was sent."""
        if command is not None and self.options.timeout and not command.command.background:
            command.command.timeout_seconds = command.command.timeout_seconds or self.options.timeout
        attempts_left, history = ATTEMPTS, self.contents.history
        while True:
            session, generation = await self._filled_sandbox(turns)
            if command is None:
                return await work(session)
            if self.contents.lost and self._told_of != (session.id, generation):
                # The command was written for files that are gone, so its author decides whether to run it.
                self._told_of = session.id, generation
                losses = self.contents.files.report_losses()
                raise SandboxReplacedError(sentences(_NOT_RUN, losses, "Make again what you need."))
            command.generation = generation
            if history.keeper.active:
                history.commands.add(command)
            try:
                try:
                    return await work(session)
                finally:
                    if not (command.command.background and command.may_have_started):
                        history.commands.discard(command)
                    if command.may_have_started and self._is_current(session, generation):
                        self.contents.mark_worked()
            except (SandboxReplacedError, CommandNotFoundError) as error:
                # In mid-step this is left to the step, which meets the same loss.
                await self._between_steps(turns, functools.partial(_note_loss, session, error))
                if command.may_have_started and "generation" in error.metadata:
                    self._told_of = session.id, int(error.metadata["generation"])
                if command.may_have_started:
                    raise
                if not (attempts_left := attempts_left - 1):
                    raise giving_up(error) from None

    async def after_command(self, turns: Turns) -> tuple[str, ...]:
        """If a step is running, it delivers the command's files with its own."""

        async def deliver() -> tuple[str, ...]:
            session = self.session
            if session is None or not self.contents.filled:
                return ()
            problems = await self.contents.deliver(session)
            history.keep_soon(session)
            return problems

        history = self.contents.history
        if self.options.output_dir is None and not history.keeper.active:
            return ()
        return await self._between_steps(turns, deliver) or ()

    def _is_current(self, session: SessionCalls, generation: int) -> bool:
        return self.session is session and session.position.generation == generation

    async def _filled_sandbox(self, turns: Turns) -> tuple[SessionCalls, int]:
        async def prepare(session: SessionCalls) -> tuple[SessionCalls, int]:
            await self.contents.before_command(session)
            await history.keep_now(session)
            return session, session.position.generation

        history = self.contents.history
        while True:
            self.check()
            has_chores = self.options.files or self.options.output_dir or history.keeper.active or history.due
            if (has_chores or not self.contents.filled) and (
                ready := await self._between_steps(turns, lambda: self._restored(prepare))
            ):
                return ready
            if (session := self.session) is not None:
                generation = session.position.generation
                if self.contents.filled:
                    return session, generation
            await self._waiting.sleep(_LOOK_SECONDS)

    async def _between_steps(self, turns: Turns, work: Callable[[], Awaitable[T]]) -> T | None:
        """Do `work` in a turn, or return None if a step is running. In the queue, a step could get ahead."""
        while True:
            try:
                return await turns.take(work, if_free=True)
            except TakenError:
                if (session := self.session) is not None and session.in_step:
                    return None
            await self._waiting.sleep(_LOOK_SECONDS)


async def _note_loss(session: SessionCalls, error: SandboxReplacedError | CommandNotFoundError) -> None:
    session.note_loss(error)
