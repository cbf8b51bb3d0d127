"""The tests that the GitHub workflow runs on macOS and Windows, and the versions that it runs them on."""

import re
import subprocess
import sys
import tomllib

import pytest

from tests import tiers
from tests.services import ROOT


def collect_like_windows(*arguments):
    options = ["-p", "tests.project.like_windows", "-p", "no:cacheprovider", "--collect-only", "-qq"]
    command = [sys.executable, "-m", "pytest", *options, *arguments]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.slow
def test_the_portable_part_is_collected_without_what_windows_lacks():
    done = collect_like_windows("--portable")
    assert done.returncode == 0, done.stdout
    assert [path for path in tiers.PORTABLE if str(path.relative_to(ROOT)) not in done.stdout] == []


@pytest.mark.long
def test_the_rest_is_not():
    done = collect_like_windows()
    assert done.returncode != 0 and "Windows cannot start" in done.stdout


def test_the_workflow_has_the_oldest_and_the_newest_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    oldest, *_, newest = re.findall(r"Python :: (3\.\d+)", " ".join(project["classifiers"]))
    assert project["requires-python"] == f">={oldest}"
    assert f'python: ["{oldest}", "{newest}"]' in (ROOT / ".github/workflows/portable.yml").read_text()
