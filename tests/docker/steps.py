"""Short ways to run a step, describe a profile and prepare packages."""

import json
import textwrap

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
