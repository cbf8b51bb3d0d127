"""Tools and code that tell where they ran."""

import os

from smolagents import tool

from sandgate import Client

# Set in this process alone.
os.environ["DROPIN_PLACE"] = "host"
PLACE = "__import__('os').environ.get('DROPIN_PLACE', 'sandbox')"


@tool
def place() -> str:
    """Say where tools run."""
    import os

    return os.environ.get("DROPIN_PLACE", "sandbox")


def sessions():
    with Client() as client:
        return {session.id: session for session in client.list_sessions()}
