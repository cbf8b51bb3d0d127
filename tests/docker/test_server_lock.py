"""The lock on a server's id ends with its server."""

import asyncio
import secrets

from executor_server.backends.docker import DockerSettings
from executor_server.backends.docker.container import Container
from executor_server.backends.docker.engine import Engine
from executor_server.backends.docker.server_lock import ServerLock


async def test_a_lock_that_is_being_taken_as_the_server_stops_is_let_go(engine, image, monkeypatch):
    own, attach, attaching = Engine(), Container.attach, asyncio.Event()
    lock = ServerLock(own, DockerSettings(image=image.name), secrets.token_hex(4))

    def attach_and_tell(container):
        attaching.set()
        return attach(container)

    monkeypatch.setattr(Container, "attach", attach_and_tell)
    before = asyncio.all_tasks()
    taking = asyncio.create_task(lock.require((image.name, "python3")))
    await attaching.wait()
    await lock.close()
    await own.close()
    await taking
    assert asyncio.all_tasks() == before
