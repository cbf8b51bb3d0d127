"""The calls of Sandbox and AsyncSandbox for checkpoints, forks and saved files."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from executor_api.v1.checkpoint_pb2 import Checkpoint

from ...client.checkpoints import saved_file
from ...client.checkpoints.handles import CheckpointHandle, id_of
from ...client.checkpoints.saved_file import Description, HostPath
from ...client.checkpoints.state import State
from ...client.methods import queued
from ...client.session.calls import SessionCalls
from ...errors import SandboxReplacedError
from ...transport.together import together
from ..files.outputs import not_copied
from ..files.workspace import WorkspaceMark
from ..state import notices
from ..state.history import NOT_NOW, REFUSALS
from ..state.keeper import Mark, Point
from ..variables import SentVariables
from .base import LostError, SandboxBase


class StateCalls(SandboxBase):
    async def checkpoint(self) -> Checkpoint:
        history = self.contents.history

        async def take(session: SessionCalls) -> Checkpoint:
            taken = await session.checkpoint()
            history.marks[taken.id] = history.mark(session)
            return taken

        return await self._restored(take, files=True)

    @queued
    async def restore(self, checkpoint: CheckpointHandle | str) -> list[str]:
        """Put the variables and the workspace back as they were, and return the names that were left out.

        What was sent since goes too, but for the tools, the packages and the latest `files`.
        """
        name, contents, history = id_of(checkpoint), self.contents, self.contents.history

        async def go_back(session: SessionCalls) -> list[str]:
            mark = history.marks.get(name) or history.unknown_mark()
            variables, files = contents.variables.sent_since(mark.variables), contents.files.since(mark.files)

            def tell(left_out: notices.Reasons) -> str:
                contents.mark_worked()
                return notices.restored(left_out, variables, files)

            history.due, times = (Point(mark, name), tell), history.times_gone_back
            try:
                left_out = await history.go_back(session, REFUSALS + NOT_NOW)
                await contents.before_command(session)
            except SandboxReplacedError:
                if history.times_gone_back == times:
                    raise
                # Another try would find no checkpoint, and say so as if nothing had been undone.
                raise LostError("The sandbox went back to the checkpoint, and was then lost.") from None
            if problems := await contents.deliver(session):
                history.notice = f"{history.notice} {not_copied(problems)}"
            return list(left_out)

        return await self._restored(go_back, files=True)

    @queued
    async def release_checkpoint(self, checkpoint: CheckpointHandle | str) -> None:
        """Free what a checkpoint holds. It is safe to repeat."""
        name = id_of(checkpoint)
        if self.session is not None or self._attach_to is not None:
            await self._restored(lambda session: session.release_checkpoint(name))
        self.contents.history.marks.pop(name, None)

    @queued
    async def save(self, path: HostPath) -> list[str]:
        """Write the variables, the workspace and the packages' names to a file. Return the names left out."""
        target, contents = saved_file.check_target(path), self.contents

        async def write(session: SessionCalls) -> list[str]:
            self._check_nothing_lost("saved")
            files = {name: file.fingerprint for name, file in contents.files.inputs.sent.items()}
            return await session.save_with(target, contents.variables.fingerprints(), files)

        return await self._restored(write, files=True)

    async def fork_into(self, forks: Sequence[StateCalls]) -> None:
        """They start while the state is saved, and then all load that one copy."""
        with contextlib.ExitStack() as stack:
            saved: list[tuple[State, Mark]] = []

            async def save(session: SessionCalls) -> None:
                self._check_nothing_lost("forked")
                state = stack.enter_context(contextlib.closing(await session.save_state()))
                saved.append((state, self.contents.history.mark(session)))

            for fork in forks:
                fork.answered = self.answered
            saving = functools.partial(self._restored, save, files=True)
            await together(self._waiting, [saving, *(fork._open for fork in forks)])
            loads = [functools.partial(fork._take_on, *saved[0], is_fork=True) for fork in forks]
            await together(self._waiting, loads)

    async def load_from(self, description: Description, state: State) -> None:
        variables, files = SentVariables(description.variables), WorkspaceMark(held=description.files)
        await self._take_on(state, Mark(variables, files, (), None, None), is_fork=False)

    async def _take_on(self, state: State, mark: Mark, *, is_fork: bool) -> None:
        async def load(session: SessionCalls) -> None:
            await self.contents.history.take_on(session, state, mark, is_fork=is_fork)
            await self.contents.files.send(session)
            self.contents.mark_worked()

        try:
            await self._restored(load)
        except SandboxReplacedError as error:
            raise SandboxReplacedError(
                f"The sandbox ended each time that it loaded the state. Try a larger memory_mb. {error}"
            ) from None

    def _check_nothing_lost(self, verb: str) -> None:
        self._refuse_once_after_loss(
            "copy", f"Nothing was {verb}: the sandbox was replaced, so earlier variables and files are gone."
        )
