"""Short ways to run a step, probe a container, describe a profile and prepare packages."""

import json
import socket
import textwrap

import pytest

from tests.steps import value

STATUS = "dict(line.split(':\\t', 1) for line in open('/proc/self/status').read().splitlines())"
# Gives how many processes it could start, of the number that it is formatted with.
CHILDREN = """
    import subprocess
    children = []
    try:
        while len(children) < {}:
            children.append(subprocess.Popen(["sleep", "100"]))
    except BlockingIOError:
        pass
    for child in children:
        child.kill(), child.wait()
    len(children)
"""


def failure(session, code):
    result = session.run(textwrap.dedent(code))
    assert result.error is not None, result.value
    return result.error.message


def bridge_listener(engine):
    """Listen at this machine's end of the engine's bridge."""
    bridge = engine.networks.get("bridge").attrs["IPAM"]["Config"][0]
    try:
        return socket.create_server((bridge["Gateway"], 0))
    except OSError:
        pytest.skip("the engine's bridge is not on this machine")


def reaches(session, address):
    # In a bare child, so that the container decides and not the guest.
    program = f"import socket; socket.create_connection({address!r}, 10)"
    run = f"subprocess.run([sys.executable, '-I', '-S', '-c', {program!r}], capture_output=True)"
    return value(session, f"import subprocess, sys\n{run}.returncode == 0")


def profile(image, index=None, **settings):
    lines = ["[profiles.box]", 'backend = "docker"']
    lines += [f'index.index_url = "{index.url}"'] if index else []
    lines += [
        f"settings.{key} = {json.dumps(given)}" for key, given in {"image": image.name, **settings}.items()
    ]
    return "\n".join(lines) + "\n"


async def copies(backend, *packages):
    """Prepare the packages, and say whether that took any to the engine."""
    told = []
    await backend.prepare(packages, lambda activity, _: told.append(activity))
    return any(activity.startswith("Copying") for activity in told)
