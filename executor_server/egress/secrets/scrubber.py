"""Takes secrets out of a stream of bytes. No I/O."""

from __future__ import annotations

import base64
import itertools
import string
from collections.abc import Iterator, Mapping

from .refusal import HttpRefusal

# In one piece of a response. Each costs the server time and memory.
_MAX_MATCHES = 10_000
# What most keys are made of, also once they are escaped or in base64.
_USUAL = (string.ascii_letters + string.digits + "-._~+/=%\\&#;").encode()
_PRINTABLE = bytes(range(0x20, 0x7F))


def _escapes(form: str, characters: str) -> dict[str, str]:
    return {character: form % ord(character) for character in characters}


_JSON = {'"': '\\"', "\\": "\\\\"}
_HTML = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"}
_RESERVED = " !\"#$%&'()*+,/:;<=>?@[\\]^`{|}"
# Libraries differ in which characters they escape, and how.
_ESCAPINGS = [
    str.maketrans(table)
    for table in (
        {},
        _JSON,
        _JSON | {"/": "\\/"},  # PHP
        _JSON | _escapes("\\u%04x", "<>&"),  # Go, Rails
        _JSON | _escapes("\\u%04x", "<>&='"),  # Gson
        _JSON | _escapes("\\u%04X", "<>&+'`\""),  # .NET
        _HTML,
        _HTML | {"'": "&#x27;"},  # Python, React
        _HTML | {"'": "&#39;"},  # Rails
        _HTML | {"'": "&#039;"},  # PHP
        _HTML | _escapes("&#%d;", "'\""),  # Jinja
        _HTML | _escapes("&#%d;", "'\"+"),  # Go
        _HTML | _escapes("&#x%X;", "'`="),  # Handlebars
        *(
            _escapes(form, _RESERVED) | exceptions
            for form in ("%%%02X", "%%%02x")
            for exceptions in ({}, {"/": "/"}, {" ": "+"}, _escapes("%c", "!'()*"))
        ),
    )
]


def spellings(value: str) -> set[bytes]:
    """The ways in which a host is likely to write a value that it repeats."""
    found = {value.translate(escaping).encode() for escaping in _ESCAPINGS}
    # Inside longer base64, it has one of three alignments. The characters at its edges vary.
    for offset in range(3):
        start, end = (offset * 8 + 5) // 6, (offset + len(value)) * 8 // 6
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            found.add(encode(bytes(offset) + value.encode())[start:end])
    return found


class Scrubber:
    """Replaces each key of `replacements`, which are printable ASCII, however the stream is cut.

    Matches that overlap are all replaced, so that one cannot be used to uncover the rest of another.
    With `keep_length`, each replacement is cut or padded to the length of what it replaces.
    """

    def __init__(self, replacements: Mapping[bytes, bytes], *, keep_length: bool = False) -> None:
        self._replacements = replacements
        self._keep_length = keep_length
        self._most_held = max(map(len, replacements), default=1) - 1
        self._alphabet = _PRINTABLE if b"".join(replacements).translate(None, _USUAL) else _USUAL
        self._held = b""
        # How much of the start of `_held` has been replaced already.
        self._done = 0

    def feed(self, data: bytes, *, last: bool = False) -> bytes:
        """Return what can safely go on. Unless `last`, a final word is held back; a line's end never is."""
        data = self._held + data
        # Holding back only what really begins a secret would let the code guess one a byte at a time.
        tail = b"" if last else data[max(len(data) - self._most_held, 0) :]
        cut = len(data) - len(tail) + len(tail.rstrip(self._alphabet))
        matches = list(itertools.islice(self._matches(data, cut), _MAX_MATCHES + 1))
        if len(matches) > _MAX_MATCHES:
            raise HttpRefusal(
                502, "The response holds a secret's value too often for the server to take it out."
            )
        pieces: list[bytes] = []
        done = self._done
        for start, end, replacement in sorted(matches, key=lambda at: (at[0], -at[1])):
            if end > done:
                size = end - max(start, done)
                fitted = replacement[:size].ljust(size, b"*") if self._keep_length else replacement
                pieces += data[done:start], fitted
                done = end
        pieces.append(data[done:cut])
        self._held, self._done = data[cut:], max(done - cut, 0)
        return b"".join(pieces)

    def _matches(self, data: bytes, before: int) -> Iterator[tuple[int, int, bytes]]:
        for text, replacement in self._replacements.items():
            start = -1
            while 0 <= (start := data.find(text, start + 1)) < before:
                yield start, start + len(text), replacement
