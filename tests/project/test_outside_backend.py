"""A backend's author installs the wheel, and runs the conformance suite from a repository of their own."""

import os
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from tests.project.test_install import build, install
from tests.services import ROOT

pytestmark = pytest.mark.slow

# Tools of the suite's own go into the sandbox as source, although the suite is now an installed package.
SOME = "a_name_stays_text or exit_status or brings_what_it_uses or constructor_values or cannot_cross"
# Its streams lose each byte 0xFF on the way in.
BROKEN = """
write = Pipes.write
Pipes.write = lambda self, data: write(self, bytes(data).replace(b"\\xff", b"?"))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    return install(f"{build(ROOT, folder)}[conformance]", folder)


@pytest.fixture
def repository(tmp_path):
    folder = shutil.copytree(ROOT / "tests/plugin", tmp_path / "repository")
    (folder / "conftest.py").write_text(
        "def pytest_addoption(parser):\n    parser.addoption('--backend', action='store_true')"
    )
    return folder


@pytest.fixture
def run(python, repository):
    """Run a module there, and return its status and the outcome of each test."""

    def run(*arguments):
        report = repository / "report.xml"
        env = os.environ | {"PYTHONPATH": str(repository)}
        done = subprocess.run([python, "-m", *arguments, "--junitxml", report], cwd=repository, env=env)
        cases = ElementTree.parse(report).iter("testcase")
        return done.returncode, {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}

    return run


@pytest.mark.long
def test_a_sound_backend_passes(run):
    status, outcomes = run("sandgate_conformance", "--backend", "process", "-k", SOME)
    assert (status, list(outcomes.values())) == (0, ["passed"] * 10)


def test_a_broken_backend_fails(run, repository):
    with (repository / "process_backend.py").open("a") as source:
        source.write(BROKEN)
    status, outcomes = run("sandgate_conformance", "--backend", "process", "-k", "files_of_any_size")
    assert status == 1
    assert outcomes["test_files_of_any_size_cross_whole[process-0]"] == "passed"
    assert outcomes["test_files_of_any_size_cross_whole[process-3000001]"] == "failure"


@pytest.mark.long
def test_cases_are_skipped_for_what_the_backend_lacks(run):
    options = ["--backend-options", '{"lacks": ["processes"]}', "--lacks", "isolation"]
    chosen = "exit_status or temporary_files or closed_by_default or missing_variable"
    assert run("sandgate_conformance", "--backend", "process", *options, "-k", chosen) == (
        0,
        {
            "test_exit_status_is_reported[process]": "skipped",
            "test_two_sandboxes_share_no_temporary_files[process]": "skipped",
            "test_the_network_is_closed_by_default[process]": "skipped",
            "test_a_missing_variable[process]": "passed",
        },
    )


def test_a_profile_of_a_shared_server_can_be_tested(run, serve):
    server = serve('[profiles.acme]\nbackend = "process"')
    options = ["--backend", "acme", "--server", server.address]
    outcomes = {"test_exit_status_is_reported[acme]": "passed"}
    assert run("sandgate_conformance", *options, "-k", "exit_status") == (0, outcomes)


def test_the_repositorys_own_tests_are_undisturbed(run, repository):
    (repository / "test_own.py").write_text(
        "import sys\n"
        "def test_own(pytestconfig):\n"
        "    assert pytestconfig.getoption('backend') is True\n"
        "    assert not [name for name in sys.modules if name.startswith('sandgate')]"
    )
    assert run("pytest", "--backend") == (0, {"test_own": "passed"})
