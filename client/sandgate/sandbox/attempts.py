"""How many sandboxes one call may lose before it gives up."""

from __future__ import annotations

from executor_api.notices import SEND_AGAIN

from ..errors import SandgateError

# A sandbox that is lost this often in a row is not going to hold what it is being sent.
ATTEMPTS = 3
# What has ended this many sandboxes is left out of the next, which is the call's last attempt.
FATAL_LOSSES = ATTEMPTS - 1


def giving_up(error: SandgateError) -> SandgateError:
    """Reword the last loss. The server's advice is for a client that does not fill sandboxes itself."""
    advice = f"{ATTEMPTS} sandboxes in a row were lost, so this call had no effect. Call again for a new one."
    error.args = (f"{str(error).removesuffix(SEND_AGAIN).rstrip()} {advice}",)
    return error
