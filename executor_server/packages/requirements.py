"""Turns what a client lists as packages into requirements that are safe to hand to an installer."""

from __future__ import annotations

import re
from collections.abc import Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ..errors import Reason, ServiceError
from .import_names import distribution_of

MAX_ENTRIES = 256
MAX_ENTRY_CHARS = 256

_MODULE = re.compile(r"([A-Za-z_]\w*(?:\.[A-Za-z_]\w*)*)(?:\.\*)?", re.ASCII)
# Leaves out all that a requirements file gives a meaning to: `$`, `#`, `\`, line ends, and URLs' characters.
_PLAIN = re.compile(r"""[\w .,;*+!~<>=()\[\]'"-]+""", re.ASCII)
# An installer takes these for files, though they are well-formed names.
_FILE = re.compile(r".*\.(whl|zip|egg|tar|t[gbxl]z|tar\.\w+|txt|toml)", re.IGNORECASE)


def to_requirements(entries: Sequence[str]) -> tuple[str, ...]:
    """Return sorted, canonical requirements for a mix of requirements and import names."""
    if isinstance(entries, str):
        raise ServiceError(Reason.INVALID_ARGUMENT, "Packages must be a list of names, not one string.")
    if len(entries) > MAX_ENTRIES:
        raise ServiceError(
            Reason.LIMIT_EXCEEDED, f"{len(entries)} packages were listed; the limit is {MAX_ENTRIES}."
        )
    return tuple(sorted({requirement for entry in entries if (requirement := _convert(entry))}))


def requirement_name(requirement: str) -> str:
    """Return the canonical name of the distribution that a requirement asks for."""
    return parse(requirement).name


def parse(text: str) -> Requirement:
    """Parse a name with optional extras, versions and marker, in canonical spelling. Refuse all else."""
    _check_length(text)
    if any(character in text for character in "\r\n"):
        raise _refusal(text, "it has more than one line")
    if text.lstrip().startswith("-") or re.search(r"\s-", text):
        raise _refusal(text, "installer options are not accepted")
    if text.startswith((".", "~")) or any(character in text for character in "/\\@:"):
        raise _refusal(text, "URLs and paths are not accepted")
    try:
        if not _PLAIN.fullmatch(text):
            raise InvalidRequirement(text)
        requirement = Requirement(text)
    except InvalidRequirement:
        raise _refusal(text, "it is neither a requirement nor an import name") from None
    if _FILE.fullmatch(requirement.name):
        raise _refusal(text, "files are not accepted")
    if any(specifier.operator == "===" for specifier in requirement.specifier):
        raise _refusal(text, "write == in place of ===")
    requirement.name = canonicalize_name(requirement.name)
    requirement.extras = {canonicalize_name(extra) for extra in requirement.extras}
    return requirement


def _convert(entry: str) -> str | None:
    _check_length(entry)
    entry = entry.strip(" \t")
    if entry == "*":
        return None
    if match := _MODULE.fullmatch(entry):
        distribution = distribution_of(match[1])
        if distribution is None:
            return None
        if not _FILE.fullmatch(entry):
            entry = distribution
    return str(parse(entry))


def _check_length(text: str) -> None:
    if len(text) > MAX_ENTRY_CHARS:
        raise ServiceError(
            Reason.LIMIT_EXCEEDED,
            f"A package entry has {len(text)} characters; the limit is {MAX_ENTRY_CHARS}.",
        )


def _refusal(text: str, why: str) -> ServiceError:
    shown = re.sub(r"(?<=://)\S*@", "", text)
    return ServiceError(
        Reason.INVALID_ARGUMENT,
        f"{shown!r} cannot be used as a package: {why}. "
        "Give one requirement such as 'pandas>=2', or one import name such as 'bs4', in each entry.",
    )
