"""Checks a request to a secret's host, and puts the values in. No I/O."""

from __future__ import annotations

import base64
import binascii
import contextlib
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote_to_bytes

import h11

from executor_api.secrets import placeholder

from ...network_rule import HostPattern, SecretRule, endpoint
from ..policy import NetworkError
from .refusal import HttpRefusal
from .vault import Key

# Each can add a whole value to the request's head.
_MAX_USES = 16
_ABSOLUTE = re.compile(rb"https://([^/?#]*)(.*)", re.IGNORECASE)
_BASIC = re.compile(rb"(basic +)([A-Za-z0-9+/]+=*)", re.IGNORECASE)
# Some encoders for URLs escape even "-" and "_".
_PLACEHOLDER = re.compile(rb"sandgate(?:-|%2[dD])(?:\w|%5[fF]){1,128}(?:-|%2[dD])placeholder")
# They could ask for a coding that hides a value, or have a front end pick another site.
_DROPPED = (b"accept-encoding", b"te", b"forwarded", b"x-forwarded-host")


class Outgoing:
    """A request as its host gets it. Raises HttpRefusal."""

    def __init__(self, asked: h11.Request, host: str, port: int, keys: Sequence[Key]) -> None:
        self._where = endpoint(host, port)
        self._keys = {key.placeholder: key for key in keys}
        self._uses = 0
        # The names of the secrets that it carries.
        self.used: set[str] = set()
        # What must be taken out of the response, and what goes in its place.
        self.replacements = {text: new for key in keys for text, new in key.replacements.items()}

        given = dict(asked.headers)
        if asked.method == b"CONNECT" or b"upgrade" in given:
            raise HttpRefusal(
                501, f"{self._where} has a secret, so only plain HTTPS requests reach it, and no WebSocket."
            )
        # A host that finds another end to the body could take the next request, values and all, for data.
        if b"content-length" in given and b"transfer-encoding" in given:
            raise HttpRefusal(400, "A request cannot have both Content-Length and Transfer-Encoding.")
        target = self._check_target(asked.target, given.get(b"host", b""), host, port)
        headers = [
            (name, self._swap(name.lower().decode(), value))
            for name, value in asked.headers.raw_items()
            if name.lower() not in _DROPPED
        ]
        headers.append((b"Accept-Encoding", b"identity"))
        has_body = b"transfer-encoding" in given or int(given.get(b"content-length", 0))
        if has_body and asked.method not in (b"POST", b"PUT", b"PATCH"):
            headers.append((b"Connection", b"close"))  # The host may not expect a body, with the same result.
        self.request = h11.Request(method=asked.method, target=target, headers=headers)

    def _check_target(self, target: bytes, named: bytes, host: str, port: int) -> bytes:
        names = [named]
        if not target.startswith(b"/") and target != b"*":
            absolute = _ABSOLUTE.fullmatch(target)
            names.append(absolute[1] if absolute else b"")
            target = b"/" + absolute[2].removeprefix(b"/") if absolute else target
        if not all(_is_named(name, host, port) for name in names):
            raise HttpRefusal(
                421, f"The connection is to {self._where}, so the Host header and the URL must name that too."
            )
        for text in _PLACEHOLDER.findall(unquote_to_bytes(target)):
            if text in self._keys:
                name = self._keys[text].rule.name
                raise HttpRefusal(400, f"The secret {name} works only in a header, and not in the URL.")
        return target

    def _swap(self, header: str, value: bytes) -> bytes:
        def swap(match: re.Match[bytes]) -> bytes:
            if (key := self._keys.get(unquote_to_bytes(match[0]))) is None:
                return match[0]
            name, allowed = key.rule.name, key.rule.headers
            if allowed and header not in allowed:
                raise HttpRefusal(
                    400, f"The secret {name} works only in these headers: {', '.join(allowed)}."
                )
            self._uses += 1
            if self._uses > _MAX_USES:
                raise HttpRefusal(400, f"A request can hold at most {_MAX_USES} placeholders.")
            self.used.add(name)
            return (quote(key.value, safe="") if b"%" in match[0] else key.value).encode()

        if basic := _BASIC.fullmatch(value):
            credentials = _decoded(basic[2])
            if (swapped := _PLACEHOLDER.sub(swap, credentials)) != credentials:
                sent = base64.b64encode(swapped)
                self.replacements[sent] = basic[2]
                return basic[1] + sent
        return _PLACEHOLDER.sub(swap, value)


def check_plain(data: bytes, rules: Sequence[SecretRule]) -> None:
    """Raise NetworkError if `data` begins a request without TLS whose headers have a secret's placeholder.

    No value is at stake. But the host would call the placeholder a bad key, and the code would believe it.
    """
    reader = h11.Connection(h11.SERVER)
    reader.receive_data(data)
    with contextlib.suppress(h11.RemoteProtocolError):
        request = reader.next_event()
        for _, value in request.headers if isinstance(request, h11.Request) else ():
            basic = _BASIC.fullmatch(value)
            for rule in rules:
                if placeholder(rule.name).encode() in (_decoded(basic[2]) if basic else value):
                    message = f"The secret {rule.name} is sent only over TLS. Use an https:// URL."
                    raise NetworkError("refused", message)


def _decoded(text: bytes) -> bytes:
    try:
        return base64.b64decode(text + b"==")
    except binascii.Error:
        return b""


def _is_named(text: bytes, host: str, port: int) -> bool:
    try:
        named = HostPattern.parse(text.decode("ascii"))
    except ValueError:
        return False
    return named.name == host and named.port in (None, port)
