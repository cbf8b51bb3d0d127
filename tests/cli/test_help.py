"""Every command's help."""

import pytest
import typer
from typer.testing import CliRunner

from sandgate.cli import app
from sandgate.cli.commands.serve import _PROGRAMS

# The server's programs print their own help.
COMMANDS = [name for name in typer.main.get_group(app).commands if name not in _PROGRAMS]


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command):
    """This is what breaks first when typer and click do not fit each other."""
    result = CliRunner().invoke(app, [command, "--help"], catch_exceptions=False)
    assert result.exit_code == 0 and "Usage:" in result.output
