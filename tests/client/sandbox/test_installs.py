"""`allow_install`: what the code may ask for, and what becomes of it."""

import time

import pytest

from sandgate import Sandbox, SandboxExecutor, errors
from sandgate.client.session.calls import SessionCalls
from sandgate.sandbox.installs import check_allow_install, permitted
from tests.client.conftest import PROCESS
from tests.packages.loopback import build_wheel
from tests.services import ServerProcess

LISTED = ["Foo-Bar", "httpx[http2]", "PIL"]
PACKAGES = [("alpha", "1.0"), ("alpha", "2.0"), ("beta", "1.0"), ("gamma", "1.0"), ("delta", "1.0")]


@pytest.mark.parametrize(
    ("allowed", "asked", "sent"),
    [
        (LISTED, "foo.bar", "Foo-Bar"),
        (LISTED, "FOO__bar>=1,<2", "Foo-Bar>=1,<2"),
        (LISTED, "httpx[HTTP2]", "httpx[HTTP2]"),
        (LISTED, "pil", "PIL"),
        (True, "ruamel.yaml", "ruamel-yaml"),
    ],
)
def test_a_name_counts_however_it_is_spelt(allowed, asked, sent):
    assert permitted(allowed, [asked]) == [sent]


@pytest.mark.parametrize("asked", ["foo", "foo-bar-2", "httpx[cli]", "foo-bar[x]"])
def test_a_list_refuses_all_else(asked):
    with pytest.raises(PermissionError, match="only: Foo-Bar"):
        permitted(LISTED, ["pil", asked])


@pytest.mark.parametrize(
    "asked", ["pil @ file:///a", "./pil", "-e", "pil\nfoo", "pil --pre", "pil;x", "*", 3]
)
def test_only_a_name_and_versions_can_be_asked_for(asked):
    with pytest.raises(ValueError, match="not a package's name"):
        permitted(True, [asked])


@pytest.mark.parametrize("allowed", [["pandas<3"], ["*"], [1], 1])
def test_a_bad_list_is_refused(allowed):
    with pytest.raises(errors.ConfigurationError, match="allow_install"):
        check_allow_install(allowed)


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    for name, version in PACKAGES:
        filename, data = build_wheel(name, version)
        (wheels / filename).write_bytes(data)
    index = f'[profiles.process.index]\noffline = true\nfind_links = ["{wheels.as_posix()}"]\n'
    tenant = '[tenants.default]\npackages = ["alpha", "beta", "gamma", "absent"]\n'
    with ServerProcess(tmp_path_factory.mktemp("server"), PROCESS + index + tenant) as server:
        yield {"backend": "process", "server": server.address, "allow_install": True}


@pytest.mark.slow
def test_what_the_code_installs_outlasts_its_sandbox(stocked):
    with Sandbox(**stocked, packages=["alpha==1.0"]) as box:
        box.write_file("needs.txt", "beta  # Any.\nabsent; python_version < '3'\n")
        assert box.run("%pip install -q -r needs.txt alpha==2.0").logs == "Installed: beta 1.0, alpha 2.0\n"
        assert box.run("!python -m pip install gamma | tail -1 && echo next").logs.endswith("1.0\nnext\n")
        for line in ("absent", "-i ./wheels delta", "./delta"):
            assert "Nothing was installed" in box.run(f"!pip install {line}").error.message
        assert "needs the name of a package" in box.run("!pip install").error.message
        assert "`!pip install NAME`" in box.run("import delta").error.message
        for lose in (lambda: box.run("import os; os._exit(1)"), box.reset):
            lose()
            assert box.run("!pip install alpha==2.0 beta gamma").logs.startswith("Already installed")
        assert box.run("[name for name in globals() if 'install' in name]").value == []


def test_the_tenants_rules_bind_the_code_too(stocked):
    with Sandbox(**stocked) as box:
        refusal = box.run("!pip install beta Delta").error.message
        assert "Nothing was installed" in refusal and "may not use delta" in refusal
        # The refused request must not stay on the list that each new sandbox gets.
        box.reset()
        found = box.run("from importlib.util import find_spec\nfind_spec('beta'), find_spec('delta')")
        assert found.value == (None, None)


@pytest.mark.slow
def test_an_install_does_not_count_towards_the_timeout(stocked, monkeypatch):
    install = SessionCalls.install
    with SandboxExecutor(**stocked, timeout=5) as executor:
        monkeypatch.setattr(SessionCalls, "install", lambda *given: time.sleep(5.5) or install(*given))
        assert executor("!pip install beta").logs == "Installed: beta 1.0\n"
        assert executor.installed_packages == ["beta"]
