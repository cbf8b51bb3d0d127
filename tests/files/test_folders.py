"""`upload`, `download`, and the session's calls under them."""

import errno
import os
import shutil
import subprocess

import pytest

from executor_api.v1 import files_pb2 as pb
from sandgate import Sandbox, errors
from sandgate.sandbox.files import download
from sandgate.sandbox.files.host import Tree
from sandgate.sandbox.files.ignoring import Ignored
from sandgate.transport.waiting import finish
from tests.files.trees import read, workspace, write


def lists(changes):
    return {kind: names for kind, names in vars(changes).items() if names}


def test_odd_names_cross_both_ways(box, tmp_path):
    names = [
        "a b",
        " ",
        "-rf",
        "caf\xe9",
        "cafe\u0301",
        os.fsdecode(b"\xff\xfe/\xe9"),
        "x" * 255,
        "🙂/" * 20 + "a",
    ]
    source = write(tmp_path / "in", dict.fromkeys(names, "1"))
    assert box.upload(source, ".") == []
    assert lists(box.download(".", tmp_path / "out")) == {"added": sorted(names)}
    assert read(tmp_path / "out") == read(source)


def test_only_links_that_stay_inside_are_sent(box, tmp_path):
    source = tmp_path / "p"
    links = {"whole": f"-> {source}/a", "round": "-> ../p/a", "out": "-> ../secret", "via": "-> out"}
    write(source, {"a": "1", "../secret": "1", **links})
    os.mkfifo(source / "pipe")
    assert box.upload(source, "q") == ["out", "pipe", "via"]
    assert read(workspace(box) / "q") == {"a": "1", "whole": "-> a", "round": "-> a"}
    assert lists(box.download("q", source, delete=True)) == {}


def test_only_safe_names_and_links_reach_the_host(box, tmp_path):
    outside, to = write(tmp_path / "outside", {"file": "safe"}), tmp_path / "to"
    write(to, {"folder": f"-> {outside}", "file": f"-> {outside}/file", ".git/config": "safe"})
    safe = {"d/up": "-> ..", "d/e/over": "-> ../../a", "a": "1", ".github/ci": "1"}
    unsafe = {
        **dict.fromkeys(["file", "a\nb", "a\\b", "d/.git"], "1"),
        "root": "-> /",
        "d/far": "-> ../..",
        "trick": "-> d/up/..",
        "hook": "-> .GIT/config",
        "through": "-> folder/file",
    }
    write(
        workspace(box), safe | unsafe | dict.fromkeys(["folder/new", ".git/config", ".Git/x", "git~1/x"], "1")
    )
    os.mkfifo(workspace(box) / "pipe")
    before = read(to)
    skipped = sorted([*unsafe, "folder", ".git", ".Git", "git~1", "pipe"])
    assert lists(box.download(".", to)) == {"added": sorted(safe), "skipped": skipped}
    assert read(to) == before | safe and read(outside) == {"file": "safe"}
    with pytest.raises(errors.InvalidRequestError, match="never writes"):
        box.download("a", to / ".git/config")


def test_a_later_download_cannot_turn_an_earlier_link_outwards(box, start, tmp_path):
    to = write(tmp_path / "to", {"d/own": f"-> {tmp_path}"})
    write(workspace(box), {"a": "-> b/own", "e/f": "1", "harmless": "-> e"})
    assert lists(box.download(".", to)) == {"added": ["a", "e/f", "harmless"]}
    other = start()
    write(workspace(other), {"b": "-> d", "file": "-> e/f"})
    assert lists(other.download(".", to)) == {"added": ["file"], "skipped": ["b"]}
    assert (to / "a").resolve().is_relative_to(to.resolve())


def test_the_hosts_own_work_is_a_conflict(box, tmp_path):
    source = write(
        tmp_path / "p", dict.fromkeys(["edited", "removed", "kept", ".env", "same", "touched"], "0")
    )
    box.upload(source, exclude=".env")
    write(
        source, {"edited": "host", "removed": None, "kept": "host", "new": "host", "same": "1", "own": "host"}
    )
    (source / "touched").touch()
    before = read(source)
    write(
        workspace(box) / "p",
        {"edited": "1", "kept": None, "new": "1", ".env": "1", "same": "1", "touched": "1"},
    )
    changes = box.download("p", source, delete=True)
    assert lists(changes) == {
        "changed": ["touched"],
        "conflicts": [".env", "edited", "kept", "new", "removed"],
    }
    assert read(source) == before | {"touched": "1"}


def test_delete_removes_only_what_was_uploaded_from_there(box, tmp_path):
    source = write(tmp_path / "p", dict.fromkeys(["a", "d/b", "logs/c", "swap", "tree/x", "e/f"], "0"))
    copy = shutil.copytree(source, tmp_path / "copy")
    write(source, {"link": "-> logs"})
    box.upload(source)
    box.make_folder("other")
    write(source, {"e/own": "host"})
    shutil.rmtree(workspace(box) / "p")
    write(workspace(box) / "p", {"swap/y": "1", "tree": "1"})
    assert lists(box.download("other", source, delete=True)) == {}
    assert lists(box.download("p", copy, delete=True)) == {"conflicts": ["swap", "tree"]}
    write(workspace(box) / "p", {"link/c": "1"})
    planned = box.download("p", source, delete=True, exclude=["logs/"], dry_run=True)
    assert box.download("p", source, delete=True, exclude=["logs/"]) == planned
    assert planned.added == ["link/c", "swap/y", "tree"]
    assert planned.deleted == ["a", "d/b", "e/f", "link", "swap", "tree/x"]
    assert read(source) == {"logs/c": "0", "link/c": "1", "swap/y": "1", "tree": "1", "e/own": "host"}
    assert not (source / "d").exists()


def test_each_copy_in_the_sandbox_has_its_own_past(box, tmp_path):
    source = write(tmp_path / "p", dict.fromkeys("abc", "0"))
    box.upload(source, "one")
    box.upload(write(source, {"a": "host"}), "two")
    write(workspace(box), {"one/b": "1", "one/c": None})
    changes = box.download("one", source, delete=True)
    assert lists(changes) == {"changed": ["b"], "deleted": ["c"], "conflicts": ["a"]}
    assert lists(box.download("two", source)) == {"conflicts": ["b", "c"]}
    assert read(source) == {"a": "host", "b": "1"}


def test_a_copy_that_was_removed_is_downloaded_again(box, tmp_path):
    source = write(tmp_path / "p", {"d/a": "0", "link": "-> d"})
    box.upload(source)
    for _ in range(2):
        assert lists(box.download("p", tmp_path / "copy")) == {"added": ["d/a", "link"]}
        assert read(tmp_path / "copy") == read(source)
        shutil.rmtree(tmp_path / "copy")


def test_a_client_that_attaches_spares_the_hosts_work_too(box, server, tmp_path):
    source = write(tmp_path / "p", dict.fromkeys(["host", "both", "d/box", "gone", ".env"], "0"))
    other = shutil.copytree(source, tmp_path / "other")
    box.upload(source, exclude=".env")
    write(source, {"host": "host", "both": "host"})
    write(workspace(box) / "p", {"both": "1", "d/box": "1", "gone": None, ".env": "1"})
    with Sandbox(session_id=box.session_id, server=server.address) as attached:
        assert lists(attached.download("p/both", source)) == {"conflicts": ["both"]}
        assert lists(attached.download("p", other, delete=True)) == {"changed": [".env", "both", "d/box"]}
        changes = attached.download("p", source, delete=True)
    assert lists(changes) == {
        "changed": ["d/box"],
        "deleted": ["gone"],
        "conflicts": [".env", "both", "host"],
    }


def test_a_single_file_keeps_its_time_and_the_hosts_permissions(box, tmp_path):
    source = write(tmp_path, {"tool": "0"}) / "tool"
    source.chmod(0o640)
    box.upload(source, "bin/tool")
    box.run("import os\nos.chmod('bin/tool', 0o4777)\nos.utime('bin/tool', (5, 5))")
    assert lists(box.download("bin/tool", tmp_path)) == {"changed": ["tool"]}
    assert (source.stat().st_mode & 0o7777, source.stat().st_mtime) == (0o750, 5)
    assert lists(box.download("bin/tool", tmp_path / "new/name")) == {"added": ["name"]}
    box.download("bin/tool", f"{tmp_path}/folder/")
    assert read(tmp_path / "folder") == {"tool": "0"}


def test_a_download_that_fails_leaves_each_file_whole(box, tmp_path, monkeypatch):
    def fill_the_disk(chunks, path):
        store([b"part"], path)
        raise OSError(errno.ENOSPC, "No space left on device")

    box.upload(write(tmp_path, {"a": "old", "b": "old"}), ".")
    box.write_file("a", "new")
    box.move_file("b", "renamed")
    store = download.store
    monkeypatch.setattr(download, "store", fill_the_disk)
    with pytest.raises(errors.SandboxFileError, match="No space"):
        box.download(".", tmp_path, delete=True)
    assert read(tmp_path) == {"a": "old", "b": "old"}


@pytest.mark.parametrize("sizes", [[(1 << 30) + 1], [1 << 30] * 5])
def test_a_download_past_the_limit_writes_nothing(box, tmp_path, sizes):
    box.run(f"for n, size in enumerate([1, *{sizes}]):\n    with open(str(n), 'w') as f: f.truncate(size)")
    with pytest.raises(errors.LimitExceededError, match="exclude="):
        box.download(".", tmp_path / "to")
    assert not (tmp_path / "to").exists()


def test_an_upload_never_takes_a_folders_place_and_names_the_edits_that_it_replaces(start, tmp_path):
    box, source = start(), write(tmp_path / "p", {"a": "0", "b": "0"})
    box.upload(source)
    box.write_file("p/a", "1")
    with pytest.raises(IsADirectoryError):
        box.upload(source / "b", "p")
    assert box.read_file("p/a") == b"1"
    box.upload(source)
    assert "edits to: p/a." in box.run("").logs


def test_wrong_arguments_are_named(box, tmp_path):
    file = write(tmp_path, {"file": "0"}) / "file"
    box.write_file("folder/kept", "1")
    for call, kind in [
        (lambda: box.upload(tmp_path / "absent"), FileNotFoundError),
        (lambda: box.upload(""), errors.InvalidRequestError),
        (lambda: box.upload(file, "."), IsADirectoryError),
        (lambda: box.upload(file, "folder"), IsADirectoryError),
        (lambda: box.upload(file, "new/"), IsADirectoryError),
        (lambda: box.upload(tmp_path, "folder/kept"), NotADirectoryError),
        (lambda: box.upload(tmp_path, exclude=[1]), errors.InvalidRequestError),
        (lambda: box.upload(tmp_path, exclude=["a\\"]), errors.InvalidRequestError),
        (lambda: box.download("absent", tmp_path), FileNotFoundError),
        (lambda: box.download("folder", file), NotADirectoryError),
        (lambda: box.download("folder", None), errors.InvalidRequestError),
        (lambda: box.move_file("folder", "folder/in"), errors.SandboxFileError),
        (lambda: box.move_file(".", "../away"), errors.SandboxFileError),
    ]:
        with pytest.raises(kind):
            call()
    assert read(workspace(box)) == {"folder/kept": "1"}


RULES = [
    {".gitignore": "\ufeff*.log\r\nbuild/\r\n!keep.log\r\n", "sub/.gitignore": "!a.log\n/top\n"},
    {".gitignore": "*\n!*/\n!*.py\n"},
    {".gitignore": "sub/**\n!sub/top\n# build\nbad\\\n[\n!\n"},
    {".gitignore": "build\n/top \n", "sub/.gitignore": "!build/\n", ".git/info/exclude": "*.py\n"},
    {".gitignore": "sub/*\n!sub/deep\n**/x.py\n", "sub/deep/.gitignore": "top\n"},
    {".gitignore": "*.log\n!sub/\n!build\n"},
    {".gitignore": "*.log\n", "sub/.gitignore": "!deep/\n"},
]


@pytest.mark.slow
@pytest.mark.parametrize("rules", RULES)
def test_gitignore_leaves_out_what_git_does(tmp_path, rules):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    names = ["a.log", "keep.log", "top", "x.py", "build/y.py", "build/keep.log"]
    write(tmp_path, {f"{folder}{name}": "" for folder in ("", "sub/", "sub/deep/") for name in names} | rules)
    for root in (tmp_path, tmp_path / "sub"):
        command = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
        by_git = subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.split()
        found = Tree.scan(str(root), leaves_out=Ignored((), str(root))).stamps
        assert {n for n in found if (root / n).is_file() and not n.startswith(".git/")} == set(by_git)


def test_gitignore_keeps_what_git_tracks(box, tmp_path):
    tracked = {".gitignore": "*.log\nbuild/\n", "a.log": "", "build/deep/kept": "", "excluded.log": ""}
    source = write(
        tmp_path / "p", tracked | {"b.log": "", "build/x": "", "build/deep/y": "", "build/z/z": ""}
    )
    hook = f"touch {tmp_path}/ran"
    for words in (["init", "-q"], ["add", "-f", *tracked], ["config", "core.fsmonitor", hook]):
        subprocess.run(["git", *words], cwd=source, check=True)
    box.upload(source, gitignore=True, exclude=[".git", "excluded.log"])
    assert read(workspace(box) / "p").keys() == tracked.keys() - {"excluded.log"}
    assert not (tmp_path / "ran").exists()


def test_a_session_writes_and_reads_a_folder(box, client):
    data = os.urandom(2 << 20)
    entries = [
        pb.FolderEntry(path=b"d/big", kind=pb.FILE_KIND_FILE, data=data, executable=True, origin="mine"),
        pb.FolderEntry(path=b"link", kind=pb.FILE_KIND_LINK, target=b"d"),
    ]
    with client.attach(box.session_id) as session:
        session.write_folder("top", entries)
        found = {entry.path: entry for entry in session.read_folder("top")}
        big = found[b"d/big"]
        assert (big.data == data, big.executable, big.origin) == (True, True, "mine")
        assert (found[b"link"].target, found[b"d"].kind) == (b"d", pb.FILE_KIND_FOLDER)
        with pytest.raises(errors.LimitExceededError):
            session.read_folder("top", max_bytes=100)
        for wrong in ({"path": b"../x"}, {"path": b"/x"}, {"path": b"d/big", "data": b"half", "more": True}):
            with pytest.raises(errors.InvalidRequestError):
                session.write_folder("top", [pb.FolderEntry(kind=pb.FILE_KIND_FILE, **wrong)])
        assert session.stat_file("top/d/big").size == len(data)
        assert os.listdir(workspace(box) / "top/d") == ["big"]


def test_two_sandboxes_share_changes_while_a_step_waits_for_its_tool(start, tmp_path):
    given = write(tmp_path / "r", {"a": "0", "b": "0"})
    problems = []

    def delegate():
        problems.extend(finish(first._calls.copy_changes_to(second._calls)))
        second.run("import os\nos.remove('r/b')\nos.rename('made', 'seen')")
        problems.extend(finish(second._calls.copy_changes_to(first._calls)))

    first = start(files=[given], tools={"delegate": delegate}, output_dir=tmp_path / "out")
    second = start(files=[given])
    code = "import os\nopen('made', 'w').close()\ndelegate()\nsorted(os.listdir()), os.listdir('r')"
    assert first.run(code).value == (["r", "seen"], ["a"]) and problems == []
    assert read(tmp_path / "out") == {"seen": ""}

    write(workspace(first), {"seen": "first", "big": "x" * 2_500_000, "link": "-> big"})
    write(workspace(second), {"seen": "second", "own": "second"})
    assert ["both" in line for line in finish(first._calls.copy_changes_to(second._calls))] == [True]
    assert finish(second._calls.copy_changes_to(first._calls)) == []
    second.run("import os; os._exit(1)")
    finish(first._calls.copy_changes_to(second._calls))
    ours, theirs = (read(workspace(box)) for box in (first, second))
    assert all(theirs[name] == text for name, text in ours.items()) and (ours["seen"], ours["own"]) == (
        "first",
        "second",
    )
