"""What has been put into a sandbox, so that a new one can be filled and the model told what is gone."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Awaitable, Callable, Collection

from ..client.session.calls import SessionCalls
from ..errors import SandboxReplacedError, SandgateError
from ..protocol.tools import AnyTool, Tools
from ..results import StepError, StepResult
from .files.outputs import not_copied
from .files.workspace import Workspace
from .options import SandboxOptions
from .state import notices
from .state.history import History
from .state.keeper import Point
from .toolbox import Placement, Toolbox
from .variables import SentVariables

_LOSS = "The sandbox was replaced since the last step, so earlier steps' variables and files are gone."
_logger = logging.getLogger("sandgate")


def with_note(logs: str, note: str) -> str:
    line_end = "\n" if logs and not logs.endswith("\n") else ""
    return f"{logs}{line_end}[{note}]\n"


def _headed(notice: str, result: StepResult, error: StepError | None) -> StepResult:
    return dataclasses.replace(
        result, error=error, logs=f"[{notice}]\n{result.logs}" if notice else result.logs
    )


class Contents:
    def __init__(self, options: SandboxOptions) -> None:
        self.variables = SentVariables()
        self.toolbox: Toolbox | None = None
        self.files = Workspace(options.files, options.output_dir)
        self.history = History(options, self.variables, self.files)
        # Whether a sandbox that held work is gone, and the model has not been told.
        self.lost = False
        # Whether this sandbox has the environment, the tools and the variables.
        self._filled = False
        # Whether it holds anything that `restore` could not bring back.
        self._holds_work = False
        # Whether it has been given work here, which may still be writing files.
        self._was_used = False
        # Whether it was filled from the copy that `recover` keeps.
        self._recovered = False
        self._env = options.env
        self._placement = Placement(options.sandbox_tools, options.host_tools)
        self._on_host: dict[str, AnyTool] = {}

    @property
    def filled(self) -> bool:
        """Whether the sandbox has all that was sent, but for changes to `files`."""
        return self._filled and (self.files.filled or not self.files.ledger.backups)

    def follow(self, session: SessionCalls, *, attached: bool = False) -> None:
        """From now on this session holds the contents."""
        self.mark_replaced(attached=attached)
        self._holds_work = session.info.last_step > 0
        session.position.on_replaced = self.mark_replaced

    def mark_replaced(self, *, attached: bool = False) -> None:
        self.lost |= self._holds_work
        self._filled = self._holds_work = self._was_used = self._recovered = False
        self.history.mark_replaced()
        self.files.mark_replaced(attached=attached)

    def mark_worked(self) -> None:
        self.history.keeper.changed(work=True)
        if self._filled:
            self._holds_work = True
        else:  # The sandbox was replaced while it did the work.
            self.lost = True

    def clear(self) -> None:
        self.variables.go_to(SentVariables())
        self.history.clear()
        self.files.clear()
        self.lost = False

    async def restore(self, session: SessionCalls, new_tools: Toolbox | None = None) -> None:
        """With `new_tools`, send those in place of the old ones, which may be what cannot be loaded."""
        if self._filled:
            if self.history.due is not None:
                await self.history.catch_up(session)
            return
        try:
            if self._env:
                await session.set_environment(self._env)
            if (toolbox := new_tools or self.toolbox) is not None:
                await self.send_tools(session, toolbox)
            current = await self.history.recover(session)
        except SandboxReplacedError as error:
            self.history.count_failed_recovery(error)
            raise
        if current is None:
            await self.variables.restore(session)
        else:
            self.lost, self._holds_work, self._recovered = not current, True, True
        self._filled = True

    @property
    def awaits_recovery(self) -> bool:
        return not self._filled and self.history.keeper.copy is not None

    def take_notice(self) -> str | None:
        if self.awaits_recovery:  # Nobody knows yet what is lost.
            return None
        lost, self.lost = self.lost and not self._recovered, False
        return (
            notices.sentences(f"{_LOSS} {self._kept()}" if lost else "", self.history.take_notice()) or None
        )

    def _kept(self) -> str:
        kept = ["your tools and packages"]
        if variables := list(self.variables):
            kept.append(f"the variables that you were given ({', '.join(variables[:30])})")
        files = self.files.kept()
        others = " Any other change to a file is gone." if files else ""
        return f"Still there: {'; '.join(kept + files)}.{others} {self.files.take_losses()}".rstrip()

    def pack(self, tools: Tools, elsewhere: Collection[str] = ()) -> Toolbox:
        toolbox = Toolbox.of(tools, self._placement, self._on_host)
        self._placement.check_names({*tools, *elsewhere})
        return toolbox

    def take_tools_of(self, other: Contents) -> None:
        if other.toolbox is not None:
            self.toolbox = other.toolbox.calling(self._on_host)

    async def send_tools(self, session: SessionCalls, toolbox: Toolbox) -> None:
        # Sending a sandbox tool again would undo the state that it has built up.
        has_them = self._filled and self.toolbox and self.toolbox.signature == toolbox.signature
        if not (has_them and toolbox.required):
            await toolbox.send(session)
        self.toolbox = toolbox
        self._on_host.clear()
        self._on_host.update(toolbox.on_host)

    async def before_command(self, session: SessionCalls) -> None:
        """Call it before any work whose files are to be delivered."""
        await self.files.send(session)
        self._was_used = True
        if self.files.outputs is not None:
            await self.files.outputs.note_host_files(session)

    async def run(
        self,
        session: SessionCalls,
        step: Callable[[SessionCalls], Awaitable[StepResult]],
        loss_was_known: bool,
    ) -> StepResult:
        """Send the input files, run the step, and deliver its files."""
        if self.lost and not loss_was_known:
            # The code was written for variables that are gone, so the model decides whether it should run.
            message = f"This code did not run. {self.take_notice()} Make again what you need."
            return StepResult(error=StepError("sandbox_lost", message, sandbox_replaced=True))
        await self.before_command(session)
        history, was_lost = self.history, self.lost and not self._recovered
        await history.keep_now(session)
        way_back = history.keeper.way_back() if history.rolls_back else None
        try:
            result = await step(session)
        except SandboxReplacedError:
            raise
        except BaseException as raised:
            self.mark_worked()
            if not isinstance(raised, SandgateError | GeneratorExit):
                if way_back is not None and self._filled:
                    history.due = way_back, notices.rolled_back
                else:
                    await self.deliver_unasked(session)
            raise
        if result.error is not None and result.error.sandbox_replaced:
            earlier = notices.sentences(_LOSS if was_lost else "", history.take_notice())
            return _headed(earlier, result, await self._after_loss(session, result.error))
        notice = notices.sentences(self.take_notice(), self.files.take_losses())
        if result.error is not None and history.rolls_back:
            result = _headed(notice, result, await self._undo(session, result.error, way_back))
        else:
            result = _headed(notice, result, result.error) if notice else result
            self.mark_worked()
        if history.due is not None or (result.error is not None and result.error.sandbox_replaced):
            return result
        if problems := await self.deliver(session):
            logs = with_note(result.logs, not_copied(problems))
            return dataclasses.replace(result, logs=logs, undelivered=problems)
        return result

    async def _after_loss(self, session: SessionCalls, error: StepError) -> StepError:
        """Recover at once, so that the error can say what the new sandbox has."""
        while self.awaits_recovery:
            try:
                await self.restore(session)
            except SandboxReplacedError:
                continue  # The history gives its copy up if this goes on.
            except SandgateError as failure:
                # The step's result must not be lost.
                notice = f"The sandbox was replaced. The next call will try again to recover it. {failure}"
                return dataclasses.replace(error, message=notices.in_error(error.message, notice))
        self.lost = False
        if self._recovered:
            notice = notices.sentences(self.history.take_notice(), self.files.take_losses())
            return dataclasses.replace(
                error, message=notices.in_error(error.message, notice), rolled_back=True
            )
        notice = notices.sentences(self.history.take_notice(), self._kept())
        return dataclasses.replace(error, message=f"{error.message}\n{notice}")

    async def _undo(self, session: SessionCalls, error: StepError, way_back: Point | None) -> StepError:
        history, notice = self.history, notices.NOT_UNDONE
        if way_back is not None:
            history.due = way_back, notices.rolled_back
            try:
                if await history.catch_up(session):
                    message = notices.in_error(error.message, history.take_notice())
                    return dataclasses.replace(error, message=message, rolled_back=True)
                notice = history.take_notice()
            except SandboxReplacedError:
                return await self._after_loss(session, dataclasses.replace(error, sandbox_replaced=True))
            except SandgateError as failure:
                notice = f"The next call will try again to undo this step. {failure}"
        self.mark_worked()
        return dataclasses.replace(error, message=f"{error.message}\n{notice}")

    async def deliver(self, session: SessionCalls) -> tuple[str, ...]:
        """Copy what has changed to `output_dir`, and return a line about each change that was left behind."""
        if self.files.outputs is None:
            return ()
        try:
            return tuple(await self.files.outputs.collect(session))
        except SandgateError as failure:
            # The work is done: its result must not be lost, nor the work repeated.
            return (str(failure),)

    async def deliver_unasked(self, session: SessionCalls) -> None:
        """Deliver where there is no result to carry the problems, and nobody waits for a server's return."""
        if self.files.outputs is not None and self._was_used and self.history.due is None:
            with contextlib.suppress(SandgateError):
                if not await session.waiting.call(session.step_runs) and (
                    problems := await self.deliver(session)
                ):
                    _logger.warning("%r", not_copied(problems))
