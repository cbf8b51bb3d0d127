import dataclasses
import hashlib
import io
import tarfile
import zipfile

import pytest

from executor_server.packages import Target
from tests.packages.asking import LINUX, WASM, failure, versions, wheels
from tests.packages.loopback import WASM_TAG, build_wheel


async def test_dependencies_extras_and_markers_are_followed(index, store):
    requires = ["base<2", "old; python_version < '3.10'", "plots; extra == 'plot'"]
    index.add("app", "1.0", requires, extras=["plot"])
    for name, version in [("base", "1.5"), ("base", "2.0"), ("old", "1.0"), ("plots", "1.0")]:
        index.add(name, version)
    assert await versions(store(), "app[plot]") == {"app": "1.0", "base": "1.5", "plots": "1.0"}
    older = dataclasses.replace(LINUX, python="3.9.19")
    assert await versions(store(), "app", target=older) == {"app": "1.0", "base": "1.5", "old": "1.0"}
    assert await versions(store(), "app; sys_platform == 'win32'") == {}


@pytest.mark.parametrize(
    ("python", "platform", "libc", "tag"),
    [
        ("3.12.4", "linux-x86_64", "glibc 2.36", "cp312-cp312-manylinux_2_28_x86_64"),
        ("3.12.4", "linux-x86_64", "glibc 2.99", "cp312-cp312-manylinux_2_39_x86_64"),
        ("3.12.4", "linux-x86_64", "glibc 2.27", "cp312-cp312-manylinux_2_17_x86_64"),
        ("3.12.4", "linux-x86_64", "", "cp312-cp312-manylinux_2_17_x86_64"),
        ("3.12.4", "linux-x86_64", "musl", "cp312-cp312-musllinux_1_2_x86_64"),
        ("3.12.0rc1", "linux-aarch64", "glibc 2.36", "cp312-cp312-manylinux_2_17_aarch64"),
        ("3.9.2", "linux-x86_64", "glibc 2.31", "cp39-cp39-manylinux_2_17_x86_64"),
        ("3.14.2", "emscripten-5.0.3-wasm32", "", WASM_TAG),
    ],
)
async def test_the_wheel_is_the_targets_own(index, store, python, platform, libc, tag):
    platforms = [f"manylinux_2_{minor}_x86_64" for minor in (17, 28, 39)]
    platforms += ["musllinux_1_2_x86_64", "manylinux_2_17_aarch64"]
    for each in (*(f"cp312-cp312-{p}" for p in platforms), "cp39-cp39-manylinux_2_17_x86_64", WASM_TAG):
        index.add("fast", "1.0", tag=each)
    [wheel] = await wheels(store(), "fast", target=Target(python, platform, libc, {}))
    assert wheel.path.name == f"fast-1.0-{tag}.whl"
    assert tag in zipfile.ZipFile(wheel.path).read("fast/__init__.py").decode()
    assert wheel.sha256 == hashlib.sha256(wheel.path.read_bytes()).hexdigest()


async def test_a_wheel_keeps_its_scripts_and_data(index, store):
    files = {
        "tool-1.0.data/scripts/run": "#!python\nprint(1)\n",
        "tool-1.0.data/data/share/tool/a.txt": "shared",
        "tool-1.0.dist-info/entry_points.txt": "[console_scripts]\ntool = tool:main\n",
        "tool.pth": "extra\n",
    }
    original = zipfile.ZipFile(io.BytesIO(index.files[index.add("tool", "1.0", files=files)]))
    [wheel] = await wheels(store(), "tool")
    fetched = zipfile.ZipFile(wheel.path)
    assert sorted(fetched.namelist()) == sorted(original.namelist())
    assert {name: fetched.read(name).decode() for name in files} == files


async def test_a_prerelease_is_taken_only_if_nothing_else_fits(index, store):
    index.add("fast", "1.0", tag="cp312-cp312-manylinux_2_17_x86_64")
    index.add("fast", "2.0rc1")
    assert await versions(store(), "fast") == {"fast": "1.0"}
    assert await versions(store(), "fast", target=WASM) == {"fast": "2.0rc1"}


async def test_progress_names_each_download(index, store):
    index.add("app", "1.0", ["base"])
    index.add("base", "1.0")
    seen = []
    await store().resolve(["app"], LINUX, lambda activity, fraction: seen.append(activity))
    assert seen == ["Resolving app", "Fetching app", "Fetching base"]


class TestInstalled:
    @pytest.fixture(autouse=True)
    def packages(self, index):
        index.add("app", "1.0", ["base>=1"])
        index.add("needy", "1.0", ["base>=2"])
        index.add("picky", "1.0", ["base<3", "plots; extra == 'plot'"], extras=["plot"])
        index.add("plots", "1.0")
        for version in ("1.0", "2.0", "3.0"):
            index.add("base", version)

    async def test_nothing_is_asked_if_all_is_there(self, index, store):
        assert await versions(store(), "app", "base<2", installed={"App": "1.0", "base": "1.0"}) == {}
        assert index.requests == []

    @pytest.mark.parametrize("version", ["1.0", "1.5+built.here", "4.0.dev1"])
    async def test_what_fits_is_kept_even_if_the_index_lacks_it(self, store, version):
        assert await versions(store(), "app", installed={"base": version}) == {"app": "1.0"}

    async def test_what_does_not_fit_is_replaced(self, store):
        assert await versions(store(), "needy", installed={"base": "1.0"}) == {"needy": "1.0", "base": "3.0"}

    async def test_a_replacement_suits_the_other_requirements(self, store):
        installed = {"base": "1.0", "picky": "1.0", "inhouse": "7"}
        found = await versions(store(), "needy", "picky", "inhouse", installed=installed)
        assert found == {"needy": "1.0", "base": "2.0"}

    async def test_an_extra_of_an_installed_package_is_added(self, store):
        assert await versions(store(), "picky[plot]", installed={"picky": "1.0", "base": "1.0"}) == {
            "plots": "1.0"
        }

    async def test_odd_entries_count_as_absent(self, store):
        installed = {"base": 'x"\n', "../a": "1", "--pre": "1", "a\nb": "1", "c": None, "d" * 500: "1"}
        assert await versions(store(), "app", installed=installed) == {"app": "1.0", "base": "3.0"}


@pytest.mark.parametrize(
    "change",
    [
        {"python": "2.7.18"},
        {"python": "3.12 --no-binary"},
        {"python": None},
        {"platform": "linux-s390x"},
        {"platform": "x" * 10_000},
        {"libc": "glibc 2.5"},
        {"libc": "--verbose"},
        {"installed": ["a"]},
        {"installed": {f"p{n}": "1" for n in range(5001)}},
    ],
    ids=lambda change: str(change)[:30],
)
async def test_an_unusable_target_is_refused(index, store, change):
    *_, message = await failure(store(), "app", target=dataclasses.replace(LINUX, **change))
    assert len(message) < 400
    assert index.requests == []


class TestNoCodeRuns:
    @pytest.fixture
    def source(self, index, tmp_path):
        """A source package whose build would leave a mark."""
        data = io.BytesIO()
        files = {
            "pyproject.toml": '[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]\n',
            "b.py": f"open({str(tmp_path / 'built')!r}, 'w').close()\n",
        }
        with tarfile.open(fileobj=data, mode="w:gz") as archive:
            for name, text in files.items():
                member = tarfile.TarInfo(f"source-2.0/{name}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        yield index.add_file("source", "source-2.0.tar.gz", data.getvalue())
        assert not (tmp_path / "built").exists()
        assert not any("tar.gz" in request for request in index.requests)

    async def test_a_source_package_is_refused(self, index, store, source):
        index.add("app", "1.0", ["source"])
        package, why, message = await failure(store(), "app")
        assert (package, why) == ("source", "no_wheel")
        assert "source (needed by app)" in message

    async def test_an_older_wheel_is_taken_before_a_newer_source(self, index, store, source):
        index.add("source", "1.0")
        assert await versions(store(), "source") == {"source": "1.0"}

    async def test_a_dependency_on_the_url_of_a_source_is_refused(self, index, store, source):
        index.add("app", "1.0", [f"source @ {index.address}{source}"])
        *_, message = await failure(store(), "app")
        assert "URL" in message

    async def test_a_dependency_on_the_url_of_a_wheel_is_refused(self, index, store):
        filename, data = build_wheel("other", "1.0")
        index.files[f"/elsewhere/{filename}"] = data
        index.add("app", "1.0", [f"other @ {index.address}/elsewhere/{filename}"])
        *_, message = await failure(store(), "app")
        assert "URL" in message
        assert not any("elsewhere" in request for request in index.requests)

    async def test_start_up_files_and_modules_are_not_run(self, index, store, tmp_path):
        code = f"import pathlib; pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        index.add("app", "1.0", files={"a.pth": code, "sitecustomize.py": code, "app/__init__.py": code})
        assert await versions(store(), "app") == {"app": "1.0"}
        assert not (tmp_path / "ran").exists()


class TestFailures:
    @pytest.fixture(autouse=True)
    def packages(self, index):
        index.add("app", "1.0", ["base<2"])
        index.add("other", "1.0", ["base>=2"])
        index.add("broken", "1.0", ["absent>=1"])
        index.add("native", "1.0", tag="cp312-cp312-manylinux_2_17_x86_64")
        index.add("windows", "1.0", tag="cp312-cp312-win_amd64")
        index.add("future", "1.0", python=">=3.99")
        index.add("base", "1.0")
        index.add("base", "2.0")

    @pytest.mark.parametrize(
        ("requirements", "package", "why", "words"),
        [
            (["app", "absent"], "absent", "not_found", "no such package"),
            (["absent-timeout"], "absent-timeout", "not_found", "no such package"),
            (["app", "broken"], "absent", "not_found", "absent (needed by broken)"),
            (["app", "windows"], "windows", "no_wheel", "no wheel for Python 3.12.4"),
            (["base>9"], "base", "no_version", "base>9"),
            (["base==1.5"], "base", "no_version", "base==1.5"),
            (["future"], "future", "no_version", "3.99"),
            (["app", "other"], "app", "conflict", "base<2"),
        ],
    )
    async def test_the_package_and_the_cause_are_named(self, store, requirements, package, why, words):
        found = await failure(store(), *requirements)
        assert found[:2] == (package, why)
        assert words in found[2]
        assert "docker" not in found[2]

    async def test_for_wasm_another_backend_is_named(self, store):
        package, why, message = await failure(store(), "native", target=WASM)
        assert (package, why) == ("native", "no_wheel")
        assert '"native" or "docker"' in message

    async def test_a_closed_index(self, index, store):
        index.close()
        assert (await failure(store(), "app"))[:2] == ("app", "unreachable")

    async def test_a_failing_index(self, index, store):
        index.status = 503
        assert (await failure(store(), "app"))[:2] == ("app", "unreachable")

    async def test_a_wheel_that_is_not_the_one_listed(self, index, store, cache_dir):
        filename, data = build_wheel("base", "2.0", files={"base/more.py": ""})
        index.files[f"/files/{filename}"] = data
        package, why, message = await failure(store(), "base")
        assert (package, why) == ("base", "unusable")
        assert "Hash mismatch" in message
        assert list(cache_dir.rglob("*.whl")) == []
