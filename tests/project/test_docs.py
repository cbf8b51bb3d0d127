"""What the docs name exists, and their tables and configurations fit the code."""

import ast
import functools
import re

import pytest
import trustme

from executor_server import config
from executor_server.app.shared import checked_config, offline_catalog
from tests.released.interface import models
from tests.services import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
FOLDERS = (
    "benchmarks|client|conformance|deploy|docs|examples|executor_server|proto|sandbox_images|scripts|tests"
)
SOURCE_PATH = re.compile(rf"(?<![\w/.-])(?:{FOLDERS}|\.ci)/[\w./-]*")
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCED.sub("", read(page)))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dead_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{path}#{anchor}".rstrip("#")


def dead_paths(page):
    """Paths from the repository's root, in code blocks and between backticks."""
    text = read(page)
    code = [block for _, block in FENCED.findall(text)] + re.findall(r"`([^`\n]*)`", FENCED.sub("", text))
    return [path for path in SOURCE_PATH.findall("\n".join(code)) if not (ROOT / path.rstrip(".")).exists()]


def functions_in(body, prefix=""):
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from functions_in(node.body, f"{prefix}{node.name}::")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + node.name


@functools.cache
def defined_in(path):
    return set(functions_in(ast.parse(read(path)).body)) if (ROOT / path).exists() else set()


def dead_tests(page):
    """A test is named as `FILE::NAME`, or as `NAME` after its file has been."""
    path = "no file"
    for named, test in re.findall(r"`([\w/]+\.py)?(?:::)?((?:Test\w+::)?test_\w+)?`", read(page)):
        path = named or path
        if test and test not in defined_in(path):
            yield f"{path}::{test}"


@every_page
@pytest.mark.parametrize("find", [dead_links, dead_paths, dead_tests])
def test_what_a_page_names_exists(page, find):
    assert list(find(page)) == []


def test_the_checks_find_what_is_dead_and_no_more(tmp_path):
    own = "tests/project/test_docs.py"
    page = tmp_path / "page.md"
    page.write_text(
        "# A title\n[a](page.md#a-title) [b](#other) [c](gone.md) [d](#comment)\n"
        f"`{own}::test_the_readme_lists_every_page` `{own}::test_gone` `test_also_gone` `tests/gone.py`\n"
        "```sh\n# comment\nscripts/stubs && scripts/gone\n```\n"
    )
    assert list(dead_links(page)) == ["#other", "gone.md", "#comment"]
    assert dead_paths(page) == ["scripts/gone", "tests/gone.py"]
    assert list(dead_tests(page)) == [f"{own}::test_gone", f"{own}::test_also_gone"]


def test_the_protocols_page_lists_every_call():
    calls = re.findall(r"rpc (\w+)\(", read("proto/executor_api/v1/service.proto"))
    assert calls and [call for call in calls if f"`{call}`" not in read("docs/extending/protocol.md")] == []


def test_every_promise_names_a_test_or_says_that_it_has_none():
    promises = read("docs/guarantees.md").partition("## Not promised")[0]
    rows = [row for row in re.findall(r"(?m)^\| .*", promises) if not row.endswith("| Tests |")]
    assert rows and [row for row in rows if not re.search(r"\.py::\w+|\*\*Untested\*\*", row)] == []


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in read(README)] == []


def test_every_page_that_the_source_names_exists():
    sources = [
        path
        for folder in (
            "benchmarks",
            "client",
            "conformance",
            "deploy",
            "executor_server",
            "proto",
            "sandbox_images",
        )
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".proto", ".toml", ".yaml")
    ]
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", read(path))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_readmes_figures_are_the_benchmarks():
    table = read(README).partition("## Speed")[2].partition("\n## ")[0]
    figures = re.findall(r"([\d,.]+) (?:ms|MB)\b(?! array)", table)
    measured = re.findall(r"\| ([\d,.]+) ", read("docs/benchmarks.md"))
    assert figures and [figure for figure in figures if figure not in measured] == []


def undescribed(keys, page):
    return [key for key in keys if not re.search(rf"[`.\[]{key}[`.\]]", read(f"docs/operators/{page}.md"))]


def test_every_configuration_key_is_described():
    keys = {key for table in config.Table.__subclasses__() for key in table.model_fields}
    assert undescribed(keys, "configuration") == []


@pytest.mark.parametrize("name", ["wasm", "native", "docker", "jupyter", "kubernetes", "e2b", "modal"])
def test_every_setting_of_a_backend_is_described(name):
    # `modal_settings` fills `create_objects`, and users never write it.
    keys = models()[f"{name} settings"].model_fields.keys() - {"create_objects"}
    if name == "jupyter":
        keys = undescribed(keys, "docker")
    assert undescribed(keys, "clouds" if name in ("e2b", "modal") else name) == []


def test_the_example_configurations_are_valid(tmp_path):
    certificate = trustme.CA().issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "server.key")
    (tmp_path / "secret").write_text("made-up")
    examples = [
        re.sub(r"/run/secrets/\w+", (tmp_path / "secret").as_posix(), block)
        for page in PAGES
        for language, block in FENCED.findall(read(page))
        if language == "toml" and "[profiles." in block
    ]
    assert examples
    for example in examples:
        (tmp_path / "sandgate.toml").write_text(example)
        profile = re.search(r"\[profiles\.(\w+)", example)[1]
        assert list(offline_catalog(checked_config(tmp_path / "sandgate.toml")).pools) == [profile]
    assert list(offline_catalog(checked_config(ROOT / "deploy/sandgate.toml")).pools) == ["docker"]
