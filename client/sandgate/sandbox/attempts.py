"""How many sandboxes one call may lose before it gives up, and when what they were sent is to blame."""

from __future__ import annotations

from executor_api.notices import SEND_AGAIN

from ..errors import SandboxReplacedError, SandgateError

# A sandbox that is lost this often in a row is not going to hold what it is being sent.
ATTEMPTS = 3
# The causes that say nothing about what the sandbox was being sent.
_FROM_OUTSIDE = ("vanished", "expired", "unreachable")
# One loss can be chance.
_FATAL_OWN_LOSSES = 2
# Losses from outside must have a limit too, since a node may evict a pod for the size of its files.
_FATAL_LOSSES = 5


class Blame:
    """Counts the sandboxes in a row that ended while they were being sent one thing."""

    def __init__(self) -> None:
        self._losses = self._own = 0

    def add(self, error: SandboxReplacedError) -> bool:
        """Return whether the next sandbox should go without that thing."""
        self._losses += 1
        self._own += error.metadata.get("cause") not in _FROM_OUTSIDE
        return self._own >= _FATAL_OWN_LOSSES or self._losses >= _FATAL_LOSSES


def giving_up(error: SandgateError) -> SandgateError:
    """Reword the last loss. The server's advice is for a client that does not fill sandboxes itself."""
    advice = f"{ATTEMPTS} sandboxes in a row were lost, so this call had no effect. Call again for a new one."
    error.args = (f"{str(error).removesuffix(SEND_AGAIN).rstrip()} {advice}",)
    return error
