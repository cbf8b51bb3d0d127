"""Parked copies in real sandboxes: their memory, the backend's signal, and numeric libraries."""

import pytest

from sandgate import Sandbox, errors
from tests.steps import value


@pytest.fixture(params=["native", "docker"])
def confined(request, arguments_for):
    return arguments_for(request.param)


def exact_checkpoint(box):
    checkpoint = box.checkpoint()
    assert checkpoint.exact, checkpoint.why_by_value
    return checkpoint


def test_a_copy_shares_unchanged_memory_and_counts_for_the_rest(confined):
    with Sandbox(**confined, memory_mb=160) as box:
        value(box, "import re, time\nheld = b'x' * (90 << 20)")
        first, _ = exact_checkpoint(box), exact_checkpoint(box)
        box.restore(first)
        # This holds the interpreter's lock, so only the backend's own signal can stop it.
        error = box.run("re.match('(a+)+$', 'a' * 99 + 'b')", timeout=0.5).error
        assert (error.kind, error.sandbox_replaced) == ("timeout", False)
        # Alone, the new value would fit.
        error = box.run("del held\nheld = b'y' * (90 << 20)\ntime.sleep(50)").error
        assert (error.kind, error.sandbox_replaced) == ("out_of_memory", True), error.message


@pytest.mark.slow
def test_a_restore_without_room_for_a_process_is_refused(arguments_for):
    with Sandbox(**arguments_for("native") | {"backend_options": {"pids": 24}}) as box:
        checkpoint = exact_checkpoint(box)
        value(box, "import threading\ndone = threading.Event()")
        box.run("while True: threading.Thread(target=done.wait).start()")
        with pytest.raises(errors.StateError, match="could not fork"):
            box.restore(checkpoint)
        value(box, "done.set()\nfor thread in threading.enumerate()[1:]: thread.join()")
        box.restore(checkpoint)
        assert value(box, "'done' in globals()") is False


@pytest.mark.heavy_packages
def test_numpy_and_pandas_get_an_exact_checkpoint(arguments_for):
    threads = {"OPENBLAS_NUM_THREADS": "2"}
    with Sandbox(**arguments_for("native"), packages=["pandas"], env=threads) as box:
        work = "[float((a @ a).sum()), rng.random(), np.random.rand(), len(frame.groupby('a').size())]"
        value(box, "import numpy as np, pandas as pd\nrng, a = np.random.default_rng(), np.ones((300, 300))")
        value(box, f"frame = pd.DataFrame({{'a': ['x', 'y'] * 99}})\n{work}")
        checkpoint = exact_checkpoint(box)
        drawn = value(box, work)
        box.restore(checkpoint)
        assert value(box, work) == drawn
