"""Which hosts and addresses a session may connect to. Nothing here sends a packet."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Callable, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from ..network_rule import NetworkRule, canonical_host, endpoint, is_host

Address = IPv4Address | IPv6Address

_LOOPBACK: tuple[Address, ...] = (IPv4Address("127.0.0.1"), IPv6Address("::1"))
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_ISATAP_MARKS = (0x00005EFE, 0x02005EFE)
# What `is_global` lets through in some or all versions of Python.
_NOT_PUBLIC = (
    IPv4Network("168.63.129.16/32"),  # Azure's host agent
    IPv4Network("192.0.0.0/24"),
    IPv4Network("192.88.99.0/24"),
    IPv4Network("224.0.0.0/4"),
    IPv6Network("2001::/23"),  # includes Teredo
    IPv6Network("3fff::/20"),
)
_HOSTS_SHOWN = 10


class NetworkError(Exception):
    """A connection is refused or has failed. `kind` is one of those listed in tunnel.py."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Policy:
    """A session's rule, together with the operator's limits on addresses."""

    def __init__(
        self,
        rule: NetworkRule,
        *,
        shared: bool,
        private_allowed: Sequence[str] = (),
        own_addresses: Sequence[tuple[str, int]] = (),
        is_local: Callable[[Address], bool] | None = None,
    ) -> None:
        self._rule = rule
        self._shared = shared
        self._ranges = parse_ranges(private_allowed)
        self._own = {address for host, _ in own_addresses for address in fixed_addresses(host.strip("[]"))}
        self._own_ports = {port for _, port in own_addresses}
        self._is_local = is_local or _is_local

    def check_host(self, host: str, port: int) -> str:
        """Return the host's canonical name, if the rule allows it. This comes before any look-up."""
        name = canonical_host(host)
        if self._rule.closed:
            raise NetworkError(
                "refused",
                "This sandbox has no network access (network=False). Use a tool or the files provided.",
            )
        if not is_host(name):
            raise NetworkError(
                "refused",
                f"{host[:100]!a} is not a valid host. Use a name, or an address in its usual spelling.",
            )
        if not self._rule.allows(name, port):
            hosts = [str(pattern) for pattern in self._rule.hosts]
            more = f" and {len(hosts) - _HOSTS_SHOWN} more" if len(hosts) > _HOSTS_SHOWN else ""
            raise NetworkError(
                "refused",
                f"{endpoint(name, port)} is not allowed: this sandbox's network rule allows only "
                f"{', '.join(hosts[:_HOSTS_SHOWN])}{more}. Use an allowed host or a tool.",
            )
        return name

    def check_addresses(self, name: str, port: int, addresses: Sequence[Address]) -> list[Address]:
        """Return those of a name's addresses (one or more) that may be used. Raises if there is none."""
        objections = {address: self._objection(name, address, port) for address in map(_unmapped, addresses)}
        if allowed := [address for address, objection in objections.items() if objection is None]:
            return allowed
        # The address stays out of the message, or code could map the operator's network by its names.
        objection = next(iter(objections.values()))
        raise NetworkError("refused", f"{endpoint(name, port)} is not allowed: {objection}")

    def _objection(self, name: str, address: Address, port: int) -> str | None:
        own_open_rule = self._rule.open and not self._shared
        # A secret moves a container's or a cloud's connections to this machine. That must not open it.
        secrets = self._rule.secrets
        if own_open_rule and (not secrets or any(secret.covers(name, port) for secret in secrets)):
            return None
        if address.is_unspecified:
            return "it leads to the unspecified address, which is no host's."
        own = self._shared and (address in self._own or address.is_loopback or self._is_local(address))
        if own and port in self._own_ports:
            return "it leads to the Sandgate server itself, which no sandbox may reach."
        if self._is_listed(address, port) or (is_public(address) and not own):
            return None
        if is_public(address):
            what = "the Sandgate server's own machine"
        else:
            what = "a private, loopback, link-local or other non-public address"
        if own_open_rule:
            return (
                f"it leads to {what}, which network=True does not allow in a sandbox that has a secret. "
                "The user can list the host and its address in network=[...]."
            )
        where = "the profile's private_addresses" if self._shared else "network=[...]"
        return f"it leads to {what}, which is refused unless the operator lists that address in {where}."

    def _is_listed(self, address: Address, port: int) -> bool:
        if any(address in network for network in self._ranges):
            return True
        # The client of an embedded server is its operator.
        return not self._shared and any(
            pattern.port in (None, port) and address in fixed_addresses(pattern.name)
            for pattern in self._rule.hosts
        )


def parse_ranges(entries: Sequence[str]) -> list[IPv4Network | IPv6Network]:
    """Read the addresses that the operator lists. Raises ValueError."""
    ranges: list[IPv4Network | IPv6Network] = []
    for entry in entries:
        try:
            spellings = [str(address) for address in fixed_addresses(entry)] or [entry]
            ranges += map(ipaddress.ip_network, spellings)
        except ValueError:
            raise ValueError(
                f"{entry[:100]!r} is not an address or a range. Write '10.0.0.5' or '10.0.0.0/24'."
            ) from None
    return ranges


def fixed_addresses(name: str) -> Sequence[Address]:
    """Return the addresses of a host that needs no look-up, or none."""
    if name == "localhost":
        return _LOOPBACK
    try:
        return [_unmapped(ipaddress.ip_address(name))]
    except ValueError:
        return []


def is_public(address: Address) -> bool:
    """Whether an address, and any IPv4 address that it carries, is one host's on the internet."""
    address = _unmapped(address)
    if isinstance(address, IPv6Address):
        last_four = IPv4Address(address.packed[-4:])
        if address in _NAT64:
            return is_public(last_four)
        if address.sixtofour is not None:
            return is_public(address.sixtofour)
        isatap = int.from_bytes(address.packed[8:12]) in _ISATAP_MARKS
        if address not in _GLOBAL_UNICAST or (isatap and not is_public(last_four)):
            return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)


def _unmapped(address: Address) -> Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _is_local(address: Address) -> bool:
    """Whether this machine has the address, in which case it can be bound."""
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
    except OSError as error:
        # Any other failure, such as a lack of descriptors, says nothing, and the safe answer is yes.
        return error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
    # A system can be set to bind any address. Its own are those that it also routes from.
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((str(address), 9))
        return ipaddress.ip_address(probe.getsockname()[0]) == address
    return True
