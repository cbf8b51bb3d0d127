"""One pod for each session. The pods are also the record that a server's replicas share."""

from .backend import KubernetesBackend
from .settings import KubernetesSettings

__all__ = ["KubernetesBackend", "KubernetesSettings"]
