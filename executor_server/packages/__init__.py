"""Finds the wheels that a sandbox needs, and keeps them. No package's code runs on the server."""

from .cache import Wheel, trim
from .index import IndexSettings
from .requirements import requirement_name, to_requirements
from .store import PackageStore
from .target import Target

__all__ = ["IndexSettings", "PackageStore", "Target", "Wheel", "requirement_name", "to_requirements", "trim"]
