"""The `sandgate` command. Each command imports what it needs when it runs, so that --help is quick."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from .commands.doctor import doctor
from .commands.drain import drain
from .commands.execute import execute
from .commands.listings import ls, profiles, rm, usage
from .commands.logs import logs
from .commands.run import run
from .commands.serve import add_server_programs, serve
from .console.command import console
from .exits import USAGE, reporting
from .mcp.command import mcp
from .options import with_groups
from .prompt.repl import repl
from .terminal import tell

# Rich's help and tracebacks would double the time to start.
app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _command in (run, repl, mcp, doctor, profiles, ls, logs, usage, rm, drain, console):
    app.command()(reporting()(with_groups(_command)))
app.command("exec", context_settings={"allow_interspersed_args": False})(reporting()(with_groups(execute)))
app.command()(serve)
add_server_programs(app)


def _show_version(wanted: bool) -> None:
    if wanted:
        import sandgate

        typer.echo(f"sandgate {sandgate.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Run Python in a sandbox.

    \b
      sandgate run -c "print(6 * 7)"
      sandgate run report.py --package pandas --file sales.csv --output-dir out
      sandgate COMMAND --help
    """


def main() -> None:
    arguments = sys.argv[1:] or ["--help"]
    program, target = "sandgate", typer.main.get_group(app)
    # Going through the group would convert its options, for which typer loads pydantic, even for --help.
    if chosen := target.commands.get(arguments[0]):
        program = f"sandgate {arguments.pop(0)}"
    try:
        sys.exit(
            (chosen or target).main(
                arguments, prog_name=program, standalone_mode=False, help_option_names=["-h", "--help"]
            )
        )
    except Exception as error:
        # Typer's usage errors have no public class that all of its versions share.
        if not hasattr(error, "format_message"):
            raise
        advice = f"See: {program} --help"
        if program == "sandgate run" and type(error).__name__ == "NoSuchOption":
            advice = f"A script's own options go after `--`. {advice}"
        tell(f"{error.format_message().rstrip('.')}. {advice}".replace("?. ", "? "))
        sys.exit(USAGE)
