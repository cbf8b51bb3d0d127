"""The SDK's session over one sandbox. The SDK builds the rest of its file calls on commands."""

from __future__ import annotations

import contextlib
import io
import tarfile
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal, cast

from agents.sandbox import errors as sdk
from agents.sandbox.manifest import Manifest
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import UnsafeTarMemberError, strip_tar_member_prefix, validate_tar_bytes

from executor_api.limits import MAX_FILE_BYTES

from ... import errors
from ...sandbox.asynchronous import AsyncSandbox
from ...transport.loop_waiting import LoopWaiting
from ..commands import GONE, NO_STATUS, REPLACED, require_processes
from ..recipe import Recipe, recovers

_ARCHIVE_ERRORS = (errors.SandgateError, tarfile.TarError, UnsafeTarMemberError)


class SandgateSandboxSessionState(SandboxSessionState):
    type: Literal["sandgate"] = "sandgate"
    format_version: Literal[1] = 1
    # The SDK's own `session_id` is a UUID.
    sandgate_session_id: str | None = None


class SandgateSandboxSession(BaseSandboxSession):
    state: SandgateSandboxSessionState
    sandbox: AsyncSandbox

    def __init__(self, state: SandgateSandboxSessionState, recipe: Recipe) -> None:
        self.state = state
        self._recipe = recipe
        # False before `start`, and once the workspace is lost. The SDK then starts the session again.
        self._filled = False
        self._environment: dict[str, str] = {}
        self._ports: dict[int, ExposedPortEndpoint] = {}
        self._forwarding = contextlib.AsyncExitStack()

    async def connect(self) -> None:
        """Attach to the state's session if it is still there, or else make one."""
        if known := self.state.sandgate_session_id:
            with contextlib.suppress(errors.SessionNotFoundError):
                await self._open(known)
                self._set_start_state_preserved(True)
                return
        await self._open(None)
        self._note_empty()
        self.state.sandgate_session_id = self.sandbox.session_id
        if self.state.manifest.root == Manifest().root:
            self.state.manifest = self.state.manifest.model_copy(update={"root": self.sandbox.info.workspace})

    async def _open(self, session_id: str | None) -> None:
        self.sandbox = self._recipe.asynchronous(session_id=session_id)
        try:
            await self.sandbox.start()
            require_processes(self.sandbox.info, "A SandboxAgent")
        except BaseException:
            await self.sandbox.close()
            raise

    def _note_empty(self) -> None:
        self._filled = self.state.workspace_root_ready = False
        self._set_start_state_preserved(False)
        # The SDK then takes no snapshot, which would replace a good one.
        self._workspace_incomplete = True

    async def _ensure_backend_started(self) -> None:
        if self.sandbox.closed:
            await self.connect()
        self._environment = await self.state.manifest.environment.resolve()
        self._filled = True

    async def _prepare_backend_workspace(self) -> None:
        try:
            await self.sandbox.make_folder(self.state.manifest.root)
        except errors.SandboxFileError as error:
            raise sdk.WorkspaceStartError(
                path=self._workspace_root_path(),
                message=f"{error} Put the manifest's root in {self.sandbox.info.workspace}, or leave it out.",
            ) from error

    async def _after_start_failed(self) -> None:
        self._filled = False
        # One that was attached to may hold the only copy of some work.
        await self._release(destroy=False)

    async def _shutdown_backend(self) -> None:
        await self._release(destroy=True)
        self._filled, self.state.sandgate_session_id = False, None

    async def _release(self, *, destroy: bool) -> None:
        self._ports.clear()
        try:
            await self._forwarding.aclose()
        finally:
            if not self.sandbox.closed:
                await (self.sandbox.destroy() if destroy else self.sandbox.close())

    async def running(self) -> bool:
        with contextlib.suppress(sdk.ExecTransportError):
            return self._filled and (await self._exec_internal("true")).ok()
        return False

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _refuse_user(user)
        # A login shell would reset PATH, and so lose the sandbox's Python and its packages' programs.
        return super()._prepare_exec_command(
            *command, shell=["sh", "-c"] if shell is True else shell, user=None
        )

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        try:
            async with self._noting_loss():
                result = await self.sandbox.exec(
                    list(map(str, command)),
                    cwd=self.state.manifest.root,
                    env=self._environment,
                    timeout=timeout or None,
                )
        except (*REPLACED, errors.InvalidRequestError) as error:
            # The model can go on from these, and an exception would end its run.
            return ExecResult(stdout=b"", stderr=str(error).encode(), exit_code=NO_STATUS)
        except GONE as error:
            raise sdk.ExecTransportError(command=command, message=str(error), cause=error) from error
        if result.timed_out:
            raise sdk.ExecTimeoutError(
                command=command, timeout_s=timeout or self.sandbox.info.limits.timeout_seconds
            )
        return ExecResult(stdout=result.stdout, stderr=result.stderr, exit_code=result.exit_code)

    @contextlib.asynccontextmanager
    async def _noting_loss(self) -> AsyncIterator[None]:
        try:
            yield
        except REPLACED:
            if not recovers(self._recipe.options):
                self._note_empty()
            raise
        except errors.SessionNotFoundError:
            self._note_empty()
            await self._release(destroy=False)
            raise

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _refuse_user(user)
        target = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self.sandbox.read_file(target.as_posix()))
        except FileNotFoundError as error:
            raise sdk.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except errors.SandgateError as error:
            raise sdk.WorkspaceArchiveReadError(path=path, context=_why(error), cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _refuse_user(user)
        target = await self._validate_path_access(path, for_write=True)
        try:
            await self.sandbox.write_output(target.as_posix(), await _all_of(data, path), in_place=True)
        except errors.SandgateError as error:
            raise sdk.WorkspaceArchiveWriteError(path=path, message=str(error), cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        root = self._workspace_root_path()
        skipped = [
            f"--exclude={root.name}/{each.as_posix()}" for each in self._persist_workspace_skip_relpaths()
        ]
        # The SDK refuses hard links in a snapshot.
        flags = ["--hard-dereference", "--anchored", "--no-wildcards", *skipped]
        with tempfile.TemporaryFile() as archive:

            def keep(data: bytes) -> None:
                if archive.tell() + len(data) > MAX_FILE_BYTES:
                    raise errors.LimitExceededError(f"A snapshot may have {MAX_FILE_BYTES:,} bytes at most.")
                archive.write(data)

            try:
                async with self._noting_loss():
                    result = await self.sandbox.exec(
                        ["tar", "-cf", "-", *flags, "--", root.name],
                        cwd=root.parent.as_posix(),
                        on_output=keep,
                        on_stderr=lambda _: None,
                        max_output_bytes=4096,
                    )
                if self._workspace_incomplete:
                    raise errors.SandboxReplacedError("The workspace is lost, or was never filled.")
                if result.exit_code > 1:  # 1 is for a file that changed while it was read.
                    raise _tar_failed(result.exit_code, result.stderr)
                archive.seek(0)
                return await LoopWaiting().call(
                    lambda: strip_tar_member_prefix(
                        cast(io.IOBase, archive), prefix=root.name, relativize_symlinks_under=root
                    )
                )
            except _ARCHIVE_ERRORS as error:
                raise sdk.WorkspaceArchiveReadError(path=root, context=_why(error), cause=error) from error

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        archive = await _all_of(data, root)
        try:
            # A link may lead out of the workspace, as a virtual environment's do. It stays in the sandbox.
            await LoopWaiting().call(lambda: validate_tar_bytes(archive))
            async with self._noting_loss():
                result = await self.sandbox.exec(
                    ["tar", "-xf", "-", "--no-same-owner", "--no-overwrite-dir"],
                    cwd=root.as_posix(),
                    stdin=archive,
                )
            if result.exit_code:
                raise _tar_failed(result.exit_code, result.stderr)
        except _ARCHIVE_ERRORS as error:
            raise sdk.WorkspaceArchiveWriteError(path=root, message=str(error), cause=error) from error

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        if port not in self._ports:
            address = await self._forwarding.enter_async_context(self.sandbox.forward_port(port))
            host, _, number = address.rpartition(":")
            self._ports[port] = ExposedPortEndpoint(host, int(number))
        return self._ports[port]


def _refuse_user(user: str | User | None) -> None:
    if user is not None:
        raise errors.UnenforceableError("A Sandgate sandbox has one user. Leave out `run_as` and `user`.")


async def _all_of(data: io.IOBase, path: Path) -> bytes:
    return cast(bytes, await LoopWaiting().call(coerce_write_payload(path=path, data=data).stream.read))


def _tar_failed(status: int, stderr: bytes) -> errors.SandboxFileError:
    return errors.SandboxFileError(f"tar ended with status {status}: {stderr.decode(errors='replace')}")


def _why(error: Exception) -> dict[str, object]:
    return {"reason": str(error)}
