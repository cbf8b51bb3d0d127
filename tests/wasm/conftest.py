"""Real Deno and real Pyodide, prepared in the usual cache."""

import pytest

from executor_server.progress import no_progress
from sandgate import SandboxExecutor
from tests.wasm.direct import new_backend, usual_cache


@pytest.fixture
async def prepared():
    backend = new_backend(usual_cache())
    await backend.prepare([], no_progress)
    yield backend
    await backend.close()


@pytest.fixture
def wasm():
    """Make Wasm executors, which are cleaned up after the test."""
    made = []

    def factory(**options):
        made.append(SandboxExecutor("wasm", **options))
        return made[-1]

    yield factory
    for executor in made:
        executor.cleanup()


@pytest.fixture(scope="module")
def run():
    """Run code in a sandbox that the module shares, and return its value."""
    # With less, the memory limit could stop a probe before the guard that it is aimed at.
    with SandboxExecutor("wasm", memory_mb=4096) as executor:

        def run(code, **variables):
            executor.send_variables(variables)
            return executor(code).output

        run.executor = executor
        yield run
