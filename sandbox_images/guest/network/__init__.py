"""Sends the code's use of the network through the server, which enforces the rule.

None of this is a boundary: the sandbox has no other way out. executor_server/egress.py defines
the requests.
"""

from __future__ import annotations

from .imports import after_import, replace_import
from .tunnel import Tunnel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

    from .tunnel import Call

_tunnel: Tunnel | None = None


def install(call: Call, *, threaded: bool, tunnel: bool, network: bool | list[str]) -> None:
    """Set up the network. It makes no request itself, and is safe to repeat on a new connection."""
    global _tunnel
    if _tunnel is not None:
        _tunnel.call = call
    elif not threaded:
        _tunnel = Tunnel(call, closed=not (tunnel and network))
        _patch_when_imported(_tunnel)
    elif tunnel:
        from . import authorities, proxy

        _tunnel = Tunnel(call, closed=not network)
        proxy.start(_tunnel, network if isinstance(network, list) else [])
        if network:
            authorities.provide(_tunnel)


def _patch_when_imported(tunnel: Tunnel) -> None:
    def patch_socket(module: ModuleType) -> None:
        from . import polling, sockets

        sockets.patch(module, tunnel)
        polling.patch()

    def patch_ssl(module: ModuleType) -> None:
        from . import tls

        tls.patch(module)

    def patch_httpx(module: ModuleType) -> None:
        from . import httpx_transport

        httpx_transport.patch(module)

    after_import("socket", patch_socket)
    after_import("ssl", patch_ssl)
    after_import("httpx", patch_httpx)
    after_import("httpx2", patch_httpx)
    # On Emscripten urllib3 would swap its sockets for JavaScript's `fetch`, which has no permission.
    replace_import("urllib3.contrib.emscripten", inject_into_urllib3=lambda: None)
    replace_import("httpx2_jsfetch", JavascriptFetchTransport=object, AsyncJavascriptFetchTransport=object)
