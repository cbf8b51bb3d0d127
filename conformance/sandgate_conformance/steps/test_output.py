import io

import pytest
from PIL import Image
from smolagents.utils import AgentError


@pytest.mark.parametrize(
    ("code", "logs"),
    [
        ("print('a', 1, sep='-', end='!')", "a-1!"),
        ("import sys\nprint('a')\nprint('b', file=sys.stderr)\nsys.stdout.write('c')", "a\nb\nc"),
        ("import os\nprint('a')\nos.write(1, b'b\\n')\nprint('c')\nos.write(2, b'd')", "a\nb\nc\nd"),
        ("import sys\nsys.__stdout__.write('a')\nsys.stdout.buffer.write(b'b')", "ab"),
        (
            "import os\nfor byte in '한🙂'.encode():\n    os.write(1, bytes([byte]))\n    time.sleep(0.03)",
            "한🙂",
        ),
        ("import os\nos.write(1, b'\\xffa\\xed')", "\ufffda\ufffd"),
        ("print('\\ud800\\0')", "\\ud800\0\n"),
        ("import sys\nsys.stdout.reconfigure(encoding='utf-8')\nprint(sys.stdout.isatty())", "False\n"),
        ("import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()):\n    print('a')", ""),
        ("import logging\nlogging.warning('careful')", "WARNING:root:careful\n"),
        ("display([1], 'a')", "[1]\na\n"),
        ("'a value is not printed'", ""),
    ],
)
def test_logs(shared, code, logs):
    assert shared(code).logs == logs


def test_logs_belong_to_one_step(shared):
    shared("print('old')")
    with pytest.raises(AgentError, match="SyntaxError"):
        shared("(")
    assert str(shared.state["_print_outputs"]) == ""
    with pytest.raises(AgentError):
        shared("print('so far', end='')\n1 / 0")
    assert str(shared.state["_print_outputs"]) == "so far"
    assert shared("1").logs == ""


@pytest.mark.client
def test_prints_before_an_error_reach_the_model(agent):
    runner = agent("print('so far')\n1 / 0", "final_answer(0)")
    runner.run("go")
    assert "so far" in runner.memory.steps[1].observations


@pytest.mark.transport
@pytest.mark.parametrize(
    "flood",
    [
        "for i in range(3000): print('x' * 1000)",
        "for i in range(50_000): print(i)",
        "print('🙂' * 2_000_000)",
        "import os\nfor i in range(100): os.write(1, b'x' * 30_000)",
    ],
)
def test_flood_keeps_head_and_tail(shared, flood):
    logs = shared(f"print('first')\n{flood}\nprint('last')").logs
    assert logs.startswith("first\n") and logs.endswith("last\n") and 40_000 < len(logs) < 51_000


@pytest.mark.parametrize(
    "code",
    [
        "print('mark')\ntime.sleep(100)",
        "print('mark', end='')\ntime.sleep(100)",
        "print('mark', end='')\nwhile True: pass",
        "for i in range(1000): print(i)\nprint('mark')\nwhile True: pass",
        "import os\nos.write(2, b'mark')\ntime.sleep(100)",
    ],
)
def test_output_streams_while_the_step_runs(shared, monkeypatch, code):
    seen = []

    def on_output(text):
        seen.append(text)
        if "mark" in "".join(seen):
            shared.interrupt()

    monkeypatch.setattr(shared, "on_output", on_output)
    with pytest.raises(AgentError, match="interrupted"):
        shared(code)
    assert "".join(seen).rstrip().endswith("mark")


@pytest.mark.transport
def test_streamed_output_is_whole_and_precedes_a_tool_call(bare):
    seen = []
    executor = bare(on_output=seen.append)
    executor.send_tools({"so_far": lambda: "".join(seen)})
    expected = "".join(f"{n}\n" for n in range(5000))
    assert executor("for n in range(5000): print(n)\nso_far()").output == expected


def test_anything_with_a_png_can_be_displayed(shared):
    file = io.BytesIO()
    Image.new("RGB", (3, 2)).save(file, "PNG")
    result = shared(f"class Chart:\n    def _repr_png_(self): return {file.getvalue()!r}\ndisplay(Chart())")
    assert [image.size for image in result.images] == [(3, 2)] and shared("1").images == []


@pytest.mark.heavy_packages
@pytest.mark.needs("native_packages")
def test_shown_plots_and_images_come_back(make):
    executor = make(packages=["matplotlib"])

    def sizes(code):
        result = executor(code)
        assert "Warning" not in result.logs
        return [image.size for image in result.images]

    (size,) = sizes(
        "import matplotlib\nmatplotlib.use('Agg')\nimport matplotlib.pyplot as plt\nplt.plot([1])\nplt.show()"
    )
    assert size[0] > 100
    assert sizes("plt.show()") == []
    assert len(sizes("for _ in 'ab':\n    plt.subplots()\nplt.show(block=False)")) == 2
    assert len(sizes("figure, _ = plt.subplots()\nfigure.show()\ndisplay(figure)")) == 2
    code = "from PIL import Image\nImage.new('CMYK', (4, 3)).show()\n"
    code += "display(Image.effect_noise((1500, 1500), 90))"
    assert sizes(code) == [(4, 3), (1500, 1500)]
