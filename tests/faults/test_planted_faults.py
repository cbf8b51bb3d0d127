"""Makes a real `Sandbox` break one promise at a time, and expects the fault run to record and name that.

The other tests of the judge write its history themselves, so they cannot show that a project sees a fault.
"""

import contextlib
import os
import random
import shutil

import pytest

from sandgate import Sandbox
from sandgate_conformance.keyed_site import VALUE
from tests.backends import native
from tests.faults import in_sandbox
from tests.faults.history import read_events, violations
from tests.faults.project import WEIGHTS, Project
from tests.faults.secret_site import exposures, noting_site
from tests.faults.worker import Worker
from tests.services import ServerProcess

pytestmark = pytest.mark.long

CONFIG = """
telemetry = { log_level = "debug", log_code = true }
profiles.native = { backend = "native", private_addresses = ["127.0.0.1"] }
"""
BACK = ["edit", "checkpoint", "edit", "restore"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    native.require()
    with ServerProcess(tmp_path_factory.mktemp("server"), CONFIG) as server:
        yield server


@pytest.fixture
def judge(server, tmp_path):
    """Have a project take these actions, and return the violations."""

    def judge(actions):
        earlier = len(server.log)
        with noting_site(tmp_path) as site:
            worker = Worker("w", server.address, site.host, "project:native", tmp_path)
            project = Project(worker, random.Random(0), "native", tmp_path)
            project.recover, project.pause = False, lambda: 0
            assert worker.call("start", project.start, profile="native") == "ok"
            with project.box:
                for action in actions:
                    project.act(action)
                    project.call(project.look)
            os.close(worker.history)
        history = (tmp_path / "history").read_text()
        texts = {"the history": history, "the log": server.log[earlier:]}
        return "\n".join([*violations(read_events(history)), *exposures(texts)])

    return judge


# Each fault stands in for a method of `Sandbox`, which it gets as `real`.


def command_runs_twice(real, box, arguments, **options):
    real(box, arguments)
    return real(box, arguments, **options)


def one_tool_call_runs_twice(real, box, *arguments, tools, **options):
    def effect(token, part):
        if part == 3:
            tools["effect"](token, part)
        return tools["effect"](token, part)

    real(box, *arguments, tools={"effect": effect}, **options)


def restore_spares_a_file(real, box, checkpoint):
    newer = box.read_file(f"{in_sandbox.STATE}/a")
    left_out = real(box, checkpoint)
    box.write_file(f"{in_sandbox.STATE}/a", newer)
    return left_out


def restore_does_nothing(real, box, checkpoint):
    return []


def fork_is_the_original(real, box):
    return contextlib.nullcontext(box)


def sandbox_loses_its_edits(real, box):
    box.delete_file(str(in_sandbox.EDITS))
    return real(box)


def download_empties_the_output_folder(real, box, path, to):
    shutil.rmtree(to.with_name("out") / in_sandbox.EDITS)
    return real(box, path, to)


def download_writes_nothing(real, box, path, to):
    return real(box, path, to, dry_run=True)


def download_cuts_a_file_short(real, box, path, to):
    changes = real(box, path, to)
    os.truncate(to / "e", 1000)
    return changes


def value_is_in_the_environment(real, box, *arguments, **options):
    real(box, *arguments, env={"COPY": VALUE}, **options)


def value_is_in_logged_code(real, box, code):
    return real(box, f"# {VALUE}\n{code}")


def test_a_sound_sandbox_breaks_no_promise(judge):
    assert judge([*WEIGHTS, *BACK]) == ""


@pytest.mark.parametrize(
    ("method", "fault", "actions", "complaint"),
    [
        ("exec", command_runs_twice, ["command"], "(command) ran 2 times"),
        ("__init__", one_tool_call_runs_twice, ["edit"], "its effect 3 came 2 times"),
        ("restore", restore_spares_a_file, BACK, "found a mixture of states"),
        ("restore", restore_does_nothing, BACK, "found the state"),
        ("fork", fork_is_the_original, ["edit", "fork"], "found the state"),
        ("checkpoint", sandbox_loses_its_edits, ["edit", "checkpoint"], "edits gone from the sandbox"),
        ("download", download_empties_the_output_folder, ["edit", "transfer"], "edits gone from the host"),
        ("download", download_writes_nothing, ["transfer"], "did not deliver"),
        ("download", download_cuts_a_file_short, ["transfer"], "a file on the host that is not whole"),
        ("__init__", value_is_in_the_environment, ["ask"], "the secret's value is in the history"),
        ("run", value_is_in_logged_code, ["ask"], "the secret's value is in the log"),
    ],
)
def test_a_planted_fault_is_caught(judge, monkeypatch, method, fault, actions, complaint):
    real = getattr(Sandbox, method)
    monkeypatch.setattr(Sandbox, method, lambda *arguments, **options: fault(real, *arguments, **options))
    assert complaint in judge(actions)
