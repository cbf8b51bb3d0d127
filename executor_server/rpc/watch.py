"""The RPCs that only look: a watch on events, and the server's status."""

from __future__ import annotations

import asyncio
import functools
from collections import Counter

from executor_api.v1 import watch_pb2 as pb

from ..auth.caller import Caller, RpcContext
from ..errors import Reason, ServiceError
from ..sessions.registry import shutting_down
from ..sessions.status import describe_status
from .handlers import Servicer, rpc

# Watchers look for news on their own clock, so that a step pays nothing for having any.
_PAUSE_SECONDS = 0.1
# Each question to another replica is a write to the backend.
_REMOTE_PAUSE_SECONDS = 2
# A tenant that has more watchers than this waits longer in proportion, so that they cost no more in all.
_PROMPT_WATCHERS = 50


class WatchRpcs(Servicer):
    @functools.cached_property
    def _watchers(self) -> Counter[str]:
        return Counter()

    @rpc
    async def WatchEvents(self, request: pb.WatchEventsRequest, caller: Caller, call: RpcContext) -> None:
        self._watchers[caller.tenant] += 1
        try:
            await self._watch(request, caller, call)
        finally:
            self._watchers[caller.tenant] -= 1

    async def _watch(self, request: pb.WatchEventsRequest, caller: Caller, call: RpcContext) -> None:
        journal, content = self.registry.journal, not request.without_content
        cursor = journal.now() if request.skip_history else request.cursor
        # Whether the last response said that the watch had caught up.
        settled = begun = False
        while True:
            over, pause = False, _PAUSE_SECONDS
            history = self.registry.history(caller, request.session_id)
            if not request.session_id:
                response = journal.read_tenant(caller.scope(request.tenant), cursor, content=content)
            elif history is not None and not history.has_left:
                response, over = journal.read_session(history, cursor, content=content), history.is_over
            elif history is not None and history.has_news(cursor):
                # What happened before it left comes first. The next holder's events follow the last one.
                response = journal.read_session(history, cursor, content=content)
                response.cursor, response.caught_up = min(response.cursor, history.entries[-1].stamp), False
            elif news := await self._from_elsewhere(caller, request.session_id, cursor, begun):
                (response, over), pause = news, _REMOTE_PAUSE_SECONDS
            else:
                await asyncio.sleep(pause)
                continue
            if response.events or response.missed or not settled:
                await call.write(response)
            cursor, settled, begun = response.cursor, response.caught_up, True
            if settled and (over or not request.follow):
                return
            if settled and self.registry.stopping:
                raise shutting_down()
            crowding = max(1, self._watchers[caller.tenant] / _PROMPT_WATCHERS)
            await asyncio.sleep(pause * crowding if settled else 0)
            # A token that was revoked must not live on in a stream that it opened.
            caller = self.gate(call)

    async def _from_elsewhere(
        self, caller: Caller, session_id: str, cursor: int, begun: bool
    ) -> tuple[pb.WatchEventsResponse, bool] | None:
        """Ask the session's holder for events, and say whether it is over. None means that it is here now."""
        try:
            response = await self.replicas.events(caller, session_id, cursor)
            return None if response is None else (response, False)
        except ServiceError as error:
            if error.reason is not Reason.SESSION_NOT_FOUND or not begun:
                raise
        # Its holder can no longer be asked how it ended.
        response = pb.WatchEventsResponse(cursor=self.registry.journal.now(), caught_up=True, missed=True)
        ended = response.events.add(session_id=session_id, session_ended=pb.SessionEnded(why="unknown"))
        ended.time.FromNanoseconds(response.cursor)
        return response, True

    @rpc
    async def GetStatus(
        self, request: pb.GetStatusRequest, caller: Caller, call: RpcContext
    ) -> pb.GetStatusResponse:
        return describe_status(self.registry, caller, caller.scope(request.tenant))
