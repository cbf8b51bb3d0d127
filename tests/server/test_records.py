"""A session record of an earlier release opens, and one of a later release keeps its keys."""

import base64
import json
import zlib

import pytest

from executor_server.backends.base import Cause, Ending
from executor_server.config import Config
from executor_server.network_rule import NetworkRule
from executor_server.observer import Observer
from executor_server.profiles.catalog import Catalog
from executor_server.profiles.profile import ServerInfo
from executor_server.record import SessionRecord
from executor_server.sessions.registry import shutting_down
from executor_server.sessions.session import Session
from executor_server.tasks import finish_spawned

RELEASED = {
    "session_id": "ab12",
    "tenant": "red",
    "profile": "process",
    "generation": 2,
    "created": 1.5,
    "timeout_seconds": 60.0,
    "memory_mb": 512,
    "network": True,
    "packages": [],
    "labels": [["k", "v"]],
}
# The last is also the name of the attribute that holds them.
LATER = {"parent": "cd34", "checkpoints": [{"id": 1, "exact": None}], "unknown": 0}


def stored(fields):
    return "r1-" + base64.urlsafe_b64encode(zlib.compress(json.dumps(fields).encode())).decode().rstrip("=")


def fields_of(text):
    return json.loads(zlib.decompress(base64.urlsafe_b64decode(text.removeprefix("r1-") + "===")))


def test_the_first_record_format_still_opens():
    network = NetworkRule.parse(["a.example:443"])
    record = SessionRecord("ab12", "red", "docker", 2, 1.5, 60.0, 512, network, ("numpy",), (("k", "v"),))
    assert SessionRecord.from_text(record.to_text()) == record
    released = (
        "r1-eJwVjksOgzAMBe_iNULQQhe5CkLIJK8oyg8loS2qevea5Yw9sr9UUIpNcbGGFPHa36ihisixCmcYwT2np_UQNkk7ZFEb"
        "IjJXCUndGtIZXGVX9e0ouQ1IR10KdIqmkHp0bddQQEj5XMJKauwliqjvlB2pibjFh8PuoYbhTrOcZO14Q7mG8Qj7eUnPK_y"
        "lJnLyw4vm-fcHzz0-RQ"
    )
    assert SessionRecord.from_text(released) == record
    for damaged in ("r2-abc", released[:40]):
        with pytest.raises(ValueError, match="session record"):
            SessionRecord.from_text(damaged)


@pytest.mark.parametrize("fields", [RELEASED, RELEASED | LATER], ids=["known keys", "unknown keys"])
def test_a_record_is_written_with_the_keys_that_it_was_read_with(fields):
    record = SessionRecord.from_text(stored(fields))
    assert (record.tenant, record.labels) == ("red", (("k", "v"),))
    assert fields_of(record.to_text()) == fields
    assert SessionRecord.from_text(record.to_text()) in {record}


@pytest.mark.parametrize("fields", [LATER, [RELEASED], {**RELEASED, "labels": 1}, "text"])
def test_a_record_that_lacks_a_known_key_or_has_the_wrong_shape_is_damaged(fields):
    with pytest.raises(ValueError, match="damaged"):
        SessionRecord.from_text(stored(fields))


async def test_a_restored_sessions_next_sandbox_is_given_the_unknown_keys(tmp_path):
    config = Config.model_validate({"profiles": {"process": {"backend": "process"}}})
    catalog = Catalog(Observer())
    catalog.configure(config, ServerInfo("test", True, tmp_path, config.lifetimes))
    session = Session(SessionRecord.from_text(stored(RELEASED | LATER)), catalog.pools["process"], Observer())
    session.lose(Ending(Cause.VANISHED, "It ended while the server was away."))
    try:
        async with session.use() as guest:
            assert fields_of(guest.spec.record.to_text()) == RELEASED | LATER | {"generation": 3}
    finally:
        await session.close(shutting_down())
        await finish_spawned(30)
