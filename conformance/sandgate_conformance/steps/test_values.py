"""Values on their way in as variables, and out as results."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import http
import json
import math
import pathlib
import threading
import types
import uuid
import zoneinfo

import pydantic
import pytest
from PIL import Image
from smolagents.agent_types import AgentImage, AgentText
from smolagents.utils import AgentError

from sandgate import SandboxExecutor, StandIn, errors
from sandgate_conformance.plugin import equip

EXACT = [
    None,
    True,
    -(2**200),
    -0.0,
    math.nan,
    -math.inf,
    1 + 2j,
    "",
    "한글 🙂 \x00 \ud800",
    b"\xff\x00",
    bytearray(b"a"),
    (1, [2, {3}], frozenset({4})),
    range(1, 9, 2),
    {(1, 2): 3, None: 4, 5: 6},
    {"$t": "bytes", "__type__": "set", "*": [1]},
    decimal.Decimal("1.10"),
    fractions.Fraction(1, 3),
    uuid.UUID(int=7),
    pathlib.PurePosixPath("a/b"),
    datetime.date(2024, 2, 29),
    datetime.timedelta(days=-1, microseconds=1),
    datetime.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("aab"),
    collections.deque([1], maxlen=3),
]


@pytest.mark.parametrize("value", EXACT, ids=ascii)
def test_standard_values_cross_exactly_by_every_route(shared, value):
    shared.send_variables({"v": value})
    routes = [shared("v").output, shared("final_answer(v)").output, shared.get_variable("v")]
    assert [(type(got), repr(got)) for got in routes] == [(type(value), repr(value))] * 3


class Colour(enum.Enum):
    RED = 1


class Page(pydantic.BaseModel):
    page_content: str


@dataclasses.dataclass
class Hit:
    page: Page
    colour: Colour


def test_records_work_without_their_classes(shared):
    point = collections.namedtuple("Point", "x y")(1, 2)
    shared.send_variables({"hits": [Hit(Page(page_content="text"), Colour.RED)], "point": point})
    code = "x, y = point\nhits[0].page.page_content, hits[0]['colour'].name, point.y, x"
    assert shared(code).output == ("text", "RED", 2, 1)
    code = "import dataclasses\n@dataclasses.dataclass\nclass Own:\n    n: int\nfinal_answer(Own(3))"
    assert shared(code).output.n == 3


class Order(pydantic.BaseModel):
    state: enum.Enum("State", {"OPEN": "open"}, type=str) = "open"
    day: datetime.date = datetime.date(2024, 2, 29)
    note: str | None = None


ORIGINALS = {
    "order": Order(state="open"),
    "status": http.HTTPStatus.NOT_FOUND,
    "nothing": enum.IntFlag("Flags", "A")(0),
    "first": enum.Enum("Rank", {"FIRST": 0}).FIRST,
    "tally": collections.namedtuple("Tally", "word count")("a", 2),
}


@pytest.mark.parametrize(
    "code",
    [
        "'pe' in order.state, len(order.state), order.state[0], order.state.upper(), order.state + '!'",
        "status + 1, status // 100, f'{status:05d}', status != 404, bool(nothing), bool(first), str(first)",
        "isinstance(tally, tuple), '%s=%s' % tally, tally + (3,), tally.count, repr(tally._replace(count=3))",
        "json.dumps([tally, status, order.state]), repr(copy.deepcopy([tally, status, order.state]))",
        "list(dict(order)), list(vars(order)), list(order.model_dump(exclude_none=True))",
        "order.model_dump_json(), order.model_dump_json(indent=2, exclude_none=True)",
    ],
)
def test_a_record_behaves_as_its_original(shared, code):
    shared.send_variables(ORIGINALS)
    assert shared(f"import copy, json\n{code}").output == eval(
        code, {**ORIGINALS, "copy": copy, "json": json}
    )


def test_a_member_from_the_sandbox_is_a_string_only_if_it_prints_as_one(shared):
    code = (
        "import enum\nclass Same(str, enum.Enum):\n    A = 'a'\n    __str__ = str.__str__\n"
        "class Other(str, enum.Enum):\n    A = 'a'\n"
        "Same.A, collections.namedtuple('Pair', 'x y')(1, 2), Other.A"
    )
    *usable, other = shared(code).output
    assert json.dumps(usable) == '["a", [1, 2]]'
    assert other.value == "a" and not isinstance(other, str)


def test_agent_text_enters_as_text(shared):
    shared.send_variables({"said": AgentText("hello")})
    assert shared("type(said).__name__, said").output == ("str", "hello")


def test_other_variables_go_in_by_pickle(shared):
    shared.send_variables({"pattern": __import__("re").compile("a+"), "space": types.SimpleNamespace(n=1)})
    assert shared("pattern.findall('baa'), space.n").output == (["aa"], 1)


class HostOnly:
    pass


@pytest.mark.parametrize(
    "bad", [threading.Lock(), lambda: 1, HostOnly()], ids=["lock", "lambda", "own class"]
)
def test_a_variable_that_cannot_cross_is_refused_by_name(shared, bad):
    with pytest.raises(errors.ValueRejectedError, match="culprit"):
        shared.send_variables({"before": 1, "culprit": bad, "after": 2})
    shared.send_variables({"before": 1, "after": 2})
    assert shared("before, after").output == (1, 2)


@pytest.mark.parametrize("code", ["object()", "lambda: 1", "import json\njson", "x = []\nx.append(x)\nx"])
def test_other_values_come_out_as_stand_ins(shared, code):
    assert isinstance(shared(code).output, StandIn)


def test_nothing_is_unpickled_unless_allowed(shared, make):
    code = "import re\nfinal_answer(re.compile('a+'))"
    assert isinstance(shared(code).output, StandIn)
    trusting = make(allow_pickle=True)
    assert trusting(code).output.findall("aa") == ["aa"]
    trusting.send_tools({"pattern": lambda: __import__("re").compile("b")})
    assert trusting("pattern().findall('b')").output == ["b"]


def test_an_unchanged_variable_keeps_the_codes_edits_and_a_changed_one_is_sent(shared):
    rows = [1]
    shared.send_variables({"rows": rows})
    shared("rows.append('edit')")
    shared.send_variables({"rows": [1]})
    assert shared("rows").output == [1, "edit"]
    rows.append(2)
    shared.send_variables({"rows": rows})
    assert shared("rows").output == [1, 2]
    shared.send_variables({"rows": [True, 2.0]})
    assert repr(shared("rows").output) == "[True, 2.0]"


def test_a_large_variable_is_compared_to_its_last_byte(shared):
    data = bytearray(6_000_000)
    shared.send_variables({"data": data})
    shared("data[0] = 7")
    shared.send_variables({"data": data})
    assert shared("data[0]").output == 7
    data[-1] = 1
    shared.send_variables({"data": data})
    assert shared("data[0], data[-1]").output == (0, 1)


def test_an_iterator_is_not_sent_again_as_empty(shared):
    numbers = iter(range(3))
    for _ in range(2):
        shared.send_variables({"numbers": numbers})
    assert shared("numbers").output == [0, 1, 2]


@pytest.mark.transport
@pytest.mark.parametrize("size", [(1 << 20) - 40, 1 << 20, 5_000_001])
def test_values_around_the_size_of_a_chunk(shared, size):
    value = {"text": "é" * (size // 4), "data": bytes(range(251)) * (size // 502)}
    shared.send_variables({"big": value})
    assert shared("final_answer(big)").output == value == shared.get_variable("big")


@pytest.mark.client
def test_values_past_a_limit_are_refused_by_name(shared):
    deep = []
    for _ in range(300):
        deep = [deep]
    for name, value in [("deep", deep), ("huge", bytes(257 << 20))]:
        with pytest.raises(errors.ValueRejectedError, match=name):
            shared.send_variables({name: value})


def test_a_missing_variable(shared):
    with pytest.raises(errors.VariableNotFoundError, match="nowhere"):
        shared.get_variable("nowhere")


@pytest.mark.parametrize("code", ["#" * (1 << 20) + "\n1", "'\ud800'"], ids=["too long", "surrogate"])
def test_code_that_cannot_be_sent_is_the_models_to_mend(shared, code):
    with pytest.raises(AgentError, match=r"1 MiB|Unicode"):
        shared(code)


@pytest.fixture(scope="module")
def science(backend, arguments_for):
    """It names no packages: the values bring their own."""
    with SandboxExecutor(**arguments_for(backend)) as executor:
        yield equip(executor)


@pytest.mark.heavy_packages
@pytest.mark.needs("native_packages")
def test_a_tools_result_brings_its_package(science):
    picture = Image.new("RGB", (3, 2), "red")
    equip(science).send_tools({"draw": lambda: AgentImage(picture), "final_answer": lambda answer: answer})
    answer = science("final_answer(draw().rotate(90, expand=True))").output
    assert (answer.size, answer.getpixel((0, 0))) == ((2, 3), (255, 0, 0))


@pytest.mark.heavy_packages
@pytest.mark.needs("native_packages")
def test_arrays_and_frames_bring_their_packages(science):
    import numpy as np
    import pandas as pd

    array = np.arange(600_000, dtype=">f4").reshape(3, -1).T
    frame = pd.DataFrame({"when": pd.to_datetime(["2024-01-01", None]), "kind": pd.Categorical(["a", "b"])})
    science.send_variables({"array": array, "frame": frame})
    back, scalar, same = science("array[0, 0] = 0\nfinal_answer((array, array.max(), frame))").output
    np.testing.assert_array_equal(back, array, strict=True)
    assert (type(scalar), scalar) == (np.float32, 599_999)
    pd.testing.assert_frame_equal(same, frame)
    assert "pandas==" in science.instructions


@pytest.mark.heavy_packages
@pytest.mark.needs("native_packages")
def test_plots_come_back_as_images_also_after_an_error(science):
    science.install_packages(["matplotlib"])
    plot = "import matplotlib.pyplot as plt\nfigure = plt.figure(figsize=(3, 2), dpi=50)\nplt.plot([1, 2])\n"
    assert [image.width > 100 for image in science(plot + "plt.show()").images] == [True]
    assert isinstance(science(plot + "final_answer(figure)").output, Image.Image)
    with pytest.raises(AgentError) as caught:
        science("plt.close('all')\n" + plot + "plt.show()\n1 / 0")
    assert len(caught.value.images) == 1
