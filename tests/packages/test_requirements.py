import subprocess
import sys

import pytest

from executor_server.errors import Reason, ServiceError
from executor_server.packages import requirement_name, to_requirements


@pytest.mark.parametrize(
    ("entry", "requirement"),
    [
        ("numpy.*", "numpy"),
        ("bs4", "beautifulsoup4"),
        ("PIL", "pillow"),
        ("PIL.Image", "pillow"),
        ("sklearn.linear_model.*", "scikit-learn"),
        ("matplotlib.pyplot", "matplotlib"),
        ("mpl_toolkits.mplot3d", "matplotlib"),
        ("google.protobuf", "protobuf"),
        ("google.protobuf.json_format", "protobuf"),
        ("google.cloud.storage.blob", "google-cloud-storage"),
        ("ruamel.yaml", "ruamel-yaml"),
        ("ruamel.yaml.comments", "ruamel-yaml"),
        ("zope.interface", "zope-interface"),
        ("pdfminer.six", "pdfminer-six"),
        ("discord.py", "discord-py"),
        ("Typing_Extensions", "typing-extensions"),
        ("  Pandas [Excel] >= 2, <4 ", "pandas[excel]<4,>=2"),
        ("numpy==2.*", "numpy==2.*"),
        ("some.dotted>=0", "some-dotted>=0"),
        ("bs4==0.0.2", "bs4==0.0.2"),
        ("tomli; python_version<'3.11'", 'tomli; python_version < "3.11"'),
        ("3to2", "3to2"),
    ],
)
def test_an_entry_becomes_a_canonical_requirement(entry, requirement):
    assert to_requirements([entry]) == (requirement,)
    assert to_requirements([requirement]) == (requirement,)


def test_the_standard_library_of_every_version_vanishes():
    entries = ["*", "os.path", "json", "xml.etree.*", "__future__", "cProfile", "binhex", "annotationlib"]
    assert to_requirements([*entries, "distutils", "tomllib", "compression.zstd"]) == ()


def test_the_result_is_sorted_and_has_no_repeats():
    assert to_requirements(["yaml", "PIL", "Pillow", "numpy", "PyYAML"]) == ("numpy", "pillow", "pyyaml")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("https://example.invalid/a.whl", "URLs and paths"),
        ("a @ git+ssh://example.invalid/a", "URLs and paths"),
        ("a@b", "URLs and paths"),
        (".", "URLs and paths"),
        ("../a", "URLs and paths"),
        ("C:\\a", "URLs and paths"),
        ("a-1.0-py3-none-any.whl", "files"),
        ("a.tar.gz", "files"),
        ("requirements.txt", "files"),
        ("--pre", "options"),
        ("-e a", "options"),
        ("a --no-binary a", "options"),
        ("a\nb", "more than one line"),
        ("a\n", "more than one line"),
        ("a; os_name == '${HOME}'", "neither"),
        ("a # b", "neither"),
        ("a b", "neither"),
        ("a\0", "neither"),
        ("nümpy", "neither"),
        ("_private", "neither"),
        ("", "neither"),
        ("a===b", "=="),
    ],
)
def test_anything_else_is_refused(entry, cause):
    with pytest.raises(ServiceError, match=cause) as caught:
        to_requirements(["numpy", entry])
    assert caught.value.reason is Reason.INVALID_ARGUMENT


def test_a_refusal_does_not_repeat_a_password():
    with pytest.raises(ServiceError) as caught:
        to_requirements(["git+https://me:hunter2@example.invalid/a"])
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize("entries", [["a"] * 257, ["a" * 257]], ids=["many", "long"])
def test_the_limits_are_named(entries):
    with pytest.raises(ServiceError, match="limit is 256") as caught:
        to_requirements(entries)
    assert caught.value.reason is Reason.LIMIT_EXCEEDED


def test_one_string_is_not_taken_letter_by_letter():
    with pytest.raises(ServiceError, match="list"):
        to_requirements("numpy")


def test_requirement_name():
    assert requirement_name("Ruamel.YAML[jinja2]>=0.18; os_name == 'posix'") == "ruamel-yaml"


def test_importing_loads_no_http_client():
    code = "import sys, executor_server.packages.pyodide; sys.exit('httpx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
