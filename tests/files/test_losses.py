"""No edit is lost in silence: it is put back, or it is named."""

import asyncio
import os
import re
import shutil
import subprocess

import pytest

from sandgate import AsyncSandbox, errors
from sandgate.sandbox.contents import Contents
from sandgate.sandbox.files import remote
from sandgate.sandbox.files.outputs import Withheld
from sandgate.transport.waiting import finish
from tests.files.trees import edit, read, workspace, write
from tests.steps import CRASH, VANISH, crash


def test_delivered_changes_are_put_back_and_the_others_named(start, tmp_path, caplog):
    given = write(tmp_path / "r", {"a.py": "0", "old": "0", ".gitignore": "0", "same": "0"})
    box, out = start(files=[given], output_dir=tmp_path / "out"), tmp_path / "out"
    changes = {"r/a.py": "1", "r/old": None, "r/.gitignore": "1", "new/run": "1", "taken": "1", "l": "-> r"}
    box.run("")
    write(workspace(box), changes)
    result = box.run("import os\nos.chmod('new/run', 0o755)\nos.mkdir('empty')")
    assert sorted(line.partition(":")[0] for line in result.undelivered) == [
        "'l'",
        "'r/.gitignore'",
        "'r/old'",
    ]
    assert all(isinstance(line, Withheld) and line in result.logs for line in result.undelivered)
    write(out, {"taken": "the user's own"})

    message = box.run(CRASH).error.message
    kept, lost = message.split("Any other change")
    assert "r/a.py" in kept and "new/run" in kept and "taken" not in kept
    assert "r/.gitignore, taken" in lost and "r/.gitignore, taken" in caplog.text
    result = box.run(
        "import os\nopen('r/a.py', 'a').write('2')\nos.access('new/run', 1), os.listdir('empty')"
    )
    assert (result.value, result.logs) == ((True, []), "")
    assert read(workspace(box)) == {
        "r/a.py": "12",
        "r/.gitignore": "0",
        "r/same": "0",
        "new/run": "1",
        "l": "-> r",
    }
    assert read(out) == {"r/a.py": "12", "new/run": "1", "taken": "the user's own"}

    box.run(CRASH)
    assert box.run("import os\nos.access('new/run', 1)").value

    box.reset()
    assert read(workspace(box) / "r") == read(given) and os.listdir(workspace(box)) == ["r"]


def test_a_folder_that_is_the_workspace_and_single_files_come_back_too(start, tmp_path):
    given, single = write(tmp_path / "r", {"a": "0"}), write(tmp_path, {"single": "0"}) / "single"
    box = start(files={".": given, "in/single": single}, output_dir=tmp_path / "out")
    box.upload(write(tmp_path / "p", {"b": "0"}), ".")
    edit(box, {"a": "1", "b": "1"})
    box.move_file("b", "c")
    single.write_text("1")
    box.run(CRASH)
    assert read(workspace(box)) == {"a": "1", "c": "1", "in/single": "1"}


def test_a_copy_that_goes_after_the_notice_is_named_by_the_next_step(start, tmp_path):
    box = start(output_dir=tmp_path)
    edit(box, {"report": "1"})
    assert "(report)" in box.run(CRASH).error.message
    write(tmp_path, {"report": None})
    assert "are lost: report" in box.run("").logs and box.run("").logs == ""


@pytest.mark.parametrize("crash", [False, True])
def test_an_edit_that_a_newer_host_file_replaces_is_named(start, tmp_path, crash):
    given = write(tmp_path / "r", {"both": "0", "host": "0", "deleted": "0"})
    box = start(files=[given], output_dir=tmp_path / "out")
    edit(box, {"r/both": "sandbox", "r/deleted": "sandbox"})
    if crash:
        box.run(CRASH)
    write(given, {"both": "host", "host": "host", "deleted": None})
    logs = box.run("").logs
    assert "r/both" in logs and "r/deleted" in logs and "r/host" not in logs
    assert read(workspace(box) / "r") == {"both": "host", "host": "host"}


def test_files_and_folders_can_swap_places_on_either_side(start, tmp_path):
    given = write(tmp_path / "r", {"was_file": "0", "was_folder/a": "0", "theirs": "0"})
    box = start(files=[given], output_dir=tmp_path / "out")
    write(given, {"was_file": None, "was_folder/a": None})
    (given / "was_folder").rmdir()
    write(given, {"was_file/b": "1", "was_folder": "1"})
    assert box.run("import os\nos.remove('r/theirs')\nos.mkdir('r/theirs')").logs == ""
    edit(box, {"r/theirs/c": "1"})
    box.run(CRASH)
    assert read(workspace(box) / "r") == {"was_file/b": "1", "was_folder": "1", "theirs/c": "1"}
    write(given, {"theirs": "1"})
    (aside,) = re.findall(r"r/theirs to r/([\w-]+)", box.run("").logs)
    assert read(workspace(box) / "r") == read(given) | {f"{aside}/c": "1"}
    box.run(CRASH)
    assert read(workspace(box) / "r") == read(given) | {f"{aside}/c": "1"}


def test_attaching_sends_only_what_changed_on_the_host(start, client, tmp_path):
    given = write(tmp_path / "r", dict.fromkeys(["edited", "removed", "newer", "dropped", "same"], "0"))
    first = start(files=[given])
    edit(first, {"r/edited": "sandbox", "r/removed": None})
    session_id = first.detach()
    write(given, {"newer": "host", "dropped": None, "added": "host"})
    (given / "edited").touch()
    box = start(files=[given], session_id=session_id, output_dir=tmp_path / "out")
    assert box.run("").logs == ""
    assert read(workspace(box) / "r") == {"edited": "sandbox", "newer": "host", "same": "0", "added": "host"}
    assert read(tmp_path / "out") == {"r/edited": "sandbox"}
    assert box.download("r", given, delete=True).deleted == ["removed"]
    client.delete_session(session_id)


def test_a_download_into_files_does_not_come_back_over_later_edits(start, tmp_path):
    given = write(tmp_path / "r", {"a": "0", "b": "0"})
    box = start(files=[given])
    root = workspace(box)
    edit(box, {"r/a": "1", "r/b": "1"})
    write(given, {"b": "host"})
    changes = box.download("r", given)
    assert (changes.changed, changes.conflicts) == (["a"], ["b"])
    write(root, {"r/a": "2"})
    assert "r/a" not in box.run("").logs and read(root)["r/a"] == "2"
    box.download("r", given)
    box.run("")
    write(given, {"a": "3"})
    assert box.run("").logs == "" and read(root)["r/a"] == "3"


def test_uploads_and_downloads_are_put_back_or_named(start, client, tmp_path):
    source = write(tmp_path / "p", dict.fromkeys(["same", "edited", "newer", "deleted"], "0"))
    box = start()
    box.upload(source)
    box.upload(source / "same", outside := str(tmp_path / "elsewhere/file"))
    edit(box, {"p/edited": "1", "p/deleted": None})
    box.download("p", source, delete=True)
    write(source, {"newer": "host"})
    os.unlink(outside)
    crash(client, box.session_id)
    with pytest.raises(errors.SandboxReplacedError, match="Nothing was downloaded"):
        box.download("p", source, delete=True)
    assert not any(vars(box.download("p", source, delete=True)).values())
    assert "are lost: p/newer." in box.run("").logs
    assert read(workspace(box)) == {"p/same": "0", "p/edited": "1"} and box.read_file(outside) == b"0"
    assert read(source) == {"same": "0", "edited": "1", "newer": "host"}


def test_what_cannot_be_put_back_does_not_spoil_the_new_sandbox(start, tmp_path):
    box, source = start(), write(tmp_path / "p", {"a": "0"})
    box.upload(source, str(tmp_path / "there"))
    box.run(CRASH)
    (tmp_path / "there/a").unlink()
    (tmp_path / "there").rmdir()
    (tmp_path / "there").touch()
    assert "there/a" in box.run("").logs


@pytest.mark.parametrize(
    ("losses", "kept"),
    [([CRASH] * 2, {}), ([CRASH, *[VANISH] * 3], {"report": "1"}), ([VANISH] * 5, {})],
    ids=["two crashes", "a crash and three from outside", "five from outside"],
)
def test_copies_are_given_up_only_if_they_seem_to_end_each_sandbox(
    start, client, tmp_path, monkeypatch, losses, kept
):
    box, put, left = start(output_dir=tmp_path), remote.put, list(losses)
    edit(box, {"report": "1"})
    box.run(CRASH)

    def put_in_a_dying_sandbox(*arguments, **options):
        if left:
            crash(client, box.session_id, left.pop(0))
        return put(*arguments, **options)

    monkeypatch.setattr(remote, "put", put_in_a_dying_sandbox)
    if len(losses) >= 3:
        with pytest.raises(errors.SandboxReplacedError, match="Call again"):
            box.run("")
    assert ("are lost: report" in box.run("").logs) == (not kept) and not left
    assert read(workspace(box)) == kept and read(tmp_path) == {"report": "1"}


@pytest.mark.parametrize("call", [lambda box, _: box.exec("true"), lambda box, to: box.download("p", to)])
def test_a_call_that_is_refused_after_a_loss_names_the_lost_files(start, client, tmp_path, call):
    box, source = start(), write(tmp_path / "p", {"a": "0"})
    box.upload(source)
    box.run("")
    write(source, {"a": "changed on the host"})
    crash(client, box.session_id)
    with pytest.raises(errors.SandboxReplacedError, match="are lost: p/a"):
        call(box, source)
    assert "are lost: p/a" in box.run("").logs


@pytest.mark.parametrize("call", [lambda box: box.run("1"), lambda box: box.exec("true")])
def test_a_call_that_loses_each_sandbox_says_to_call_again(start, client, monkeypatch, call):
    box, restore = start(tools={"one": lambda: 1}), Contents.restore

    def fill_a_dying_sandbox(*arguments, **options):
        crash(client, box.session_id)
        return restore(*arguments, **options)

    box.run(CRASH)
    with monkeypatch.context() as patch, pytest.raises(errors.SandboxReplacedError) as caught:
        patch.setattr(Contents, "restore", fill_a_dying_sandbox)
        call(box)
    assert "3 sandboxes in a row" in str(caught.value) and "send them again" not in str(caught.value)
    assert caught.value.metadata["generation"] and box.run("one()").value == 1


def test_a_step_that_raises_still_delivers_and_so_does_close(start, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    box = start(output_dir=tmp_path)
    root = workspace(box)
    with pytest.raises(KeyboardInterrupt):
        box.run("open('a', 'w').close()\nprint(1)\nwhile True: pass", on_output=interrupt)
    assert read(tmp_path) == {"a": ""}
    write(root, {"late": "1"})
    box.close()
    assert read(tmp_path) == {"a": "", "late": "1"}


async def test_a_cancelled_step_still_delivers(server, tmp_path):
    async with AsyncSandbox("process", server=server.address, output_dir=tmp_path) as box:
        code = "open('a', 'w').close()\nprint(1)\nwhile True: pass"
        step = asyncio.ensure_future(box.run(code, on_output=lambda _: step.cancel()))
        with pytest.raises(asyncio.CancelledError):
            await step
        assert read(tmp_path) == {"a": ""}


def test_quick_edits_of_one_size_are_all_delivered(start, tmp_path):
    box = start(output_dir=tmp_path)
    for digit in "0123456789":
        box.write_file("given", "x")
        box.run(f"for name in 'given', 'made':\n    with open(name, 'w') as f: f.write({digit!r})")
        assert read(tmp_path) == {"given": digit, "made": digit}


@pytest.mark.slow
def test_a_repository_stays_clean(start, tmp_path):
    def git(folder, *arguments):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.run(["git", "-C", folder, *who, *arguments], check=True, capture_output=True).stdout

    files = {
        "run": "0",
        "link": "-> run",
        "dangling": "-> sub/none",
        "sub/up": "-> ..",
        ".gitignore": "logs\n",
    }
    repository = write(tmp_path / "r", files)
    (repository / "run").chmod(0o755)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "a"], ["pack-refs", "--all"]):
        git(repository, *arguments)
    box = start(files=[repository])
    box.upload(repository, "again", gitignore=True, exclude=["HEAD"])
    for name in ("r", "again"):
        assert git(workspace(box) / name, "status", "--porcelain") == b""
        assert git(workspace(box) / name, "reflog") == git(repository, "reflog")


def test_files_that_cannot_fit_are_refused_before_any_is_written(box):
    with pytest.raises(errors.SandboxFileError, match=r"need [\d,]+ MB.*workspace_mb.*mounts"):
        finish(box._calls.session.send_pieces("big", lambda: (), 1 << 60))


def test_a_passing_copy_does_not_displace_the_files_own_place(start, tmp_path):
    given, source = write(tmp_path / "given", {"a": "0"}), write(tmp_path / "p", {"a": "0", "b": "0"})
    box = start(files=[given])
    box.upload(source)
    edit(box, {"p/b": "1"})
    for to in ("before", "p", "after"):
        box.download("p" if to == "p" else ".", tmp_path / to)
    shutil.rmtree(tmp_path / "before")
    shutil.rmtree(tmp_path / "after")
    assert "are lost" not in box.run(CRASH).error.message
    assert read(workspace(box)) == {"given/a": "0", "p/a": "0", "p/b": "1"}


def test_new_host_files_meet_what_the_code_made(start, tmp_path):
    source = write(tmp_path / "r", dict.fromkeys(["used/a", "unused/a", "swapped/a", "folder"], "0"))
    box = start(files=[source])
    made = dict.fromkeys(["file", "folder/a", "used/new", "differs"], "code")
    shutil.rmtree(workspace(box) / "r/swapped")
    (workspace(box) / "r/folder").unlink()
    write(workspace(box) / "r", made | {"same": "host", "swapped": "code"})
    for name in ("used", "unused"):
        shutil.rmtree(source / name)
    ours = dict.fromkeys(["file/a", "folder", "used", "unused", "differs", "same", "swapped/a"], "host")
    write(source, ours)
    logs = box.run("").logs
    renamed = dict(re.findall(r"r/(\w+) to r/([\w-]+)", logs))
    assert "edits to: r/differs." in logs and renamed.keys() == {"file", "folder", "used", "swapped"}
    kept = [renamed["file"], renamed["swapped"], f"{renamed['folder']}/a", f"{renamed['used']}/new"]
    assert read(workspace(box) / "r") == ours | dict.fromkeys(kept, "code")


def test_output_dir_spares_an_upload_that_the_user_has_changed(start, tmp_path):
    box = start(output_dir=write(tmp_path, {"a": "0", "b": "0"}))
    box.upload(tmp_path, ".")
    box.run("")
    write(tmp_path, {"a": "host"})
    for text in ("1", "22"):
        assert [line[:3] for line in edit(box, {"a": text, "b": text}).undelivered] == ["'a'"]
        assert read(tmp_path) == {"a": "host", "b": text}
