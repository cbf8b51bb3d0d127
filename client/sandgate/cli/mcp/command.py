"""`sandgate mcp`: checks its options, and hands over to the MCP server."""

from __future__ import annotations

import os
from typing import Annotated, Any

import typer

from executor_api.extras import how_to_install
from executor_api.limits import DEFAULT_LOG_CHARS, MAX_LOG_CHARS, MAX_OPEN_CALLS

from ...errors import SandgateError
from ..exits import UsageError
from ..options import SandboxOptions, ServerOptions

_MAX_CALLS, _CALL_SECONDS = 100, 60.0


def mcp(
    *,
    allow_install: Annotated[
        bool, typer.Option("--allow-install", help="Let the model add packages from the package index.")
    ] = False,
    max_output_chars: Annotated[
        int, typer.Option(metavar="N", min=100, max=MAX_LOG_CHARS, help="How much text a call may return.")
    ] = DEFAULT_LOG_CHARS,
    servers: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Give the code the tools of the servers in this mcpServers JSON."),
    ] = None,
    deny: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Leave out these tools, such as 'github.delete_*'. Repeatable."),
    ] = None,
    ask: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Ask the user before each call to these tools. Repeatable."),
    ] = None,
    max_calls: Annotated[
        int, typer.Option(metavar="N", min=1, help="How many calls to those servers one step may make.")
    ] = _MAX_CALLS,
    call_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for one of those servers.")
    ] = _CALL_SECONDS,
    sandbox: SandboxOptions,
    server: ServerOptions,
) -> None:
    """Give an MCP client a stateful Python tool.

    The client starts this command and talks to it on stdin and stdout. Its model can read only what --file
    names, and write only to --output-dir.

    \b
      {"command": "sandgate", "args": ["mcp", "--package", "pandas"]}
    """
    try:
        from .server import serve
    except ImportError as error:
        raise SandgateError(
            f"The MCP SDK is missing or of another version ({error}). {how_to_install('mcp')}"
        ) from None
    from .servers.broker import Broker
    from .servers.config import read_servers
    from .servers.sdk import STARTED_BY
    from .tools import SandboxTools

    more: dict[str, Any] = {"install_hint": "use install_packages"} if allow_install else {}
    broker = None
    if servers is not None:
        if STARTED_BY in os.environ:
            raise UsageError("`sandgate mcp --servers` has started itself. List all the servers in one file.")
        if not 0 < call_timeout <= 86400:
            raise UsageError("--call-timeout must be more than 0 seconds, and at most a day.")
        entries = read_servers(servers)
        broker = Broker(entries, max_calls=max_calls, deny=deny or (), ask=ask or (), timeout=call_timeout)
        # With the usual 8, a few calls to a slow server would hold up those to the others.
        more["tool_concurrency"] = MAX_OPEN_CALLS
    elif deny or ask or (max_calls, call_timeout) != (_MAX_CALLS, _CALL_SECONDS):
        raise UsageError("--deny, --ask, --max-calls and --call-timeout need --servers FILE.")
    with sandbox.make(server, max_output_chars=max_output_chars, **more) as box:
        serve(SandboxTools(box, allow_install=allow_install, broker=broker), box.close)
