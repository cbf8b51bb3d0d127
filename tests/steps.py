"""Steps that many tests run: one that must succeed, and one that ends its sandbox."""

import textwrap

CRASH = "import os; os._exit(1)"


def value(runner, code, **variables):
    result = runner.run(textwrap.dedent(code), **({"variables": variables} if variables else {}))
    assert result.error is None, result.error
    return result.value


def crash(client, session_id):
    """End the sandbox between two of its owner's calls."""
    with client.attach(session_id) as other:
        assert other.run(CRASH).error.sandbox_replaced
