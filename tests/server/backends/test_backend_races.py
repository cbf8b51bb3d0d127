"""What Docker's and Kubernetes' backends do after a rare answer. Stubs give that answer every time."""

import asyncio
import logging
from types import SimpleNamespace

import pytest

from executor_server.backends.base import Entry
from executor_server.backends.docker.container import Container
from executor_server.backends.docker.engine import Engine, EngineError
from executor_server.backends.kubernetes.ledger import PodLedger
from executor_server.guest import handle
from executor_server.tasks import finish_spawned

ENTRY = Entry("pod", None, "other", 1, ready=False, in_hand=False)


async def fail(*arguments):
    raise EngineError(500, "busy")


async def test_only_a_missing_container_counts_as_absent():
    with pytest.raises(EngineError):
        await Engine.find(SimpleNamespace(call=fail), None)


async def test_a_failed_removal_is_logged_and_hides_no_earlier_error(caplog):
    with caplog.at_level(logging.INFO, "executor_server"):
        await Container.discard(SimpleNamespace(remove=fail, stem="one"))
    assert "container one was not removed" in caplog.text


def ledger_with(**calls):
    """Its watch has fallen behind, and shows no pod."""

    async def until(condition, seconds):
        return condition()

    watch = SimpleNamespace(listeners=[], until=until, latest=lambda name: None, departed=set())
    return PodLedger(SimpleNamespace(holder="me", watch=watch, held={}, **calls))


async def test_a_pod_that_another_replica_took_first_is_not_held():
    async def change(*arguments):
        return False

    ledger = ledger_with(change=change)
    assert await ledger.take(ENTRY) is None and ledger._pods.held == {}


async def test_an_answer_that_the_watch_missed_is_fetched():
    notes = {}

    async def annotate(name, changes):
        notes.update({key.replace("question", "answer"): "here" for key in changes})

    async def fetch(name):
        return SimpleNamespace(notes=notes)

    ledger = ledger_with(fetch=fetch)
    ledger._annotate = annotate
    assert await ledger.ask(ENTRY, "ping", 0) == "here"
    await finish_spawned(30)


async def test_a_slow_signal_does_not_use_up_the_codes_time_to_stop(monkeypatch):
    monkeypatch.setattr(handle, "STOP_GRACE_SECONDS", 0)
    monkeypatch.setattr(handle, "_SIGNAL_SECONDS", 600)
    delivered, ended = asyncio.Event(), asyncio.Event()
    guest = handle.Guest(SimpleNamespace(interrupt=lambda *_: delivered.wait()), None, None)
    guest.link, guest.info = SimpleNamespace(post=id), SimpleNamespace(threaded=False, pid=1)
    guest.end = lambda _: ended.set()
    guest.stop(1, reply := asyncio.Future(), None)
    await asyncio.sleep(0.05)
    assert not ended.is_set()
    delivered.set()
    await ended.wait()
    reply.cancel()
