import contextlib

import pytest

from sandgate import SandboxExecutor


@pytest.fixture
def manager(server):
    """Make executors whose code can call the given agents by their names."""
    with contextlib.ExitStack() as stack:

        def make(*members, **options):
            executor = stack.enter_context(SandboxExecutor("process", server=server.address, **options))
            executor.send_tools({each.name: each for each in members})
            return executor

        yield make
