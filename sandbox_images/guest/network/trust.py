"""Has the code and its commands trust the server's certificates for the hosts of its secrets."""

from __future__ import annotations

import contextlib
import functools
import os

from ..environment import give_variable
from ..imports import after_import
from . import authorities

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Each takes the place of a tool's own authorities, so the file holds the usual ones too.
_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "AWS_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
)
# By the file that each was made from.
_copies: dict[str, str] = {}


def add(authority: bytes, folder: str) -> None:
    """A session has one authority, which each new server may send again."""
    if _copies:
        return
    usual = authorities.usual_file()
    for name in _VARIABLES:
        source = os.environ.get(name) or usual
        if source not in _copies:
            _copies[source] = os.path.join(folder, f"authorities-{len(_copies)}.pem")
            with open(_copies[source], "wb") as copy:
                copy.write(authority)
                with contextlib.suppress(OSError), open(source, "rb") as original:
                    copy.write(original.read())
        give_variable(name, _copies[source])
    after_import("ssl", lambda module: _add_to_every_context(module.SSLContext, authority.decode()))


def _add_to_every_context(kind: Any, authority: str) -> None:
    """For code that names its own authorities, such as certifi's, and so reads no variable."""
    load = kind.load_verify_locations

    def extend(original: Any) -> Any:
        @functools.wraps(original)
        def extended(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            load(self, cadata=authority)

        return extended

    kind.load_verify_locations = extend(load)
    kind.set_default_verify_paths = extend(kind.set_default_verify_paths)
