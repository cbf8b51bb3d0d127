"""Resolves in a process of its own: fetch.py CACHE INDEX REQUIREMENT."""

import asyncio
import sys
from pathlib import Path

from executor_server.packages import IndexSettings, PackageStore, Target
from executor_server.progress import no_progress

store = PackageStore(Path(sys.argv[1]), IndexSettings(index_url=sys.argv[2]))
target = Target("3.12.4", "linux-x86_64", "glibc 2.36", {})
for wheel in asyncio.run(store.resolve(sys.argv[3:], target, no_progress)):
    print(wheel.path)
