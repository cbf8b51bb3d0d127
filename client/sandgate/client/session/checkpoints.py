"""A session's calls for checkpoints and saved state."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator

from executor_api.v1 import checkpoint_pb2 as pb

from ...errors import SandgateError
from ...transport.connection import Connection
from ...transport.waiting import Waiting
from ..checkpoints import saved_file
from ..checkpoints.handles import CheckpointHandle, id_of, reasons_in
from ..checkpoints.saved_file import Description, HostPath
from ..checkpoints.state import State, receive
from ..methods import queued
from .base import ABANDON_SECONDS, SessionBase, in_generation


class StateRequests:
    """The requests that keep one sandbox's state. They change nothing here, so any thread will do."""

    def __init__(self, connection: Connection, waiting: Waiting, session_id: str, generation: int) -> None:
        self._connection = connection
        self._waiting = waiting
        self.session_id = session_id
        self.generation = generation

    async def checkpoint(self, request_id: str = "") -> pb.Checkpoint:
        request = pb.CreateCheckpointRequest(
            session_id=self.session_id,
            generation=self.generation,
            request_id=request_id or secrets.token_hex(16),
        )
        response = await self._connection.unary(self._waiting, "CreateCheckpoint", request)
        checkpoint: pb.Checkpoint = response.checkpoint
        return checkpoint

    async def release(self, checkpoint_id: str) -> None:
        request = pb.ReleaseCheckpointRequest(session_id=self.session_id, checkpoint_id=checkpoint_id)
        await self._connection.unary(self._waiting, "ReleaseCheckpoint", request)

    def abandon(self, checkpoint_id: str) -> None:
        """Block for one attempt to release it."""
        request = pb.ReleaseCheckpointRequest(session_id=self.session_id, checkpoint_id=checkpoint_id)
        with contextlib.suppress(SandgateError):
            self._connection.call_once("ReleaseCheckpoint", request, ABANDON_SECONDS)

    async def save(self, earlier: State | None = None) -> State:
        """With `earlier`, add to that one if the sandbox can leave out the files that it has."""
        request = pb.SaveStateRequest(session_id=self.session_id, generation=self.generation)
        request.since = earlier.version if earlier else ""
        return await self._connection.download(
            self._waiting, "SaveState", request, lambda call: receive(call, earlier)
        )


class CheckpointCalls(SessionBase):
    # The request of a checkpoint whose caller left, which would hold its place under the ceiling for ever.
    _unclaimed = ""

    def state_requests(self, waiting: Waiting | None = None) -> StateRequests:
        self.check()
        return StateRequests(self._connection, waiting or self.waiting, self.id, self.position.generation)

    @in_generation
    async def settle(self) -> None:
        """Wait for the end of a step whose caller has left."""

    @in_generation
    async def checkpoint(self) -> pb.Checkpoint:
        requests = self.state_requests()
        if self._unclaimed:
            with contextlib.suppress(SandgateError):
                await requests.release((await requests.checkpoint(self._unclaimed)).id)
        self._unclaimed = secrets.token_hex(16)
        try:
            checkpoint = await requests.checkpoint(self._unclaimed)
        except SandgateError as error:
            self._unclaimed = "" if error.reason else self._unclaimed
            raise
        self._unclaimed = ""
        return checkpoint

    @queued
    async def restore(self, checkpoint: CheckpointHandle | str) -> list[str]:
        """Put the variables and the workspace back as they were, and return the names that were left out."""
        return list(await self.go_back(id_of(checkpoint)))

    @in_generation
    async def go_back(self, checkpoint_id: str) -> dict[str, str]:
        request = self._about(pb.RestoreCheckpointRequest, checkpoint_id=checkpoint_id)
        response = await self._unary("RestoreCheckpoint", request)
        self.info = response.session
        return reasons_in(response.left_out)

    @in_generation
    async def release_checkpoint(self, checkpoint: CheckpointHandle | str) -> None:
        """Free what a checkpoint holds. It is safe to repeat."""
        await self.state_requests().release(id_of(checkpoint))

    @in_generation
    async def save_state(self) -> State:
        return await self.state_requests().save()

    @in_generation
    async def load_state(self, state: State) -> dict[str, str]:
        """Return all that is missing, whether the save or the load left it out."""

        def messages() -> Iterator[pb.LoadStateRequest]:
            yield self._about(pb.LoadStateRequest)
            for data in state.pieces():
                yield pb.LoadStateRequest(data=data)

        response = await self._connection.upload(self.waiting, "LoadState", messages)
        return dict(sorted((state.left_out | reasons_in(response.left_out)).items()))

    @queued
    async def save(self, path: HostPath) -> list[str]:
        """Write the variables, the workspace and the packages' names to a file. Return the names left out."""
        return await self.save_with(saved_file.check_target(path), {}, {})

    async def save_with(self, path: str, variables: dict[str, str], files: dict[str, str]) -> list[str]:
        with contextlib.closing(await self.save_state()) as state:
            info = self.info
            description = Description(info.profile, list(info.packages), state.left_out, variables, files)
            await self.waiting.call(lambda: saved_file.write(path, description, state))
            return list(state.left_out)
