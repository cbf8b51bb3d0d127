"""Keeps a thread that still works on an answered task from answering the next one."""

from __future__ import annotations

import sys
from _thread import get_ident

from ..imports import after_import
from .tracebacks import STEP_PREFIX

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_POOLS = "concurrent.futures.thread"
_STAMP = "_sandgate_task"


class LateAnswers:
    """A task is the steps up to a final answer. Each thread and pool job is stamped with its task."""

    def __init__(self, threaded: bool, on_main_thread: Callable[[], bool]) -> None:
        self.task = 0
        self._on_main_thread = on_main_thread
        if threaded:
            after_import("threading", lambda module: self._stamp(module.Thread))
            after_import(_POOLS, lambda module: self._stamp(module._WorkItem))

    def refuse(self) -> None:
        if self._callers_task() != self.task:
            raise RuntimeError(
                "This answer was ignored, because its thread or job began before the last final answer. "
                "Call final_answer() from the step's own code, or from a new thread."
            )

    def _stamp(self, kind: Any) -> None:
        original = kind.__init__

        def stamped(work: object, /, *args: object, **kwargs: object) -> None:
            original(work, *args, **kwargs)
            vars(work)[_STAMP] = self._callers_task()

        vars(stamped)["__wrapped__"] = original
        kind.__init__ = stamped

    def _callers_task(self) -> int:
        return self.task if self._on_main_thread() else getattr(_callers_work(), _STAMP, self.task)


def _callers_work() -> object:
    """The caller's job or thread. None for a library's thread, which may serve any task."""
    frame: FrameType | None = sys._getframe()
    own = False
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if module == _POOLS and hasattr(job := frame.f_locals.get("self"), _STAMP):
            return job
        if module != "threading":
            # The outermost such frame decides. It is the guest's if the target is `final_answer` itself.
            own = frame.f_code.co_filename.startswith(STEP_PREFIX) or frame.f_code.co_name == "final_answer"
        frame = frame.f_back
    # Not `current_thread`, which may make a Thread, and so come back here.
    return getattr(sys.modules.get("threading"), "_active", {}).get(get_ident()) if own else None
