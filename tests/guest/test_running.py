"""Steps, values and tools, on each version of Python that is at hand."""

import os

import pytest
from smolagents import LocalPythonExecutor

from executor_api import framing
from executor_api.codec import StandIn
from sandgate_conformance.cases import ANSWERS, SABOTAGE, VALUES, VALUES_AS_LOCAL
from tests.guest.peer import Refused
from tests.processes import has_ended
from tests.services import eventually


def test_expected_values_are_those_of_the_local_executor():
    for code, expected in VALUES_AS_LOCAL:
        local = LocalPythonExecutor([])
        local.send_tools({})
        assert local(code).output == expected, code


def test_last_values(guest):
    for code, expected in VALUES:
        assert guest.value(code) == expected, code


def test_final_answers(guest):
    # Python 3.14 warns of a jump out of `finally`.
    guest.run("import warnings\nwarnings.filterwarnings('ignore', \".*in a 'finally' block\", SyntaxWarning)")
    for code, logs in ANSWERS:
        result = guest.run(code)
        assert (result.get("final"), result.get("value"), guest.logs) == (True, "a", logs), (code, result)


@pytest.mark.parametrize("code", SABOTAGE)
def test_sabotage(fresh, code):
    fresh.declare(twice=lambda x: x * 2)
    assert "failure" not in fresh.run(code)
    assert (fresh.value("print('ok')\n{1: twice(b'a'), 2: {3}}"), fresh.logs) == ({1: b"aa", 2: {3}}, "ok\n")
    assert "Did you mean 'twice'" in fresh.error("twicee(1)")
    assert fresh.is_interrupted("print(1)\nwhile True: pass")


def test_start_imports_little(fresh):
    loaded = fresh.value("import sys\nlist(sys.modules)")
    assert not {"ast", "asyncio", "datetime", "json", "random", "subprocess", "traceback"} & set(loaded)


def test_open_describes_the_sandbox(fresh):
    version = fresh.value("import platform\nplatform.python_version()")
    expected = {"python": version, "pid": fresh.process.pid, "threaded": True, "step": 0, "running": False}
    assert expected.items() <= fresh.hello.items()
    assert fresh.hello["workspace"] == str(fresh.workspace.resolve())


def test_large_values_cross_in_every_direction(fresh):
    blob = os.urandom(3_500_000)
    fresh.declare(echo=lambda x: x, final_answer=lambda x: [x, "seen"])
    fresh.set("blob", blob)
    assert fresh.get("blob") == blob
    assert fresh.value("echo([blob, 'x' * 2_000_000]) == [blob, 'x' * 2_000_000]") is True
    assert fresh.value("final_answer(blob)") == [blob, "seen"]


def test_released_slot_is_gone(fresh):
    fresh.run("blob = bytes(2_000_000)")
    slot = fresh.ask("get_variable", name="blob", options={})[0]["value"]["slot"]
    fresh.notify("release", slot=slot)
    with pytest.raises(Refused, match="no longer"):
        fresh.ask("fetch", slot=slot, offset=0)


def test_result_does_not_pin_a_buffer_in_the_next_step(guest):
    guest.run("buffer = bytearray(2_000_000)")
    assert guest.value("buffer.extend(b'x')\nlen(buffer)") == 2_000_001


def test_plain_results(guest):
    header, payload = guest.reply_to(guest.start("(1, {2})", plain=True))
    assert header["value"]["plain"] and payload == b"[1,[2]]"


def test_reading_a_variable_does_not_use_it_up(guest):
    guest.run("numbers = iter([1, 2])")
    assert isinstance(guest.get("numbers"), StandIn) and guest.value("list(numbers)") == [1, 2]


@pytest.mark.parametrize(
    ("op", "fields", "code"),
    [
        ("get_variable", {"name": "nope", "options": {}}, "not_found"),
        ("set_variable", {"name": "v", "value": {"json": 1, "binary": 0}}, "value"),
        ("set_variable", {"name": "v", "value": {"json": 9, "binary": 0}}, "protocol"),
        ("rejoin", {"step": 10**9}, "unknown_step"),
        ("dance", {}, "protocol"),
    ],
)
def test_bad_requests_are_refused(guest, op, fields, code):
    with pytest.raises(Refused) as caught:
        guest.ask(op, b"{", **fields)
    assert caught.value.code == code and guest.value("1") == 1


def test_tool_arguments_take_their_names(guest):
    guest.declare(("a", "b"), echo=lambda **arguments: arguments)
    assert guest.value("echo(1, 2, 3, c=4, self=5)") == {"a": 1, "b": 2, "*": [3], "c": 4, "self": 5}
    assert "multiple values for argument 'a'" in guest.error("echo(1, a=2)")
    assert "TypeError: echo() was not called" in guest.error("echo([object()])")
    guest.run("kept = echo")
    guest.declare()
    assert "echo is no longer available" in guest.error("kept(1)")
    assert "NameError" in guest.error("echo(1)")


def test_tools_come_before_other_names_and_survive_rebinding(fresh):
    fresh.declare(log=lambda x: "tool", time=lambda x: "tool")
    assert fresh.value("log(1) + time(1)") == "tooltool"
    fresh.run("log = final_answer = 5")
    assert fresh.value("log(1)") == "tool"
    assert fresh.value("final_answer(final_answer)") == 5


@pytest.mark.parametrize(
    ("raised", "caught", "name"),
    [
        ({"type": "KeyError", "message": "'k'"}, "KeyError", "KeyError"),
        ({"type": "UnicodeDecodeError", "message": "bad"}, "UnicodeDecodeError", "UnicodeDecodeError"),
        ({"type": "HTTPError", "message": "404", "base": "OSError"}, "OSError", "HTTPError"),
        ({"type": "SystemExit", "message": "1"}, "Exception", "SystemExit"),
    ],
)
def test_tool_errors(guest, raised, caught, name):
    guest.declare(fail=None)
    request = guest.start(
        f"try:\n    fail()\nexcept {caught} as e:\n    seen = type(e).__name__, str(e)\nseen"
    )
    guest.read_until(lambda: guest.requests)
    guest.write(framing.pack({"re": guest.requests.pop()[0]["id"], "raise": raised}))
    assert guest.finish(request)["value"] == (name, raised["message"])


def test_no_more_than_64_calls_are_open(fresh):
    fresh.declare(slow=None)
    request = fresh.start(
        "import threading\ngot = []\n"
        "threads = [threading.Thread(target=lambda n=n: got.append(slow(n) == n)) for n in range(100)]\n"
        "for t in threads: t.start()\nprint('started')\nfor t in threads: t.join()\nsum(got)"
    )
    fresh.read_until(lambda: fresh.output and len(fresh.requests) >= 64)
    for _ in range(100):
        fresh.read_until(lambda: fresh.requests)
        assert len(fresh.requests) <= 64
        call, payload = fresh.requests.pop()
        fresh.answer(call, fresh.decode(call["arguments"], payload)["x"])
    assert fresh.finish(request)["value"] == 100


def add_source(guest, source, entry, state=None):
    fields = {"name": "inside", "entry": entry, "code_slot": guest.stage(source.encode())}
    description, payload = guest.encode(state)
    guest.ask("add_tool", payload, first=True, **fields, **({} if state is None else {"state": description}))
    guest.ask("commit_tools", empty=False)


def test_sandbox_tool_class(guest):
    source = (
        "from smolagents.tools import Tool\nclass T(Tool):\n    inputs = {'n': {}}\n"
        "    def __init__(self, factor): raise SystemError\n"
        "    def setup(self):\n        print('set up')\n        self.is_initialized = True\n"
        "    def forward(self, n: Any): return math.floor(n * self.factor)"
    )
    add_source(guest, source, "T", {"factor": 1.5})
    assert (guest.value("inside(3), inside({'n': 2})"), guest.logs) == ((4, 3), "set up\n")


def test_sandbox_tool_function(guest):
    add_source(guest, "import smolagents\n@smolagents.tool\ndef f(a, b=1): return a + b", "f")
    assert guest.value("inside({'a': 1, 'b': 2}), inside(5)") == (3, 6)


def test_sandbox_tool_that_cannot_load_leaves_the_old_tools(guest):
    guest.declare(old=lambda x: x)
    with pytest.raises(Refused, match=r"inside cannot be loaded.*no_such_thing.*packages="):
        add_source(guest, "import no_such_thing", "f")
    assert guest.value("old(1)") == 1


def test_flood_is_batched_and_whole(guest):
    guest.run("for n in range(50_000): print(n)")
    assert guest.logs == "".join(f"{n}\n" for n in range(50_000)) and len(guest.output) < 10_000


def test_line_is_sent_before_a_crash(fresh):
    fresh.start("import os\nprint('last words')\nos._exit(1)")
    fresh.read_until(lambda: fresh.logs == "last words\n")


def test_children_inherit_only_the_standard_descriptors(guest):
    guest.run("import os\nos.system('ls /dev/fd/')")
    assert {"0", "1", "2"} <= set(guest.logs.split()) <= {"0", "1", "2", "3", "4"}


def test_closing_the_standard_descriptors_lasts_one_step(fresh):
    fresh.run("import os\nos.closerange(0, 50)")
    fresh.run("os.system('echo back')")
    assert fresh.logs == "back\n"


@pytest.mark.slow
@pytest.mark.parametrize("hog", ["bytes([1]) * 50_000_000", "[len(held)]"])
def test_memory_error_is_survived(fresh, hog):
    fresh.run("import resource\nresource.setrlimit(resource.RLIMIT_DATA, (150 << 20, 150 << 20))")
    for _ in range(2):
        # Python 3.15.1 itself can crash after list.append runs out of memory (cpython#151818).
        failure = fresh.run(f"held = []\nwhile True: held += [{hog}]")["failure"]
        assert failure["kind"] == "memory" and failure["message"].endswith("MemoryError")
        assert fresh.value("del held\n1") == 1


def test_value_that_does_not_fit_is_refused(fresh):
    fresh.run("import resource\nresource.setrlimit(resource.RLIMIT_DATA, (80 << 20, 80 << 20))")
    with pytest.raises(Refused) as caught:
        fresh.set("blob", bytes(90 << 20))
    assert caught.value.code == "memory" and fresh.value("1") == 1


def test_end_of_input_ends_a_busy_guest_and_its_children(fresh):
    child = fresh.value("import subprocess\nchild = subprocess.Popen(['sleep', '100'])\nchild.pid")
    fresh.start("while True: pass")
    fresh.process.stdin.close()
    assert fresh.process.wait(60) == 0
    eventually(lambda: has_ended(child))


def test_code_too_deep_to_rewrite_still_runs(guest):
    assert guest.value("final_answer(" + " + ".join(["1"] * 1500) + ")") == 1500


def test_added_checks_can_be_pickled_with_a_function(guest):
    code = "import pickle\nhooks = pickle.loads(pickle.dumps(__sandgate__))\nhooks.caught(), hooks.resumed()"
    assert guest.value(code) == (0, 0)


def test_extensions_transform_source_and_add_displays(fresh):
    fresh.run(
        "from sandgate_guest.steps.rich_output import displays\nsteps = display.__self__\n"
        "steps.transformers.append(lambda source: source.replace('?', '7'))\n"
        "steps.finishers.append(lambda: displays.send(steps._link, 'text/html', b'<p>'))"
    )
    assert fresh.value("? * 2") == 14 and fresh.displays == [("text/html", b"<p>")] * 2


@pytest.mark.parametrize(
    ("network", "advice"), [(False, "no network access"), (["a.test"], "only these hosts: a.test")]
)
def test_network_error_gets_advice_even_when_wrapped(fresh, network, advice):
    fresh.open(network=network)
    code = "import socket\ntry:\n    raise socket.gaierror(-3, 'x')\nexcept OSError:\n    raise ValueError"
    assert advice in fresh.error(code)


def test_unknown_magic_gets_advice(guest):
    assert "%debug is an IPython magic" in guest.error("x = 1\n%debug x")
