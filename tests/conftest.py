"""Fixtures for every test. A test that uses `backend`, even through another fixture, runs on each one."""

import contextlib
import importlib
import itertools
import os
import sys
from pathlib import Path

import pytest

import tests.clouds.seal  # noqa: F401 - keeps the cloud SDKs from their real hosts
from tests.services import ServerProcess

HERE = Path(__file__).parent
QUICK_FOLDERS = {"client", "clouds", "codec", "dropin", "guest", "network", "packages", "server"}
BACKENDS = {
    path.stem: importlib.import_module(f"tests.backends.{path.stem}")
    for path in sorted((HERE / "backends").glob("[a-z]*.py"))
}

# No test reaches a CDN, or a server that the developer's own environment names.
os.environ["SANDGATE_PYODIDE_URL"] = "off"
for name in ("SANDGATE_SERVER", "SANDGATE_TOKEN", "SANDGATE_CONFIG"):
    os.environ.pop(name, None)
sys.path.append(str(HERE / "plugin"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE / "plugin")]))


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        choices=list(BACKENDS),
        help="run all cases on this one; can repeat",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "native: needs processes or compiled packages in the sandbox")
    config.addinivalue_line("markers", "isolation: needs a sandbox that really isolates, unlike a stand-in")
    config.addinivalue_line("markers", "portable: costly, and about the client or guest, not the backend")


def is_left_out(item):
    backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
    return item.get_closest_marker("portable") and backend not in ("wasm", "docker")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("backend"):
        config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
        items[:] = [item for item in items if not is_left_out(item)]
    # Workers take whole files in this order, so the quick ones come last and all finish together.
    items.sort(key=lambda item: item.path.parent.name in QUICK_FOLDERS)


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    names = metafunc.config.getoption("backend") or [
        name for name, module in BACKENDS.items() if getattr(module, "DEFAULT", True)
    ]
    for marker, ability in (("native", "NATIVE"), ("isolation", "ISOLATED")):
        if metafunc.definition.get_closest_marker(marker):
            names = [name for name in names if getattr(BACKENDS[name], ability)]
    metafunc.parametrize("backend", names, indirect=True, scope="module")


@pytest.fixture(scope="session")
def arguments_for(tmp_path_factory):
    """Give the arguments of SandboxExecutor for a backend's name, setting that backend up once."""
    ready = {}
    with contextlib.ExitStack() as stack:

        def arguments(name):
            if name not in ready:
                ready[name] = stack.enter_context(BACKENDS[name].available(tmp_path_factory.mktemp(name)))
            return ready[name]

        yield arguments


@pytest.fixture(scope="module")
def backend(request, arguments_for):
    """The name of the backend under test."""
    arguments_for(request.param)
    return request.param


@pytest.fixture
def bare(backend, arguments_for):
    """Make executors that have been sent nothing."""
    from sandgate import SandboxExecutor

    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(SandboxExecutor(**{**arguments_for(backend), **options}))


def equip(executor, *tools):
    from smolagents import FinalAnswerTool

    executor.send_tools({"final_answer": FinalAnswerTool()} | {tool.name: tool for tool in tools})
    return executor


@pytest.fixture
def make(bare):
    """Make executors that hold `final_answer` and the given tools."""
    return lambda *tools, **options: equip(bare(**options), *tools)


@pytest.fixture(scope="module")
def shared(backend, arguments_for):
    """One executor, holding `final_answer`, for all of a module's tests that do it no harm."""
    from sandgate import SandboxExecutor

    with SandboxExecutor(**arguments_for(backend)) as executor:
        yield equip(executor)


@pytest.fixture
def scripted():
    from tests.scripted import ScriptedModel

    return ScriptedModel


@pytest.fixture
def agent(bare, scripted):
    """Make a stock CodeAgent that plays the given pieces of code."""
    from smolagents import CodeAgent

    def build(*snippets, tools=(), **options):
        return CodeAgent(list(tools), scripted(*snippets), executor=bare(), verbosity_level=-1, **options)

    return build


@pytest.fixture
def serve(tmp_path):
    """Start shared servers from TOML text; see ServerProcess."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:
        yield lambda config="", **options: stack.enter_context(
            ServerProcess(tmp_path / f"server{next(numbers)}", config, **options)
        )
