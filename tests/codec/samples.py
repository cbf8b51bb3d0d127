"""Values of every kind that the codec carries exactly, and a strict comparison."""

import array
import collections
import datetime as dt
import decimal
import fractions
import ipaddress
import math
import pathlib
import struct
import types
import uuid
import zoneinfo

from executor_api.codec import decode, encode


def cross(value, allow_pickle=False, **options):
    encoded = encode(value, **options)
    return decode(encoded.json, b"".join(encoded.binary), allow_pickle=allow_pickle)


def same(left, right):
    """Equality that also tells 1 from 1.0 and 0.0 from -0.0, sees order, and takes NaN for NaN."""
    if type(left) is not type(right):
        return False
    if isinstance(left, dict):
        factories = [getattr(side, "default_factory", None) for side in (left, right)]
        return factories[0] is factories[1] and same([*left, *left.values()], [*right, *right.values()])
    if isinstance(left, (list, tuple, collections.deque)):
        bounds = [getattr(side, "maxlen", None) for side in (left, right)]
        return bounds[0] == bounds[1] and len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, (set, frozenset)):
        return len(left) == len(right) and all(any(same(one, other) for other in right) for one in left)
    return left == right if isinstance(left, int) else repr(left) == repr(right)


PARIS = zoneinfo.ZoneInfo("Europe/Paris")
SCALARS = [
    *(None, True, False, ...),
    *(0, -1, 2**53, -(2**53), 2**53 + 1, -(2**200), 7**9000),
    *(0.0, -0.0, 1e308, 5e-324, math.inf, -math.inf, math.nan, complex(1.5, -math.inf)),
    *("", "$t", '"$t"', "한글 🙂", '\x00"\\[{,', "\ud800", "\ud83d\ude42", "\\u0024t"),
    *(b"", b"\xff\x00", range(0), range(2**70, 0, -3)),
    *(dt.date.min, dt.date(2024, 2, 29), dt.datetime.max, dt.datetime(1, 1, 1), dt.time(1, 2, 3, 4)),
    dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS),
    dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    dt.datetime(2024, 3, 31, 2, 30, tzinfo=PARIS),
    dt.datetime(1890, 1, 1, tzinfo=PARIS),
    dt.datetime(2024, 1, 1, tzinfo=dt.UTC),
    dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=-3, seconds=1), "Odd")),
    *(dt.time(1, tzinfo=PARIS), dt.time(1, fold=1, tzinfo=dt.UTC), PARIS, dt.UTC),
    *(dt.timedelta.min, dt.timedelta.max, dt.timedelta(microseconds=-1)),
    *map(decimal.Decimal, ("1.10", "-0", "1E+30", "1e-30", "-Infinity", "NaN12", "1" * 60)),
    *(fractions.Fraction(-1, 3), fractions.Fraction(2**80, 3), uuid.UUID(int=2**127 + 5)),
    *(pathlib.Path("a/b.txt"), pathlib.PurePosixPath("/x/\udcff"), pathlib.PureWindowsPath(r"C:\x\y")),
    *(
        ipaddress.ip_address("192.0.2.1"),
        ipaddress.ip_network("2001:db8::/32"),
        ipaddress.ip_interface("::1/64"),
    ),
]
CONTAINERS = [
    *([], (), {}, set(), frozenset(), bytearray(b"ab"), slice(None, 2.5, "x")),
    *({"$t": "bytes", "data": [0, 0]}, {1: 2, "1": 3, None: 4, (1, 2): 5}, {"\ud800": 1}),
    collections.OrderedDict(b=1, a=2),
    collections.Counter("abracadabra"),
    collections.defaultdict(list, a=[1]),
    collections.defaultdict(None, a=1),
    collections.deque([1, b"x"], maxlen=5),
    collections.ChainMap({"a": 1}, {2: 3}),
    types.SimpleNamespace(a=1, b=(2,)),
    *(array.array("d", [1.5, math.inf]), array.array("Q", [2**64 - 1])),
    *([2**60] * 20, [1.5] * 19 + [math.nan], [1e308] * 20, ["a"] * 19 + ["\ud800"], [True, None] * 10),
]


def random_key(rng, depth):
    choice = rng.randrange(8 if depth else 6)
    if choice == 0:
        return rng.getrandbits(rng.choice((3, 52, 54, 300))) * rng.choice((1, -1))
    if choice == 1:
        return struct.unpack("d", rng.randbytes(8))[0]
    if choice == 2:
        return "".join(
            chr(rng.randrange(rng.choice((128, 0xE000, 0x110000)))) for _ in range(rng.randrange(6))
        )
    if choice == 3:
        return rng.randbytes(rng.randrange(5))
    if choice < 6:
        return rng.choice(SCALARS)
    return rng.choice((tuple, frozenset))(random_key(rng, depth - 1) for _ in range(rng.randrange(4)))


def random_value(rng, depth=4):
    choice = rng.randrange(6 if depth else 2)
    if choice == 0:
        return random_key(rng, depth)
    if choice == 1:
        return rng.choice(CONTAINERS)
    if choice == 2:
        return {random_key(rng, depth - 1) for _ in range(rng.randrange(4))}
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(5))]
    if choice == 3:
        return rng.choice((list, tuple, collections.deque))(items * rng.choice((1, 1, 2)))
    keys = [random_key(rng, 1) if choice == 4 else rng.choice(("a", "v", "$t", "é", "")) for _ in items]
    return rng.choice((dict, dict, collections.OrderedDict))(zip(keys, items, strict=True))
