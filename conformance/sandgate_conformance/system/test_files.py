"""Files on their way in and out."""

import hashlib
import os

import pytest
from smolagents.utils import AgentError

from executor_api.v1.files_pb2 import FILE_KIND_FILE, FILE_KIND_FOLDER, FILE_KIND_LINK
from sandgate import errors


def tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.transport
@pytest.mark.parametrize("size", [0, 1, 1 << 20, 3_000_001])
def test_files_of_any_size_cross_whole(shared, size):
    data = os.urandom(size)
    shared.write_file("deep/er/data.bin", data)
    shared("import shutil\nshutil.copy('deep/er/data.bin', 'copy.bin')")
    assert hashlib.sha256(shared.read_file("copy.bin")).digest() == hashlib.sha256(data).digest()


@pytest.mark.parametrize("name", ["a b.txt", "한글 🙂.txt", "$(touch x);'\".txt", "-rf"])
def test_a_name_stays_text(shared, name):
    shared.write_file(name, "é")
    assert shared(f"open({name!r}, encoding='utf-8').read()").output == "é"


@pytest.mark.client
def test_a_path_as_data_sends_that_host_file(shared, tmp_path):
    (tmp_path / "source").write_bytes(b"from the host")
    shared.write_file("sent", tmp_path / "source")
    assert shared.read_file("sent") == b"from the host"


@pytest.mark.transport
def test_file_errors_have_types(shared, tmp_path):
    shared.write_file("folder/file", b"kept")
    with pytest.raises(FileNotFoundError, match="absent"):
        shared.read_file("absent")
    with pytest.raises(errors.SandboxFileError):
        shared.read_file("folder")
    with pytest.raises(errors.SandboxFileError):
        shared.write_file("folder", b"")
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate((1 << 30) + 1)
    with pytest.raises(errors.LimitExceededError, match="1 GiB"):
        shared.write_file("folder/file", tmp_path / "huge")
    assert shared.read_file("folder/file") == b"kept"


@pytest.mark.client
def test_files_are_kept_current_and_sent_only_when_changed(bare, tmp_path):
    data, single = tmp_path / "data", tmp_path / "single.txt"
    (data / "sub").mkdir(parents=True)
    (data / "sub/a.txt").write_text("a")
    (data / "b.txt").write_text("b")
    single.write_text("1")
    (tmp_path / "secret").write_text("secret")
    (data / "escape").symlink_to(tmp_path / "secret")
    (data / "up").symlink_to(tmp_path)
    (data / "alias").symlink_to(data / "sub/a.txt")
    executor = bare(files=[data, str(single)])
    look = "import pathlib\n{str(p): p.read_text() for p in pathlib.Path().rglob('[!.]*') if p.is_file()}"
    start = {"data/sub/a.txt": "a", "data/alias": "a", "data/b.txt": "b", "single.txt": "1"}
    assert executor(look).output == start
    assert "'data/', 'single.txt'" in executor.instructions

    executor("pathlib.Path('data/sub/a.txt').write_text('edited')")
    (data / "sub/a.txt").touch()
    (data / "b.txt").unlink()
    (data / "c.txt").write_text("c")
    before = single.stat()
    single.write_text("2")
    os.utime(single, ns=(before.st_atime_ns, before.st_mtime_ns))
    now = {"data/sub/a.txt": "edited", "data/alias": "edited", "data/c.txt": "c", "single.txt": "2"}
    assert executor(look).output == now


@pytest.mark.transport
def test_output_dir_gets_what_the_code_wrote_and_nothing_else(bare, tmp_path):
    source, out = tmp_path / "input.txt", tmp_path / "made/out"
    source.write_text("in")
    executor = bare(files={"renamed.txt": source}, output_dir=out)
    executor.write_file("./given.txt", "given")
    executor(
        "import os, pathlib\n"
        "def put(path, text):\n"
        "    os.makedirs(os.path.dirname(path) or '.', exist_ok=True)\n"
        "    pathlib.Path(path).write_text(text)\n"
        "put('plots/a.txt', 'a'); put('.git/config', 'x'); put('__pycache__/m.pyc', 'x')\n"
        "os.symlink('plots/a.txt', 'link'); os.symlink('/', 'root')"
    )
    assert tree(out) == {"plots/a.txt": "a"}

    (out / "plots/a.txt").write_text("the user's edit")
    with pytest.raises(AgentError):
        executor("put('renamed.txt', 'changed')\n1 / 0")
    assert tree(out) == {"plots/a.txt": "the user's edit", "renamed.txt": "changed"}
    assert source.read_text() == "in"


@pytest.mark.client
def test_output_dir_follows_no_host_link_and_spares_the_inputs(bare, tmp_path):
    out, outside = tmp_path / "out", tmp_path / "outside"
    out.mkdir()
    outside.mkdir()
    (outside / "file").write_text("safe")
    (out / "folder").symlink_to(outside)
    (out / "file").symlink_to(outside / "file")
    (out / "input.txt").write_text("safe")
    result = bare(files=out / "input.txt", output_dir=out)(
        "import os, pathlib\nos.mkdir('folder')\n"
        "for name in 'folder/new', 'file', 'input.txt', 'a\\x1b[2J', 'fine':\n"
        "    pathlib.Path(name).write_text('from the code')"
    )
    assert tree(outside) == {"file": "safe"}
    assert sorted(os.listdir(out)) == ["file", "fine", "folder", "input.txt"]
    assert (out / "input.txt").read_text() == "safe"
    assert all(name in result.logs for name in ("Not copied", "folder/new", "'file'", "input.txt"))


def test_stat_make_folder_and_move_tell_their_errors_apart(shared):
    box = shared.sandbox
    box.make_folder("calls/deep/er")
    box.make_folder("calls/deep")
    box.write_file("calls/file", b"12345")
    shared("import os\nos.symlink('file', 'calls/link')\nos.chmod('calls/file', 0o750)")
    file, link = box.stat_file("calls/link"), box.stat_file("calls/link", follow_links=False)
    assert (file.kind, file.size, file.mode, link.kind) == (FILE_KIND_FILE, 5, 0o750, FILE_KIND_LINK)
    assert file.path == f"{box.stat_file('.').path}/calls/file"
    for call, kind in [
        (lambda: box.stat_file("calls/absent"), FileNotFoundError),
        (lambda: box.move_file("calls/absent", "calls/other"), FileNotFoundError),
        (lambda: box.read_file("calls"), IsADirectoryError),
        (lambda: box.write_file("calls", b""), IsADirectoryError),
        (lambda: box.list_files("calls/file"), NotADirectoryError),
        (lambda: box.write_file("calls/file/a/b", b""), NotADirectoryError),
        (lambda: box.make_folder("calls/file/a"), NotADirectoryError),
        (lambda: box.make_folder("calls/file"), FileExistsError),
        (lambda: box.make_folder("calls", exist_ok=False), FileExistsError),
        (lambda: box.move_file("calls/link", "calls/file"), FileExistsError),
    ]:
        with pytest.raises(kind) as caught:
            call()
        assert isinstance(caught.value, errors.SandboxFileError)
        assert caught.value.reason == ("FILE_NOT_FOUND" if kind is FileNotFoundError else "FILE_ERROR")

    box.write_file("calls/link", b"through", in_place=True)
    box.move_file("calls", "moved/calls")
    box.move_file("moved/calls/file", "moved/calls/link", overwrite=True)
    assert box.read_file("moved/calls/link") == b"through"
    assert box.stat_file("moved/calls/deep/er").kind == FILE_KIND_FOLDER


def test_a_read_only_file_is_refused_only_in_place(shared):
    shared.write_file("locked", b"old")
    if shared("import os\nos.chmod('locked', 0o444)\nos.access('locked', os.W_OK)").output:
        pytest.skip("the sandbox's user may write any file")
    with pytest.raises(errors.SandboxPermissionError, match="locked"):
        shared.sandbox.write_file("locked", b"new", in_place=True)
    shared.write_file("locked", b"new")
    assert shared.read_file("locked") == b"new"


@pytest.mark.transport
def test_a_folder_goes_in_and_its_changes_come_back(shared, tmp_path):
    box, source, big = shared.sandbox, tmp_path / "project", os.urandom(2_500_000)
    (source / "empty").mkdir(parents=True)
    (source / "many").mkdir()
    for name in ("run.sh", "gone", "both", "caf\xe9 1", *(f"many/{n}" for n in range(400))):
        (source / name).write_text("host")
    (source / "big").write_bytes(big)
    os.utime(source / "run.sh", (1_000_000_000, 1_000_000_000))
    is_posix = os.name == "posix"
    if is_posix:
        (source / "run.sh").chmod(0o755)
        (source / "link").symlink_to("many/1")
    assert box.upload(source) == []
    seen = shared(
        "import os, pathlib\np = pathlib.Path('project')\n"
        "for name in 'both', '.hidden', 'many/7': (p / name).write_text('sandbox')\n"
        "(p / 'gone').unlink(); (p / 'big').rename(p / 'moved'); (p / 'made').mkdir(); (p / '.git').mkdir()\n"
        "(p / '.git/config').touch(); os.symlink('/etc', p / 'out')\n"
        "s = (p / 'run.sh').stat()\n"
        "(p / 'empty').is_dir(), s.st_mtime, bool(s.st_mode & 0o100), (p / 'link').is_symlink()"
    )
    assert seen.output == (True, 1_000_000_000, is_posix, is_posix)
    (source / "both").write_text("host again")

    planned = box.download("project", source, delete=True, dry_run=True)
    assert (source / "gone").exists() and not (source / "made").exists()
    assert box.download("project", source, delete=True) == planned
    assert vars(planned) == {
        "added": [".hidden", "moved"],
        "changed": ["many/7"],
        "deleted": ["big", "gone"],
        "conflicts": ["both"],
        "skipped": [".git", "out"],
    }
    assert hashlib.sha256((source / "moved").read_bytes()).digest() == hashlib.sha256(big).digest()
    assert [(source / name).read_text() for name in ("both", "many/7")] == ["host again", "sandbox"]
    assert (source / "made").is_dir() and not {".git", "gone", "out"} & set(os.listdir(source))
