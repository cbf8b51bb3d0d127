"""Makes `ast.parse` safe from a second parse that begins during it."""

from __future__ import annotations

import ast
import contextlib
import gc
import os
import threading
from collections.abc import Iterator

# One thread must not turn the collector on while another counts on its being off.
_lock = threading.RLock()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Wrap this around whatever parses Python.

    Early releases of Python 3.11 keep one depth counter for all parses, and raise "AST constructor recursion
    depth mismatch" if two overlap. They can overlap only if a garbage collection runs a finalizer in the
    middle of one, since that may parse too, or let another thread run.
    """
    with _lock, contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def parse(source: str) -> ast.Module:
    with collector_paused():
        return ast.parse(source)


def parse_or_empty(code: str) -> ast.Module:
    """An empty module, if a step's code is not plain Python. The sandbox is the one to say what is wrong."""
    try:
        return parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def parse_expression(source: str) -> ast.expr:
    with collector_paused():
        return ast.parse(source, mode="eval").body


# A child that was forked during a pause would inherit a held lock and no collector.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
