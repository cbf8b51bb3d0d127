"""The saved file: what it holds, and what becomes of one that is wrong."""

import errno
import hashlib
import json
import os
import pickle
import struct

import pytest

from sandgate import AsyncSandbox, Sandbox, errors
from sandgate.client.checkpoints.saved_file import MAGIC
from tests.steps import value

# Loading it notes the number of the process that did so.
TELLTALE = """
import os
class Telltale:
    def __reduce__(self):
        return eval, ("open(%r, 'a', 1).write(str(__import__('os').getpid()) + chr(10))" % PATH,)
telltale = Telltale()
os.getpid()
"""


def saved_file(state=b"state", version=1, text=None, **fields):
    text = text or json.dumps({"backend": "process", "packages": [], **fields}).encode()
    body = MAGIC + struct.pack(">IIQ", version, len(text), len(state)) + text + state
    return body + hashlib.sha256(body).digest()


GOOD = saved_file()
WRONG = {
    "empty": (b"", "truncated"),
    "cut in its header": (GOOD[:25], "truncated"),
    "cut at its end": (GOOD[:-1], "truncated"),
    "longer": (GOOD + b"x", "altered"),
    "altered": (GOOD.replace(b"process", b"procezz"), "checksum"),
    "a pickle": (pickle.dumps({"x": 1}), "not a saved sandbox"),
    "newer": (saved_file(version=2), "newer release.*Upgrade"),
    "huge": (MAGIC + struct.pack(">IIQ", 1, 2**32 - 1, 2**63), "altered"),
    "deep": (saved_file(text=b"[" * 100_000), "not JSON"),
    "a list": (saved_file(text=b"[]"), "`description` is not valid"),
    "a path for a backend": (saved_file(backend="../x"), "`backend`"),
    "an option for a package": (saved_file(packages=["--index-url=x"]), "`packages`"),
    "a URL for a package": (saved_file(packages=["a @ file:///a"]), "`packages`"),
    "two lines for a package": (saved_file(packages=["a\n"]), "`packages`"),
    "a number for a reason": (saved_file(left_out={"a": 1}), "`left_out`"),
}


@pytest.mark.parametrize("how", WRONG)
def test_a_wrong_file_is_refused_before_any_server_is_called(tmp_path, how):
    data, match = WRONG[how]
    (tmp_path / "saved").write_bytes(data)
    with pytest.raises(errors.SavedFileError, match=match):
        Sandbox.load(tmp_path / "saved", server=f"unix://{tmp_path}/absent")


def test_a_path_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    box = Sandbox(server=f"unix://{tmp_path}/absent", lazy=True)
    for path, loading, saving in [
        (tmp_path / "a" / "b", FileNotFoundError, FileNotFoundError),
        (tmp_path, errors.SavedFileError, IsADirectoryError),
        (tmp_path / "pipe", errors.SavedFileError, errors.SandboxFileError),
        (None, errors.InvalidRequestError, errors.InvalidRequestError),
    ]:
        with pytest.raises(loading):
            Sandbox.load(path)
        with pytest.raises(saving):
            box.save(path)


@pytest.mark.slow
def test_a_state_that_the_sandbox_refuses_leaves_no_session(server, client, tmp_path):
    (tmp_path / "saved").write_bytes(saved_file(state=b"not a state" * 9))
    with pytest.raises(errors.StateError):
        Sandbox.load(tmp_path / "saved", server=server.address, labels={"refused": "yes"})
    assert not [info for info in client.list_sessions() if "refused" in info.labels]


async def test_only_state_backend_and_packages_come_from_the_file(server, start, tmp_path):
    (tmp_path / "data").write_text("given")
    secret = "not-for-the-file"
    given = {"files": [tmp_path / "data"], "server": server.address}
    box = start(
        "two",
        env={"KEY": secret},
        labels={"a": secret},
        tools={"tool": len},
        network=True,
        timeout=7,
        **given,
    )
    box.send_variables({"rows": [1]})
    value(box, "rows.append(2)\nopen('data', 'w').write('edited')")
    assert box.save(tmp_path / "saved") == []
    data = (tmp_path / "saved").read_bytes()
    assert not [
        text for text in (secret, server.address, box.session_id, tmp_path) if str(text).encode() in data
    ]
    assert (tmp_path / "saved").stat().st_mode & 0o077 == 0
    async with await AsyncSandbox.load(tmp_path / "saved", output_dir=tmp_path / "out", **given) as loaded:
        await loaded.send_variables({"rows": [1]})
        result = await loaded.run(
            "import os\nrows, open('data').read(), os.getenv('KEY'), 'tool' in globals()"
        )
        assert result.value == ([1, 2], "edited", None, False)
        assert "loaded from a file" in result.logs
        assert (loaded.info.profile, loaded.info.limits.timeout_seconds) == ("two", 60)
        assert not loaded.options["network"]
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
def test_a_save_that_fails_leaves_the_earlier_file_and_nothing_else(start, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "saved").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(errors.SandboxFileError, match="No space left"):
        start().save(tmp_path / "saved")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"saved": "earlier"}


def test_only_sandboxes_unpickle(server, start, tmp_path):
    box = start(allow_pickle=True)
    box.send_variables({"PATH": str(tmp_path / "pids")})
    value(box, TELLTALE)
    box.save(tmp_path / "saved")
    with Sandbox.load(tmp_path / "saved", server=server.address, allow_pickle=True) as loaded:
        pid = value(loaded, "os.getpid()")
    pids = set(map(int, (tmp_path / "pids").read_text().split()))
    assert pid in pids
    assert not pids & {os.getpid(), server.process.pid}
