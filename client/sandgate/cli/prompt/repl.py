"""`sandgate repl`: a prompt whose statements run in a sandbox."""

from __future__ import annotations

import ast
import codeop
import contextlib
import io
import re
import sys
import warnings
from typing import TYPE_CHECKING, Annotated

import typer

from ... import errors
from ...sandbox.source.parsing import parse_or_empty
from ..exits import FAILED, in_own_terms
from ..options import SandboxOptions, ServerOptions, SessionId
from ..terminal import Stream, one_line, say, tell

if TYPE_CHECKING:
    from ...results import StepResult
    from .history import History

# The prompt goes on after these.
_PASSING = (
    errors.SessionBusyError,
    errors.InvalidRequestError,
    errors.SandboxFileError,
    errors.CheckpointNotFoundError,
    errors.StateError,
    errors.SavedFileError,
    errors.SandboxReplacedError,
    errors.UnenforceableError,
    errors.PackageUnavailableError,
    errors.BackendNotReadyError,
)


def repl(
    *,
    session: SessionId = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the new session on the server until its lease ends.")
    ] = False,
    undo: Annotated[
        int,
        typer.Option(min=0, metavar="N", help="How many statements %undo can undo. Each may take memory."),
    ] = 3,
    sandbox: SandboxOptions,
    server: ServerOptions,
) -> None:
    """Type Python at a prompt, and run it in a sandbox.

    An empty line ends a block. Ctrl-C stops the running code and keeps the variables. Ctrl-D leaves.
    %undo undoes a statement, and %save FILE and %load FILE keep the variables and files.
    """
    from .history import History

    if session is not None:
        sandbox.check_attaching(server)
    elif keep:
        server.require_shared("--keep")

    with sandbox.make(server, session_id=session) as box:
        info = box.info
        interactive = sys.stdin is not None and sys.stdin.isatty()
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401 - gives input() editing and history
            say(
                one_line(f"Python {info.python_version} on {info.profile}, session {info.id}. Ctrl-D leaves.")
            )
        elif isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
        attached = session is not None
        history = History(box, undo, attached=attached, own_backend=bool(sandbox.backend or sandbox.image))
        try:
            status = _converse(history, interactive, attached) if sys.stdin else 0
        finally:
            if keep or attached:
                history.forget()
            if keep and (kept := history.box.detach()):
                tell(f"Attach again with: sandgate repl --session {kept}")
            history.box.close()
    raise typer.Exit(status)


def _converse(history: History, interactive: bool, attached: bool) -> int:
    """With piped input, the status says whether every statement worked."""
    from ..losses import SandboxLostError, reporting_losses
    from ..step_view import run_in_view

    failed = False
    while True:
        try:
            source = _read_statement(interactive)
            if source is None:
                return FAILED if failed and not interactive else 0
            with reporting_losses(history.box, renew=not attached):
                if history.serve(source):
                    continue
                history.before(source)
                result = run_in_view(history.box, source)
        except KeyboardInterrupt:
            if not interactive:
                raise
            say("\nKeyboardInterrupt")
            continue
        except (SandboxLostError, *_PASSING) as problem:
            tell(in_own_terms(str(problem)))
            failed = True
            continue
        if (error := result.error) is None:
            _show_value(source, result)
            continue
        if error.type == "SystemExit":
            return _exit_status(error.message)
        Stream(sys.stderr).write(f"{error.message}\n")
        if error.kind == "out_of_memory":
            tell("What %undo keeps takes memory too. --undo 0 turns it off.")
        failed = True
        if error.kind == "interrupted" and not interactive:
            raise KeyboardInterrupt


def _read_statement(interactive: bool) -> str | None:
    lines: list[str] = []
    while not (lines and is_complete(lines)):
        try:
            line = input(("... " if lines else ">>> ") if interactive else "")
        except EOFError:
            if interactive:
                say("")
            break
        if lines or line.strip():
            lines.append(line)
    return "\n".join(lines) or None


def is_complete(lines: list[str]) -> bool:
    """What this Python cannot parse is the sandbox's to judge: it may be newer, and knows notebook lines."""
    source, ended = "\n".join(lines), not lines[-1].strip()
    if source.startswith("%%"):
        return ended
    compiler = codeop.CommandCompiler()
    compiler.compiler.flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        with warnings.catch_warnings(action="ignore"):
            if compiler(source, "<input>", "exec") is None:
                return False
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return ended or not lines[-1][0].isspace() or len(lines) == 1
    last = _last_statement(source)
    return ended or not (hasattr(last, "body") or isinstance(last, ast.Match))


def _last_statement(source: str) -> ast.stmt | None:
    with warnings.catch_warnings(action="ignore"):
        return next(reversed(parse_or_empty(source).body), None)


def _show_value(source: str, result: StepResult) -> None:
    # A step also has a value if it ends in an assignment, which a prompt does not show.
    if result.value is not None and isinstance(_last_statement(source), ast.Expr):
        say(repr(result.value) if isinstance(result.value, str) else result.text)


def _exit_status(message: str) -> int:
    found = re.search(r"(?m)^SystemExit(?:: (.*))?$", message)
    code = found[1] if found else None
    if code is None or code == "None":
        return 0
    if re.fullmatch(r"-?[0-9]{1,18}", code):
        return int(code) % 256
    tell(code)
    return FAILED
