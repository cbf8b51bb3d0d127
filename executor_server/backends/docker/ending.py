"""Why a container's stream ended."""

from __future__ import annotations

import asyncio
import contextlib
import json
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ...errors import ServiceError
from ..base import Cause, Ending
from ..programs import EXIT_REPORT, crashed, expired, out_of_memory
from .container import Container

if TYPE_CHECKING:
    from docker import DockerClient

# A stream ends a moment before the engine marks its container as stopped, or after the network drops.
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8)

_REMOVED = Ending(
    Cause.VANISHED,
    "The container was stopped or removed from outside. The code did not cause this.",
)
_ENGINE_STOPPED = Ending(
    Cause.VANISHED,
    "The Docker engine stopped, restarted or went out of reach, and the container was lost. The code did "
    "not cause this, and a new sandbox can start once the engine is back.",
)


async def why_ended(container: Container, memory_mb: int | None) -> Ending | None:
    at_limit = out_of_memory("container", f"{memory_mb} MB" if memory_mb else "")
    if said := EXIT_REPORT.findall(container.stream.stderr if container.stream else ""):
        why, status = said[-1]
        endings = {"memory": at_limit, "expired": expired("container")}
        return endings.get(why) or crashed("container", int(status))

    # Go by the engine's latest answer, so that one failed request does not end a container that still runs.
    running = False
    for pause in _PAUSES:
        await asyncio.sleep(pause)
        with contextlib.suppress(ServiceError):
            if not await container.engine.answers():
                continue
            found = await container.inspect()
            if running := bool(found and found["State"]["Running"]):
                continue
            events = await container.engine.call(lambda client: _events(client, container.id))
            if not await container.engine.answers():
                continue
            actions = {event.get("Action") for event in events}
            if _killed(events):
                return _REMOVED
            if "oom" in actions or (found and found["State"].get("OOMKilled")):
                return at_limit
            # An engine keeps its events in memory, so one that has restarted never saw the container die.
            # Podman's containers outlive its service.
            return _REMOVED if "die" in actions or container.engine.is_podman else _ENGINE_STOPPED
    return None if running else _ENGINE_STOPPED


def stderr_of(container: Container) -> str:
    """The end of what a container's own program wrote to stderr, on one line."""
    text = EXIT_REPORT.sub("", container.stream.stderr if container.stream else "")
    return " ".join(text.split())[-400:]


def _killed(events: list[dict[str, Any]]) -> bool:
    """An interrupt is a `kill` event too."""
    return any(event.get("Actor", {}).get("Attributes", {}).get("signal") == "9" for event in events)


def _events(client: DockerClient, container_id: str) -> list[dict[str, Any]]:
    # By the engine's own clock, since it waits for an `until` that is still to come.
    now = datetime.fromisoformat(client.api.info()["SystemTime"]).timestamp()
    query = {"since": "1", "until": f"{now:.6f}", "filters": f'{{"container":["{container_id}"]}}'}
    # The SDK's `events` sets no timeout.
    url = f"{client.api.base_url}/v{client.api.api_version}/events"
    response = client.api.get(url, params=query, timeout=10)
    return [json.loads(line) for line in response.content.splitlines() if response.ok and line]
