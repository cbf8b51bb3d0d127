"""Sandboxes on Modal. `backend` and `settings` do not import the SDK."""

from .backend import ModalBackend
from .settings import ModalSettings

__all__ = ["ModalBackend", "ModalSettings"]
