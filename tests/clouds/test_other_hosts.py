"""A server on another platform or a newer Python than the sandbox's."""

import signal
import subprocess
import sys

import pytest

from executor_server.backends.cloud.creation import parameter_names
from executor_server.backends.signals import LinuxSignal
from tests.clouds.stand_ins import require_sdk

# Leaves the signals that Windows has, with its numbers, and prints how each exit status is explained.
ON_WINDOWS = """
import enum, signal
import e2b_code_interpreter

numbers = {"SIGINT": 2, "SIGILL": 4, "SIGFPE": 8, "SIGSEGV": 11, "SIGTERM": 15, "SIGABRT": 22}
for name in signal.Signals.__members__:
    delattr(signal, name)
signal.Signals = enum.IntEnum("Signals", numbers)
vars(signal).update(signal.Signals.__members__)

from executor_server.backends import kubernetes, programs
from executor_server.backends.e2b import sandbox, service

box = object.__new__(sandbox.E2BSandbox)
box._stderr = ""
for status in (134, 135, 137):
    print(box._exited(status).message, programs.crashed("pod", status).message)
"""


def test_a_sandboxs_signals_are_linuxs_on_a_server_that_has_others():
    require_sdk("e2b")
    assert subprocess.check_output([sys.executable, "-c", ON_WINDOWS], text=True).splitlines() == [
        "The sandbox's Python process was ended by SIGABRT. The pod's Python process was ended by SIGABRT.",
        "The sandbox's Python process was ended by SIGBUS. The pod's Python process was ended by SIGBUS.",
        "Python was killed, most likely since it ran out of memory. "
        "The pod's Python process was ended by SIGKILL.",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="compares with this machine's signals")
def test_the_table_of_signals_is_right():
    assert [signal.Signals(number).name for number in range(1, 32)] == [one.name for one in LinuxSignal]


def test_an_sdks_annotations_are_not_evaluated():
    class Sandbox:
        def create(self, gpu: list[str]): ...

        def list(self): ...

    assert parameter_names(Sandbox.create) == {"self", "gpu"}


@pytest.mark.parametrize("provider", ["modal"])
@pytest.mark.parametrize("builder", ["2023.12", "2024.04", "2024.10", "2025.06"])
async def test_every_builder_has_modals_default_image(cloud, backend_with, create, monkeypatch, builder):
    monkeypatch.setenv("MODAL_IMAGE_BUILDER_VERSION", builder)
    await create(backend_with())
    assert cloud.dockerfiles[cloud.running[-1].request.definition.image_id][0].startswith("FROM python:3.12.")
