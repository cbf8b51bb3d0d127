"""What a kernel adds to a step, and what the channel carries, in both modes."""

import hashlib
import io
import random
import threading

import pytest
from PIL import Image

from tests.docker.steps import failure
from tests.steps import value


@pytest.fixture(scope="module", params=[pytest.param("container", marks=pytest.mark.docker), "existing"])
def session(request, client):
    if request.param == "container":
        request.getfixturevalue("engine")
        options = {"packages": ["matplotlib"]}
    else:
        options = {"network": True, "backend_options": request.getfixturevalue("gateway").settings}
    with client.create_session("jupyter", timeout=240, **options) as made:
        made.send_tools({"twice": lambda n: n * 2})
        yield made


def test_the_code_runs_in_the_kernel(session):
    value(session, "import os; ip = get_ipython()")
    code = "type(ip).__name__, os.environ['KERNEL_GATEWAY'], ip.user_ns is globals()"
    assert value(session, code) == ("ZMQInteractiveShell", "1", True)


@pytest.mark.parametrize(
    ("code", "expected", "printed"),
    [
        ("%time twice(4)", 8, "Wall time"),
        ("%%time\nn = twice(5)\nn + 1", 11, "Wall time"),
        ("%timeit -n 1 -r 1 twice(1)", None, "per loop"),
        ("%%capture held\nprint('quiet')\n!true", None, ""),
        ("%%writefile made.py\nmade = 6 * 7", None, "Writing made.py"),
        ("open('ran.py', 'w').write('ran = 3')\n%run ran.py\nran", 3, ""),
        ("mine = 1\n%who int", None, "mine"),
        ("%env COLOUR=red\n!echo $COLOUR\n1", 1, "red\n"),
        ("def f(word):\n    !echo {word.upper()}\nf('hi')", None, "HI\n"),
        ("!exit 3\n_exit_code", 3, "[exit status 3]"),
        ("lines = !printf 'a\\nb'\nlines.s", "a b", ""),
        ("%%bash\necho $((6 * 7))", None, "42\n"),
        ("%mkdir sub\n%cd -q sub\nhere = %pwd\n%cd -q ..\nhere.endswith('/workspace/sub')", True, ""),
        ("%ls -d /", None, "/"),
        ("len?", None, "Return the number of items"),
        ("%pip install ipykernel", None, "Already installed"),
        ("text = '''\n%time\n!x'''\ntext", "\n%time\n!x", ""),
        ("import asyncio\n%env A=b\nawait asyncio.sleep(0, 1)", 1, "A=b"),
        ("import asyncio\nasyncio.run(asyncio.sleep(0, twice(1)))", 2, ""),
        ("import ctypes\nctypes.CDLL(None).puts(b'from C')\n1", 1, "from C\n"),
    ],
)
def test_magics(session, code, expected, printed):
    result = session.run(code)
    assert (result.error, result.value) == (None, expected)
    assert printed in result.logs and "\x1b" not in result.logs and "quiet" not in result.logs


def test_captured_output_is_kept(session):
    value(session, "%%capture held\nprint(twice('a'))")
    assert value(session, "held.stdout") == "aa\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("%time 1 / 0", "ZeroDivisionError"),
        ("%%capture\n1 / 0", "ZeroDivisionError"),
        ("open('bad.py', 'w').write('1 / 0')\n%run bad.py", "ZeroDivisionError"),
        ("%nonsense", "`%nonsense` not found"),
        ("%%nonsense\n1", "`%%nonsense` not found"),
        ("\n\n%env A=b\n1 / 0", "line 4\n    1 / 0\n"),
    ],
)
def test_an_error_in_a_magic_fails_the_step(session, code, expected):
    message = failure(session, code)
    assert expected in message and "\x1b" not in message and "site-packages" not in message


@pytest.mark.parametrize("magic", ["%time ", "%%time\n", "%%capture\n"])
def test_final_answer_in_a_magic(session, magic):
    result = session.run(f"{magic}final_answer(7)")
    assert (result.value, result.is_final_answer, result.error) == (7, True, None)
    assert "final answer" not in result.logs


def test_rich_display(session):
    result = session.run(
        "from IPython.display import HTML, JSON, Markdown, clear_output\n"
        "display(HTML('<b>é</b>'), JSON({'a': 1}))\nclear_output()\nMarkdown('# last')"
    )
    assert [(shown.mime_type, shown.data.decode()) for shown in result.displays] == [
        ("text/html", "<b>é</b>"),
        ("application/json", '{"a": 1}'),
        ("text/markdown", "# last"),
    ]
    assert "<b>é</b>\n" in result.logs and "# last\n" in result.logs


def test_a_large_image_is_whole(session):
    file = io.BytesIO()
    Image.frombytes("L", (2000, 2000), random.randbytes(4_000_000)).save(file, "PNG", compress_level=0)
    session.send_variables({"png": file.getvalue()})
    result = session.run("import IPython.display\nIPython.display.display(IPython.display.Image(png))")
    assert [(shown.mime_type, shown.data) for shown in result.displays] == [("image/png", file.getvalue())]


def test_a_plot_comes_once_with_or_without_matplotlib_inline(session):
    def shown(code):
        result = session.run(code)
        assert result.error is None, result.error
        return [display.mime_type for display in result.displays]

    assert shown("import matplotlib.pyplot as plt\nplt.plot([1])") == ["image/png"]
    assert shown("plt.show()") == []
    assert shown("%matplotlib inline\nplt.plot([2])") == ["image/png"]
    assert shown("plt.plot([3])\nplt.show()") == ["image/png"]
    assert shown("1") == []


def test_100_mb_each_way(session):
    data = random.randbytes(1_000_003) * 100
    session.send_variables({"big": data})
    assert value(session, "import hashlib; hashlib.sha1(big).digest()") == hashlib.sha1(data).digest()
    is_same = session.get_variable("big") == data
    value(session, "del big")
    assert is_same


def test_output_far_over_iopubs_limits_is_whole(session):
    pieces = []
    # The timeout is under the server's ping, which would free a guest that waits for a lost count.
    code = "for n in range(20_000): print(n, 'x' * 1000)"
    assert session.run(code, on_output=pieces.append, timeout=55).error is None
    is_same = "".join(pieces) == "".join(f"{n} {'x' * 1000}\n" for n in range(20_000))
    assert is_same


@pytest.mark.parametrize(
    "code",
    [
        "%time print('go'); time.sleep(200)",
        "!echo go; sleep 200",
        "%%bash\necho go; sleep 200",
        # This holds the interpreter's lock, so only the backend's own interrupt reaches it.
        "print('go'); re.match('(a*)*b', 'a' * 60)",
    ],
)
def test_an_interrupt_keeps_variables(session, code):
    value(session, "kept = 1")
    interrupter = threading.Thread(target=session.interrupt)
    result = session.run(code, on_output=lambda text: interrupter.ident or interrupter.start())
    interrupter.join()
    assert (result.error.kind, result.error.sandbox_replaced) == ("interrupted", False)
    assert value(session, "kept") == 1
