"""Calls that carry a request_id, and their progress."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from executor_api.v1.session_pb2 import WatchProgressResponse

from ..errors import Reason, ServiceError
from ..progress import Progress, no_progress

_MAX_CHARS = 128
Key = tuple[str, str]


def check_request_id(request_id: str) -> None:
    if len(request_id) > _MAX_CHARS:
        raise ServiceError(Reason.LIMIT_EXCEEDED, f"request_id is over {_MAX_CHARS} characters.")


class _Report:
    def __init__(self) -> None:
        self.latest: WatchProgressResponse | None = None
        self.changed = asyncio.Event()
        self.done = asyncio.Event()

    def __call__(self, activity: str, fraction: float | None) -> None:
        self.latest = WatchProgressResponse(activity=activity[:200], fraction=fraction)
        self.wake()

    def wake(self) -> None:
        changed, self.changed = self.changed, asyncio.Event()
        changed.set()


class RequestIds:
    """Keys are a tenant and a request_id, so that no tenant can see or repeat another's call."""

    def __init__(self) -> None:
        self._reports: dict[Key, _Report] = {}

    @contextlib.contextmanager
    def reporting(self, key: Key) -> Iterator[Progress]:
        check_request_id(key[1])
        if not key[1] or key in self._reports:
            yield no_progress
            return
        report = self._reports[key] = _Report()
        try:
            yield report
        finally:
            del self._reports[key]
            report.done.set()
            report.wake()

    async def wait_for_earlier(self, key: Key) -> None:
        while report := self._reports.get(key):
            await report.done.wait()

    async def watch(self, key: Key) -> AsyncIterator[WatchProgressResponse]:
        report = self._reports.get(key)
        while report is not None and not report.done.is_set():
            changed = report.changed
            if report.latest is not None:
                yield report.latest
            await changed.wait()
