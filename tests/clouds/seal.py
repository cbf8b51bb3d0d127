"""Points the E2B and Modal SDKs at loopback, in this process and every one that it starts.

The root conftest.py imports this before any test, so no test can reach a real service by accident. The
ports are held from the start, and refuse connections until a stand-in listens on them.
"""

import atexit
import os
import socket

# The services to use for real, such as "e2b,modal". They cost money.
REAL = frozenset(filter(None, os.environ.get("SANDGATE_TEST_REAL_CLOUDS", "").replace(" ", "").split(",")))


def _reserve():
    reserved = socket.socket()
    reserved.bind(("127.0.0.1", 0))
    atexit.register(reserved.close)
    return reserved


SOCKETS = {"e2b": _reserve(), "modal": _reserve()}
URLS = {name: f"http://127.0.0.1:{held.getsockname()[1]}" for name, held in SOCKETS.items()}
_ENVIRONMENT = {
    "e2b": {"E2B_API_URL": URLS["e2b"], "E2B_SANDBOX_URL": URLS["e2b"], "E2B_DOMAIN": "localhost"},
    "modal": {
        "MODAL_SERVER_URL": URLS["modal"],
        "MODAL_STREAMS_URL": URLS["modal"],
        # In place of the user's own file, which has a token and may name another server.
        "MODAL_CONFIG_PATH": os.path.join(os.path.dirname(__file__), "absent.toml"),
        "MODAL_DISABLE_API_PROXY": "1",
    },
}

for _name in _ENVIRONMENT.keys() - REAL:
    for _variable in [variable for variable in os.environ if variable.startswith(f"{_name.upper()}_")]:
        del os.environ[_variable]
    os.environ.update(_ENVIRONMENT[_name])
