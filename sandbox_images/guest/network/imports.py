"""Changes modules as they are imported, so that code that uses no network pays nothing."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import ModuleType
    from typing import Any

    Patch = Callable[[ModuleType], object]


def after_import(name: str, patch: Patch) -> None:
    """Call `patch` with the module now if it is loaded, and whenever it is imported afresh."""
    sys.meta_path.insert(0, _Finder(name, patch, replace=False))
    if name in sys.modules:
        patch(sys.modules[name])


def replace_import(name: str, **members: object) -> None:
    """Make `import name` give a module with these members alone."""
    sys.meta_path.insert(0, _Finder(name, lambda module: vars(module).update(members), replace=True))


class _Finder:
    def __init__(self, name: str, patch: Patch, *, replace: bool) -> None:
        self._name, self._patch, self._replace = name, patch, replace

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec = ModuleSpec(name, None) if self._replace else None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = spec or finder.find_spec(name, path, target)
        if spec is not None and (spec.loader is not None or self._replace):
            loader: Any = _Loader(spec.loader, self._patch)
            spec.loader = loader
        return spec


class _Loader:
    def __init__(self, loader: Any, patch: Patch) -> None:
        self._loader, self._patch = loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec) if self._loader else None

    def exec_module(self, module: Any) -> None:
        if self._loader is not None:
            module.__loader__ = module.__spec__.loader = self._loader
            self._loader.exec_module(module)
        self._patch(module)
