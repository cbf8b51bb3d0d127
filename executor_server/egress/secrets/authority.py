"""The certificate authority that a sandbox trusts for its secrets' hosts."""

from __future__ import annotations

import datetime
import hashlib
import ipaddress
import ssl
import tempfile
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ...network_rule import HostPattern, is_address

_PEM = serialization.Encoding.PEM
_ISSUER = "Sandgate secrets authority"
# Not from the clock, since the sandbox's may differ. The key is of use only while its session lasts.
_VALID = datetime.datetime(2020, 1, 1), datetime.datetime(2120, 1, 1)


class Authority:
    """Its key follows from `seed`, so the code still trusts it after the server's restart.

    The key guards no value, but it must not be guessable. A constraint on a name also admits its subdomains
    and its other ports, and the sandbox's TLS to those is end to end.
    """

    def __init__(self, seed: str) -> None:
        number = int.from_bytes(hashlib.sha256(seed.encode()).digest()[:31]) + 1
        self._key = ec.derive_private_key(number, ec.SECP256R1())

    def certificate(self, hosts: Iterable[HostPattern]) -> bytes:
        names = sorted({host.name.removeprefix("*.") for host in hosts})
        # A kind of name that has no entry would have no constraint, so each has one that leads nowhere.
        permitted = [
            x509.IPAddress(ipaddress.ip_network(host)) if is_address(host) else x509.DNSName(host)
            for host in (*names, "invalid", "0.0.0.0")
        ]
        # It may sign certificates and revocation lists, and nothing else.
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        return (
            self._builder(_ISSUER, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.NameConstraints(permitted, None), critical=True)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
        )

    def context(self, host: str) -> ssl.SSLContext:
        """For answering as `host`. Blocks."""
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.IPAddress(ipaddress.ip_address(host)) if is_address(host) else x509.DNSName(host)
        certificate = (
            self._builder("Sandgate secrets", key)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # A resumed handshake would skip the check of the server's name.
        context.num_tickets = 0
        context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
        # The ssl module reads a key only from a file.
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "host.pem")
            path.write_bytes(private + certificate.public_bytes(_PEM))
            context.load_cert_chain(path)
        return context

    def _builder(self, subject: str, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(_named(subject))
            .issuer_name(_named(_ISSUER))
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(_VALID[0])
            .not_valid_after(_VALID[1])
            # Python 3.13 and later refuse a chain that lacks these two.
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(issuer, critical=False)
        )


def _named(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, text)])
