"""`pip install` among other shell commands, with processes and without."""

import zipfile

import pytest

HAVE = "Already installed: have 1\n"
REFUSED = "absent cannot be installed from inside"


def with_package(peer):
    folder = peer.workspace.parent / "packages"
    (folder / "have-1.dist-info").mkdir(parents=True, exist_ok=True)
    peer.open(paths=[str(folder)])
    return peer


@pytest.fixture
def shell(guest):
    return with_package(guest)


@pytest.fixture
def no_shell(inline):
    return with_package(inline)


@pytest.fixture(params=["shell", "no_shell"])
def either(request, python):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("line", "logs"),
    [
        ("!pip install have && echo hi", HAVE + "hi\n"),
        ("%pip install have&&echo hi", HAVE + "hi\n"),
        ("!pip install have;echo hi", HAVE + "hi\n"),
        ("!pip install have | tr a-z A-Z", HAVE.upper()),
        ("!pip install have & wait; echo hi", HAVE + "hi\n"),
        ("!echo hi && python3 -m pip install -q have", "hi\n" + HAVE),
        ("!x=hi; pip install have; echo $x", HAVE + "hi\n"),
        ("!(A=1 pip install have) && echo hi", HAVE + "hi\n"),
        ("!if pip install absent 2>/dev/null; then echo yes; else echo no; fi", "no\n"),
        ("!pip install absent >/dev/null 2>&1 || echo instead", "instead\n"),
        ("!pip install have > log 2>&1 && echo hi && cat log", "hi\n" + HAVE),
        ("!pip install have>=1 && ls | grep -c =", HAVE + "0\n[exit status 1]\n"),
        ("""!pip install "have>=1; os_name != '&&'" && echo 'a; b'""", HAVE + "a; b\n"),
        ("!false && pip install absent", "[exit status 1]\n"),
        ("!echo 'a; pip install have' pip install have", "a; pip install have pip install have\n"),
        ("!echo hi # ; pip install have", "hi\n"),
        ("%%bash\necho hi\npip install \\\n  have\necho bye", "hi\n" + HAVE + "bye\n"),
        ("%%bash\ncat <<'END'\npip install have\nEND\npip install have", "pip install have\n" + HAVE),
        ("%%bash\npip install have <<END\nEND\necho hi", HAVE + "hi\n"),
        ("lines = !pip install have && echo hi\nprint(lines[1:])", "['hi']\n"),
        ("!echo 'pip() { echo own; }' > activate; . ./activate; pip install have", "own\n"),
    ],
)
def test_every_command_of_a_line_runs(shell, line, logs):
    shell.value(line)
    assert shell.logs == logs


@pytest.mark.parametrize(
    ("line", "logs"),
    [
        ("!pip install have && pip install have", HAVE * 2),
        ("!pip install have || echo no", HAVE),
        ("!pip install have || echo no | cat; pip install have;", HAVE * 2),
        ("!pip install have<2,>=1 # && echo no", HAVE),
        ("name = 'have'\n!{sys.executable} -m pip install {name}", HAVE),
    ],
)
def test_line_that_reaches_only_installs_needs_no_processes(either, line, logs):
    either.value(line)
    assert either.logs == logs


@pytest.mark.parametrize(
    "line",
    [
        "%pip install absent>=1",
        "!pip install absent && echo hi",
        "!pip install absent > /dev/null 2>&1",
        "!pip install have && pip install absent && echo hi",
    ],
)
def test_line_that_ends_on_a_failed_install_fails_the_step(either, line):
    assert REFUSED in either.error(line) and "hi\n" not in either.logs


def test_failed_install_is_reported_when_the_line_goes_on(either):
    either.value("!pip install absent || pip install have")
    assert REFUSED in either.logs and HAVE in either.logs


@pytest.mark.parametrize(
    "line",
    [
        "!echo hi",
        "!pip install have && echo hi",
        "!pip install have; echo hi",
        "!pip install absent || echo hi",
        "!echo hi && pip install have",
    ],
)
def test_command_that_needs_a_process_is_named_and_not_dropped(no_shell, line):
    assert "`echo hi` was not run. This sandbox cannot start processes" in no_shell.error(line)


def test_filters_of_pips_output_are_named_where_they_cannot_run(no_shell):
    no_shell.value("!pip install have 2>&1 >log | tail -1")
    assert no_shell.logs.startswith(HAVE) and ">log" in no_shell.logs and "| tail -1" in no_shell.logs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "logs"),
    [
        ("%pip install --no-index --find-links=wheels demo", "Installed: demo\n"),
        (
            "!cd wheels && pip install --no-index --find-links=. demo>=1 && {sys.executable} -m demo",
            "Installed: demo\nimported\n",
        ),
    ],
)
def test_pip_itself_runs_where_there_is_a_network(fresh, line, logs):
    if not fresh.value("import importlib.util\nbool(importlib.util.find_spec('pip'))"):
        pytest.skip("this Python has no pip")
    (fresh.workspace / "wheels").mkdir()
    with zipfile.ZipFile(fresh.workspace / "wheels/demo-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("demo.py", "v = 1\nprint('imported')")
        wheel.writestr("demo-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1\n")
        wheel.writestr("demo-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("demo-1.dist-info/RECORD", "")
    assert "cannot be installed from inside" in fresh.error(line)
    fresh.open(network=True)
    fresh.value(line)
    assert fresh.logs.endswith(logs) and fresh.value("import demo\ndemo.v") == 1
    assert "pip could not install other" in fresh.error(line.replace("demo", "other"))
