"""One container for each session, on a local or remote engine."""

from .backend import DockerBackend
from .settings import DockerSettings

__all__ = ["DockerBackend", "DockerSettings"]
