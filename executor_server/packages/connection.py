"""The proxy and the certificates for the server's own downloads, chosen as uv chooses them."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import ssl
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import certifi
import httpx
import socksio
import truststore

from ..errors import Reason, ServiceError, causes
from .index import IndexSettings, connection_variables

# What a download can raise. httpx lets the second and third through as they are.
FAULTS = (httpx.HTTPError, socksio.SOCKSError, ssl.SSLError, httpx.InvalidURL, ValueError, TimeoutError)


@dataclass(frozen=True, repr=False)
class Connection:
    tls: ssl.SSLContext
    proxy: str | None

    @classmethod
    def to(cls, url: str, settings: IndexSettings) -> Connection:
        """It reads files, so it blocks."""
        variables = connection_variables(settings)
        return cls(_tls(variables, settings), _proxy(urlsplit(url), variables.get("ALL_PROXY")))

    def client(self, auth: tuple[str, str] | None, timeout: httpx.Timeout) -> httpx.AsyncClient:
        proxy = None
        if self.proxy:
            proxy = httpx.Proxy(self.proxy, ssl_context=self.tls if self.proxy.startswith("https:") else None)
        # Left to itself, httpx fails on any proxy variable that it cannot parse, even an unused one.
        return httpx.AsyncClient(
            verify=self.tls, proxy=proxy, trust_env=False, auth=auth, timeout=timeout, follow_redirects=True
        )

    def explain(self, error: BaseException) -> str:
        """Never the error's own text, which may quote an address with its password."""
        if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes(error)):
            return (
                "its certificate is not trusted: name the authority in SSL_CERT_FILE or the index's ca_file"
            )
        if self.proxy:
            return (
                f"{type(error).__name__} through the proxy, which must be http, https or socks5: check "
                "HTTPS_PROXY, ALL_PROXY, NO_PROXY and pip's proxy"
            )
        return type(error).__name__


def _tls(variables: dict[str, str], settings: IndexSettings) -> ssl.SSLContext:
    """Trust the system's authorities, the public ones, and any that the user names."""
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # OpenSSL would find a folder's files only under their hashed names.
    folders = filter(None, os.environ.get("SSL_CERT_DIR", "").split(os.pathsep))
    in_folders = [file for folder in folders for file in Path(folder).glob("*")]
    for file in filter(None, [certifi.where(), variables.get("SSL_CERT_FILE"), *in_folders]):
        # uv passes over a file that it cannot use, too.
        with contextlib.suppress(OSError):
            context.load_verify_locations(file)
    if own := variables.get("SSL_CLIENT_CERT"):
        with contextlib.suppress(OSError):
            context.load_cert_chain(own, password="")
    if settings.ca_file:
        try:
            context.load_verify_locations(variables["SSL_CERT_FILE"])
        except OSError as error:
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                "The index's ca_file cannot be loaded. The server's operator must name a PEM file.",
            ) from error
    return context


def _proxy(url: SplitResult, last_resort: str | None) -> str | None:
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all") or last_resort
    if not proxy or _is_exempt(url, proxies.get("no", "")):
        return None
    # httpx always lets a SOCKS proxy look names up. GNOME writes the scheme with no version.
    return re.sub("^socks(5h)?:", "socks5:", proxy) if "://" in proxy else f"http://{proxy}"


def _is_exempt(url: SplitResult, no_proxy: str) -> bool:
    """urllib matches names, and knows the system's own exceptions. It does not match ranges of addresses."""
    for entry in map(str.strip, no_proxy.split(",")):
        with contextlib.suppress(ValueError):
            if entry == "*" or ipaddress.ip_address(url.hostname or "") in ipaddress.ip_network(entry, False):
                return True
    return bool(urllib.request.proxy_bypass(url.netloc.rpartition("@")[2]))
