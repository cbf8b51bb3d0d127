"""What a session's code may reach."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from executor_api.secrets import check_name

MAX_HOSTS = 100
_MAX_HEADERS = 16
_HEADER = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9])?")
# Resolvers read a name that ends in a number, such as 127.1 or 0x7f000001, as an address.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[^:]+))(?::(?P<port>[0-9]{1,5}))?")


@dataclass(frozen=True)
class HostPattern:
    """A name, `*.name` (any name below it) or an address, on one port or on all."""

    name: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> HostPattern:
        entry = text.strip()
        if entry.count(":") > 1 and not entry.startswith("[") and "/" not in entry:
            entry = f"[{entry}]"
        if len(entry) < 300 and (match := _HOST_AND_PORT.fullmatch(entry)):
            name = canonical_host(match["v6"] or match["name"])
            port = int(match["port"]) if match["port"] else None
            valid = is_address(name) or (not match["v6"] and _is_name(name.removeprefix("*.")))
            if valid and (port is None or 0 < port < 65536):
                return cls(name, port)
        raise ValueError(
            f"{text[:100]!r} is not a host. Write a name such as 'example.com', '*.example.com' or "
            "'example.com:8443', with no scheme or path."
        )

    def matches(self, host: str, port: int | None) -> bool:
        if self.port not in (None, port):
            return False
        if self.name.startswith("*."):
            return host.endswith(self.name[1:]) and not is_address(host)
        return host == self.name

    def overlaps(self, other: HostPattern) -> bool:
        """Whether some host and port match both."""
        port = self.port or other.port
        if other.port not in (None, port):
            return False
        return self.matches(other.name, port) or other.matches(self.name, port)

    def __str__(self) -> str:
        return self.name if self.port is None else endpoint(self.name, self.port)


@dataclass(frozen=True)
class SecretRule:
    """Where a secret may go. It does not hold the value."""

    name: str
    hosts: tuple[HostPattern, ...]
    # In lower case. Empty allows any.
    headers: tuple[str, ...] = ()
    from_profile: bool = False

    @classmethod
    def parse(
        cls, name: str, hosts: Sequence[str], headers: Sequence[str] = (), from_profile: bool = False
    ) -> SecretRule:
        """Raises ValueError. No message quotes its cause, which could be a value in the wrong place."""
        check_name(name)
        if not 0 < len(hosts) <= MAX_HOSTS:
            raise ValueError(f"The secret {name} needs 1 to {MAX_HOSTS} hosts.")
        try:
            patterns = sorted(set(map(HostPattern.parse, hosts)), key=str)
        except ValueError:
            raise ValueError(
                f"A host of the secret {name} is not valid. Write a name such as 'api.example.com', "
                "'*.example.com' or 'example.com:8443', with no scheme or path."
            ) from None
        if len(headers) > _MAX_HEADERS or not all(map(_HEADER.fullmatch, headers)):
            raise ValueError(
                f"The headers of the secret {name} must be at most {_MAX_HEADERS} names, such as 'X-Api-Key'."
            )
        return cls(name, tuple(patterns), tuple(sorted({each.lower() for each in headers})), from_profile)

    @property
    def setting(self) -> list[object]:
        """The arguments of `parse`."""
        return [self.name, [str(host) for host in self.hosts], list(self.headers), self.from_profile]

    def covers(self, host: str, port: int) -> bool:
        return any(pattern.matches(host, port) for pattern in self.hosts)


@dataclass(frozen=True)
class NetworkRule:
    """Closed (the default), open, or open to `hosts` alone."""

    open: bool = False
    hosts: tuple[HostPattern, ...] = ()
    # If there are any, the sandbox must be tunnelled.
    secrets: tuple[SecretRule, ...] = ()

    @classmethod
    def parse(cls, setting: bool | Sequence[str]) -> NetworkRule:
        """Read the form that users write. Raises ValueError."""
        if isinstance(setting, bool):
            return cls(open=setting)
        if isinstance(setting, str):
            raise ValueError(f"The network is True, False or a list of hosts. Write [{setting[:100]!r}].")
        if len(setting) > MAX_HOSTS:
            raise ValueError(
                f"{len(setting)} hosts are over the limit of {MAX_HOSTS}. Use '*.name' patterns."
            )
        return cls(hosts=tuple(dict.fromkeys(HostPattern.parse(host) for host in setting)))

    @classmethod
    def to_hosts_of(cls, secrets: Iterable[SecretRule]) -> NetworkRule:
        """Raises ValueError."""
        return cls.parse(sorted({str(host) for secret in secrets for host in secret.hosts}))

    @property
    def setting(self) -> bool | list[str]:
        return [str(host) for host in self.hosts] or self.open

    @property
    def closed(self) -> bool:
        return not (self.open or self.hosts)

    def allows(self, host: str, port: int) -> bool:
        host = canonical_host(host)
        return is_host(host) and (self.open or any(pattern.matches(host, port) for pattern in self.hosts))

    def reaches(self, pattern: HostPattern) -> bool:
        return self.open or any(map(pattern.overlaps, self.hosts))

    def within(self, ceiling: NetworkRule) -> bool:
        if ceiling.open or self.open:
            return ceiling.open
        return all(any(top.matches(own.name, own.port) for top in ceiling.hosts) for own in self.hosts)


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def canonical_host(host: str) -> str:
    """One spelling for each host, so that rules compare as strings."""
    if not host.isascii():
        with contextlib.suppress(UnicodeError):
            host = host.encode("idna").decode("ascii")
    host = host.lower().removesuffix(".")
    return str(ipaddress.ip_address(host)) if is_address(host) else host


def is_host(host: str) -> bool:
    """Whether a canonical host is a well-formed name, or an address in its usual spelling."""
    return is_address(host) or _is_name(host)


def _is_name(host: str) -> bool:
    labels = host.split(".")
    return len(host) <= 253 and all(map(_LABEL.fullmatch, labels)) and not _NUMBER.fullmatch(labels[-1])


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    # A zone picks one of the server's interfaces, and may hold any text.
    return "%" not in host
