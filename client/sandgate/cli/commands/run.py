"""`sandgate run`: one script in a new sandbox."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from executor_api.limits import MAX_CODE_BYTES, MIB

from .. import exits
from ..exits import UsageError
from ..options import INSTALL_HINT, SandboxOptions, ServerOptions
from ..sources import decode, read_bytes
from ..terminal import tell

if TYPE_CHECKING:
    from ...results import StepError
    from ...sandbox.blocking import Sandbox

_MAX_STDIN_BYTES = 128 * MIB


@dataclass(frozen=True)
class _Script:
    source: str
    argv: list[str]
    filename: str
    # The bytes of a script that has a file, which the workspace gets too.
    data: bytes | None = None


def run(
    *,
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE ARGUMENT", help="The script, or - for stdin, and its arguments."),
    ] = None,
    code: Annotated[
        str | None, typer.Option("--code", "-c", metavar="CODE", help="Run this in place of a file.")
    ] = None,
    stdin: Annotated[
        bool, typer.Option("--stdin", "-i", help="Read stdin to its end and give it to the script.")
    ] = False,
    no_inline: Annotated[
        bool, typer.Option("--no-inline", help="Ignore the dependencies in a `# /// script` block.")
    ] = False,
    sandbox: SandboxOptions,
    server: ServerOptions,
) -> None:
    """Run a script in a new sandbox.

    The script sees none of this machine's files, environment or network but what the options give it.

    \b
      sandgate run -c "print(6 * 7)"
      sandgate run report.py -p pandas -f sales.csv -o out
      sandgate run train.py --backend docker -- --epochs 3

    The exit status is the script's own, or 124 for a timeout, 125 if Sandgate failed, 130 for Ctrl-C, and 137
    if the script ran out of memory or crashed.
    """
    with exits.reporting(exits.NOT_RUN):
        arguments = arguments or []
        if stdin and code is None and arguments[:1] == ["-"]:
            raise UsageError("The script itself comes from stdin, so drop --stdin.")
        script = _read_script(arguments, code)
        given = read_bytes("-", _MAX_STDIN_BYTES, "--stdin; use --file") if stdin else None

        from ..requirements import read_inline

        inline = read_inline("" if no_inline else script.source, script.filename)
        with sandbox.make(server, inline.dependencies) as box:
            if not inline.suits(version := box.info.python_version):
                tell(
                    f"The script asks for Python {inline.python}, and the sandbox has {version}. "
                    "If it fails, choose another with --image or --backend."
                )
            status = _run_script(box, script, given)
    raise typer.Exit(status)


def _read_script(arguments: list[str], code: str | None) -> _Script:
    if code is not None:
        return _Script(code, ["-c", *arguments], "<string>")
    if not arguments:
        raise UsageError("Nothing to run. Give a file, - for stdin, or -c CODE.")
    path, *rest = arguments
    data = read_bytes(path, MAX_CODE_BYTES, "a script")
    if path == "-":
        return _Script(decode(data, "stdin"), arguments, "<stdin>")
    name = os.fsencode(Path(path).name).decode(errors="replace")
    return _Script(decode(data, path), [name, *rest], name, data)


def _run_script(box: Sandbox, script: _Script, stdin: bytes | None) -> int:
    from ...protocol.tools import ToolSource
    from ..step_view import run_in_view

    runner = Path(__file__).with_name("script_runner.py").read_text(encoding="utf-8")
    if script.data is not None and script.filename not in box.options["files"]:
        box.write_file(script.filename, script.data)
    box.send_tools({"_run_script": ToolSource(runner, "run_script")})
    box.send_variables({"_script": [script.source, script.argv, script.filename, stdin]})
    result = run_in_view(box, "_run_script(*_script)")
    if result.error is not None:
        return _explain(result.error, box.info.limits.timeout_seconds, box.info.limits.memory_mb)
    status = result.value
    if not (isinstance(status, int) and 0 <= status < 256):
        return exits.FAILED
    return exits.after_delivery(status, result.undelivered)


def _explain(error: StepError, seconds: float, memory_mb: int) -> int:
    """The server's own account is written for a model that has further steps to take."""
    if error.kind == "exception":
        if error.summary:
            # What follows this command's own remedy offers a model other ways to go on.
            cause, remedy, _ = error.summary.partition(f"{INSTALL_HINT}.")
            tell(cause + remedy)
        return exits.FAILED
    if error.kind == "interrupted":
        return exits.INTERRUPTED
    if error.kind == "timeout":
        tell(f"The script ran out of time. The limit is {seconds:g} s; raise it with --timeout.")
        return exits.TIMED_OUT
    if error.kind == "out_of_memory":
        tell(f"The script ran out of memory. The limit is {memory_mb} MB; raise it with --memory-mb.")
        return exits.KILLED
    tell(f"The script did not finish. {error.summary or error.message}")
    return exits.KILLED if error.kind == "sandbox_lost" else exits.NOT_RUN
