"""Advice for the errors that come from being in a sandbox, where trying again would not help."""

from __future__ import annotations

import errno
import re
import sys

from ..environment import Environment, normalise

_MAX_LISTED = 40
_STANDARD = getattr(sys, "stdlib_module_names", ())
_UNREACHABLE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL)
_NEEDS_PROCESSES = ("_multiprocessing", "_posixshmem", "_posixsubprocess")
_RECORD_SIGNS = ("type Record is not JSON", "should be called on dataclass instances")
# How libraries name an optional dependency that they lack, and how they speak of one without naming it.
_NAMES_DEPENDENCY = (
    r"""(?:optional dependency|pip3? install(?: +-[\w-]+)*) +['"`]?(\w[\w.-]*\w(?:\[[\w,-]+\])?)"""
)
_WANTS_DEPENDENCY = r"(?i)\binstall|\brequire[sd]\b|dependenc"
_TOO_MANY_TASKS = "The sandbox's limit on threads and processes was reached. Use a small pool."
NO_PROCESSES = "This sandbox cannot start processes or shell commands. Do the work in Python itself."


def hint(error: BaseException, environment: Environment, namespace: dict[str, object]) -> str:
    cause: BaseException | None = error
    for _ in range(10):
        if cause is None:
            break
        if advice := _advice(cause, environment, namespace):
            return f"Hint: {advice}"
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
        if not isinstance(cause, OSError) and type(cause).__module__ == "builtins":
            break
    advice = _missing_dependency(error, environment)
    return advice and f"Hint: {advice}"


def available_packages(environment: Environment) -> str:
    names = sorted(environment.installed().keys() - {"pip", "setuptools", "wheel"})
    if not names:
        return "Use the standard library or the tools."
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return (
        f"Use the standard library, the tools, or what is installed: {', '.join(names[:_MAX_LISTED])}{more}."
    )


def _advice(error: BaseException, environment: Environment, namespace: dict[str, object]) -> str:
    if isinstance(error, SystemExit):
        return "Exiting does not end the task. Let the code reach its end, or call final_answer(...)."
    if isinstance(error, ModuleNotFoundError) and error.name:
        return _missing_module(error.name, environment)
    # Python gives the next few errors no code and no class of their own, so only their text tells them apart.
    if isinstance(error, NameError):
        return _missing_name(str(error), namespace)
    if isinstance(error, OSError):
        return _system_error(error, environment)
    if isinstance(error, TypeError) and any(sign in str(error) for sign in _RECORD_SIGNS):
        return "Objects from outside the sandbox are records, without their class. `x._asdict()` is a dict."
    if isinstance(error, RuntimeError):
        if "can't start new thread" in str(error):
            if environment.threaded:
                return _TOO_MANY_TASKS
            return "This sandbox has no threads. Use a plain loop, or asyncio."
        if "cannot be called from a running event loop" in str(error):
            return "A loop is already running here, so write `await f()` in place of `asyncio.run(f())`."
    return ""


def _missing_module(name: str, environment: Environment) -> str:
    if name in _NEEDS_PROCESSES and not environment.threaded:
        return NO_PROCESSES
    # A package that has no file of its own, such as `google`, is shared by several distributions.
    package = name.partition(".")[0]
    if package != name and (package in _STANDARD or getattr(sys.modules.get(package), "__file__", None)):
        return ""
    if name in _STANDARD:
        return f"This sandbox's Python was built without {name}."
    return _not_installed(name, environment)


def _not_installed(name: str, environment: Environment) -> str:
    return f"{name} is not installed; {environment.install_hint}. {available_packages(environment)}"


def _missing_dependency(error: BaseException, environment: Environment) -> str:
    """A library reports an optional dependency in its own words, with or without the import's error."""
    text = str(error)[:4000]
    cause = error
    for _ in range(10):
        stated = cause.__cause__ is not None or isinstance(cause, ImportError)
        earlier = cause.__cause__ or cause.__context__
        if not isinstance(earlier, ImportError):
            break
        # Otherwise the code may only have failed while it made do without the module.
        if isinstance(earlier, ModuleNotFoundError) and earlier.name and (stated or earlier.name in text):
            return _missing_module(earlier.name, environment)
        cause = earlier
    named = re.search(_NAMES_DEPENDENCY, text)
    if named and normalise(named[1]) not in environment.installed():
        return _not_installed(named[1], environment)
    # An error with a `name` comes from an import statement, which found its module.
    if isinstance(error, ImportError) and not error.name and re.search(_WANTS_DEPENDENCY, text):
        return _not_installed("What this needs", environment)
    return ""


def _missing_name(text: str, namespace: dict[str, object]) -> str:
    if not text.startswith("name '"):
        return ""
    name = text.split("'")[1]
    if name in getattr(sys, "stdlib_module_names", sys.modules):
        return f"Write `import {name}` first."
    from difflib import get_close_matches

    known = [key for key in namespace if isinstance(key, str) and not key.startswith("__")]
    close = get_close_matches(name, known[:2000], 1, 0.8)
    return f"Did you mean {close[0]!r}?" if close else ""


def _system_error(error: OSError, environment: Environment) -> str:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{environment.full_disk()}."
    if error.errno == errno.EROFS:
        return f"Write in the workspace, {environment.workspace}, or in /tmp."
    if not environment.threaded and error.errno in (errno.ENOSYS, errno.ENOTSUP):
        return NO_PROCESSES
    if error.errno == errno.EAGAIN and _came_from_fork(error):
        return _TOO_MANY_TASKS
    if error.errno in _UNREACHABLE or type(error).__name__ == "gaierror":
        if not environment.network:
            return "The sandbox has no network access, so retrying will not help. Use the tools instead."
        if isinstance(environment.network, list):
            return f"The sandbox can reach only these hosts: {', '.join(environment.network[:_MAX_LISTED])}."
    return ""


def _came_from_fork(error: OSError) -> bool:
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry is not None and any("fork" in name for name in entry.tb_frame.f_code.co_names)
