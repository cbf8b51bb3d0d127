"""Sandboxes on E2B. Only `service` and `sandbox` import the SDK."""

from .backend import E2BBackend
from .settings import E2BSettings

__all__ = ["E2BBackend", "E2BSettings"]
