"""Makes a sandbox's text safe for a terminal."""

from __future__ import annotations

import re

# C0 but for NUL, tab and line ends; DEL, C1, and the marks that reorder a line. Safety rests on this alone,
# and it looks at single characters, so it cannot matter where a chunk ends.
_CONTROL = re.compile("[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Colours and cursor movements are common, and would be clutter if they were spelled out.
_STYLING = re.compile(r"\x1b\[[0-?]{0,64}[@-~]")


def spelled(character: str) -> str:
    return character.encode("unicode_escape").decode()


def defused(text: str) -> str:
    """Carriage returns stay, since a model may need to see that a CSV file has them."""
    if not _CONTROL.search(text):
        return text
    return _CONTROL.sub(lambda found: spelled(found[0]), _STYLING.sub("", text))


def harmless(text: str) -> str:
    """Nor can this text overwrite its own line, or hide a NUL."""
    return defused(text).replace("\r\n", "\n").replace("\r", "\n").replace("\0", spelled("\0"))
