"""Steps that many tests run: one that must succeed, and one that ends its sandbox."""

import textwrap

CRASH = "import os; os._exit(1)"
# The process backend takes this signal for a loss from outside.
VANISH = "import signal; signal.raise_signal(signal.SIGTERM)"


def value(runner, code, **variables):
    result = runner.run(textwrap.dedent(code), **({"variables": variables} if variables else {}))
    assert result.error is None, result.error
    return result.value


def crash(client, session_id, how=CRASH):
    """End the sandbox between two of its owner's calls."""
    with client.attach(session_id) as other:
        assert other.run(how).error.sandbox_replaced
