"""The guest in an IPython kernel, behind a Jupyter Kernel Gateway."""

from .backend import JupyterBackend
from .settings import JupyterSettings

__all__ = ["JupyterBackend", "JupyterSettings"]
