"""The backend without a server. As a program, it prepares the cache that it is given."""

import asyncio
import os
import sys
from pathlib import Path

import platformdirs

from executor_server.backends.base import Context, SandboxSpec
from executor_server.backends.wasm import WasmBackend, WasmSettings
from executor_server.network_rule import NetworkRule
from executor_server.packages import IndexSettings, PackageStore

SPEC = SandboxSpec(memory_mb=256, network=NetworkRule(), packages=(), orphan_seconds=60, lifetime_seconds=600)


def usual_cache():
    return Path(os.environ.get("SANDGATE_CACHE_DIR") or platformdirs.user_cache_path("sandgate"))


def new_backend(cache_dir, **settings):
    context = Context("test", "wasm", False, cache_dir, PackageStore(cache_dir, IndexSettings()))
    return WasmBackend(WasmSettings(pyodide_url="off", **settings), context)


if __name__ == "__main__":
    asyncio.run(new_backend(Path(sys.argv[1])).prepare([], lambda *report: print(*report, flush=True)))
