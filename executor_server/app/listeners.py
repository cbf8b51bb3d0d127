"""The addresses on which a shared server listens, and their certificates."""

from __future__ import annotations

import ipaddress
import itertools
import socket
import ssl
import sys
from collections.abc import Iterator
from typing import Any, cast

import grpc

from ..auth.gate import authenticates
from ..config import DEFAULT_ADDRESS, Config, Listener, Tls
from ..config.file import ConfigError, split_address
from ..network_rule import endpoint


def check_listeners(config: Config) -> None:
    for (key, one), (later, other) in itertools.combinations(_addresses(config), 2):
        if one == other:
            raise ConfigError(f"{later}: {key} has the same address. Give each a port of its own.")
    for index, listener in enumerate(config.listeners):
        key = f"listeners.{index}"
        if listener.tls is not None:
            read_certificates(listener.tls, f"{key}.tls")
        if listener.address.startswith("unix:"):
            continue
        host, _ = split_address(listener.address, f"{key}.address")
        if not (_is_loopback(host) or authenticates(config) or config.allow_anonymous):
            raise ConfigError(
                f"{key}.address: anyone who can reach {listener.address} could run code here. In the "
                "configuration, set tokens_file or tls.client_ca, or else allow_anonymous = true."
            )


def doubts_about_listeners(config: Config) -> Iterator[str]:
    # Whether these can share a port depends on the system.
    for (key, (host, port)), (later, other) in itertools.combinations(_addresses(config), 2):
        if port is not None and port == other[1] and {host, other[0]} & {"0.0.0.0", "::", "localhost"}:
            yield f"{later}: {key} also takes the port {port}. Give each a port of its own."
    for index, listener in enumerate(config.listeners):
        address = listener.address
        is_local = address.startswith("unix:") or _is_loopback(split_address(address, "address")[0])
        if config.tokens_file and listener.tls is None and not is_local:
            yield (
                f"listeners.{index}.tls: not set, so tokens and code reach {address} in clear. "
                "Set it, unless a proxy or the network encrypts them."
            )


def _addresses(config: Config) -> Iterator[tuple[str, tuple[str, int | None]]]:
    """Each key that names a fixed address, with its host and port, or its path and None."""
    named = {f"listeners.{index}.address": one.address for index, one in enumerate(config.listeners)}
    for key, address in named.items():
        if address.startswith("unix:"):
            yield key, (address, None)
        elif (place := split_address(address, key))[1]:
            yield key, place
    key, metrics = "telemetry.metrics_address", config.telemetry.metrics_address
    if metrics and (place := split_address(metrics, key))[1]:
        yield key, place


def read_certificates(tls: Tls, key: str) -> grpc.ServerCertificateConfiguration:
    # gRPC would only say that it cannot bind, so let ssl say what is wrong.
    trial = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    reading = f"{tls.certificate} with {tls.key}"
    try:
        trial.load_cert_chain(tls.certificate, tls.key, password=b"")
        pair = (tls.key.read_bytes(), tls.certificate.read_bytes())
        authority = None
        if tls.client_ca is not None:
            reading = str(tls.client_ca)
            trial.load_verify_locations(tls.client_ca)
            authority = tls.client_ca.read_bytes()
    except OSError as error:
        problem = (error.reason or "not PEM") if isinstance(error, ssl.SSLError) else error.strerror
        raise ConfigError(
            f"{key}: cannot use {reading} ({problem}). Give PEM files, with no passphrase."
        ) from None
    return grpc.ssl_server_certificate_configuration([pair], authority)


class BoundListener:
    def __init__(self, server: grpc.aio.Server, listener: Listener) -> None:
        self._tls = listener.tls
        self._renewed: grpc.ServerCertificateConfiguration | None = None
        self.endpoint: tuple[str, int] | None = None
        self.address = listener.address
        if self.address.startswith("unix:"):
            _refuse_live_socket(self.address)
            self._bind(server)
            return
        host, port = split_address(self.address, "address")
        self.address = endpoint(host, port)
        self.endpoint = (host, self._bind(server))
        self.address = endpoint(*self.endpoint)

    def renew_certificates(self) -> None:
        """New connections get what the files hold now."""
        if self._tls is not None:
            self._renewed = read_certificates(self._tls, "tls")

    def _take_renewed(self) -> Any:
        renewed, self._renewed = self._renewed, None
        return renewed

    def _bind(self, server: grpc.aio.Server) -> int:
        try:
            if self._tls is None:
                return server.add_insecure_port(self.address)
            credentials = cast(Any, grpc).dynamic_ssl_server_credentials(
                read_certificates(self._tls, "tls"), self._take_renewed, self._tls.client_ca is not None
            )
            return server.add_secure_port(self.address, credentials)
        except RuntimeError:
            raise _cannot_listen(self.address) from None


def _refuse_live_socket(address: str) -> None:
    """gRPC would unlink it, and so cut its server off."""
    if sys.platform == "win32":
        raise ConfigError(
            f"Cannot listen on {address} on Windows. Write HOST:PORT, such as {DEFAULT_ADDRESS}."
        )
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(address.removeprefix("unix:").removeprefix("//")) == 0:
            raise _cannot_listen(address)


def _cannot_listen(address: str) -> ConfigError:
    return ConfigError(
        f"Cannot listen on {address}: it is in use, or not this machine's. Choose another with --listen."
    )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
