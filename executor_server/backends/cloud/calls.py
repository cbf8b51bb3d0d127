"""Calls to a provider's SDK: each has a deadline, and each fault has its own error."""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from ...errors import Reason, ServiceError, causes

T = TypeVar("T")

_MAX_DETAIL_CHARS = 600
# Neither SDK passes on the delay that its service asked for. Their limits are counted by the second.
_RETRY_SECONDS = 2.0


class Fault(enum.StrEnum):
    """The `fault` in an error's metadata."""

    MISSING_KEY = "missing_key"
    WRONG_KEY = "wrong_key"
    RATE_LIMIT = "rate_limit"
    QUOTA = "quota"
    OUTAGE = "outage"
    VANISHED = "vanished"
    REFUSED = "refused"


_MEANINGS = {
    Fault.MISSING_KEY: (Reason.BACKEND_NOT_READY, "the server has no credentials for {name}", "{keys}"),
    Fault.WRONG_KEY: (Reason.BACKEND_NOT_READY, "{name} rejected the server's credentials", "{keys}"),
    Fault.RATE_LIMIT: (Reason.RATE_LIMITED, "{name} is limiting the rate of requests", "Try again shortly."),
    Fault.QUOTA: (
        Reason.QUOTA_EXCEEDED,
        "the {name} account is at its quota",
        "Close some sessions, or raise the account's limits.",
    ),
    Fault.OUTAGE: (Reason.BACKEND_UNAVAILABLE, "{name} is unavailable", "Try again later."),
    Fault.VANISHED: (Reason.BACKEND_UNAVAILABLE, "the sandbox is gone from {name}", "Try again."),
    Fault.REFUSED: (Reason.BACKEND_NOT_READY, "{name} refused the request", "Check the profile's settings."),
}


class CloudError(ServiceError):
    def __init__(self, fault: Fault, message: str, detail: str) -> None:
        retry_after = _RETRY_SECONDS if fault is Fault.RATE_LIMIT else None
        super().__init__(_MEANINGS[fault][0], message, retry_after=retry_after, fault=fault)
        self.fault = fault
        # The provider's own words, without credentials.
        self.detail = detail


@dataclass(frozen=True)
class Provider:
    """Makes one profile's calls to its provider."""

    name: str
    seconds: float
    # How to supply credentials, as a sentence.
    keys: str
    classify: Callable[[Exception], Fault]
    secrets: Callable[[], Iterable[str | None]]

    async def call(self, action: str, call: Awaitable[T], seconds: float | None = None) -> T:
        """Await `call`, or raise a CloudError that reads "Could not <action>"."""
        deadline = asyncio.timeout(seconds := seconds or self.seconds)
        try:
            async with deadline:
                return await _cancellable(call)
        except ServiceError:
            raise
        except Exception as error:
            if deadline.expired():
                raise self.error(Fault.OUTAGE, action, f"no answer in {seconds:g} s") from error
            failure = self.error(self.classify(error), action, str(error) or type(error).__name__)
            cause = None if self._quotes_secret(error) else error
        # Raised out here, so that an error which quotes a key is not the context in a logged traceback.
        raise failure from cause

    def error(self, fault: Fault, action: str, detail: str = "") -> CloudError:
        for secret in filter(None, self.secrets()):
            detail = detail.replace(secret, "[hidden]")
        detail = " ".join(detail.split())[:_MAX_DETAIL_CHARS]
        cause, remedy = (text.format(name=self.name, keys=self.keys) for text in _MEANINGS[fault][1:])
        aside = f" ({detail})" if detail else ""
        return CloudError(fault, f"Could not {action}: {cause}{aside}. {remedy}", detail)

    def check_form(self, *keys: str | None) -> None:
        """An SDK would fail to put such a key in a header, and quote it in a form that cannot be hidden."""
        if not all(key.isascii() and key.isprintable() for key in filter(None, keys)):
            raise self.error(Fault.WRONG_KEY, f"use {self.name}", "they hold a character that no key has")

    def _quotes_secret(self, error: BaseException) -> bool:
        return any(secret in str(cause) for cause in causes(error) for secret in filter(None, self.secrets()))


async def _cancellable(call: Awaitable[T]) -> T:
    """E2B's SDK loses a cancellation that arrives together with a reply."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        return await call
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError
