"""TLS that the server speaks: for a guest that has none, and to a secret's host."""

from __future__ import annotations

import functools
import ssl
from dataclasses import dataclass

import certifi

from executor_api.framing import MAX_PAYLOAD_BYTES

from .policy import NetworkError


@dataclass(frozen=True)
class TlsOptions:
    verify: bool
    check_name: bool
    # PEM. The server's own authorities count if `defaults` is set.
    authorities: bytes
    defaults: bool
    protocols: tuple[str, ...]

    def context(self) -> ssl.SSLContext:
        """Blocks while certificates are parsed."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = self.verify and self.check_name
        context.verify_mode = ssl.CERT_REQUIRED if self.verify else ssl.CERT_NONE
        context.hostname_checks_common_name = False
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self.protocols:
            context.set_alpn_protocols(self.protocols)
        if self.verify and self.defaults:
            _load_defaults(context)
        if self.verify and self.authorities:
            try:
                # Bundles have comments in other alphabets, which `cadata` does not take.
                context.load_verify_locations(cadata=self.authorities.decode("ascii", "ignore"))
            except (ssl.SSLError, ValueError):
                raise NetworkError("tls", "The certificates to trust are not valid PEM.") from None
        return context


@functools.cache
def default_authorities() -> bytes:
    """Return what the server trusts as PEM, or as much as fits a frame. Blocks."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    _load_defaults(context)
    bundle = b""
    for certificate in context.get_ca_certs(binary_form=True):
        pem = ssl.DER_cert_to_PEM_cert(certificate).encode("ascii")
        if len(bundle) + len(pem) <= MAX_PAYLOAD_BYTES:
            bundle += pem
    return bundle


def _load_defaults(context: ssl.SSLContext) -> None:
    context.load_default_certs()
    # Some builds of Python, such as python.org's for macOS, find no system store.
    if not context.cert_store_stats()["x509"]:
        context.load_verify_locations(certifi.where())
