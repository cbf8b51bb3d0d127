"""What a host tool gets when the code passes it another tool's result."""

import collections
import dataclasses
import enum
import threading

import pytest

from sandgate import Record, Sandbox, SandboxExecutor
from sandgate.client.session.calls import SessionCalls
from sandgate.protocol import originals

Point = collections.namedtuple("Point", "x y")
Level = enum.IntEnum("Level", "LOW HIGH")


@dataclasses.dataclass
class Order:
    items: object


class Settings(dict):
    pass


@pytest.fixture(scope="module")
def box(server):
    with Sandbox("process", server=server.address) as made:
        yield made


def passed_back(box, value, code="take(get())", **tools):
    got = []
    box.send_tools({"get": lambda: value, "take": got.append, **tools})
    result = box.run(code)
    assert result.error is None, result.error.message
    return got[0]


UNCHANGED = [
    Order([float("nan"), {1, 9, 17}, {"a": (Point(1, 2), b"x")}, {Level.LOW: threading.Lock()}]),
    Point(1, [2]),
    Level.HIGH,
    Settings(a=Order(1)),
    [Order(1), {"a": 1}],
    {9, 1, 17},
    threading.Lock(),
]


@pytest.mark.parametrize("value", UNCHANGED, ids=lambda value: type(value).__name__)
def test_an_unchanged_result_is_the_original(box, value):
    assert passed_back(box, value) is value


@pytest.mark.parametrize(
    "change",
    [
        "x.items = 2",
        "x.items[0] = True",
        "x.items[1].items.append(0)",
        "x = x._replace()",
        "import copy; x = copy.deepcopy(x)",
    ],
)
def test_a_changed_record_or_a_copy_stays_a_record(box, change):
    order = Order([1, Order([])])
    assert type(passed_back(box, order, f"x = get()\n{change}\ntake(x)")) is Record
    assert order == Order([1, Order([])])


def test_a_record_survives_pickling_in_the_sandbox(box):
    value = Order(Point(1, 2))
    assert passed_back(box, value, "import pickle\ntake(pickle.loads(pickle.dumps(get())))") is value


def test_plain_data_is_a_copy_once_either_side_has_changed_it(box):
    rows = [1]
    assert passed_back(box, rows, "x = get(); x.append(2); take(x)") == [1, 2] and rows == [1]
    assert passed_back(box, rows, "get(); take([1])") is not rows
    assert passed_back(box, rows, "x = get(); grow(); take(x)", grow=lambda: rows.append(3)) == [1]


def test_an_object_that_the_host_has_changed_is_still_the_original(box):
    order = Order([])
    code = "x = get(); fill(x); take(x)"
    assert passed_back(box, order, code, fill=lambda order: order.items.append(1)) is order
    assert order.items == [1]


def test_a_record_that_is_a_key_arrives_even_if_its_original_cannot_be_one(box):
    assert list(passed_back(box, Order(1), "take({get(): 0})")) == [Order(1)]


def test_an_object_that_contains_itself_gets_a_handle(box):
    order = Order([])
    order.items.append(order)
    assert passed_back(box, order) is order


def test_a_handle_shows_nothing_of_its_object(box):
    class Connection:
        def __repr__(self):
            return "hush"

    box.send_tools({"connect": Connection})
    result = box.run("print(connect()); connect().close()")
    assert "handle of" in result.logs and "hush" not in result.logs
    assert "Pass it to a tool" in result.error.message


def test_a_stale_or_forged_handle_stops_the_call(server, monkeypatch):
    monkeypatch.setattr(originals, "MAX_HANDLES", 2)
    monkeypatch.setattr(originals, "MAX_RESULTS", 2)
    got = []
    tools = {"new": threading.Lock, "order": lambda: Order(1), "take": got.append}
    with Sandbox("process", server=server.address, tools=tools) as box:
        box.run("locks, orders = [new() for _ in range(3)], [order() for _ in range(3)]")
        for handle in ("locks[0]", "type(locks[0])('lock', 'text', '0' * 16)"):
            assert "take() did not run" in box.run(f"take([{handle}])").error.message
        assert got == []
        box.run("take(locks[2]), take(orders[0]), take(orders[2])")
    assert [type(each) for each in got] == [type(threading.Lock()), Record, Order]


def test_the_executor_gives_back_objects_but_copies_plain_data(server):
    with SandboxExecutor("process", server=server.address) as executor:
        for value, is_original in ((Order(1), True), (Settings(), True), ([1], False)):
            assert (passed_back(executor.sandbox, value) is value) == is_original


def test_a_new_sandbox_is_sent_its_tools_once(server, monkeypatch):
    sent, send = [], SessionCalls.send_tools
    monkeypatch.setattr(SessionCalls, "send_tools", lambda self, tools: sent.append(1) or send(self, tools))
    with Sandbox("process", server=server.address, lazy=True) as box:
        assert passed_back(box, 1) == 1 and sent == [1]
