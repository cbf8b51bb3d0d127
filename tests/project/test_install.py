"""Each way of installing gives, in an empty environment outside the checkout, an agent that runs."""

import shlex
import subprocess
import sys
import tomllib
import zipfile

import httpx
import pytest
from uv import find_uv_bin

from tests.project.test_demo import right_answer, run_demo
from tests.services import ROOT

PAGE = ROOT / "client/sandgate/cli/console/page"


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *arguments], check=True)


def build(source, folder):
    uv("build", "--wheel", "--out-dir", folder, source)
    (wheel,) = folder.glob("*.whl")
    page = {path.relative_to(ROOT / "client").as_posix() for path in PAGE.rglob("*.*")}
    with zipfile.ZipFile(wheel) as archive:
        assert page <= set(archive.namelist())
    return wheel


def install(what, folder):
    uv("venv", "--no-project", "--python", sys.executable, folder / "env")
    python = folder / "env/bin/python"
    uv("pip", "install", "--python", python, "--constraint", ROOT / "constraints.txt", what)
    return python


@pytest.mark.slow
def test_wheel_with_an_empty_cache(tmp_path):
    python = install(build(ROOT, tmp_path), tmp_path)
    assert run_demo(python, tmp_path, SANDGATE_CACHE_DIR=str(tmp_path / "cache")).endswith(right_answer())


@pytest.mark.long
def test_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    assert run_demo(install(f"git+{ROOT.as_uri()}", tmp_path), tmp_path).endswith(right_answer())


@pytest.mark.long
def test_client_wheel_has_no_server_and_uses_a_shared_one(tmp_path, serve):
    wheel = build(ROOT / "deploy/client", tmp_path)
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"sandgate", "executor_api"}
    assert not [name for name in names if name.endswith(".pyc")]
    python = install(wheel, tmp_path)
    assert not python.with_name("deno").exists()
    address = serve().address
    assert run_demo(python, tmp_path, SANDGATE_SERVER=address).endswith(right_answer())
    with pytest.raises(AssertionError, match="SANDGATE_SERVER"):
        run_demo(python, tmp_path)

    console = [python.with_name("sandgate"), "console", "--server", address]
    refusal = subprocess.run(console, capture_output=True, text=True, timeout=240).stderr
    libraries = shlex.split(refusal.partition("`sandgate[console]`, run: pip install ")[2])
    uv("pip", "install", "--python", python, "--constraint", ROOT / "constraints.txt", *libraries)
    with subprocess.Popen(console, stdout=subprocess.PIPE, text=True) as process:
        try:
            page = httpx.get(process.stdout.readline().strip(), trust_env=False, timeout=60)
        finally:
            process.kill()
    assert page.content == (PAGE / "index.html").read_bytes()


def test_the_two_wheels_agree():
    whole, client = (
        tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
        for folder in (".", "deploy/client")
    )
    assert client["version"] == whole["version"] and set(client["dependencies"]) <= set(whole["dependencies"])
    assert client["classifiers"] == whole["classifiers"]
    frameworks = {path.parent.name for path in (ROOT / "client/sandgate/adapters").glob("*/__init__.py")}
    # smolagents is a dependency of both.
    extras = {name.replace("_", "-") for name in frameworks - {"smolagents"}} | {"console", "mcp"}
    assert client["optional-dependencies"].keys() == extras
    for extra, libraries in client["optional-dependencies"].items():
        assert set(libraries) - set(whole["dependencies"]) == set(whole["optional-dependencies"][extra])
    del whole["entry-points"]["sandgate.backends"]
    assert client["entry-points"] == whole["entry-points"]
