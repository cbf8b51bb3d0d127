"""Where Pyodide is adapted to behave as CPython does."""

import subprocess
import sys
import threading

import pydantic
import pytest
from smolagents.utils import AgentError

from executor_server.backends.wasm import WasmSettings, release


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "while True: sum(range(200_000))",
        "time.sleep(600)",
        "await asyncio.sleep(600)",
        "async def spin():\n    while True: pass\nasyncio.run(spin())",
        "async def turn():\n    while True: await asyncio.sleep(0)\nawait asyncio.gather(turn(), turn())",
        "import re\nre.match('(a*)*b', 'a' * 100)",
        "import threading\nthreading.Event().wait(600)",
    ],
)
def test_interrupt_keeps_variables(interruptible, code):
    interruptible("import asyncio, time\nkept = 1")
    with pytest.raises(AgentError, match=r"(?i)interrupt"):
        interruptible(f"print('started')\n{code}")
    assert interruptible("await asyncio.sleep(0.01)\nkept").output == 1


@pytest.fixture(scope="module")
def interruptible():
    """An executor that is interrupted shortly after its code prints."""
    from sandgate import SandboxExecutor

    def on_output(text):
        if "started" in text:
            threading.Timer(0.2, executor.interrupt).start()

    with SandboxExecutor("wasm", on_output=on_output) as executor:
        yield executor


@pytest.mark.slow
def test_interrupts_of_a_busy_event_loop_spoil_no_later_step(wasm):
    executor = wasm(on_output=lambda text: "started" in text and executor.interrupt())
    executor("import asyncio\nasync def turn():\n    while True: await asyncio.sleep(0)")
    executor("async def both():\n    print('started')\n    await asyncio.gather(turn(), turn())")
    for _ in range(30):
        with pytest.raises(AgentError, match=r"(?i)interrupt"):
            executor("try: asyncio.run(both())\nexcept BaseException as error: ended = error; raise")
        assert executor("type(ended).__name__, ended.__context__").output == ("KeyboardInterrupt", None)


def test_an_exception_as_the_loop_stops_does_not_spoil_later_steps(wasm):
    executor = wasm()
    with pytest.raises(AgentError):
        executor(
            "import asyncio\n"
            "loop = asyncio.get_running_loop()\n"
            "def interrupted():\n"
            "    del loop._run_forever_cleanup\n"
            "    raise KeyboardInterrupt\n"
            "loop._run_forever_cleanup = interrupted\n"
            "await asyncio.sleep(0)"
        )
    assert executor("asyncio.run(asyncio.sleep(0, 1))").output == 1
    assert executor("await asyncio.sleep(0.01)\nloop is asyncio.get_running_loop()").output is True


def test_interrupt_during_a_tool_keeps_variables(wasm):
    executor = wasm()
    executor.send_tools({"stop": lambda: executor.interrupt()})
    with pytest.raises(AgentError, match=r"(?i)interrupt"):
        executor("import time\nkept = 1\nstop()\ntime.sleep(600)")
    assert executor("time.sleep(0.05)\nkept").output == 1


def test_batched_output_leaves_a_busy_step(interruptible):
    # The flood uses up the lines that go at once, and only the last line brings the interrupt.
    for last in ("print('started', end='')", "os.write(1, b'started')"):
        with pytest.raises(AgentError, match=r"(?i)interrupt"):
            interruptible(f"import os\nfor _ in range(500): print('.')\n{last}\nwhile True: pass")


def test_sleep_lasts_and_checks_its_argument(run):
    assert run("import time\nbegan = time.monotonic()\ntime.sleep(0.12)\ntime.monotonic() - began") >= 0.12
    for argument, error in [("-1", "ValueError"), ("float('nan')", "ValueError"), ("'1'", "TypeError")]:
        with pytest.raises(AgentError, match=error):
            run(f"time.sleep({argument})")


def test_asyncio(run):
    code = """
import asyncio
order = []
async def after(delay):
    await asyncio.sleep(delay)
    order.append(delay)
async def main():
    await asyncio.gather(after(0.2), after(0))
    try:
        await asyncio.wait_for(asyncio.Event().wait(), 0.01)
    except TimeoutError:
        order.append(await asyncio.to_thread(len, 'abc'))
asyncio.run(main())
asyncio.get_event_loop().run_until_complete(after(0.01))
order"""
    assert run(code) == [0, 0.2, 3, 0.01]
    with pytest.raises(AgentError, match="nothing is left that could wake"):
        run("await asyncio.Event().wait()")


def test_descriptors_and_the_console_reach_the_logs_in_order(run):
    code = "import js, os\nprint('a')\nos.write(1, b'b\\xc3')\nos.write(1, b'\\xa9\\n')\nprint('c')\n"
    assert run.executor(code + "os.write(2, b'd\\n')\njs.console.log('e')").logs == "a\nbé\nc\nd\ne\n"


def test_sandboxes_have_their_own_randomness(wasm):
    code = (
        "import os, random, tempfile, uuid\n[random.random(), os.urandom(8), uuid.uuid4(), tempfile.mktemp()]"
    )
    assert all(one != other for one, other in zip(wasm()(code).output, wasm()(code).output, strict=True))


def test_time_zones(run):
    code = "import datetime, zoneinfo\nzone = zoneinfo.ZoneInfo('Europe/Paris')\n"
    offsets = run(
        code + "[datetime.datetime(2024, month, 1, tzinfo=zone).strftime('%z') for month in (1, 7)]"
    )
    assert offsets == ["+0100", "+0200"]
    assert run("len(zoneinfo.available_timezones())") > 500


@pytest.mark.slow
def test_host_zone_and_language_stay_out(monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Seoul")
    monkeypatch.setenv("LC_ALL", "ko_KR.UTF-8")
    code = (
        "import js, time\n"
        "[time.localtime(0).tm_hour, time.tzname[0], 'ko' in js.navigator.language,"
        " js.eval('Intl.DateTimeFormat().resolvedOptions().timeZone')]"
    )
    program = "import sys, sandgate; print(sandgate.SandboxExecutor('wasm')(sys.argv[1]).output)"
    assert (
        subprocess.check_output([sys.executable, "-c", program, code], text=True)
        == "[0, 'UTC', False, 'UTC']\n"
    )


@pytest.mark.parametrize(
    "code",
    [
        "def f(n): return f(n + 1)\nf(0)",
        "import functools\n@functools.cache\ndef f(n): return f(n + 1)\nf(0)",
        "class A:\n    def __getattr__(self, name): return self.other\nA().x",
        "import json\njson.loads('[' * 1_000_000)",
        "x = []\nfor _ in range(700_000): x = [x]\nx == x[0]",
        "import functools, sys\nsys.setrecursionlimit(10**6)\n@functools.cache\ndef f(n): return f(n + 1)\n"
        "try: f(0)\nfinally: sys.setrecursionlimit(1000)",
    ],
)
def test_deep_recursion_is_an_exception(run, code):
    run("kept = 1")
    with pytest.raises(AgentError, match="RecursionError"):
        run(code)
    assert run("kept") == 1


def test_packed_files_behave_as_files(wasm):
    code = """
import inspect, os, pathlib, shutil, colorsys
source = inspect.getsource(colorsys.rgb_to_hsv)
library = pathlib.Path(colorsys.__file__).parent
with open(library / 'this.py', 'w') as file: file.write('edited = True')
import this
with open(library / 'antigravity.py', 'a') as file: file.write('# more')
os.rename(library / 'wsgiref', '/tmp/moved')
shutil.rmtree(library / 'xmlrpc')
text = (library / 'antigravity.py').read_text()
[source[:14], this.edited, 'geohash' in text, text[-6:], 'util.py' in os.listdir('/tmp/moved')]"""
    assert wasm()(code).output == ["def rgb_to_hsv", True, True, "# more", True]
    assert wasm()("import xmlrpc.client, wsgiref.util\n1").output == 1


@pytest.mark.slow
@pytest.mark.parametrize("at_start", [True, False])
def test_compiled_wheel(wasm, at_start):
    executor = wasm(packages=["numpy"] if at_start else [])
    if not at_start:
        executor.install_packages(["numpy"])
    assert executor("import numpy as np\nfloat(np.linalg.det(np.eye(3) * 2))").output == pytest.approx(8)


@pytest.mark.slow
def test_library_installed_later_can_be_loaded(serve, tmp_path):
    from sandgate import SandboxExecutor
    from tests.packages.loopback import Mirror

    with Mirror() as mirror:
        mirror.add_library("libcore", "1.0")
        mirror.add("arrays", "2.0", ["libcore"], requires=[])
        lock = mirror.write_lock(tmp_path / "lock.json")
        settings = f"settings = {{ pyodide_url = '{mirror.url}', lock_file = '{lock}' }}"
        server = serve(f"[profiles.wasm]\nbackend = 'wasm'\n{settings}")
        with SandboxExecutor("wasm", server=server.address) as executor:
            executor.install_packages(["arrays"])
            assert executor("import ctypes\nctypes.CDLL('libcore.so')._name").output == "libcore.so"


def test_distribution_address(monkeypatch):
    monkeypatch.delenv("SANDGATE_PYODIDE_URL", raising=False)
    assert release.VERSION in WasmSettings().pyodide_url
    monkeypatch.setenv("SANDGATE_PYODIDE_URL", "off")
    assert WasmSettings().pyodide_url is None
    assert WasmSettings(pyodide_url="file:///mirror").pyodide_url == "file:///mirror"
    monkeypatch.setenv("SANDGATE_PYODIDE_URL", "mirror")
    with pytest.raises(pydantic.ValidationError, match="SANDGATE_PYODIDE_URL"):
        WasmSettings()


@pytest.mark.parametrize(
    "flag", ["--allow-net", "allow-net=example.com", "-A", "--allow-all", "--allow-import"]
)
def test_deno_is_never_given_the_network(flag):
    with pytest.raises(pydantic.ValidationError, match="never gets the network"):
        WasmSettings(deno_permissions=[flag])


def test_os_system_does_not_fail_in_silence(run):
    with pytest.raises(AgentError, match="cannot start processes"):
        run("import os\nos.system('ls')")


@pytest.mark.slow
def test_the_model_is_told_of_numpys_narrow_integers(run):
    assert "int32" not in run.executor.instructions
    run.executor.install_packages(["numpy"])
    assert run("import numpy\nstr(numpy.arange(3).dtype)") == "int32"
    assert "int32" in run.executor.instructions
