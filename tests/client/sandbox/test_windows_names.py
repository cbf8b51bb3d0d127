"""Names that a sandbox may give its files, and that mean something else to Windows."""

import pytest

from sandgate.errors import SandboxFileError
from sandgate.sandbox.files import destination


@pytest.fixture(autouse=True)
def on_windows(monkeypatch):
    monkeypatch.setattr(destination, "_ON_WINDOWS", True)
    monkeypatch.setattr(destination, "_FOLDS_CASE", True)


@pytest.mark.parametrize(
    "path",
    ["NUL", "con.txt", "aux .tar.gz", "COM1", "lpt²", "conout$", "prn/a", "a:b", "C:a", "a.", "a ", "a?"],
)
def test_a_reserved_name_is_refused(tmp_path, path):
    with pytest.raises(SandboxFileError, match="not safe"):
        destination.Destination(str(tmp_path.resolve())).locate(path)


@pytest.mark.parametrize("path", ["null", "console.txt", "COM10", "a.con", "my nul", "a b/c.d"])
def test_a_name_that_only_looks_like_one_is_kept(tmp_path, path):
    assert destination.Destination(str(tmp_path.resolve())).locate(path) == str(tmp_path.resolve() / path)


@pytest.mark.parametrize(("first", "second"), [("a.txt", "A.TXT"), ("caf\xe9", "cafe\u0301"), ("a/b", "A/b")])
def test_two_names_for_one_file_are_not_both_written(tmp_path, first, second):
    folder = destination.Destination(str(tmp_path.resolve()))
    assert folder.claim(first) == folder.claim(first)
    with pytest.raises(SandboxFileError, match="cannot tell"):
        folder.claim(second)


@pytest.mark.parametrize(
    "name", [".git", ".GIT", ".git.", ".git ", "GIT~1", ".g\u200cit", "\ufeff.git", ".git::$INDEX_ALLOCATION"]
)
def test_git_is_known_in_any_spelling(name):
    assert destination.is_git(name)
    assert not destination.is_git(name.replace("t", "thub").replace("T", "THUB"))
