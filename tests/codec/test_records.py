import copy
import dataclasses
import enum
import json
import pickle
import sqlite3
import time
import types
from typing import NamedTuple

import numpy as np
import pydantic
import pytest
import sqlalchemy

from executor_api.codec import EncodeError, Record, decode, encode
from tests.codec.samples import cross


@dataclasses.dataclass
class Doc:
    page_content: str
    items: object = None


class Point(NamedTuple):
    x: int
    y: int


class Page(pydantic.BaseModel, extra="allow"):
    title: str
    docs: list[Doc] = []


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


def sqlite_row():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    row = connection.execute("select 1 as id, 'a' as Name").fetchone()
    connection.close()
    return row


def sqlalchemy_row():
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as connection:
        row = connection.execute(sqlalchemy.text("select 1 as id, 'a' as Name")).one()
    engine.dispose()
    return row


@pytest.mark.parametrize(
    "original",
    [Doc("a", Doc("b", [1])), Point(1, 2), Page(title="t", docs=[Doc("a")], more=1), Colour.RED, Level.LOW],
)
def test_record_imitates_its_original(original):
    record = cross(original)
    assert isinstance(record, Record)
    assert (repr(record), str(record), f"{record}") == (repr(original), str(original), f"{original}")
    assert record == original and original == record and record != cross(Doc("other"))
    assert encode(record).json == encode(original).json
    for clone in (copy.copy(record), copy.deepcopy(record), pickle.loads(pickle.dumps(record))):
        assert clone == record and clone is not record


def test_access_by_attribute_index_key_and_unpacking():
    doc = cross(Doc("text", [1]))
    content, items = doc
    assert (doc.page_content, doc[0], doc["page_content"], content) == ("text",) * 4
    assert doc.items == doc[-1] == items == [1]
    assert doc._asdict() == {"page_content": "text", "items": [1]} and "items" in doc and "items" in dir(doc)
    with pytest.raises(AttributeError, match="fields are: page_content, items"):
        doc.summary()
    with pytest.raises(KeyError):
        doc["summary"]


def test_fields_change_only_where_the_original_allows():
    doc, point = cross([Doc("a"), Point(1, 2)])
    doc.page_content = "b"
    assert cross(doc) == Doc("b") and point._replace(y=5) == (1, 5)
    with pytest.raises(AttributeError):
        point.x = 3


def test_record_that_holds_itself_can_be_printed_and_copied():
    doc = cross(Doc("a"))
    doc.items = doc
    clone = copy.deepcopy(doc)
    assert clone.items is clone and repr(doc) == "Doc(page_content='a', items=...)"


def test_named_tuple_acts_as_a_tuple():
    points = cross([Point(2, 1), Point(1, 2)])
    assert sorted(points) == [(1, 2), (2, 1)] and points[0][:1] == (2,) and points[0].index(1) == 1
    assert cross({Point(1, 2): "a"})[1, 2] == "a"
    assert cross(time.gmtime(0)).tm_year == 1970


def test_enums():
    red, low, high = cross([Colour.RED, Level.LOW, Level.HIGH])
    assert (red.name, red.value) == ("RED", 1)
    assert red == 1 and red != Colour.BLUE and red != low and low < high and high > 1 and int(high) == 2
    assert cross({Level.LOW: "a"})[Level.LOW] == "a"


@pytest.mark.parametrize("make", [sqlite_row, sqlalchemy_row])
def test_database_row(make):
    row = cross(make())
    assert (row.id, row[1], row["name"]) == (1, "a", "a") and row == (1, "a")
    assert dict(row) == row._mapping == {"id": 1, "Name": "a"}


def test_sqlalchemy_mapping_is_a_dict():
    assert cross(sqlalchemy_row()._mapping) == {"id": 1, "Name": "a"}


def test_model_dumps_and_keeps_its_secrets():
    class Login(pydantic.BaseModel):
        site: pydantic.HttpUrl
        password: pydantic.SecretStr

    page = Page(title="t", docs=[Doc("a")])
    assert cross(page).model_dump() == page.model_dump()
    sent = encode(Login(site="https://example.com/", password="hunter2"), fallback="stand_in")
    assert b"hunter2" not in b"".join([sent.json, *sent.binary])
    login = decode(sent.json, b"".join(sent.binary))
    assert login.site == "https://example.com/" and "hunter2" not in repr(login)


def test_refusal_names_the_field():
    with pytest.raises(EncodeError, match=r"at value\[0\]\.items"):
        encode([Doc("a", object())])


def test_plain_records():
    encoded = encode([Doc("a"), Point(1, 2), Colour.BLUE], plain=True)
    assert json.loads(encoded.json) == [{"page_content": "a", "items": None}, {"x": 1, "y": 2}, 2]


def test_hostile_field_names_are_only_data():
    names = [
        "__class__",
        "__dict__",
        "__deepcopy__",
        "__reduce_ex__",
        "__array_interface__",
        "_values",
        "_kind",
    ]
    address = {"data": (1, False), "shape": (9,), "typestr": "|u1", "version": 3}
    record = cross(Record("os.system", names, [address] * len(names)))
    assert record.__class__ is Record and not hasattr(record, "__array_interface__")
    assert record["__class__"] == record["_kind"] == address
    assert copy.deepcopy(record) == pickle.loads(pickle.dumps(record)) == record
    assert np.array(record, dtype=object).shape == (len(names),)
    assert not hasattr(cross(types.SimpleNamespace(__array_interface__=address)), "__array_interface__")


def test_class_itself_is_not_a_record():
    assert str(decode(encode(Doc, fallback="stand_in").json)) == repr(Doc)


def test_records_that_the_first_release_pickled_still_load():
    stored = (
        b"(lp0\ncexecutor_api.codec.inert\nRecord\np1\n(VP\np2\n(Vx\np3\ntp4\n(lp5\nNaVobject\np"
        b"6\nNtp7\nRp8\n((lp9\nI1\natp10\nbacexecutor_api.codec.builtin_records\nNumberMembe"
        b"r\np11\n(VE\np12\n(Vname\np13\nVvalue\np14\ntp15\n(lp16\nVB\np17\naI2\naVenum\np18\nV2\np19"
        b"\ntp20\nRp21\nacexecutor_api.codec.inert\nStandIn\np22\n(VT\np23\nVtext\np24\ntp25\nRp"
        b"26\na."
    )
    point, member, stand_in = pickle.loads(stored)
    assert (type(point), point.x, member, member.name) == (Record, 1, 2, "B")
    assert (stand_in.type_name, stand_in.text) == ("T", "text")
