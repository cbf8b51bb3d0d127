"""Records and stand-ins give the text and the dumps that their originals would."""

import collections
import copy
import dataclasses
import datetime as dt
import decimal
import enum
import json
import pickle
import uuid

import attrs
import pydantic
import pytest

from executor_api.codec import DecodeError, decode, describe
from tests.codec.samples import cross


class Worded:
    def __str__(self):
        return "Total: 3"


@dataclasses.dataclass
class Data(Worded):
    total: int = 3


@dataclasses.dataclass
class Shown:
    def __repr__(self):
        return "<shown>"


@attrs.define
class Attributes(Worded):
    total: int = 3


class Model(Worded, pydantic.BaseModel):
    total: int = 3


class Pair(Worded, collections.namedtuple("Pair", "a b")):
    pass


class Long:
    def __str__(self):
        return "line\n" * 10_000


@pytest.mark.parametrize(
    "value",
    [Worded(), Data(), Shown(), Attributes(), Model(), Pair(1, 2), Long(), ValueError("no")],
    ids=type,
)
@pytest.mark.parametrize("fallback", ["stand_in", "pickle_or_stand_in"])
def test_str_is_the_originals(value, fallback):
    got = cross(value, fallback=fallback)
    copies = got, cross(got), copy.deepcopy(got), pickle.loads(pickle.dumps(got))
    assert [(str(each), f"{each}") for each in copies] == [(str(value), str(value))] * 4
    assert describe(got, 50) == describe(value, 50)


def test_a_changed_record_drops_its_old_text():
    got = cross(Data())
    assert (repr(got), str(got._replace(total=4))) == ("Data(total=3)", "Data(total=4)")
    got.total = 5
    assert str(got) == "Data(total=5)"


def test_a_failing_str_leaves_the_record():
    broken = type("Broken", (Data,), {"__str__": lambda self: 1 / 0})
    assert str(cross(broken())) == "Broken(total=3)"


class Line(pydantic.BaseModel):
    item_id: int = pydantic.Field(alias="itemId")
    price: decimal.Decimal = decimal.Decimal("1.10")
    note: str | None = None


class Order(pydantic.BaseModel):
    lines: list[Line]
    by_day: dict[dt.date, Line]
    times: list[dt.datetime]
    spans: list[dt.timedelta]
    tags: pydantic.RootModel[list[str]]
    count: int = 1
    key: uuid.UUID = uuid.UUID(int=7)
    state: enum.Enum("State", {"OPEN": "open"}) = "open"
    parts: tuple[bytes, set[int], dict[int, float]] = (b"ab", {1}, {2: 1.5})
    empty: list[int] = pydantic.Field(default_factory=list)
    secret: str = pydantic.Field("s", exclude=True)

    @pydantic.computed_field(alias="lineCount")
    def line_count(self) -> int:
        return len(self.lines)


ORDER = Order(
    lines=[Line(itemId=1), Line(itemId=2, price="2", note=None)],
    by_day={dt.date(2024, 1, 2): Line(itemId=3, note="n")},
    times=[dt.datetime(2024, 1, 2, tzinfo=dt.UTC), dt.datetime(2024, 1, 2, 3, 4, 5, 60)],
    spans=[dt.timedelta(seconds=n) for n in (0, 10, 90.5, -1, 86_400, 400 * 86_400 + 3600)],
    tags=["a"],
    count=1,
    state="open",
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by_alias": True},
        {"exclude_unset": True},
        {"exclude_defaults": True},
        {"exclude_none": True, "round_trip": True, "warnings": False},
        {"include": {"count", "lines", "secret"}, "exclude": {"count"}},
        {"include": {"lines": {-1: {"price"}}, "count": True}},
        {"exclude": {"lines": {"__all__": {"note"}}, "times": {0}}, "by_alias": True},
    ],
    ids=" ".join,
)
def test_dumps_match_pydantics(options):
    got = copy.deepcopy(cross(cross(ORDER)))
    assert got.model_dump(**options) == ORDER.model_dump(**options)
    assert got.model_dump(mode="json", **options) == ORDER.model_dump(mode="json", **options)
    assert got.model_dump_json(**options) == ORDER.model_dump_json(**options)


def test_an_assigned_field_is_set():
    got = cross(Line(itemId=1))
    got.note = "n"
    assert got.model_dump(exclude_unset=True) == {"item_id": 1, "note": "n"}
    with pytest.raises(TypeError, match="exclude_nothing"):
        got.model_dump(exclude_nothing=True)


@pytest.mark.parametrize("marks", [[], {"unset": 1}, {"unset": [[]]}, {"aliases": {"a": 1}}, {"root": "x"}])
def test_malformed_marks_are_refused(marks):
    node = {"$t": "record", "kind": "model", "type": "T", "fields": ["a"], "values": [1], "marks": marks}
    with pytest.raises(DecodeError):
        decode(json.dumps(node).encode())
