"""What differs on real backends: Wasm's Python and files, and a memory limit that kills."""

import pytest

from sandgate import Sandbox
from sandgate.errors import SandgateError
from tests.backends import native
from tests.guest.state.test_variables import KINDS
from tests.steps import value

PATCHED = (
    "from time import sleep\nfrom asyncio import run\nask = input",
    "sleep is __import__('time').sleep",
)


@pytest.mark.slow
def test_each_kind_comes_back_on_wasm_even_after_its_memory_ran_out():
    with Sandbox("wasm", memory_mb=256) as box:
        blank = box.checkpoint()
        for kind, (code, check) in {**KINDS, "patched": PATCHED}.items():
            value(box, code + "\nNone")
            with box.checkpoint() as checkpoint:
                box.restore(blank)
                assert not box.restore(checkpoint), kind
            assert value(box, f"bool({check})"), kind
            box.restore(blank)
        value(box, "data = bytearray(40 << 20); None")
        checkpoint = box.checkpoint()
        assert "MemoryError" in box.run("junk = []\nwhile True: junk.append(bytes(1 << 20))").error.message
        assert not box.restore(checkpoint)
        assert not box.checkpoint().left_out
        assert value(box, "len(data), 'junk' in globals()") == (40 << 20, False)


@pytest.mark.slow
def test_a_checkpoint_that_would_pass_the_memory_limit_is_refused():
    native.require()
    with Sandbox("native", memory_mb=256) as box:
        # A thread makes its checkpoints go by value.
        value(box, "import threading, time\nthreading.Thread(target=time.sleep, args=(999,)).start()")
        value(box, "data = bytearray(b'1') * (100 << 20); None")
        checkpoint = box.checkpoint()
        value(box, "data[0] = 0")
        assert not box.restore(checkpoint)
        checkpoint.release()
        value(box, "more = bytearray(b'1') * (20 << 20); open('f', 'wb').write(more)")
        with pytest.raises(SandgateError, match="All is as it was"):
            box.checkpoint()
        assert value(box, "data[0]") == ord("1")
