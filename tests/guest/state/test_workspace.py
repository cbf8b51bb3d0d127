import os
import stat

import pytest

from tests.backends import native
from tests.guest.peer import Refused
from tests.guest.state.requests import load, restore, save, take

MAKE = """
import os
os.makedirs('a/empty'); os.mkdir('locked'); os.mkfifo('pipe')
for name in ('same', 'edited', 'deleted', 'a/mode', 'becomes folder', 'locked/in', 'odd\\n\\udcff'):
    with open(name, 'w') as file: file.write('old')
os.symlink('same', 'link'); os.symlink('/nowhere', 'broken')
os.utime('same', (1, 1)); os.chmod('a/mode', 0o751); os.chmod('locked', 0o500)
"""
SPOIL = """
before = os.stat('edited')
with open('edited', 'w') as file: file.write('new')
os.utime('edited', ns=(before.st_atime_ns, before.st_mtime_ns))
os.chmod('a/mode', 0o600); os.rmdir('a/empty'); os.chmod('locked', 0o700)
for name in ('deleted', 'link', 'becomes folder', 'pipe', 'locked/in'): os.unlink(name)
os.symlink('edited', 'link'); os.makedirs('becomes folder/deep'); os.makedirs('new/deep'); os.chmod('new', 0)
os.chmod('a', 0)
"""
# Gives the guest's folders small disks of their own.
SMALL_DISKS = "--dev-bind / / --size 4194304 --tmpfs {0}/workspace --size 4194304 --tmpfs {0}/tmp"


def describe(root):
    found = {}
    for path in root.rglob("*"):
        status = path.lstat()
        is_file = stat.S_ISREG(status.st_mode)
        content = os.readlink(path) if path.is_symlink() else is_file and path.read_bytes()
        found[str(path.relative_to(root))] = status.st_mode, status.st_mtime_ns, content
    return found


def copies(guest):
    return set(guest.workspace.parent.glob("tmp/*/checkpoints/copies/*"))


@pytest.fixture
def confined(start):
    """A guest without root's powers, with small disks, and with a mount in its workspace."""
    native.require()

    def command(boot):
        folder = os.path.dirname(boot[4])
        mount = ["--tmpfs", f"{boot[4]}/in/a mount"]
        return ["bwrap", "--cap-drop", "ALL", *SMALL_DISKS.format(folder).split(), *mount, *boot]

    guest = start(command=command)
    # A thread makes its checkpoints go by value.
    guest.value(
        "import os, threading, time\nthreading.Thread(target=time.sleep, args=(999,), daemon=True).start()"
    )
    return guest


def test_all_that_a_folder_holds_goes_back(box, target):
    box.value(MAKE)
    before, same = describe(box.workspace), (box.workspace / "same").stat()
    name, _ = take(box)
    for _ in range(2):
        box.value(SPOIL)
        restore(box, name)
        assert describe(box.workspace) == before
    now = (box.workspace / "same").stat()
    assert (now.st_ino, now.st_ctime_ns) == (same.st_ino, same.st_ctime_ns)
    (target.workspace / "of the target").write_text("")
    load(target, save(box)[0])
    assert describe(target.workspace) == before


def test_checkpoints_share_copies_until_the_last_is_released(box):
    earlier = copies(box)
    (box.workspace / "same").write_text("same")
    names = []
    for text in "ab":
        (box.workspace / "edited").write_text(text)
        names.append(take(box)[0])

    def held():
        return sorted(data for path in copies(box) - earlier if len(data := path.read_bytes()) < 5)

    assert held() == [b"a", b"b", b"same"]
    restore(box, names[0])
    names.append(take(box)[0])
    box.ask("release_checkpoint", name=names[1])
    assert held() == [b"a", b"same"]
    for name in names:
        box.ask("release_checkpoint", name=name)
    assert copies(box) == earlier


def test_a_write_through_mmap_is_noticed(box):
    box.value("import mmap\nwith open('f', 'w+b') as f:\n f.truncate(2**20); view = mmap.mmap(f.fileno(), 0)")
    box.value("view[0] = 1")
    name, _ = take(box)
    box.value("view[0] = 2")
    restore(box, name)
    assert (box.workspace / "f").read_bytes()[0] == 1


def test_a_file_that_the_code_left_open_does_not_write_after_the_restore(box):
    (box.workspace / "log").write_text("old")
    name, _ = take(box)
    box.value("cycle = [open('log', 'a')]; cycle.append(cycle); cycle[0].write(' and new')")
    restore(box, name)
    box.value("import gc; gc.collect()")
    assert (box.workspace / "log").read_text() == "old"


def test_a_log_that_a_module_holds_goes_on_in_the_restored_file(box):
    box.value("import sys\nsys.log = open('log', 'a')\nprint('one', file=sys.log, flush=True)")
    name, _ = take(box)
    box.value("print('two', file=sys.log, flush=True)\nprint('unflushed', file=sys.log)")
    restore(box, name)
    box.value("print('three', file=sys.log)\nsys.log.close()\ndel sys.log")
    assert (box.workspace / "log").read_text() == "one\nthree\n"


def test_a_restore_shows_as_changes_to_the_folder(box):
    for name in ("same", "edited"):
        (box.workspace / name).write_text("old")
    name, _ = take(box)
    for each in ("edited", "added"):
        (box.workspace / each).write_text("new")
    version = box.ask("read_folder", first=True, since="")[0]["version"]
    restore(box, name)
    entries = box.ask("read_folder", first=True, since=version)[0]["entries"]
    assert {entry["path"]: entry["kind"] for entry in entries} == {"edited": "file", "added": "absent"}


def test_a_workspace_that_is_a_volume_is_left_alone(fresh, source):
    fresh.open(mounts=[f"{fresh.workspace.resolve()}/"])
    (fresh.workspace / "shared").write_text("old")
    data = save(fresh)[0]
    (fresh.workspace / "shared").write_text("new")
    load(fresh, data)
    (source.workspace / "file").write_text("")
    with pytest.raises(Refused, match="volume"):
        load(fresh, save(source)[0])
    assert [path.read_text() for path in fresh.workspace.iterdir()] == ["new"]


def test_locked_folders_full_disks_and_mounts(confined):
    guest = confined
    guest.value(MAKE + "os.chmod('same', 0)\nwith open('large', 'wb') as file: file.write(b'1' * 2_500_000)")
    modes = "[os.stat(name).st_mode for name in ('same', 'locked', 'a/mode')]"
    look = f"sorted(os.listdir()), {modes}, open('large').read(1)"
    before = guest.value(look)
    name, _ = take(guest)
    guest.value(
        SPOIL + "x = 1\nfor name in ('large', 'in/a mount/f'): open(name, 'w').write('2' * 2_500_000)"
    )
    with pytest.raises(Refused, match="disk is full") as refusal:
        take(guest)
    assert refusal.value.code == "no_space"
    assert guest.value("x, open('large').read(1)") == (1, "2")
    assert "No space" in guest.error("with open('filler', 'wb') as file: file.write(bytes(2**22))")
    restore(guest, name)
    assert guest.value(look) == before
    assert guest.value("os.listdir('in/a mount'), os.listdir('locked')") == (["f"], ["in"])
    take(guest)
    assert len(save(guest)[0]) < 3_000_000
