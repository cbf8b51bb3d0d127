"""The profile `auto`, which takes the first backend that is ready."""

import pytest

from executor_server.backends.base import Backend, Capabilities
from executor_server.backends.native import view
from executor_server.config import Config, ProfileConfig
from executor_server.errors import Reason, ServiceError
from executor_server.profiles.auto import AutoBackend
from executor_server.profiles.catalog import profile_configs
from sandgate import Sandbox, errors
from tests.steps import value


def test_auto_is_native_here_and_takes_no_options(bubblewrap):
    with Sandbox("auto") as box:
        assert value(box, "import sys\nsys.executable") == view.PYTHON
    with pytest.raises(errors.InvalidRequestError, match="takes no backend options"):
        Sandbox("auto", backend_options={"pids": 20})


def test_auto_is_only_on_the_embedded_server_and_changes_no_default():
    assert next(iter(embedded := profile_configs(Config(), shared=False))) == "wasm" and "auto" in embedded
    assert "auto" not in profile_configs(Config(), shared=True)
    own = Config(profiles={"auto": ProfileConfig(backend="wasm")})
    assert profile_configs(own, shared=False)["auto"].backend == "wasm"


async def test_auto_takes_the_first_that_is_ready_and_otherwise_names_each_problem():
    ready = set()

    class Choice(Backend):
        prepare = create = None
        capabilities = Capabilities(processes=False)

        async def check(self):
            if self.settings not in ready:
                raise ServiceError(Reason.BACKEND_NOT_READY, f"Mend {self.settings}.")

    auto = AutoBackend({name: lambda name=name: Choice(name, None) for name in "abc"}, None)
    with pytest.raises(ServiceError, match=r"a: Mend a\. b: Mend b\. c: Mend c\."):
        await auto.check()
    ready.update("cb")
    assert await auto.remark() == "It uses b." and not auto.capabilities.processes
    ready.add("a")
    assert await auto.remark() == "It uses b."
