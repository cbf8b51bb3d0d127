import random

import pytest

from executor_api.logs import CappedLog


@pytest.mark.parametrize("limit", [1, 2, 7, 100])
def test_head_and_tail_do_not_depend_on_how_the_text_is_split(limit):
    chance = random.Random(limit)
    for _ in range(200):
        pieces = [
            "".join(chance.choices("abcdef", k=chance.randrange(60))) for _ in range(chance.randrange(8))
        ]
        log, text = CappedLog(limit), "".join(pieces)
        for piece in pieces:
            log.append(piece)
        if len(text) <= limit:
            assert str(log) == text
        else:
            head, note, tail = str(log).split("\n")
            assert text.startswith(head) and text.endswith(tail) and len(head + tail) == limit
            assert f" {len(text) - limit} characters" in note
