"""The error that becomes a gRPC status."""

from __future__ import annotations

from executor_api.status import Details, Reason

__all__ = ["Reason", "ServiceError"]


class ServiceError(Exception):
    """A call cannot be served. The client reads `message`, so it names cause and remedy, and no secret."""

    def __init__(
        self, reason: Reason, message: str, *, retry_after: float | None = None, **metadata: object
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message
        self.details = Details(reason, {key: str(value) for key, value in metadata.items()}, retry_after)
