import collections
import dataclasses
import random
import types

import numpy as np
import pydantic
import pytest

from executor_api.codec import Record, describe, stand_in
from tests.codec.samples import random_value


@dataclasses.dataclass
class Pair:
    left: object
    right: object = None
    secret: str = dataclasses.field(default="hunter2", repr=False)


class Model(pydantic.BaseModel):
    left: object
    right: object


def object_array(*items):
    array = np.empty(2, object)
    array[0], array[1] = items
    return array


DOUBLERS = [
    lambda x: [x, x],
    lambda x: (x, x),
    lambda x: {"a": x, "b": x},
    lambda x: {"a": x, "b": x}.values(),
    lambda x: collections.OrderedDict(a=x, b=x),
    lambda x: collections.defaultdict(list, a=x, b=x),
    lambda x: collections.deque([x, x]),
    lambda x: collections.UserList([x, x]),
    lambda x: collections.ChainMap({1: x}, {2: x}),
    lambda x: collections.namedtuple("Two", "a b")(x, x),
    lambda x: types.SimpleNamespace(a=x, b=x),
    lambda x: types.MappingProxyType({1: x, 2: x}),
    lambda x: type("Child", (list,), {})([x, x]),
    lambda x: Record("Two", "ab", [x, x]),
    lambda x: ValueError(x, x),
    lambda x: slice(x, x),
    lambda x: Pair(x, x),
    lambda x: Model(left=x, right=x),
    lambda x: object_array(x, x),
]


def test_random_values_read_as_python_prints_them():
    rng, compared = random.Random(0), 0
    for _ in range(1000):
        value = random_value(rng, 3)
        try:
            expected = [show(value).encode("utf-8", "backslashreplace").decode() for show in (str, repr)]
        except ValueError:  # Python refuses to print its longest integers.
            continue
        assert [describe(value), stand_in(value).text] == expected
        compared += 1
    assert compared > 900


@pytest.mark.parametrize("double", DOUBLERS)
def test_small_is_exact_and_exponential_is_cut(double):
    value = double(double("x"))
    assert (describe(value), stand_in(value).text) == (str(value), repr(value))
    for _ in range(80):
        value = double(value)
    for text in (describe(value, 3000), describe([value], 3000)):
        assert len(text) == 3000 and text.endswith("[cut]") and "hunter2" not in text


def test_cycle_and_depth():
    loop = [1, {}]
    loop[1]["a"] = loop
    assert describe(loop) == str(loop)
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert describe(deep) == "[" * 5001 + "]" * 5001


@pytest.mark.parametrize("limit", [0, 3, 50])
@pytest.mark.parametrize("value", ["é" * 999, "\ud800" * 20, b"x" * 999, [0] * 999, 10**99])
def test_limit_holds(value, limit):
    text = describe(value, limit)
    assert len(text) == limit == len(text.encode().decode())


def test_long_integers():
    assert describe(-(10**5000)) == "-1" + "0" * 5000
    assert describe([1 << 10**7]) == "[<int of 10,000,001 bits>]"


def test_broken_repr_spoils_only_its_own_part():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    assert describe(Broken()).endswith("Broken that cannot be printed: RuntimeError>")
    assert describe([collections.deque([1, Broken()])]).startswith("[deque([1, <")
