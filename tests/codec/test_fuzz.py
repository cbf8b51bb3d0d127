"""Damaged values either decode or raise DecodeError. Set SANDGATE_FUZZ_SEEDS for a longer run."""

import json
import os
import random

import pytest

from executor_api.codec import DecodeError, Record, StandIn, decode, describe, encode
from tests.codec.library_samples import EVERYTHING
from tests.codec.samples import CONTAINERS, SCALARS

SEEDS = range(int(os.environ.get("SANDGATE_FUZZ_SEEDS", "2")))
INERT = [
    Record("P", "ab", [1, [2]], "tuple"),
    Record("E", ("name", "value"), ("A", 1), "enum"),
    StandIn("T", "t"),
]
ENCODED = [encode(value, fallback="pickle") for value in (*SCALARS, *CONTAINERS, *EVERYTHING, *INERT, len)]
CORPUS = [(each.json, b"".join(each.binary)) for each in ENCODED if each.size < 3000]
ODD = [
    None,
    True,
    0,
    -1,
    1,
    3,
    2**31,
    2**63,
    10**30,
    1.5,
    1e308,
    "",
    "\x00",
    "\ud800",
    "|O",
    "<M8",
    [],
    {},
    [[]],
    [0, 0],
]


def places(tree):
    children = tree.items() if isinstance(tree, dict) else enumerate(tree) if isinstance(tree, list) else ()
    for key, child in children:
        yield tree, key
        yield from places(child)


PARTS = [(key, json.dumps(holder[key])) for text, _ in CORPUS for holder, key in places([json.loads(text)])]
BY_NAME = {name: [part for key, part in PARTS if key == name] for name in {key for key, _ in PARTS}}


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.choice(
            (rng.randbytes(1), b"", b"9", b"-", b'"', b"\\", b"[", b"}")
        )
    return bytes(data)


def damage_tree(rng, text):
    root = [json.loads(text)]
    for _ in range(rng.randint(1, 2)):
        holder, key = rng.choice(list(places(root)))
        choice = rng.randrange(6)
        if choice == 0 and holder is not root:
            del holder[key]
        elif choice == 1:
            holder[key] = json.loads(rng.choice(PARTS)[1])
        elif choice == 2:
            holder[key] = json.loads(json.dumps(rng.choice(ODD)))
        else:  # What stands under this name elsewhere is the likeliest to get past the first checks.
            holder[key] = json.loads(rng.choice(BY_NAME[key]))
    return json.dumps(root[0]).encode()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_but_decode_error_comes_out(seed):
    rng, decoded, refused = random.Random(seed), 0, 0
    for _ in range(2500):
        text, binary = rng.choice(CORPUS)
        choice = rng.randrange(6)
        text = damage_bytes(rng, text) if choice == 0 else text if choice == 1 else damage_tree(rng, text)
        binary = damage_bytes(rng, binary) if choice == 1 else binary + rng.randbytes(64)
        try:
            value = decode(text, binary, missing=rng.choice(("refuse", "stand_in")))
        except DecodeError as error:
            assert str(error).isprintable() and len(str(error)) < 1000
            refused += 1
        else:
            # Printing reads every cell, so an object built wrongly would crash here.
            assert len(describe(value, 500)) <= 500
            decoded += 1
    assert decoded > 250 and refused > 250
