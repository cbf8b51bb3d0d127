"""Runs a step that must succeed, on a Sandbox or on a Client's session."""

import textwrap


def value(runner, code, **variables):
    result = runner.run(textwrap.dedent(code), **({"variables": variables} if variables else {}))
    assert result.error is None, result.error
    return result.value
