"""`pip install` is true about versions, and a missing package gets the caller's remedy."""

import itertools
import zipfile

import pytest
from packaging.specifiers import Specifier

from sandbox_images.guest.steps.notebook.requirements import _allows

METADATA = """Name: have
Provides-Extra: near
Provides-Extra: far
Provides-Extra: all
Requires-Dist: other>=1; extra == "near"
Requires-Dist: absent; extra == "near" and (python_version < "3" or sys_platform == "win32")
Requires-Dist: absent; extra == 'far'
Requires-Dist: have[near,far]; extra == "all"
"""
FILES = {
    "met.txt": "#\nhave==3.1.2 \\\n  --hash=sha256:00\n-r met.txt\n--index-url wheels\nother  # Any.\n",
    "old.txt": "have<2\n",
    "sub/met.txt": "-r ../old.txt\n",
}


@pytest.fixture(scope="module")
def stocked(guest):
    folder = guest.workspace.parent / "packages"
    for name in ("have-3.1.2", "other-1.0"):
        (folder / f"{name}.dist-info").mkdir(parents=True)
    (folder / "have-3.1.2.dist-info/METADATA").write_text(METADATA)
    (guest.workspace / "sub").mkdir()
    for name, text in FILES.items():
        (guest.workspace / name).write_text(text)
    guest.open(paths=[str(folder)])
    return guest


@pytest.mark.parametrize(
    "arguments",
    [
        "have==3.1.2",
        "'have>=3,<4' other",
        "have[near]",
        "-qr met.txt",
        "--requirement=met.txt",
        "--index-url wheels --timeout 5 -f wheels have",
        "have 'absent; python_version < \"3\"'",
    ],
)
def test_a_requirement_that_is_met_is_already_installed(stocked, arguments):
    stocked.value(f"!pip install {arguments}")
    assert stocked.logs.startswith("Already installed: have 3.1.2")


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("pip install 'have==1.5.3'", "have==1.5.3 cannot be installed"),
        ("pip install -U have<3", "The sandbox has have 3.1.2."),
        ("conda install -y -c channel have=1.5", ": have=1.5 cannot be installed"),
        ("pip install have[far]", "have[far] cannot"),
        ("pip install have[all]", "have[all] cannot"),
        ("pip install have[unknown]", "have[unknown] cannot"),
        ("pip install -rold.txt", "have<2 cannot"),
        ("pip install -c old.txt have", "have<2 cannot"),
        ("cd sub && pip install -r met.txt", "have<2 cannot"),
        ("pip install -r have", "have could not be read"),
        ("pip install -e have", "-e have cannot"),
        ("pip install 'have @ file:///have.whl'", "cannot be installed"),
    ],
)
def test_any_other_is_an_error(stocked, line, problem):
    assert problem in stocked.error(f"!{line}") and "Already" not in stocked.logs


def test_an_upgrade_that_cannot_be_made_is_not_passed_over_in_silence(stocked):
    stocked.value("%pip install -qU have")
    assert "Nothing was upgraded" in stocked.logs


def test_versions_compare_as_in_packaging():
    versions = ["1", "1.5", "1.5.0", "1.5.3", "1.10", "2.0rc1", "2.0.dev1", "2.0", "2.0.post1", "1!0.1"]
    clauses = [sign + each for sign in ("==", "!=", "<", "<=", ">", ">=") for each in versions]
    clauses += ["~=1.5", "~=1.5.1", "==1.*", "!=1.5.*", "==2.0+cpu"]
    for clause, version in itertools.product(clauses, [*versions, "2.0+cpu"]):
        assert _allows(clause, version) == Specifier(clause).contains(version, prereleases=True), (
            clause,
            version,
        )


@pytest.mark.slow
def test_pip_installs_the_version_asked_for_or_says_why_it_is_not_in_use(fresh):
    if not fresh.value("import importlib.util\nbool(importlib.util.find_spec('pip'))"):
        pytest.skip("this Python has no pip")
    for version in (1, 2):
        with zipfile.ZipFile(fresh.workspace / f"demo-{version}-py3-none-any.whl", "w") as wheel:
            info = f"demo-{version}.dist-info"
            wheel.writestr("demo.py", f"version = {version}")
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: demo\nVersion: {version}\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
    fresh.open(network=True)
    install = "%pip install --no-index -f . "
    assert fresh.value(f"{install}demo\n{install}demo==1\nimport demo\ndemo.version") == 1
    assert "has already imported version 1" in fresh.error(f"{install}-U demo")


TRY = "try:\n    import absent\nexcept ImportError as error:\n    "


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import absent", "absent"),
        (TRY + "raise ImportError('No engine.') from error", "absent"),
        (TRY + "raise ImportError('No engine.') from None", "absent"),
        (TRY + "raise RuntimeError('Plots need absent.')", "absent"),
        ("raise ImportError(\"Missing optional dependency 'absent'.  Use pip.\")", "absent"),
        ("raise ValueError('Export needs it:\\n  $ pip install --upgrade absent')", "absent"),
        ("raise ModuleNotFoundError('This requires a parquet engine.')", "What this needs"),
        (TRY + "1 / 0", None),
        ("from os import install", None),
        ("import os.absent", None),
    ],
)
def test_a_missing_dependency_gets_a_hint(guest, code, name):
    hint = guest.error(code).partition("\nHint: ")[2].partition(". Use")[0]
    assert hint == (
        f"{name} is not installed; the user can add it with the InstallPackages call" if name else ""
    )
