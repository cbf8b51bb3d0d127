"""The calls for steps, tools and variables, in the class that has all the others too."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ...client.methods import queued
from ...client.session.calls import SessionCalls
from ...client.stop import Stop, calling_step
from ...errors import SessionNotFoundError
from ...protocol.arguments import check_code, check_seconds, names
from ...protocol.tools import Tools
from ...results import StepResult
from ..installs import hint_for
from .commands import CommandCalls
from .files import FileCalls
from .state import StateCalls


class SandboxCalls(CommandCalls, FileCalls, StateCalls):
    @queued
    async def start(self) -> None:
        """Start the sandbox now, unless it has started. Any other call that needs it would start it too."""
        await self._restored(self.contents.files.send)

    @queued
    async def run(
        self,
        code: str,
        *,
        variables: Mapping[str, object] | None = None,
        timeout: float | None = None,
        on_output: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        stop: Stop | None = None,
    ) -> StepResult:
        """Run one step. If the code fails, the result has an `error`; nothing is raised.

        `variables` are set first. `timeout` and `on_output` take the place of the sandbox's for this step.
        `on_stderr`, if given, gets what went to stderr in place of `on_output`.
        `stop` interrupts this step and no other, whether it is running or still waits its turn.
        """
        stop, outer = Stop() if stop is None else stop, calling_step.get()
        step = functools.partial(
            SessionCalls.run,
            code=check_code(code),
            timeout=check_seconds(timeout) or self.options.timeout,
            on_output=self.options.on_output if on_output is None else on_output,
            on_stderr=on_stderr,
            max_output_chars=self.options.max_output_chars,
            stop=stop,
            install_hint=hint_for(self.options.allow_install, self.options.install_hint),
        )
        loss_was_known = self.contents.lost
        try:
            self._stop = stop
            calling_step.set(stop)
            if variables is not None:
                await self._send_variables(variables, unchanged_too=True)
            return await self._restored(
                lambda session: self.contents.run(session, step, loss_was_known), is_step=True
            )
        finally:
            self._stop = None
            calling_step.set(outer)

    async def interrupt(self) -> bool:
        """Stop the running step, keeping its variables, and return whether one was running."""
        if self._pid != os.getpid():
            self.check()
        if (stop := self._stop) is not None:
            stop.pull()
        return stop is not None

    @queued
    async def send_tools(self, tools: Tools, *, elsewhere: Collection[str] = ()) -> None:
        """Replace the tools. `elsewhere` names other sandboxes' tools, which `sandbox_tools` may name too."""
        toolbox = await self._waiting.call(lambda: self.contents.pack(tools, elsewhere))

        async def send(session: SessionCalls) -> None:
            if self.contents.toolbox is not toolbox:  # Otherwise filling a new sandbox has just sent it.
                await self.contents.send_tools(session, toolbox)

        await self._restored(send, tools=toolbox)

    @queued
    async def send_variables(self, variables: Mapping[str, object]) -> None:
        """Set variables. One that has not changed since it was sent is left as the code left it."""
        await self._send_variables(variables, unchanged_too=False)

    async def _send_variables(self, variables: Mapping[str, object], *, unchanged_too: bool) -> None:
        sent = self.contents.variables
        encoded = await self._waiting.call(lambda: sent.encode(variables))
        await self._restored(lambda session: sent.send(session, encoded, unchanged_too))

    @queued
    async def get_variable(self, name: str) -> Any:
        """A variable's value, or a StandIn if it has no wire form."""
        return await self._restored(lambda session: session.get_variable(name))

    @queued
    async def install_packages(self, packages: Iterable[str]) -> list[str]:
        """Add requirements or import names, and return them. Every later sandbox has them too."""
        listed = names("packages", packages)
        await self._restored(lambda session: session.install_packages(listed))
        self.options.note_installed(listed)
        return listed

    @queued
    async def take_notice(self) -> str | None:
        """Return any notice of lost or undone work that no step has given. No later step repeats it."""
        await self.contents.history.keeper.wait(self._waiting)
        if self.contents.awaits_recovery or self.contents.history.due is not None:
            await self.start()
        return self.contents.take_notice()

    @queued
    async def reset(self) -> None:
        """Start afresh, in a new session. Tools, packages and `files` stay; variables and other files go."""
        await self._release()
        self.contents.clear()
        self.session_id, self._attach_to = "", None
        if not self.options.lazy:
            await self.start()

    async def discard(self) -> None:
        """End the session, even in mid-step, but stay open. The next call starts another, and fills it."""
        if self._pid == os.getpid():
            await self._release()

    async def detach(self) -> str:
        """Close this object but leave its session, and return the id by which to attach to it, if any."""
        self.check()
        self.closed, session = True, self.session
        await self._release(delete=False)
        return session.id if session else self._attach_to or ""

    async def close(self) -> None:
        """Destroy the sandbox, even in mid-step. An attached session stays. It is safe to repeat."""
        if self._pid == os.getpid():
            self.closed = True
            await self._release()

    async def destroy(self) -> None:
        """Close, and end the session even if it was attached to or detached from. It is safe to repeat."""
        closing_ends_it = self.session is not None and not self._attached
        session_id = self.session_id or self._attach_to
        await self.close()
        if session_id and not closing_ends_it and self._pid == os.getpid():
            service = self.options.connect(self._waiting)
            try:
                with contextlib.suppress(SessionNotFoundError):
                    await service.delete_session(session_id)
            finally:
                service.connection.close()
