"""Real Deno and real Pyodide, prepared in the usual cache."""

import pytest


@pytest.fixture
def wasm():
    """Make Wasm executors, which are cleaned up after the test."""
    from sandgate import SandboxExecutor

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
    from sandgate import SandboxExecutor

    # With less, the memory limit could stop a probe before the guard that it is aimed at.
    with SandboxExecutor("wasm", memory_mb=4096) as executor:

        def run(code, **variables):
            executor.send_variables(variables)
            return executor(code).output

        run.executor = executor
        yield run
