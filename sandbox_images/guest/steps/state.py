"""What the running step shares with its tools: the variables, the caller's options and the final answer."""

from __future__ import annotations

from sys import exc_info, modules

from executor_api.codec import describe

from ..errors import FinalAnswer
from ..slots import WireValue
from . import namespace
from .late_answers import LateAnswers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from executor_api.framing import Header

    from ..driver import Driver
    from ..interrupts import Interrupts
    from ..link import Link

    # A step's value, and its text.
    Result = tuple[WireValue, str]


def may_hold_charts(value: object) -> bool:
    """A quick test that spares most steps the import of `displays`, which any chart library brings about."""
    return f"{__package__}.rich_output.displays" in modules or type(value).__module__ != "builtins"


class StepState:
    def __init__(self, driver: Driver, link: Link, interrupts: Interrupts) -> None:
        self.namespace = namespace.create()
        self.options: Header = {}
        self.answer: Result | None = None
        self.late_answers = LateAnswers(driver.threaded, interrupts.on_main_thread)
        self._driver = driver
        self._link = link
        self._interrupts = interrupts

    def begin(self, options: Header) -> None:
        if self.answer is not None:
            self.late_answers.task += 1
        self.options, self.answer = options, None

    def result_of(self, value: object, **limits: Any) -> Result:
        text = describe(value)
        return WireValue.encode(value, self.options, **limits), text

    def give_answer(self, answer: Result) -> NoReturn:
        """End the step with its final answer, from any thread. Only the first answer counts."""
        # Another step may have begun while the answer was made.
        self.late_answers.refuse()
        if self.answer is None and self._link.step:
            self.answer = answer
            if not self._interrupts.on_main_thread():
                self._interrupts.ending = self.stop_if_answered
                self._driver.wake()
        raise FinalAnswer

    def stop_if_answered(self) -> None:
        """Stop code that carries on after the final answer, unless it is cleaning up on the way out."""
        if self.answer is None or not self._interrupts.on_main_thread():
            return
        error = exc_info()[1]
        while isinstance(error, Exception):
            error = error.__context__
        if error is None:
            raise FinalAnswer
