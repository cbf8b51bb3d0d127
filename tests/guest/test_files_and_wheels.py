import io
import os
import zipfile

import pytest

from executor_api.limits import CHUNK_BYTES
from tests.guest.peer import Refused


def write(guest, path, data):
    guest.ask("write_file", data, path=path, offset=0, last=True)


def listing(guest, path="", limit=1000, recursive=True):
    names, more = [], True
    while more:
        page, _ = guest.ask(
            "list_files", path=path, recursive=recursive, after=(names or [""])[-1], limit=limit
        )
        names, more = names + [entry[0] for entry in page["entries"]], page["more"]
    return names


def test_file_is_replaced_only_when_whole(fresh):
    write(fresh, "in/f", b"old")
    fresh.run("import os\nos.chdir('/')")
    data = os.urandom(CHUNK_BYTES)
    fresh.ask("write_file", data, path="in/f", offset=0, last=False)
    assert fresh.ask("read_file", path="in/f", offset=0)[1] == b"old" and listing(fresh) == ["in", "in/f"]
    fresh.ask("write_file", b"end", path="in/f", offset=CHUNK_BYTES, last=True)
    header, start = fresh.ask("read_file", path="in/f", offset=0)
    assert header["size"] == CHUNK_BYTES + 3 and start == data
    assert fresh.ask("read_file", path="in/f", offset=CHUNK_BYTES)[1] == b"end"


def test_discarded_file_leaves_nothing(fresh):
    fresh.ask("write_file", b"a", path="f", offset=0, last=False)
    fresh.notify("discard")
    with pytest.raises(Refused, match="send it again"):
        fresh.ask("write_file", b"b", path="f", offset=1, last=True)
    assert not list(fresh.workspace.iterdir())


def test_listing_is_paged_and_follows_no_link(fresh):
    for path in ("a/x", "a/y/z", "a.txt", "b"):
        write(fresh, path, b"")
    (fresh.workspace / "loop").symlink_to(".")
    for limit in (1, 2, 1000):
        assert listing(fresh, limit=limit) == ["a", "a/x", "a/y", "a/y/z", "a.txt", "b", "loop"]
    assert listing(fresh, "a", recursive=False) == ["x", "y"]
    for path in ("loop/", "a"):
        fresh.ask("delete_file", path=path)
    assert listing(fresh) == ["a.txt", "b"]


def test_long_names_do_not_overflow_a_header(fresh):
    folder = fresh.workspace / ("🙂" * 60)
    folder.mkdir()
    for number in range(600):
        (folder / f"{'🙂' * 60}{number}").touch()
    assert len(set(listing(fresh))) == 601


@pytest.mark.parametrize(
    ("op", "path", "code", "words"),
    [
        ("read_file", "nope", "not_found", "No such file"),
        ("list_files", "nope", "not_found", "No such file"),
        ("delete_file", "nope", "not_found", "No such file"),
        ("read_file", ".", "is_folder", "folder"),
        ("read_file", "pipe", "file", "not a regular file"),
        ("read_file", "a\0b", "file", "null"),
        ("write_file", "", "is_folder", "folder"),
        ("write_file", "pipe/f", "not_folder", "not a folder"),
        ("delete_file", ".", "file", "workspace itself"),
    ],
)
def test_file_errors(guest, op, path, code, words):
    guest.run("import os\nos.path.exists('pipe') or os.mkfifo('pipe')")
    with pytest.raises(Refused, match=words) as caught:
        guest.ask(op, path=path, offset=0, last=True)
    assert caught.value.code == code


def test_a_move_that_is_asked_for_again_runs_once(fresh):
    write(fresh, "a", b"first")
    fresh.ask("move_file", path="a", to="b", overwrite=True, key=7)
    write(fresh, "a", b"second")
    fresh.ask("move_file", path="a", to="b", overwrite=True, key=7)
    assert [(fresh.workspace / name).read_bytes() for name in "ab"] == [b"second", b"first"]


def test_a_folder_gives_its_changes_again_if_the_reply_was_lost(fresh):
    def changes(since):
        reply, _ = fresh.ask("read_folder", path=".", first=True, since=since)
        return reply["version"], reply["changes_only"], {e["path"]: e["kind"] for e in reply["entries"]}

    entries = [{"path": "a", "kind": "file", "length": 1}, {"path": "l", "kind": "link", "target": "a"}]
    fresh.ask("write_folder", b"1", path=".", first=True, last=True, entries=entries)
    version, *first = changes("")
    assert first == [False, {"a": "file", "l": "link"}] and changes(version) == (version, True, {})
    (fresh.workspace / "a").rename(fresh.workspace / "b")
    assert changes(version)[1:] == changes(version)[1:] == (True, {"a": "absent", "b": "file"})
    assert changes("forgotten")[1:] == (False, {"b": "file", "l": "link"})


def install(guest, version, files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr(f"my_demo-{version}.dist-info/METADATA", f"Name: my-demo\nVersion: {version}\n")
        for name, text in files.items():
            archive.writestr(name, text)
    slot = guest.stage(data.getvalue())
    guest.ask("install", name="My.Demo", version=version, filename="demo.whl", kind="wheel", slot=slot)
    return guest.ask("installed")[0]["installed"]


def test_wheel_with_data_folders_and_commands(fresh):
    assert "ModuleNotFoundError" in fresh.error("import demo")
    files = {
        "demo/__init__.py": "def main(): print('command')",
        "my_demo-1.0.data/purelib/demo_extra.py": "n = 1",
        "my_demo-1.0.data/scripts/demo-script": "#!python\nimport demo_extra\nprint(demo_extra.n)",
        "my_demo-1.0.dist-info/entry_points.txt": "[console_scripts]\ndemo-command = demo:main [extra]",
    }
    assert install(fresh, "1.0", files)["my-demo"] == "1.0"
    code = "import demo, importlib.metadata as m\n!demo-script; demo-command\nm.version('my-demo')"
    assert (fresh.value(code), fresh.logs) == ("1.0", "1\ncommand\n")
    assert not list(fresh.workspace.iterdir())


def test_other_version_is_replaced(fresh):
    install(fresh, "1.0", {"demo/__init__.py": "v = 1", "gone/__init__.py": ""})
    assert install(fresh, "2.0", {"demo/__init__.py": "v = 2"})["my-demo"] == "2.0"
    assert fresh.value("import demo\ndemo.v") == 2 and "ModuleNotFoundError" in fresh.error("import gone")


def test_installed_wheel_hides_the_images_own(fresh, tmp_path):
    (tmp_path / "demo.py").write_text("v = 0")
    (tmp_path / "my_demo-0.1.dist-info").mkdir()
    assert fresh.open(paths=[str(tmp_path)])["installed"]["my-demo"] == "0.1"
    install(fresh, "1.0", {"demo.py": "v = 1"})
    assert fresh.open(paths=[str(tmp_path)])["installed"]["my-demo"] == "1.0"
    assert fresh.value("import demo\ndemo.v") == 1


@pytest.mark.parametrize("member", ["../out.py", "{folder}/out.py", "my_demo-2.0.data/data/../../../out.py"])
def test_wheel_cannot_write_outside_and_leaves_the_old_version(fresh, member):
    folder = fresh.workspace.parent
    install(fresh, "1.0", {"demo.py": "v = 1"})
    with pytest.raises(Refused, match="outside") as caught:
        install(fresh, "2.0", {"demo.py": "v = 2", member.format(folder=folder): ""})
    assert caught.value.code == "package" and not list(folder.rglob("out.py"))
    assert fresh.value("import demo\ndemo.v") == 1


def test_what_is_not_a_wheel_is_refused(guest):
    with pytest.raises(Refused, match=r"Cannot install x\.whl"):
        guest.ask("install", name="x", version="1", filename="x.whl", kind="wheel", slot=guest.stage(b"no"))


def test_wheel_is_installed_while_a_step_waits_for_a_tool(fresh):
    fresh.declare(slow=None)
    request = fresh.start("slow()\nimport demo\ndemo.v")
    fresh.read_until(lambda: fresh.requests)
    install(fresh, "1.0", {"demo.py": "v = 1"})
    fresh.answer(fresh.requests.pop()[0], None)
    assert fresh.finish(request)["value"] == 1
