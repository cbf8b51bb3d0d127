"""The server's commands. `serve` is the only place where the client's package imports the server."""

from __future__ import annotations

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer.core import TyperCommand

# Each command's module, the arguments that come first, and its line in `sandgate --help`.
_PROGRAMS = {
    "config": ("admin", ["config"], "Check a server's configuration file."),
    "token": ("admin", ["token"], "Make, list and revoke a server's tokens."),
    "tenant": ("admin", ["tenant"], "Suspend or resume a server's tenant."),
    "health": ("admin", ["health"], "Ask the server on this machine whether it is serving."),
    "prepare": ("admin", ["prepare"], "Fill the caches, to run with no internet."),
    "images": ("images", [], "Build Sandgate's images on the Docker engine."),
}


def _require_server() -> None:
    if importlib.util.find_spec("executor_server") is None:
        typer.echo(
            "This installation has only the client. For the server, install the sandgate wheel.", err=True
        )
        raise typer.Exit(1)


def serve(
    listen: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH. The default is on loopback."),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", envvar="SANDGATE_CONFIG", help="A TOML file of profiles.")
    ] = None,
) -> None:
    """Run a server that several programs can share."""
    # Loading takes a while, and a request to reload must not kill the server meanwhile.
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: None)
    _require_server()
    from executor_server.app.shared import main

    raise typer.Exit(main(listen, config))


class _ServerProgram(TyperCommand):
    """Hands its arguments, as they were typed, to one of the server's own programs."""

    def parse_args(self, ctx: object, args: list[str]) -> list[str]:
        _require_server()
        module, first, _ = _PROGRAMS[str(self.name)]
        command = [sys.executable, "-P", "-m", f"executor_server.app.{module}", *first, *args]
        if os.name == "posix":
            # With no process in between, signals and the exit status are the program's own.
            os.execv(sys.executable, command)
        raise typer.Exit(subprocess.call(command))


def add_server_programs(app: typer.Typer) -> None:
    for name, (_, _, summary) in _PROGRAMS.items():
        app.command(name, cls=_ServerProgram, help=summary)(lambda: None)
