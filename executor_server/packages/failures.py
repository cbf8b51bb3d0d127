"""Says why a package cannot be had. uv reports only in prose, so its own account is always kept too."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence

from ..errors import Reason, ServiceError
from .requirements import requirement_name
from .target import Machine

_NAME = r"([a-z0-9][a-z0-9-]*)"
_VERSIONS = r"(?:[\[{<>=!~]\S*)?"
_NETWORK_FAULT = r"error sending request|Request failed|server error|timed out|network (timeout|was disabled)"
_MAX_ACCOUNT_CHARS = 600
_NATIVE_BACKEND = 'Every other backend, such as "native" or "docker", runs ordinary Linux wheels.'


class Why(enum.StrEnum):
    NOT_FOUND = "not_found"
    NO_VERSION = "no_version"
    NO_WHEEL = "no_wheel"
    CONFLICT = "conflict"
    UNREACHABLE = "unreachable"
    REFUSED = "refused"
    NOT_CACHED = "not_cached"
    UNUSABLE = "unusable"


class Unavailable(ServiceError):
    """The message is `summary`, and then uv's own account of the failure if it gave one."""

    def __init__(
        self, package: str, why: Why, summary: str, account: str = "", *, suggest_native: bool = False
    ) -> None:
        parts = [summary, _NATIVE_BACKEND if suggest_native else "", account and f"(uv: {account})"]
        message = " ".join(filter(None, parts))
        super().__init__(Reason.PACKAGE_UNAVAILABLE, message, package=package[:200], why=why.value)
        self.package = package
        self.why = why
        self.summary = summary
        self.account = account


def without_secrets(text: str) -> str:
    """Cut every address down to its host, since a token can be in its user, path or query."""
    return re.sub(r"\b(https?|socks5h?)://(?:[^\s/]*@)?([^\s/?#`'\")]*)[^\s`'\")]*", r"\1://\2", text)


def explain(output: str, requirements: Sequence[str], machine: Machine, *, offline: bool) -> Unavailable:
    """Turn what a failed uv printed into an error for the client."""
    text = " ".join(without_secrets(output[max(output.find("error:"), 0) :]).split())
    asked = list(dict.fromkeys(map(requirement_name, requirements)))
    why, package = _classify(text, asked)
    if offline and why in (Why.NOT_FOUND, Why.NO_VERSION, Why.NO_WHEEL):
        why = Why.NOT_CACHED
    subject = package or ", ".join(asked[:10])
    if package and package not in asked:
        subject += (
            f" (needed by {', '.join([name for name in asked if _mentions(text, name)] or asked[:10])})"
        )
    cause, remedy = {
        Why.NOT_FOUND: (
            "the index has no such package",
            "Check the spelling. If it is an import name, give the name of its distribution.",
        ),
        Why.NO_VERSION: (f"no version that fits is available for {machine}", "Ask for another version."),
        Why.NO_WHEEL: (
            f"it has no wheel for {machine}, and source packages are never built",
            ""
            if machine.is_wasm
            else "Ask for a version that has one, or use an image that has the package.",
        ),
        Why.CONFLICT: ("the versions conflict", "Loosen the requirements or the profile's constraints."),
        Why.UNREACHABLE: (
            "the package index is unreachable",
            "Check the server's network, proxy, certificates and index settings.",
        ),
        Why.REFUSED: ("the package index refused access", "Check the server's credentials for the index."),
        Why.NOT_CACHED: (
            f"the server is offline, and its cache has no fitting wheel for {machine}",
            "Run `sandgate prepare` with this package where the index can be reached.",
        ),
        Why.UNUSABLE: ("the installer could not use it", "Ask for another version, or check the index."),
    }[why]
    native = machine.is_wasm and why in (Why.NO_WHEEL, Why.NO_VERSION, Why.CONFLICT)
    # Hints speak of uv's own options, which a client cannot pass.
    account = re.sub(r"error: (No solution found when resolving dependencies)?|cause: ", "", text)
    account = account.partition(" hint: ")[0].strip()
    if len(account) > _MAX_ACCOUNT_CHARS:
        account = f"{account[: _MAX_ACCOUNT_CHARS // 2]} [...] {account[-_MAX_ACCOUNT_CHARS // 2 :]}"
    summary = f"Cannot install {subject}: {cause}. {remedy}".strip()
    return Unavailable(package or asked[0], why, summary, account, suggest_native=native)


def _classify(text: str, asked: Sequence[str]) -> tuple[Why, str | None]:
    if re.search(r"\b(401 Unauthorized|403 Forbidden)|Missing credentials", text):
        return Why.REFUSED, None
    if re.search(_NETWORK_FAULT, text):
        return Why.UNREACHABLE, None
    if "No solution found" not in text:
        return Why.UNREACHABLE if "Failed to fetch" in text else Why.UNUSABLE, None
    patterns = (
        (Why.NOT_FOUND, rf"{_NAME}{_VERSIONS} was not found in the"),
        (Why.NO_WHEEL, rf"Wheels are (?:required|available) for `{_NAME}`"),
        (Why.NO_WHEEL, rf"{_NAME}{_VERSIONS} ha(?:s|ve) no (?:usable )?wheels"),
        (Why.NO_VERSION, rf"{_NAME}{_VERSIONS} (?:depends on|requires) Python"),
        (Why.NO_VERSION, rf"(?:is no version of|are no versions of) {_NAME}"),
    )
    for why, pattern in patterns:
        if names := re.findall(pattern, text):
            # Old versions of what was asked for often lack wheels too, but the dependency is the cause.
            return why, next((name for name in names if name not in asked), names[0])
    if match := re.search(
        rf"only {_NAME}{_VERSIONS} is available and (?:you require|\S+ depends on) \1", text
    ):
        return Why.NO_VERSION, match[1]
    return Why.CONFLICT, None


def _mentions(text: str, name: str) -> bool:
    return bool(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", text))
