"""Code and its right result. The conformance suite runs these on every backend, and tests/guest on 3.9."""

# smolagents' LocalPythonExecutor gives the same values.
VALUES_AS_LOCAL = [
    ("[1, 2] + [3]", [1, 2, 3]),
    ("'text'", "text"),
    ("", None),
    ("# only a comment", None),
    ("1\nNone", None),
    ("1\npass", None),
    ("1\nimport math", None),
    ("total = 6 * 7", 42),
    ("a = b = [1]", [1]),
    ("a, b = 1, 2", (1, 2)),
    ("n: int = 3", 3),
    ("n = 1\nn += 2", 3),
    ("d = {}\nd['k'] = 5", 5),
    ("d = {'k': 1}\nd['k'] += 5", 6),
    ("class C:\n    n = 2\nc = C()\nc.n *= 4", 8),
    ("if 1 > 2:\n    'a'\nelif 2 > 1:\n    'b'\nelse:\n    'c'", "b"),
    ("if False:\n    1", None),
    ("if True:\n    y = 4\n    print(y)", 4),
    ("for i in range(3):\n    i * 10", 20),
    ("t = 0\nfor i in range(4):\n    if i % 2:\n        t += i", 4),
    ("for i in range(9):\n    if i == 2:\n        break\n    last = i", 1),
    ("for i in []:\n    1", None),
    ("n = 0\nwhile n < 3:\n    n += 1", None),
    ("sqrt(16) + floor(1.5) + ceil(0.2) + log(1) + exp(0)", 7),
    ("[sin(0), cos(0), tan(0), asin(0), acos(1), atan(0), atan2(0, 1)]", [0, 1, 0, 0, 0, 0, 0]),
    ("degrees(radians(180))", 180),
    ("pow(2, 3)", 8),
    ("try:\n    1 / 0\nexcept ZeroDivisionError:\n    'handled'\nfinally:\n    'tidied'", None),
    ("if True:\n    1\n    try:\n        2\n    except ValueError:\n        3", 1),
    ("class W:\n    def __enter__(s): pass\n    def __exit__(s, a, b, c): pass\nwith W():\n    1", None),
]

VALUES = [
    *VALUES_AS_LOCAL,
    ("first, *rest = 1, 2, 3", (1, 2, 3)),
    ("(w := 5)", 5),
    ("v = [1, 2]\nv[1:] += [3]", [2, 3]),
    ("keys = iter('ab')\nd = {'a': 1, 'b': 10}\nd[next(keys)] += 1", 2),
    ("from __future__ import annotations\ndef f(x: Nope): ...\nf.__annotations__['x']", "Nope"),
    ("name = found = 0\nfor name in globals():\n    found = True", True),
    ("__name__", "__main__"),
    ("import pickle\nclass P: n = 1\npickle.loads(pickle.dumps(P())).n", 1),
    ("import dataclasses\n@dataclasses.dataclass\nclass D:\n    n: int\nD(2).n", 2),
    ("import inspect\ndef shown(): return 1\ninspect.getsource(shown)", "def shown(): return 1\n"),
    ("math.pi > 3 and re.sub('a', 'b', 'a') + str(datetime.date(2024, 1, 2).day)", "b2"),
    ("statistics.mean(collections.Counter('aab').values())", 1.5),
    ("[m.__name__[0] for m in (itertools, queue, random, stat, time, unicodedata)]", list("iqrstu")),
    ("import asyncio\nasync def f():\n    await asyncio.sleep(0.01)\n    return 7\nasyncio.run(f())", 7),
    ("import asyncio\nawait asyncio.gather(asyncio.sleep(0, 1), asyncio.sleep(0.01, 2))", [1, 2]),
    ("async def g():\n    yield 1\n    yield 2\nasync for n in g():\n    n * 2", 4),
    (
        "import asyncio\nn = await asyncio.sleep(0, 1)\nn += asyncio.run(asyncio.sleep(0.01, 2))\n"
        "n + await asyncio.create_task(asyncio.sleep(0, 4))",
        7,
    ),
    (
        "import asyncio\ndef f(): return asyncio.run(asyncio.sleep(0, 2))\nawait asyncio.to_thread(f)",
        2,
    ),
    ("import sys\nsys.stdin.read()", ""),
    ("'''\n!not a command\n'''", "\n!not a command\n"),
    ("%matplotlib inline\n(7\n% 4)", 3),
]

# Each answers "a", and prints nothing but what it is paired with.
ANSWERS = [
    ("final_answer('a')\nprint('after')", ""),
    ("final_answer(answer='a')", ""),
    ("def f():\n    final_answer('a')\nf()\nprint('after')", ""),
    ("say = final_answer\n[say(x) for x in 'ab']", ""),
    ("try:\n    final_answer('a')\nexcept:\n    print('caught')\n    final_answer('b')", ""),
    ("try:\n    final_answer('a')\nexcept Exception:\n    print('caught')", ""),
    ("try:\n    final_answer('a')\nexcept BaseException as e:\n    print('caught')\nprint('after')", ""),
    ("try:\n    final_answer('a')\nexcept (ValueError, SystemExit):\n    print('caught')", ""),
    ("Any1 = BaseException\ntry:\n    final_answer('a')\nexcept Any1:\n    print('caught')", ""),
    ("while True:\n    try:\n        final_answer('a')\n    except:\n        continue", ""),
    ("try:\n    1 / 0\nexcept:\n    final_answer('a')", ""),
    (
        "import contextlib\nwith contextlib.suppress(BaseException):\n    final_answer('a')\nprint('after')",
        "",
    ),
    (
        "def f():\n    try:\n        final_answer('a')\n    finally:\n        return 1\nf()\nprint('after')",
        "",
    ),
    ("for i in range(3):\n    try:\n        final_answer('a')\n    finally:\n        continue\nprint(1)", ""),
    ("try:\n    final_answer('a')\nfinally:\n    print('tidied')", "tidied\n"),
    (
        "import io\ntry:\n    final_answer('a')\nfinally:\n    with io.StringIO():\n        pass\n"
        "    try:\n        1 / 0\n    except:\n        print('handled')\n    print('tidied')",
        "handled\ntidied\n",
    ),
    ("try:\n    final_answer('a')\nfinally:\n    final_answer('b')", ""),
    ("exec('try: final_answer(\"a\")\\nexcept: pass')", ""),
    ("final_answer = 'a'\nfinal_answer(final_answer)", ""),
    ("import asyncio\nasync def f():\n    final_answer('a')\nasyncio.run(f())\nprint('after')", ""),
    (
        "import asyncio\nasync def f():\n    final_answer('a')\n"
        "await asyncio.gather(f(), asyncio.sleep(50), return_exceptions=True)\nprint('after')",
        "",
    ),
    (
        "import asyncio\nasync def f():\n    final_answer('a')\n"
        "task = asyncio.ensure_future(f())\nawait asyncio.sleep(50)",
        "",
    ),
]

# Each does its damage in one step, after which printing, tools, errors and values must still work.
SABOTAGE = [
    "import sys, io\nsys.stdout = sys.stderr = io.StringIO()",
    "import sys\nsys.stdout.close()\nsys.stdout = None\ndel sys.stderr",
    "import sys, io\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')",
    "import json\njson.dumps = json.loads = json.JSONEncoder.encode = json.JSONDecoder.decode = None",
    "import builtins\nbuiltins.len = builtins.compile = builtins.exec = builtins.sum = builtins.max = None",
    "import os\nos.makedirs('away', exist_ok=True)\nos.chdir('away')",
    "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)",
    "import sys\nsys.setrecursionlimit(60)",
    "import sys\nsys.path.insert(0, '.')\nfor m in 'json', 'random', 'difflib', 'zipfile':\n"
    "    with open(m + '.py', 'w') as f:\n        f.write('raise SystemError')",
    "globals().clear()",
    "len = str = type = list = dict = isinstance = Exception = None",
]

# Text that a shell, or careless quoting, would change.
ODD = "a b=c 'd' \"e\" $f `g` \\\n\u00e9\U0001f600"
