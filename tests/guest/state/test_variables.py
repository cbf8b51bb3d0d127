import re
import sys

import pytest

from executor_api.codec import Handle
from tests.guest.peer import Peer, Refused
from tests.guest.state.requests import load, restore, save, take

# What a step makes, and what must be true of it in another sandbox.
KINDS = {
    "aliases": ("a = [1]; b = a; c = {'a': a}; a.append(c)", "a is b is c['a'] and a[1] is c"),
    "live globals": (
        "n = 1\ndef get(): return n\ndef bump():\n global n; n += 1\nscope = globals()",
        "(bump(), n, get(), scope is globals()) == (None, 2, 2, True)",
    ),
    "closures": (
        "def make():\n n = 0\n def up():\n  nonlocal n; n += 1\n return up, lambda: n\n"
        "up, read = make(); up()",
        "(up(), read()) == (None, 2)",
    ),
    "classes": (
        "class A:\n k = 1\n def f(self): return self.k + extra\n class Inner: pass\n"
        "class B(A):\n def f(self): return super().f() * 2\n p = property(f)\n"
        " @classmethod\n def new(cls): return cls()\nextra = 1; b = B(); bound = b.f",
        "isinstance(b, A) and b.p == bound() == B.new().f() == 4 and A.Inner.__qualname__ == 'A.Inner'",
    ),
    "classes that register themselves": (
        "seen = []\nclass Meta(type):\n def __init__(cls, *_, **__): seen.append(cls.__name__)\n"
        "class A(metaclass=Meta):\n tags = []\n def __init_subclass__(cls, tag): A.tags.append(tag)\n"
        "class B(A, tag='b'): pass",
        "Meta('C', (B,), {}, tag='c') and (seen, A.tags) == (['A', 'B', 'C'], ['b', 'c'])",
    ),
    "slots": (
        "class S:\n __slots__ = ('x', '__y')\ns = S(); s.x = 1",
        "s.x == 1 and not hasattr(s, '__dict__')",
    ),
    "dataclasses": (
        "import dataclasses as d\n@d.dataclass(frozen=True)\nclass P:\n x: int\n"
        " y: tuple = d.field(default_factory=tuple)\npoints = {P(1)}",
        "P(1) in points and d.fields(P)[0].default is d.MISSING and d.asdict(P(2)) == {'x': 2, 'y': ()}",
    ),
    "enums": (
        "import enum\nclass E(enum.Enum):\n A = 1, 2\n ALIAS = 1, 2\n def __init__(self, x, y): self.y = y\n"
        "class F(enum.IntFlag):\n R = 1\n W = 2\ne = E.A; both = F.R | F.W",
        "e is E.A is E['ALIAS'] and e.y == 2 and F.W in both",
    ),
    "named tuples": (
        "import collections, typing\nN = collections.namedtuple('N', 'x')\n"
        "class T(typing.NamedTuple):\n x: int = 3\nclass D(typing.TypedDict):\n x: int\nn, t = N(1), T()",
        "n == N(x=1) and t._replace(x=4) == T(4) and D(x=1) == {'x': 1}",
    ),
    "abstract and generic": (
        "import abc, typing\nV = typing.TypeVar('V')\nclass A(abc.ABC, typing.Generic[V]):\n"
        " @abc.abstractmethod\n def f(self): pass",
        "A.__abstractmethods__ == {'f'} and A[int].__origin__ is A",
    ),
    "decorators": (
        "import contextlib, functools\n@functools.lru_cache(7)\n"
        "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "@contextlib.contextmanager\ndef block(): yield 5\n"
        "@functools.singledispatch\ndef kind(x): return 'any'\nkind.register(int, lambda x: 'int')\n"
        "class C:\n @functools.cached_property\n def p(self): return 6",
        "(fib(60), fib.cache_info().maxsize, block().__enter__(), kind(1), kind(''), C().p)"
        " == (1548008755920, 7, 5, 'int', 'any', 6)",
    ),
    "modules": (
        "import json, xml.dom.minidom\nfrom json import dumps\nfrom os import environ\n"
        "from sys import stdout",
        "xml.dom.minidom.parseString('<a/>') and dumps is json.dumps and stdout is __import__('sys').stdout"
        " and environ is __import__('os').environ and json is __import__('json')",
    ),
    "methods that run while loading": (
        "class C:\n def __setstate__(self, state): self.x, self.root = 9, math.sqrt(state['x'])\n"
        "c = C(); c.x = 9\ndel math\nimport math",
        "c.root == 3",
    ),
    "exceptions": (
        "class Bad(Exception):\n def __init__(self, a, b): super().__init__(a); self.b = b\n"
        "error = Bad(1, 2)",
        "isinstance(error, Bad) and (error.args, error.b) == ((1,), 2)",
    ),
    "what is left lying about": (
        "import re, threading\nwith open('f', 'x') as f: pass\nwith open('f', 'rb') as g: pass\n"
        "m = re.search('(b)', 'ab'); lock = threading.Lock(); rest = iter([1, 2]); next(rest)\n"
        "show = display",
        "f.closed and g.name == 'f' and m[1] == 'b' and lock.acquire()"
        " and next(rest) == 2 and show == display",
    ),
    "random": (
        "import random\nfrom random import random as draw\nrandom.seed(1); first = draw(); random.seed(1)",
        "draw() == first != random.random()",
    ),
    "deep": ("chain = None\nfor i in range(500): chain = [chain]", "len(chain) == 1"),
}
HANG = "import sandgate_guest.checkpoints.by_value.watchdog as w; w.SECONDS = {}; del w\n"
BAD_TO_SAVE = """
import sys, threading
shared = [1]
class Exits:
    def __reduce__(self): sys.exit(1)
class Greedy:
    def __reduce__(self): raise MemoryError
generator = (n for n in shared)
holder = [shared, generator]
exits, greedy, held, log = Exits(), Greedy(), threading.Lock(), open('log', 'w')
held.acquire(), log.write('unflushed')
deep = None
for _ in range(100_000): deep = [deep]
sys.setrecursionlimit(10**6)
alias = shared
import multiprocessing, tempfile
pipe, folder = multiprocessing.Pipe(), tempfile.TemporaryDirectory()
def uses(): return generator
"""
BAD_TO_LOAD = """
class Fails:
    def __init__(self, part): self.part = part
    def __setstate__(self, state): raise ValueError('no way')
def enclose(value): return lambda: value
shared = [1]
child = {}
fails = Fails([shared, child])
child['parent'] = fails
first_inside = Fails([2])
sound_part = first_inside.part
holder, closure = {'a': ([fails],)}, enclose(fails)
class Holds: attribute = fails
instance = Holds()
alias = shared
"""


@pytest.mark.parametrize("kind", KINDS)
def test_it_comes_back_in_another_sandbox(source, target, kind):
    code, check = KINDS[kind]
    source.value(code + "\nNone")
    assert load(target, save(source)[0]) == {}
    # What was loaded can be saved again.
    assert load(source, save(target)[0]) == {}
    assert target.value(f"bool({check})") and source.value(f"bool({check})")


@pytest.mark.slow
def test_arrays_frames_and_figures_come_back(folders):
    with Peer(next(folders)) as guest:
        guest.value(
            "import numpy as np, pandas as pd\nimport matplotlib.pyplot as plt\n"
            "frame = pd.DataFrame({'x': np.arange(300_000), 's': 'a'})\n"
            "columns = np.ones((400, 500), order='F')\n"
            "figure, axes = plt.subplots(); axes.plot([1, 2]); rng = np.random.default_rng()\n"
            "part = columns[5:1:-2, 3]; days = np.arange(3).astype('M8[D]'); later = days[1:]"
        )
        data, draws = save(guest)[0], "np.random.random(), rng.random()"
        drawn = guest.value(draws)
        guest.value("frame.loc[0, 'x'] = 7; del figure; plt.figure(); plt.plot([3])")
        assert load(guest, data) == {}
        guest.displays.clear()
        assert guest.value("len(plt.get_fignums()), plt.gcf() is figure") == (1, True) and not guest.displays
        assert guest.value(draws) == drawn
        checks = "int(frame.x[0]), len(frame), axes is figure.axes[0], columns.flags.f_contiguous"
        assert guest.value("part += 1; days += 1\ncolumns[:6, 3].tolist(), str(later[0])") == (
            [1, 1, 1, 2, 1, 2],
            "1970-01-03",
        )
        assert guest.value(f"columns += 1\n{checks}") == (0, 300_000, True, True)


def test_what_cannot_be_saved_costs_only_its_own_name(source, target):
    source.value(BAD_TO_SAVE)
    for _ in range(2):
        data, reply = save(source)
        assert reply["left_out"].keys() == {
            *["generator", "holder", "exits", "greedy", "held", "log", "deep", "pipe", "folder"]
        }
    assert "generator" in reply["left_out"]["holder"] and "open" in reply["left_out"]["log"]
    source.value("sys.setrecursionlimit(1000); log.close()")
    target.value("generator = 'of the target'")
    assert load(target, data) == reply["left_out"]
    assert target.value("alias is shared, open('log').read()") == (True, "unflushed")
    assert "NameError" in target.error("uses()")


def test_what_cannot_be_loaded_costs_only_the_names_that_hold_it(source, target):
    source.value(BAD_TO_LOAD)
    spoiled = {"fails", "child", "first_inside", "holder", "closure", "Holds", "instance"}
    assert load(target, save(source)[0]) == dict.fromkeys(spoiled, "it cannot be loaded: ValueError: no way")
    assert target.value("alias is shared, sound_part, enclose(1)()") == (True, [2], 1)
    assert not spoiled & set(target.value("list(globals())"))


@pytest.mark.parametrize("method", ["__getstate__(self)", "__setstate__(self, state)"])
@pytest.mark.parametrize("threaded", [True, False])
def test_a_method_that_never_returns_costs_only_its_own_name(source, box, threaded, method):
    guest = source if threaded else box
    guest.value(f"class C:\n def {method}:\n  while self: self.x = 1\nstuck = C(); stuck.x = 1; kept = 1")
    guest.value(HANG.format(0.1))
    try:
        left_out = load(guest, save(guest)[0])
    finally:
        guest.value(HANG.format(10))
    assert list(left_out) == ["stuck"] and "did not return" in left_out["stuck"]
    assert guest.value("kept") == 1


def test_tools_are_bound_by_name(source, target):
    source.declare(look=lambda x: Handle("Connection", "<c>", "origin"), gone=lambda x: x)
    target.declare(look=lambda x: "the target's")
    source.value(
        "import functools\ntable = {'f': functools.partial(look, 1)}; lost = gone; end = final_answer"
    )
    source.value("handle = look(1); awaited = look.aio")
    saved = save(source)[0]
    # Files that users have saved name this module, so the class must stay in it.
    assert re.search(rb"sandgate_guest\.steps\.tools\W+HostTool\.aio", saved)
    left_out = load(target, saved)
    assert left_out == {"lost": "it cannot be loaded: this sandbox has no tool named gone"}
    assert target.value("table['f'](), await awaited(1), handle._origin") == (*["the target's"] * 2, "origin")
    assert target.run("end(1)")["final"]
    source.declare(), target.declare()


def test_a_traceback_shows_the_line_of_the_sandbox_that_defined_the_function(source, target):
    source.value("def fail():\n    return 1 / 0")
    load(target, save(source)[0])
    assert "return 1 / 0" in target.error("fail()")


def test_a_restore_leaves_nothing_of_what_came_after(box):
    box.value("import os, sys\nclass C: n = 1\nos.mkdir('d'); os.chdir('d'); os.environ['A'] = 'old'")
    box.value("sys.path.insert(0, '/old'); numbers = (n for n in [1])")
    look = "list(globals()), os.getcwd(), dict(os.environ), sys.path, hasattr(C, 'added'), C.n"
    name, left_out = take(box)
    box.value("del numbers")
    before = box.value(look)
    for _ in range(2):
        box.value("later = numbers = C.n = C.added = 2; os.chdir('..'); os.rmdir('d')")
        box.value("os.environ.update(A='new', B='new'); del os.environ['HOME']; sys.path[:] = ['/new']")
        assert restore(box, name) == left_out == {"numbers": left_out["numbers"]}
        after = box.value(look)
        assert (sorted(after[0]), *after[1:]) == (sorted(before[0]), *before[1:])


def test_the_workspaces_modules_match_the_restored_files(box, target):
    (box.workspace / "pack").mkdir()
    (box.workspace / "pack/__init__.py").write_text("")
    (box.workspace / "pack/shapes.py").write_text("class Shape: sides = 3")
    box.value("import importlib\nfrom pack import shapes\nshape = shapes.Shape()")
    name, _ = take(box)
    (box.workspace / "pack/shapes.py").write_text("class Shape: sides = 4")
    (box.workspace / "pack/later.py").write_text("")
    assert box.value("from pack import later\nimportlib.reload(shapes).Shape.sides") == 4
    restore(box, name)
    load(target, save(box)[0])
    for guest in (box, target):
        assert guest.value("shape.sides, type(shape) is shapes.Shape") == (3, True)
        assert "ImportError" in guest.error("from pack import later")
        assert "Hint" not in guest.logs


def test_a_restore_that_runs_out_of_memory_changes_nothing(box):
    box.value("import os\nclass Big:\n def __reduce__(self): return bytearray, (2**60,)\nbig = Big(); x = 1")
    (box.workspace / "file").write_text("old")
    name, _ = take(box)
    box.value("x = 2; numbers = (n for n in [5]); os.environ['B'] = 'new'; os.mkdir('d'); os.chdir('d')")
    (box.workspace / "file").write_text("new")
    with pytest.raises(Refused, match="too little memory") as refusal:
        restore(box, name)
    assert refusal.value.code == "memory"
    assert box.value("x, next(numbers), os.environ['B'], open('../file').read()") == (2, 5, "new", "new")
    assert sorted(path.name for path in box.workspace.iterdir()) == ["d", "file"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_a_restore_frees_the_later_variables_if_both_do_not_fit(box):
    box.value("import resource\ndata = bytearray(40 << 20); data[0] = 1")
    name, _ = take(box)
    used = "int(open('/proc/self/status').read().split('VmData:')[1].split()[0]) << 10"
    box.value(f"data[0] = later = 2; resource.setrlimit(resource.RLIMIT_DATA, (({used}) + (20 << 20), -1))")
    try:
        assert restore(box, name) == {}
        assert box.value("data[0], 'later' in globals()") == (1, False)
    finally:
        box.ask("release_checkpoint", name=name)
        box.value("import resource; resource.setrlimit(resource.RLIMIT_DATA, (-1, -1))")


def test_the_code_does_not_see_the_guests_cloudpickle(source):
    source.value("import sys\nclass C: pass")
    save(source)
    assert source.value("'sandgate_cloudpickle' in sys.modules, 'cloudpickle' in sys.modules") == (
        True,
        False,
    )


def test_data_and_functions_need_no_slow_import(fresh):
    fresh.value("import sys\nx = {'a': [1.5, b'', range(2)]}\ndef f(): return x\nbefore = set(sys.modules)")
    load(fresh, save(fresh)[0])
    slow = {"sandgate_cloudpickle", "pickle", "typing", "shutil", "tempfile", "contextlib"}
    assert not slow & set(fresh.value("list(sys.modules.keys() - before)"))


def test_code_of_another_python_is_left_out_by_name(source, folders):
    if source.hello["python"].split(".")[1] == str(sys.version_info.minor):
        pytest.skip("needs two versions of Python")
    source.value("import datetime\nday = datetime.date(2020, 1, 1)\ndef f(): pass\nclass C: g = f\nc = C()")
    with Peer(next(folders)) as guest:
        left_out = load(guest, save(source)[0])
        assert left_out.keys() == {"f", "C", "c"} and "compiled by Python 3." in left_out["f"]
        assert guest.value("day.year") == 2020
