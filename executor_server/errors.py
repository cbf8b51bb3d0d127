"""The error that becomes a gRPC status."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from typing import TypeVar

from executor_api.status import Details, Reason

__all__ = ["Reason", "ServerIdTaken", "ServiceError", "causes", "none_if_not_ready"]

T = TypeVar("T")


class ServiceError(Exception):
    """A call cannot be served. The client reads `message`, so it names cause and remedy, and no secret."""

    def __init__(
        self, reason: Reason, message: str, *, retry_after: float | None = None, **metadata: object
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.details = Details(reason, {key: str(value) for key, value in metadata.items()}, retry_after)


class ServerIdTaken(ServiceError):
    """Another running server has this one's id, so each would take the other's sandboxes for orphans."""

    def __init__(self, server_id: str, where: str) -> None:
        super().__init__(
            Reason.BACKEND_NOT_READY,
            f"Another server with the server_id '{server_id}' is running on {where}. "
            "Stop that one first, or give this one its own server_id.",
        )


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then each one that led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


async def none_if_not_ready(work: Awaitable[T]) -> T | None:
    """A backend that is not set up has no sessions, so it must not fail a call that asks all backends."""
    try:
        return await work
    except ServiceError as error:
        if error.reason is not Reason.BACKEND_NOT_READY:
            raise
        return None
