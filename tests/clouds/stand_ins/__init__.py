"""Loopback servers that speak E2B's and Modal's protocols to the real SDKs. They isolate nothing."""

import atexit
import functools
import importlib
import importlib.util

from tests.clouds import seal
from tests.services import missing

_SDKS = {"e2b": "e2b_code_interpreter", "modal": "modal"}


def require_sdk(name):
    if importlib.util.find_spec(_SDKS[name]) is None:
        missing(name, f"pip install '.[{name}]'")


@functools.cache
def stand_in(name):
    """Return this process's one stand-in for a provider, to which `seal` has pointed the SDK."""
    assert name not in seal.REAL, "the SDK is pointed at the real service"
    require_sdk(name)
    started = importlib.import_module(f"{__name__}.{name}_stand_in").STAND_IN()
    atexit.register(started.close)
    return started
