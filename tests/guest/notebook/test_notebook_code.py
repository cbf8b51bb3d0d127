"""What models write out of notebook habit: magics, `IPython.display`, and a stdin of their own."""

import pytest

PNG = b"\x89PNG\r\n\x1a\nplot"


@pytest.mark.parametrize(
    ("code", "value", "printed"),
    [
        ("%time 6 * 7", 42, "Wall time: "),
        ("%time a = 3\nb, c = %time a + 1, 5\na + b + c", 12, "Wall time: "),
        ("def f(n):\n    m = %time n * 2\n    return m\nf(4)", 8, "Wall time: "),
        ("%time 1\ndef f(): pass", None, "Wall time: "),
        (
            "\n# Timed.\n%%time\nimport asyncio\n%env A=1\nn = await asyncio.sleep(0, 5)\nn + 1",
            6,
            "Wall time: ",
        ),
        ("seen = []\n%timeit -n 3 -r2 seen.append('a b')\nlen(seen)", 6, "of 2 runs, 3 loops each"),
        ("%%timeit -n1 -r1 k = 2\nprint('k is', k)", None, "k is 2"),
        ("r = %timeit -o -q -n 1 -r 2 pass\nlen(r.timings)", 2, ""),
        ("word = 'red'\n%env COLOUR=$word wine\n%env COLOUR", "red wine", "env: COLOUR=red wine"),
        ("%set_env SIZE 3\nfound = %env\nfound['SIZE']", "3", ""),
        ("text = '''\n%%time\n%time'''\ntext", "\n%%time\n%time", ""),
        ("%mkdir -p sub\n%cd -q sub\nhere = %pwd\n%cd ..\nhere[-4:]", "/sub", ""),
        ("%reset -f\nmine = 1\n%who_ls", ["mine"], ""),
    ],
)
def test_magics(guest, code, value, printed):
    assert guest.value(code) == value and printed in guest.logs


def test_tools_are_not_among_the_codes_variables(fresh):
    fresh.declare(**{"plain": lambda x: x, "github.echo": lambda x: x})
    assert fresh.value("import json\n%who_ls") == ["json"]
    assert fresh.value("%reset -f\nplain(1), github.echo(2)") == (1, 2)


def test_a_written_file_is_exact_and_can_be_run(inline):
    script = "import sys\nif __name__ == '__main__':\n    given = {'argv': sys.argv, 'file': __file__[-7:]}\n"
    inline.value(f"%%writefile tool.py\n{script}")
    inline.value("%%writefile -a tool.py\nsys.exit(0)")
    assert (inline.workspace / "tool.py").read_text() == script + "sys.exit(0)\n"
    result = inline.value("%run tool.py 'a b' -v\ngiven, sys.argv, '__file__' in globals()")
    assert result == ({"argv": ["tool.py", "a b", "-v"], "file": "tool.py"}, [""], False)
    inline.value("name = 'a note'\n%%writefile '{name}.txt'\nIt's (not\n!Python")
    assert (inline.workspace / "a note.txt").read_text() == "It's (not\n!Python\n"


def test_captured_output_is_kept(guest):
    guest.value("%%capture held\nprint('a')\n!echo b")
    assert guest.logs == "" and guest.value("held.stdout") == "a\nb\n"


@pytest.mark.parametrize("magic", ["%time ", "%%time\n", "%%capture\n"])
def test_a_magic_passes_on_answers_and_errors(guest, magic):
    result = guest.run(f"{magic}final_answer(7)")
    assert (result["value"], result["final"]) == (7, True)
    line = 2 + magic.count("\n")
    assert f"line {line}\n" in guest.error(f"pass\n{magic}1 / 0")


@pytest.fixture
def no_ipython(guest):
    if guest.value("import importlib.machinery as m\nbool(m.PathFinder.find_spec('IPython'))"):
        pytest.skip("this Python has IPython")
    guest.displays.clear()
    return guest


def test_display_needs_no_ipython(no_ipython):
    (no_ipython.workspace / "plot.png").write_bytes(PNG)
    no_ipython.value(
        "from IPython.display import *\nfrom IPython.core.display import HTML\n"
        "from IPython import get_ipython\n"
        "clear_output(wait=True)\ndisplay(Markdown('# Title'), HTML('<b>x</b>'), [get_ipython()])\n"
        "display(Image('plot.png', width=9), Image(filename='plot.png'), Audio('a.wav', autoplay=True))"
    )
    assert no_ipython.logs == "# Title\n<b>x</b>\n[None]\n<Audio a.wav>\n"
    assert no_ipython.displays == [("image/png", PNG)] * 2
    assert "IPython.core.magic is not" in no_ipython.error("import IPython.display, IPython.core.magic")
    assert "No module named 'IPython'" in no_ipython.error("from IPython import get_ipython")


def test_a_library_does_not_take_the_stand_in_for_ipython(no_ipython):
    no_ipython.value("import IPython.display")
    assert "No module named 'IPython'" in no_ipython.error("exec('import IPython', {'__name__': 'library'})")


def test_input_reads_what_the_code_supplied(guest):
    guest.value("import io, sys\nsys.stdin = io.StringIO('3\\n\\nlast')")
    assert guest.value("input('n? '), input(), input()") == ("3", "", "last") and guest.logs == "n? "
    assert "nobody is at a keyboard" in guest.error("input()")
    assert guest.error("sys.stdin = io.StringIO()\ninput()").endswith("EOFError: EOF when reading a line")


def test_fileinput_starts_afresh_in_each_step(guest):
    for word in ("one", "two"):
        code = f"import fileinput, io, sys\nsys.stdin = io.StringIO('{word}\\nmore')\nnext(fileinput.input())"
        assert guest.value(code) == f"{word}\n"


@pytest.mark.parametrize(
    "harm",
    ["with io.StringIO('a') as sys.stdin: input()", "sys.stdin = None", "del sys.stdin", "sys.stdin.close()"],
)
def test_a_spoilt_stdin_does_not_break_the_next_step(guest, harm):
    guest.value(f"import io, sys\nsys.stdin = sys.__stdin__\n{harm}")
    assert guest.value("sys.stdin.read()") == "" and "nobody is at a keyboard" in guest.error("input()")
