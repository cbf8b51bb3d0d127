import base64
import contextlib
import gzip
import html
import json
import urllib.parse
import zlib

import h11
from hypothesis import example, given
from hypothesis import strategies as st

from executor_server.egress.secrets.refusal import HttpRefusal
from executor_server.egress.secrets.responses import Incoming
from executor_server.egress.secrets.scrubber import Scrubber, spellings
from tests.properties.streams import damaged, edits, piece_sizes, split

# No value has this byte, so it shows just what was replaced.
GONE = b"\x80"
# With few letters, values overlap themselves and each other.
values = st.text("ab", min_size=6, max_size=8) | st.text(
    st.characters(min_codepoint=0x20, max_codepoint=0x7E) | st.sampled_from(" \"'&<>/\\+%?~"),
    min_size=6,
    max_size=20,
)


@st.composite
def echoes(draw):
    """Replacements for one or two values, and a text that has them whole and in parts."""
    texts = sorted(
        {text for value in draw(st.lists(values, min_size=1, max_size=2)) for text in spellings(value)}
    )
    whole = st.sampled_from(texts)
    part = st.builds(lambda text, at: text[:at] if at > 0 else text[at:], whole, st.integers(-5, 5))
    noise = st.sampled_from([b" ", b"\n", b"a", b"b", b"\xff", b"\0"])
    return dict.fromkeys(texts, GONE * 200), b"".join(
        draw(st.lists(whole | part | noise, min_size=1, max_size=8))
    )


def masked(text, replacements):
    """The slow and plain way: every byte of every match goes."""
    result = bytearray(text)
    for sought in replacements:
        for start in range(len(text)):
            if text.startswith(sought, start):
                result[start : start + len(sought)] = GONE * len(sought)
    return bytes(result)


def scrub(pieces, replacements, **options):
    scrubber = Scrubber(replacements, **options)
    return b"".join([*map(scrubber.feed, pieces), scrubber.feed(b"", last=True)])


@given(echoes(), piece_sizes)
@example(({b"ababab": GONE * 6}, b"abababab."), [1])
def test_every_byte_of_a_value_goes_and_no_other_however_the_text_is_split(echo, sizes):
    replacements, text = echo
    expected, pieces = masked(text, replacements), split(text, sizes)
    assert scrub(pieces, replacements, keep_length=True) == expected
    assert scrub(pieces, replacements) == scrub([text], replacements)
    assert scrub(pieces, replacements).replace(GONE, b"") == expected.replace(GONE, b"")
    # What is held back is bounded, and never a line's end.
    assert len(text) - len(Scrubber(replacements, keep_length=True).feed(text)) < max(map(len, replacements))
    assert Scrubber(replacements, keep_length=True).feed(text + b"\n") == expected + b"\n"


@given(values, st.binary(max_size=3), st.binary(max_size=3))
@example("a b/\"'&<>?~~", b"x", b"")
def test_no_value_survives_as_pythons_libraries_write_it(value, before, after):
    replacements = dict.fromkeys(spellings(value), GONE)
    quote, quote_plus = urllib.parse.quote, urllib.parse.quote_plus
    for text in (
        json.dumps(value)[1:-1],
        html.escape(value),
        quote(value),
        quote(value, ""),
        quote_plus(value),
    ):
        assert scrub([text.encode()], replacements) == GONE
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        text = encode(before + value.encode() + after)
        # At each edge, one character can mix the value's bits with its neighbour's.
        gone = len(text) - len(scrub([text], replacements).replace(GONE, b""))
        assert gone >= (len(value) * 8 - 8) / 6


CODINGS = {
    "identity": bytes,
    "deflate": zlib.compress,
    "gzip": lambda text: gzip.compress(text[:7], mtime=0) + gzip.compress(text[7:], mtime=0),
}


@given(echoes(), st.sampled_from(list(CODINGS)), st.booleans(), st.just([]) | edits(), piece_sizes)
def test_no_value_survives_in_a_response_whole_or_damaged(echo, coding, has_length, edits, sizes):
    replacements, text = echo
    body, value = damaged(CODINGS[coding](text), edits), max(replacements).strip()
    headers = [("Content-Encoding", coding), ("Echo", b"(%s)" % value)]
    headers += [("Content-Length", str(len(body)))] * has_length
    response, events = Incoming(h11.Response(status_code=200, headers=headers), b"GET", replacements), []
    with contextlib.suppress(HttpRefusal):
        events += response.start(last=False)
        for piece in split(body, sizes):
            events += response.feed(piece)
        events += response.finish()
    head = next(dict(event.headers) for event in events if isinstance(event, h11.Response))
    sent = b"".join(event.data for event in events if isinstance(event, h11.Data))
    assert not any(sought in sent or sought in head[b"echo"] for sought in replacements)
    assert int(head.get(b"content-length", len(sent))) == len(sent)
    if not edits:
        assert (sent, events[-1]) == (scrub([text], replacements), h11.EndOfMessage())
