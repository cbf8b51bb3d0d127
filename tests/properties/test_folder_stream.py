"""A folder's way through the client's, the server's and the guest's own code, with no connection between."""

import asyncio
import contextlib
import copy
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from executor_api import framing
from executor_api.v1 import files_pb2 as pb
from executor_server.errors import ServiceError
from executor_server.guest.fields import GuestFault, Message
from executor_server.rpc.workspace import folders as server
from sandbox_images.guest.services.files import reading
from sandbox_images.guest.services.files.disk import Written
from sandbox_images.guest.services.files.writing import FolderWriter
from sandgate.client.session.folders import whole_entries
from sandgate.errors import LimitExceededError, SandboxFileError
from sandgate.sandbox.files.download import Download
from sandgate.sandbox.files.ignoring import Ignored
from sandgate.sandbox.files.ledger import Ledger
from tests.properties.streams import ODD_JSON, piece_sizes, places, split

FILE, FOLDER, LINK = pb.FILE_KIND_FILE, pb.FILE_KIND_FOLDER, pb.FILE_KIND_LINK


@contextlib.contextmanager
def scratch():
    """Give a top folder, and an empty one so far below it that no name or link here could climb out."""
    with tempfile.TemporaryDirectory() as top:
        folder = Path(top).resolve() / "1/2/3/4/5/6/folder"
        folder.mkdir(parents=True)
        yield Path(top).resolve(), folder


def contents(top, but=None):
    """Each file's bytes and each link's target. A folder has None."""
    found = {}
    for path in top.iterdir():
        if path.is_symlink():
            found[path] = os.readlink(path)
        elif path != but:
            found |= {path: None, **contents(path, but)} if path.is_dir() else {path: path.read_bytes()}
    return found


def pieces_of(path, data, sizes, **fields):
    chunks = split(data, sizes) or [b""]
    return [
        pb.FolderEntry(path=path, kind=FILE, data=chunk, more=number < len(chunks), **fields)
        for number, chunk in enumerate(chunks, 1)
    ]


def framed(header, payload):
    parser = framing.Parser()
    parser.feed(framing.pack(header, payload))
    return parser.next_frame()


def upload(folder, requests):
    writer, pieces = FolderWriter(str(folder), Written(), {}), server._Pieces()
    for request in requests:
        for entries, data in pieces.batches(request):
            header, data = framed({"entries": entries}, data)
            writer.write(header["entries"], data)
    pieces.check_next(None)
    writer.finish()


def read(folder, chunk_bytes):
    reader = reading.FolderReader(str(folder), Written(), {}, {"contents": True}, b"")
    with (
        mock.patch.object(reading, "CHUNK_BYTES", chunk_bytes),
        mock.patch.object(server, "CHUNK_BYTES", chunk_bytes),
    ):
        responses, more = [], True
        while more:
            reply = Message(*framed(*reader.next_batch()))
            assert len(reply.payload) <= chunk_bytes
            responses.append(server._from_guest(reply))
            more = reply.flag("more")
        return responses


def files_in(responses):
    """The files that came whole."""
    found = {}
    for entry, chunks in whole_entries(responses):
        with contextlib.suppress(SandboxFileError):
            if entry.kind == FILE:
                found[entry.path] = b"".join(chunks), entry.executable, entry.modified_ns
    return found


file_names = st.builds(
    bytes.__add__,
    st.sampled_from([b"", b"d/", b"d/\xff e/"]),
    st.sampled_from([b"a", b"b\n", b"...", b"\xfe", b"\\", "한".encode(), b"n" * 255]),
)
# Whole seconds, which every disk can keep.
times = st.integers(1, 2**31 - 1).map(lambda seconds: seconds * 10**9)
trees = st.dictionaries(file_names, st.tuples(st.binary(max_size=30), st.booleans(), times), max_size=4)


@given(trees, piece_sizes, st.integers(1, 40))
@example({b"a": (b"12345", True, 10**9), b"d/a": (b"678", False, 10**9)}, [2], 4)
def test_files_go_there_and_back_however_they_are_split_and_a_cut_gives_no_part(tree, sizes, chunk_bytes):
    pieces = [
        piece
        for name, (data, executable, time) in tree.items()
        for piece in pieces_of(name, data, sizes, executable=executable, modified_ns=time)
    ]
    with scratch() as (_, folder):
        upload(folder, split(pieces, sizes))
        responses = read(folder, chunk_bytes)
    assert files_in(responses) == tree
    for cut in range(len(responses)):
        assert files_in(responses[:cut]).items() <= tree.items()


# "OUTSIDE" stands for the absolute path of a folder of the test's.
PARTS = [b"a", b"b", b"..", b".", b"out", b".git", b".GIT ", b"..\\a", b"\0", b"\xff", b"n" * 300]
paths = st.builds(
    lambda first, rest: b"/".join([first, *rest]),
    st.sampled_from([b"a", b"b", b"..", b"OUTSIDE", *PARTS]),
    st.lists(st.sampled_from([b"a", b"b", b"", *PARTS]), max_size=2),
)


@given(st.lists(paths, min_size=1, max_size=3))
@example([b"a/../../a"])
def test_an_upload_writes_only_inside_its_folder(names):
    with scratch() as (top, folder):
        before = contents(top, but=folder)
        for name in names:
            with contextlib.suppress(ServiceError, OSError):
                upload(folder, [pieces_of(name.replace(b"OUTSIDE", bytes(top)), b"new", [2])])
        assert contents(top, but=folder) == before


BATCH = {
    "version": "1",
    "changes_only": False,
    "more": False,
    "entries": [
        {"path": "a", "kind": "file", "size": 2, "length": 2, "more": False, "modified_ns": 1, "origin": ""},
        {"path": "b", "kind": "link", "target": "a", "problem": "", "as_written": True, "executable": False},
    ],
}


@given(st.integers(0, len(list(places(BATCH))) - 1), st.binary(max_size=3) | st.just(b"ab"))
def test_the_server_passes_on_a_damaged_batch_whole_or_blames_the_guest(place, payload):
    for odd in (*ODD_JSON, KeyError):
        header = copy.deepcopy(BATCH)
        holder, key = list(places(header))[place]
        if odd is KeyError:
            del holder[key]
        else:
            holder[key] = odd
        with contextlib.suppress(GuestFault):
            response = server._from_guest(Message(header, payload))
            assert b"".join(entry.data for entry in response.entries) == payload
            assert response.ByteSize() < 1000


class RogueSession:
    """Answers each reading with the same entries, whatever was asked for."""

    info = SimpleNamespace(workspace="/workspace")

    def __init__(self, entries):
        self.waiting, self._entries = self, entries

    async def call(self, function):
        return function()

    async def stat_file(self, path):
        return pb.FileEntry(kind=FOLDER)

    async def receive_pieces(self, path, consume, **fields):
        return consume(pb.ReadFolderResponse(entries=[entry]) for entry in self._entries)


def link(path, target):
    return pb.FolderEntry(path=path, kind=LINK, target=target)


def file(path):
    return pb.FolderEntry(path=path, kind=FILE, data=b"new")


rogue_entries = st.one_of(
    paths.map(file),
    st.builds(link, st.sampled_from([b"a", b"b", b"a/b"]) | paths, paths),
    st.builds(
        pb.FolderEntry,
        path=paths,
        kind=st.sampled_from(pb.FileKind.values()),
        size=st.sampled_from([0, 0, 0, 2**62]),
        modified_ns=st.sampled_from([0, -(2**63), 2**63 - 1]),
        more=st.booleans(),
        problem=st.sampled_from(["", "", "no"]),
    ),
)


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        yield runner.run


@given(st.lists(st.lists(rogue_entries, min_size=1, max_size=4), min_size=1, max_size=2))
@example([[file(b"out/a"), file(b"../a"), file(b".git/a"), link(b"a", b".."), link(b"b", b"out")]])
@example([[link(b"a", b"b/out"), link(b"b", b".")]])
@example([[link(b"a", b"b/out")], [link(b"b", b".")]])
@example([[link(b"a", b"b/c/out")], [link(b"b/c", b"..")]])
def test_no_download_touches_or_links_to_anything_outside_its_folder_or_in_git(run, downloads):
    with scratch() as (top, folder):
        for place in (top / "outside", folder / ".git"):
            place.mkdir()
            (place / "a").write_text("the host's")
        (folder / "out").symlink_to(top / "outside")
        before, ledger = (contents(top, but=folder), contents(folder / ".git")), Ledger()
        for entries in copy.deepcopy(downloads):
            for entry in entries:
                entry.path = entry.path.replace(b"OUTSIDE", bytes(top / "outside"))
                entry.target = entry.target.replace(b"OUTSIDE", bytes(top / "outside"))
            was = contents(folder)
            download = Download(ledger, str(folder), Ignored([]), delete=True, dry_run=False)
            with contextlib.suppress(SandboxFileError, LimitExceededError):
                changes = run(download.run(RogueSession(entries), "."))
                made = {folder / name for name in (*changes.added, *changes.changed)}
                assert made >= {path for path, now in contents(folder).items() if now != was.get(path)}
            for path in contents(folder, but=folder / ".git").keys() - {folder / "out"}:
                real = Path(os.path.realpath(path))
                assert real.is_relative_to(folder) and not real.is_relative_to(folder / ".git")
        assert (contents(top, but=folder), contents(folder / ".git")) == before
        assert os.readlink(folder / "out") == str(top / "outside")
        assert not any(path.name.startswith(".sandgate-") for path in contents(folder))
