"""Short ways to ask a store for packages."""

import asyncio
import dataclasses
from pathlib import Path

import pytest

from executor_server.errors import Reason, ServiceError
from executor_server.packages import Target
from executor_server.progress import no_progress

LINUX = Target("3.12.4", "linux-x86_64", "glibc 2.36", {})
WASM = Target("3.14.2", "emscripten-5.0.3-wasm32", "", {})


async def wheels(source, *requirements, target=LINUX, installed=None):
    target = dataclasses.replace(target, installed=installed) if installed else target
    return await source.resolve(requirements, target, no_progress)


async def versions(source, *requirements, **options):
    return {wheel.name: wheel.version for wheel in await wheels(source, *requirements, **options)}


async def failure(source, *requirements, **options):
    """Return the package and the cause that the error names, and its message."""
    with pytest.raises(ServiceError) as caught:
        await wheels(source, *requirements, **options)
    assert caught.value.reason is Reason.PACKAGE_UNAVAILABLE
    metadata = caught.value.details.metadata
    return metadata.get("package"), metadata.get("why"), caught.value.message


def command_lines(mentioning):
    """The command lines of the running processes that mention a path of the test's own."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            line = path.read_bytes().decode(errors="replace")
        except OSError:
            continue
        if str(mentioning) in line:
            found.append(line)
    return found


async def until_stalled(site):
    assert await asyncio.to_thread(site.stalled.wait, 60)
