"""Checks that refuse a bad argument before anything is sent."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping

from executor_api.codec import Encoded, EncodeError, encode
from executor_api.limits import MAX_CODE_BYTES, MAX_OPEN_CALLS

from ..errors import ConfigurationError, InvalidRequestError, LimitExceededError, ValueRejectedError
from .wire import sendable

INSTALL_HINT = "the user can add it with `packages=`"


def is_number(value: object) -> bool:
    """Python counts a bool as one, but a caller who gives one has made a mistake."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_whole(value: object, least: int, most: float = math.inf) -> bool:
    return isinstance(value, int) and is_number(value) and least <= value <= most


def check_seconds(timeout: float | None) -> float | None:
    if timeout is not None and not (is_number(timeout) and 0 < timeout < math.inf):
        raise InvalidRequestError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")
    return timeout


def check_install_hint(hint: object) -> str:
    if not (isinstance(hint, str) and hint.isprintable()):
        raise ConfigurationError(f"install_hint must be one line of text, such as {INSTALL_HINT!r}.")
    return hint


def check_tool_concurrency(limit: int) -> int:
    if not is_whole(limit, 1, MAX_OPEN_CALLS):
        raise ConfigurationError(
            f"tool_concurrency must be a whole number from 1 to {MAX_OPEN_CALLS}, not {limit!r}."
        )
    return limit


def canonical_name(distribution: str) -> str:
    return re.sub(r"[-_.]+", "-", distribution).lower()


def check_log_chars(limit: int) -> int:
    if not is_whole(limit, 1):
        raise InvalidRequestError(f"max_output_chars must be a whole number above 0, not {limit!r}.")
    return limit


def check_code(code: str) -> str:
    if not isinstance(code, str):
        raise InvalidRequestError(f"Code must be a str, not a {type(code).__name__}.")
    try:
        too_long = len(code) > MAX_CODE_BYTES or len(code.encode()) > MAX_CODE_BYTES
    except UnicodeEncodeError as error:
        line = code.count("\n", 0, error.start) + 1
        raise InvalidRequestError(
            f"Line {line} of the code holds {code[error.start]!r}, which is not valid Unicode. Remove it."
        ) from None
    if too_long:
        raise LimitExceededError(
            "The code is over the limit of 1 MiB, so it did not run. Split it into steps."
        )
    return code


def check_listeners(**listeners: object) -> None:
    for name, listener in listeners.items():
        if listener is not None and not callable(listener):
            raise ConfigurationError(f"{name} must be a function, not a {type(listener).__name__}.")


def check_variables(variables: Mapping[str, object]) -> Mapping[str, object]:
    if not hasattr(variables, "items"):
        raise InvalidRequestError(
            f"variables must be a dict of values by name, not a {type(variables).__name__}."
        )
    return variables


def check_environment(env: Mapping[str, str]) -> dict[str, str]:
    """No error shows a value, which may be a secret."""
    if not isinstance(env, Mapping):
        raise InvalidRequestError(f"env must be a dict of text by name, not a {type(env).__name__}.")
    for name, value in env.items():
        if not all(isinstance(text, str) and text == sendable(text) for text in (name, value)):
            raise InvalidRequestError(f"The environment variable {name!r} must be a str of valid Unicode.")
    return dict(env)


def names(option: str, given: Iterable[str]) -> list[str]:
    """A lone string is one name, not a sequence of letters."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in listed):
        raise InvalidRequestError(f"{option} must be a list of strings, not {given!r}.")
    return listed


def encode_variable(name: str, value: object) -> Encoded:
    if not isinstance(name, str):
        raise InvalidRequestError(f"A variable's name must be a str, not {name!r}.")
    try:
        return value if isinstance(value, Encoded) else encode(value, fallback="pickle")
    except EncodeError as error:
        refusal = ValueRejectedError(f"The variable {name!r} cannot go to the sandbox. {error}")
        refusal.metadata = {"name": name}
        raise refusal from error
