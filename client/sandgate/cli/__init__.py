"""The `sandgate` command. Each command imports what it needs when it runs, so that --help is quick."""

from __future__ import annotations

from typing import Annotated

import typer

from .serve import serve
from .server_programs import add_server_programs

# Rich's help and tracebacks would double the time to start.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)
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
    """Run an agent's Python in a sandbox."""


def main() -> None:
    app(prog_name="sandgate")
