"""`sandgate images`: hands its arguments to the server's own program."""

from __future__ import annotations

import subprocess
import sys

import typer

from .serve import require_server


def images(context: typer.Context) -> None:
    """Build Sandgate's images (data science, Kernel Gateway) on the Docker engine."""
    require_server()
    raise typer.Exit(subprocess.call([sys.executable, "-P", "-m", "executor_server.images", *context.args]))
