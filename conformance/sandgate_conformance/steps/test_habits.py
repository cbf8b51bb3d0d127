"""Code that is written for a terminal or a notebook."""

import pytest
from smolagents.utils import AgentError


def test_a_redrawn_line_leaves_only_its_last_state(shared):
    bars = (
        "import sys\nfor i in range(4000): print(f'\\rworking {i}/4000', end='', file=sys.stderr)\n"
        "print('\\nbest score', 42, end='\\r\\n')\nprint()\n"
        "for i in range(4000): print(f'\\x1b[A\\x1b[2Kat {i}')"
    )
    assert shared(bars).logs == "working 3999/4000\nbest score 42\r\nat 3999\n"


def test_input_reads_a_stdin_that_the_code_supplied(shared):
    code = "import io, sys\nwith io.StringIO('3\\n4') as sys.stdin: n = int(input()) + int(input())\nn"
    assert shared(code).output == 7
    with pytest.raises(AgentError, match="nobody is at a keyboard"):
        shared("input()")


def test_common_magics_and_display(shared):
    shared("%%writefile habit.py\nmade = 6")
    code = "from IPython.display import Markdown, display\n%run habit.py\ndisplay(Markdown('**hi**'))\n"
    result = shared(code + "%time made * 7")
    assert result.output == 42 and "**hi**" in result.logs and "Wall time" in result.logs


def test_maxsize_is_large_or_the_model_is_told(shared):
    assert (shared("import sys\nsys.maxsize").output < 2**40) == ("sys.maxsize" in shared.instructions)


def test_an_edited_module_is_named_as_stale_until_autoreload_is_on(shared):
    module = "def f(): return {0}\\nclass C:\\n    def m(self): return {0}\\nN = {0}"
    write = f"with open('edited.py', 'w') as file: file.write('{module}')\n"
    use = "import edited\n(edited.N, f(), held[0](), made.m())"
    first = shared(write.format(1) + "from edited import f, C\nheld, made = [f], C()\n" + use)
    assert (first.output, first.logs) == ((1, 1, 1, 1), "")
    assert "edited changed since the import" in shared(write.format(2)).logs
    assert shared("1").logs == "" and "%autoreload 2" in shared("made.m()").logs
    try:
        assert shared("%load_ext autoreload\n%autoreload 2\n" + use).output == (2, 2, 2, 2)
        assert shared(write.format(3) + use).output == (3, 3, 3, 3)
        shared(write.format("4 / 0"))
        broken = shared(use)
        assert broken.output == (3, 3, 3, 3) and "ZeroDivisionError" in broken.logs
        shared(write.format(5))
        later = shared("f(), isinstance(made, C)")
        assert (later.output, later.logs) == ((5, True), "")
    finally:
        shared("%autoreload 0")
