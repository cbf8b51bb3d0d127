"""A session's vault, and what its sandboxes get in place of the values: placeholders and a certificate."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from executor_api.secrets import placeholder

from ..errors import Reason, ServiceError
from ..guest.fields import GuestFault
from ..guest.handle import RELEASED, Guest
from ..guest.link import Disconnected, ErrorReply
from ..profiles.profile import Profile
from ..record import SessionRecord

if TYPE_CHECKING:
    from ..egress.secrets.vault import Vault


def open_vault(record: SessionRecord, profile: Profile, on_use: Callable[[str, str], None]) -> Vault | None:
    if not record.network.secrets:
        return None
    from ..egress.secrets.vault import Key, Vault  # most sessions have no secret

    def of_profile(name: str) -> Key | None:
        secret = profile.secrets.get(name)
        return None if secret is None else Key(secret.rule(name), secret.value, secret.ca)

    return Vault(record.network.secrets, record.authority_seed, of_profile, on_use)


async def equip(guest: Guest, profile: Profile, vault: Vault | None) -> Guest:
    """Prepare a new sandbox for its session's secrets, or destroy it and raise."""
    if vault is None:
        return guest
    # No session holds the sandbox yet, so every sweep must wait.
    profile.starting.append(0)
    try:
        await _equip(guest, vault)
    except BaseException as error:
        await asyncio.wait([guest.end(RELEASED)])
        if isinstance(error, Disconnected | GuestFault | ErrorReply):
            why = error.message if isinstance(error, ErrorReply) else "It ended."
            message = f"The sandbox could not be prepared for secrets. {why}"
            raise ServiceError(Reason.BACKEND_UNAVAILABLE, message) from error
        raise
    finally:
        profile.starting.remove(0)
    return guest


async def equip_again(guest: Guest, vault: Vault) -> None:
    """For an unused sandbox of an earlier server, which may have been killed before it had prepared it."""
    with contextlib.suppress(GuestFault, ErrorReply, ServiceError):  # Only its own secrets then fail.
        while await guest.settle() is None:
            with contextlib.suppress(Disconnected):
                await _equip(guest, vault)
                return


async def _equip(guest: Guest, vault: Vault) -> None:
    if not guest.sandbox.tunnelled:
        raise ServiceError(
            Reason.UNENFORCEABLE,
            "This profile's connections do not go through the server, so it cannot have secrets. "
            "Use another profile, or keep the key in a tool.",
        )
    guest.vault = vault
    variables = {rule.name: placeholder(rule.name) for rule in vault.rules}
    await guest.ask("set_environment", {}, json.dumps(variables).encode())
    if guest.info.threaded:
        hosts = [str(host) for rule in vault.rules for host in rule.hosts]
        await guest.ask("trust", {"hosts": hosts}, await asyncio.to_thread(_certificate, vault))


def _certificate(vault: Vault) -> bytes:
    from ..egress.secrets.authority import Authority  # cryptography is slow to import

    return Authority(vault.seed).certificate([host for rule in vault.rules for host in rule.hosts])
