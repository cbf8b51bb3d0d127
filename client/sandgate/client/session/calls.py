"""The calls on one session, for both clients and for Sandbox. The caller holds the session's queue."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from executor_api.codec import DecodeError
from executor_api.limits import DEFAULT_LOG_CHARS, INSTALL_TOOL, MAX_LOG_CHARS, ZONE_DATA
from executor_api.v1 import namespace_pb2, session_pb2, step_pb2
from executor_api.v1.value_pb2 import Chunk, ValueOptions

from ... import errors
from ...protocol import wire
from ...protocol.arguments import (
    INSTALL_HINT,
    canonical_name,
    check_code,
    check_environment,
    check_install_hint,
    check_listeners,
    check_log_chars,
    check_seconds,
    check_variables,
    encode_variable,
    names,
)
from ...protocol.originals import Originals
from ...protocol.secret import warn_if_fork_lacks, with_values
from ...protocol.step import Ended, Printed, StepProtocol
from ...protocol.tools import Tools, ToolSource, declare
from ...results import StepResult
from ...transport.connection import QUICK_SECONDS, Connection, Rpc
from ...transport.tracing import trace_headers
from ...transport.waiting import Waiting
from ..checkpoints import saved_file
from ..checkpoints.saved_file import HostPath
from ..methods import queued
from ..progress import watched
from ..step_calls import HostTools, StepCalls
from ..stop import Stop, check_stop
from ..turns import CallbackError
from .base import in_generation
from .checkpoints import CheckpointCalls
from .commands import CommandCalls
from .files import FileCalls

# If the server is away for longer, the lease ends the session.
CLOSE_SECONDS = 30.0
_logger = logging.getLogger("sandgate")


class SessionCalls(CheckpointCalls, CommandCalls, FileCalls):
    @in_generation
    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: Callable[[str], object] | None = None,
        on_stderr: Callable[[str], object] | None = None,
        max_output_chars: int = DEFAULT_LOG_CHARS,
        stop: Stop | None = None,
        install_hint: str = INSTALL_HINT,
    ) -> StepResult:
        """Run one step. If the code fails, the result has an `error`; nothing is raised.

        Ctrl-C, cancellation or an exception from `on_output` stops the step and is then raised.
        `on_stderr`, if given, gets what went to stderr in place of `on_output`.
        `stop` interrupts this step and no other, whether it is running or still waits its turn.
        `install_hint` is what an error about a missing package gives as the remedy.
        """
        check_listeners(on_output=on_output, on_stderr=on_stderr)
        check_stop(stop)
        step = step_pb2.Step(
            code=check_code(code),
            timeout_seconds=check_seconds(timeout),
            install_hint=check_install_hint(install_hint),
            stream_output=on_output is not None or on_stderr is not None,
            value_options=ValueOptions(pickle=True) if self._allow_pickle else None,
            traceparent=trace_headers().get("traceparent", ""),
        )
        protocol = StepProtocol(self.id, step, check_log_chars(max_output_chars))

        async def emit(printed: Printed) -> None:
            listener = on_stderr if printed.stderr and on_stderr is not None else on_output
            try:
                if listener is not None:
                    await self.waiting.invoke(functools.partial(listener, printed.text))
            except errors.SandgateError as error:
                raise CallbackError(error) from None

        if self._stream.fenced:
            await self._check_not_busy()
        step.number, step.generation = self.position.last_step + 1, self.position.generation
        calls = StepCalls(self.waiting, self.tools, self._allow_pickle, self._provide, protocol)
        try:
            ended = await self._stream.run(protocol, emit, calls, stop)
        except errors.FencedError as error:
            # The news of another client may have been on its way when the step was sent.
            if not protocol.take_back(error):
                raise
            await self._check_not_busy()
            ended = await self._stream.run(protocol, emit, calls, stop)
        if calls.postponed:
            # If this fails, the tool's next result brings the reason to the code.
            with contextlib.suppress(errors.SandgateError):
                await self._provide(calls.postponed)
        return await calls.result(ended)

    async def _check_not_busy(self) -> None:
        if (await self.refresh()).running:
            raise errors.SessionBusyError(f"Another client is running a step in {self.id}. Wait for it.")

    @in_generation
    async def run_unary(
        self, code: str, *, timeout: float | None = None, max_output_chars: int = DEFAULT_LOG_CHARS
    ) -> StepResult:
        """Run one step through the Run call: no host tools, no streaming, and values of up to 1 MiB."""
        step = step_pb2.Step(
            code=check_code(code),
            timeout_seconds=check_seconds(timeout),
            install_hint=INSTALL_HINT,
            value_options=ValueOptions(pickle=self._allow_pickle),
            traceparent=trace_headers().get("traceparent", ""),
        )

        # Another client may have run steps meanwhile.
        step.number, step.generation = (await self.refresh()).last_step + 1, self.position.generation
        protocol = StepProtocol(self.id, step, min(check_log_chars(max_output_chars), MAX_LOG_CHARS))
        try:
            request = step_pb2.RunRequest(session_id=self.id, step=step)
            response = await self._unary("Run", with_values(request, self._secrets))
        except BaseException as error:
            if not isinstance(error, Exception | GeneratorExit):
                protocol.opening()
                await self._stream.abandon(protocol)
            raise
        for display in response.displays:
            protocol.receive(step_pb2.AttachResponse(display=display))
        protocol.displays_left_out += response.displays_left_out
        ended = Ended(response.result, wire.Incoming(response.result.value))
        self.position.after(ended)
        calls = StepCalls(self.waiting, HostTools(), self._allow_pickle, self._provide, protocol)
        return await calls.result(ended)

    async def interrupt(self) -> bool:
        """Stop the running step, keeping its variables, and return whether one was running."""
        self.check()
        if self._stream.interrupt():
            return True
        request = step_pb2.InterruptRequest(session_id=self.id)
        return bool((await self._unary("Interrupt", request, QUICK_SECONDS)).was_running)

    @in_generation
    async def send_tools(self, tools: Tools) -> None:
        """Replace the session's tools. A callable runs in this process; a ToolSource runs in the sandbox."""
        declared = [declare(name, tool) for name, tool in tools.items()]
        if INSTALL_TOOL in tools:
            raise errors.ToolRejectedError(f"The name {INSTALL_TOOL} is reserved. Use allow_install instead.")
        if self.tools.install is not None:
            declared.append((namespace_pb2.Tool(name=INSTALL_TOOL), None))
        on_host = {name: tool for name, tool in tools.items() if not isinstance(tool, ToolSource)}

        def messages() -> Iterator[namespace_pb2.SendToolsRequest]:
            if not declared:
                yield self._about(namespace_pb2.SendToolsRequest)
            for tool, state in declared:
                yield self._about(namespace_pb2.SendToolsRequest, tool=tool)
                for data in wire.chunks(state) if state else ():
                    yield namespace_pb2.SendToolsRequest(chunk=Chunk(data=data))

        await self._provide({need for _, state in declared if state for need in state.needs})
        await self._connection.upload(self.waiting, "SendTools", messages)
        self.tools.by_name, self._sent_tools = on_host, dict(tools)
        if self.tools.install is not None:
            # A sandbox that does not know the reserved name makes a variable of it.
            with contextlib.suppress(errors.VariableNotFoundError):
                await self.get_variable(INSTALL_TOOL)
                raise errors.UnenforceableError(
                    "This sandbox is from an earlier release, which cannot serve allow_install. "
                    "Upgrade the server, and start a new session."
                )

    @in_generation
    async def send_variables(self, variables: Mapping[str, object]) -> None:
        """Set variables, after installing any package that their values need."""
        encoded = await self.waiting.call(
            lambda: {name: encode_variable(name, value) for name, value in check_variables(variables).items()}
        )

        def messages() -> Iterator[namespace_pb2.SendVariablesRequest]:
            for name, value in encoded.items():
                # Filled in place, since each constructor would copy the bytes again.
                request = self._about(namespace_pb2.SendVariablesRequest)
                request.variable.name = wire.sendable(name)
                wire.head(value, request.variable.value)
                yield request
                for data in wire.chunks(value):
                    request = namespace_pb2.SendVariablesRequest()
                    request.chunk.data = data
                    yield request

        for name, value in encoded.items():
            try:
                await self._provide(value.needs)
            except errors.PackageUnavailableError as error:
                raise errors.PackageUnavailableError(
                    f"The variable {name!r} needs a package that the sandbox lacks. {error}"
                ) from None
        if encoded:
            await self._connection.upload(self.waiting, "SendVariables", messages)

    @in_generation
    async def set_environment(self, env: Mapping[str, str]) -> None:
        """Set environment variables for later steps. A replaced sandbox needs them again."""
        request = self._about(namespace_pb2.SetEnvironmentRequest, variables=check_environment(env))
        await self._unary("SetEnvironment", request)
        self._env.update(request.variables)

    @in_generation
    async def get_variable(self, name: str) -> Any:
        """A variable's value, or a StandIn if it has no wire form."""

        def read(call: Rpc) -> object:
            first = call.receive()
            value = wire.Incoming(first.value) if first is not None else None
            while value is not None and (more := call.receive()) is not None:
                value.add(more.chunk.data)
            if value is None or value.missing:
                raise errors.ServerError(f"The server sent only part of the variable {name!r}.")
            try:
                return value.decode(self._allow_pickle)
            except DecodeError as error:
                raise errors.ValueRejectedError(f"The variable {name!r} cannot be read. {error}") from error

        options = ValueOptions(pickle=self._allow_pickle)
        request = self._about(
            namespace_pb2.GetVariableRequest, name=wire.sendable(name), value_options=options
        )
        return await self._download("GetVariable", request, read)

    @in_generation
    async def install_packages(self, packages: Iterable[str]) -> None:
        """Add requirements or import names. They stay if the sandbox is replaced."""
        await self.install(names("packages", packages))

    def lacking(self, distributions: Iterable[str]) -> list[str]:
        installed = {canonical_name(entry.partition("==")[0]) for entry in self.info.installed}
        return sorted(name for name in distributions if canonical_name(name) not in installed)

    async def _provide(self, distributions: Collection[str], waiting: Waiting | None = None) -> None:
        if distributions:
            await self.install(self.lacking(set(distributions) - {ZONE_DATA}), waiting)
        if ZONE_DATA in distributions and self.info.lacks_time_zones and not self._zones_refused:
            try:
                await self.install(self.lacking([ZONE_DATA]), waiting)
            except (errors.PackageUnavailableError, errors.NotAllowedError, errors.UnenforceableError):
                # The system may have this zone. If not, the sandbox's refusal of the value names the package.
                self._zones_refused = True

    async def install(self, packages: list[str], waiting: Waiting | None = None) -> None:
        """A tool's thread passes its own `waiting`."""
        if packages:
            self.check()
            request = session_pb2.InstallPackagesRequest(session_id=self.id, packages=packages)
            with watched(self._connection, self._progress) as request.request_id:
                response = await self._connection.unary(waiting or self.waiting, "InstallPackages", request)
                self.info = response.session

    @queued
    async def load(self, path: HostPath) -> list[str]:
        """Replace the variables and the workspace with a saved file's, and return the names left out."""
        description, state = await self.waiting.call(lambda: saved_file.read(path))
        with contextlib.closing(state):
            await self.install_packages(description.packages)
            return list(await self.load_state(state))

    async def fork(self) -> SessionCalls:
        with contextlib.closing(await self.save_state()) as state:
            request = _like(await self.refresh(), self.creation)
            with watched(self._connection, self._progress) as request.request_id:
                info = (await self._unary("CreateSession", with_values(request, self._secrets))).session
            warn_if_fork_lacks(self.info.secrets, self._secrets)
            tools = HostTools(self.tools.concurrency)
            other = SessionCalls(
                self._connection,
                self.waiting,
                info,
                True,
                self._allow_pickle,
                self._progress,
                tools,
                self._secrets,
            )
            other.creation = self.creation
            try:
                if self._env:
                    await other.set_environment(self._env)
                if self._sent_tools is not None:
                    await other.send_tools(self._sent_tools)
                if left_out := await other.load_state(state):
                    _logger.warning("The fork lacks what could not be copied: %.2000r", left_out)
            except BaseException:
                await other.close()
                raise
            return other

    async def refresh(self) -> session_pb2.Session:
        """Fetch `info` again."""
        request = session_pb2.GetSessionRequest(session_id=self.id)
        info: session_pb2.Session = (await self._unary("GetSession", request, QUICK_SECONDS)).session
        self.info = info
        return info

    async def renew(self) -> None:
        """Renew the lease now. A background thread does so anyway while this object lives."""
        request = with_values(session_pb2.RenewSessionRequest(session_id=self.id), self._secrets)
        self.info = (await self._unary("RenewSession", request, QUICK_SECONDS)).session

    async def detach(self) -> None:
        """Let go of the session and leave it on the server, for `attach` to take up within its lease."""
        if self._connection.inherited:
            return
        self._closed = True
        if self._lease is not None:
            self._lease.stop()
        self._stream.detach()
        self.tools.originals = Originals(self.tools.originals.handles)

    async def close(self) -> None:
        """Delete the session if this object created it; else detach."""
        was_closed = self._closed
        await self.detach()
        if self._owned and not was_closed:
            await self.waiting.call(lambda: discard(self._connection, self.id, CLOSE_SECONDS))


def _like(
    info: session_pb2.Session, creation: session_pb2.CreateSessionRequest | None
) -> session_pb2.CreateSessionRequest:
    request = session_pb2.CreateSessionRequest(
        profile=info.profile,
        limits=info.limits if creation is None else creation.limits,
        packages=info.packages,
        labels=info.labels,
    )
    if creation is None:
        # A default that the backend cannot enforce would be refused if it were asked for.
        if not info.capabilities.memory_limit:
            request.limits.ClearField("memory_mb")
        if not info.capabilities.closed_network:
            request.limits.ClearField("network")
    elif creation.HasField("owner_options"):
        request.owner_options.CopyFrom(creation.owner_options)
    return request


def discard(connection: Connection, session_id: str, seconds: float) -> None:
    """One attempt to delete a session. What is gone or out of reach ends with its lease or its server."""
    with contextlib.suppress(errors.SandgateError):
        connection.call_once(
            "DeleteSession", session_pb2.DeleteSessionRequest(session_id=session_id), seconds
        )
