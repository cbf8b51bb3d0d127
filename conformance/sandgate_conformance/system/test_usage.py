"""What a sandbox uses."""

import pytest

from sandgate import Sandbox

MIB = 1 << 20
BUILT_IN = {"wasm", "native", "docker", "jupyter", "kubernetes", "e2b", "modal"}
WORK = """
import time
held = b"x" * (100 << 20)
began = time.process_time()
while time.process_time() < began + 0.3:
    pass
during()
"""


# Without isolation, the guest would count the whole machine's processes.
@pytest.mark.needs("isolation")
@pytest.mark.transport
def test_stats_show_memory_and_processor_time_even_in_mid_step(backend, arguments_for):
    with Sandbox(**arguments_for(backend)) as box:
        seen = [box.stats()]
        if seen[0].memory_bytes is None and backend not in BUILT_IN:
            pytest.skip("the backend does not measure its sandboxes")
        box.send_tools({"during": lambda: seen.append(box.stats())})
        assert box.run(WORK).error is None
        before, during = seen
        assert 50 * MIB < during.memory_bytes - before.memory_bytes < 500 * MIB
        assert before.cpu_seconds < during.cpu_seconds < before.cpu_seconds + 60
        assert (during.steps, box.stats().steps) == (0, 1)
