"""Runs the guest on Pyodide, in a Deno process that has no permissions."""

from .backend import WasmBackend
from .settings import WasmSettings

__all__ = ["WasmBackend", "WasmSettings"]
