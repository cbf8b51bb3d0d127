"""Which backends a test runs on, and which tier it belongs to. Both follow from the test and its markers."""

from sandgate_conformance.plugin import marked
from tests.backends import native
from tests.services import ROOT

# A test belongs to the first tier that its marker, backend, fixtures or folder name, or else to the last.
TIERS = {
    "frameworks": "needs the environment that has the agent frameworks",
    "long": "takes so much processor time that CI leaves it out",
    "kubernetes": "needs the cluster",
    "docker": "needs a Docker engine",
    "slow": "needs no service, but takes seconds of processor time or needs a program other than Python",
    "quick": "runs in `make test`",
}
TIER_OF_BACKEND = {
    "kubernetes": "kubernetes",
    "docker": "docker",
    "jupyter": "docker",
    "e2b": "slow",
    "modal": "slow",
}
TIER_OF_FIXTURE = {"docker": "docker", "engine": "docker"}
TIER_OF_FOLDER = {
    "frameworks": "frameworks",
    "more_frameworks": "long",
    "kubernetes": "kubernetes",
    "docker": "docker",
    "browser": "slow",
    "clouds": "slow",
    "jupyter": "slow",
}
# By backend, the folders, files and tests that are in the long tier. Another backend runs them in CI.
LONG_ON = {
    "docker": {
        "cli",
        "dropin",
        "test_arrays_and_frames_bring_their_packages",
        "test_plots_come_back_as_images_also_after_an_error",
        "test_shown_plots_and_images_come_back",
    },
    "jupyter": {
        "test_agent.py",
        "test_checkpoints.py",
        "test_commands.py",
        "test_exact_checkpoints.py",
        "test_network.py",
        "test_packages.py",
        "test_processes.py",
        "test_usage.py",
        "test_memory_limit_is_named",
        "test_step_that_will_not_stop_is_replaced_with_its_tools_and_sent_variables",
    },
    "kubernetes": {
        "state",
        "test_agent.py",
        "test_output.py",
        "test_step_that_will_not_stop_is_replaced_with_its_tools_and_sent_variables",
    },
    "modal": {"state", "tools"},
}

# What `--portable` runs. It uses Wasm alone, and no signal, terminal, shell script or /proc.
PORTABLE = [
    ROOT / path
    for path in (
        "conformance",
        "tests/cli/test_text.py",
        "tests/client/sandbox/test_windows_names.py",
        "tests/codec",
        "tests/network/test_rule.py",
        "tests/packages/test_requirements.py",
        "tests/project/test_imports.py",
        "tests/properties/test_codec.py",
        "tests/released/test_saved_agent.py",
        "tests/wasm/test_confinement.py",
        "tests/wasm/test_runtime.py",
    )
]
NOT_PORTABLE = {
    "test_a_sandbox_tool_sees_none_of_the_hosts_files": "on Windows, os.path.exists has no source to send",
}


def may_be_portable(path):
    return any(path.is_relative_to(listed) or listed.is_relative_to(path) for listed in PORTABLE)


def is_portable(item):
    """A listed file runs whole, whatever its tests cost. Of a listed folder, only the quick tests run."""
    listed = item.path in PORTABLE or (may_be_portable(item.path) and tier_of(item) == "quick")
    return listed and item.originalname not in NOT_PORTABLE


def tier_of(item):
    # A parameter names a backend only in a test that sets backends up.
    sets_up = hasattr(item, "callspec") and "arguments_for" in item.fixturenames
    chosen = [value for value in item.callspec.params.values() if isinstance(value, str)] if sets_up else []
    place = {item.path.parent.name, item.path.name, item.originalname}
    named = {
        *(marker.name for marker in item.iter_markers()),
        item.get_closest_marker("heavy_packages") and "slow",
        *map(TIER_OF_BACKEND.get, chosen),
        *("long" for name in chosen if LONG_ON.get(name, set()) & place),
        *map(TIER_OF_FIXTURE.get, item.fixturenames),
        TIER_OF_FOLDER.get(item.path.parent.name),
    }
    return next((tier for tier in TIERS if tier in named), "quick")


def backends_for(item, able):
    """Choose among the backends that are able to run a conformance case. `--every-case` takes them all."""
    if marked(item, "only_on"):
        return able
    if item.get_closest_marker("heavy_packages"):
        # The install routes: streamed wheels, Pyodide's packages and an image's layer.
        return {"process", "wasm", "docker"}.intersection(able)
    # The native backend has the same driver as a plain process, and starts sooner.
    spare = "process" if "native" in able and not native.problem() else "native"
    if item.get_closest_marker("transport"):
        # Where bubblewrap cannot work, the native backend's cases stay, to skip or fail with the remedy.
        return [name for name in able if name == "native" or name != spare]
    if item.get_closest_marker("client"):
        groups = [("native", "process", "wasm", "docker")]
    else:
        # The guest's drivers. Docker has the same one as a plain process.
        groups = [("native", "process", "docker"), ("wasm",), ("jupyter",)]
    return {next((name for name in group if name in able and name != spare), None) for group in groups}
