"""The guest's requests to the server, matched to their replies by id."""

from __future__ import annotations

import os
from _thread import RLock
from collections import OrderedDict
from itertools import count, islice

from executor_api.framing import pack
from executor_api.limits import MAX_OPEN_CALL_BYTES, MAX_OPEN_CALLS

from .driver import PendingRequest
from .errors import StepEnded
from .slots import Slots

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from executor_api.framing import Frame, Header

    from .driver import Driver
    from .interrupts import Interrupts
    from .slots import WireValue

_getpid = os.getpid
# How many waiting calls one of another module can pass. Each reply looks through them.
_MAX_PASSED = 1000


class Call(PendingRequest):
    number = 0
    # For a call to the tool `github.create_issue`, this is `github`.
    module = ""
    # For a caller that does not block. It runs on any thread, under the link's lock.
    on_settled: Callable[[], object] | None = None

    def take(self) -> tuple[Header, bytes, WireValue | None]:
        outcome, self.outcome = self.outcome, None
        if isinstance(outcome, tuple):
            return outcome
        raise outcome or StepEnded()


class Link:
    def __init__(self, driver: Driver, interrupts: Interrupts, flush: Callable[[], None]) -> None:
        self.slots = Slots()
        # Guards this object, and keeps a frame from following the sync marker of a later connection.
        self.lock = RLock()
        # The number of the current connection, counting from 1.
        self.epoch = 0
        # False from a new connection until it rejoins the running step.
        self.joined = True
        # The step whose code may call tools, or 0.
        self.step = 0
        self._driver = driver
        self._interrupts = interrupts
        self._flush = flush
        self._ids = count(1)
        self._open: dict[int, Call] = {}
        # A plain dict gets slow when many items are taken from its front.
        self._waiting: OrderedDict[int, Call] = OrderedDict()
        self._pid = _getpid()

    def in_child_process(self) -> bool:
        return _getpid() != self._pid

    def release_stray_lock(self) -> None:
        """Release the lock if this thread holds it. Call it only where the thread should not.

        On Python 3.13, an exception from a signal handler can leave a `with` block without its exit.
        """
        while self.lock._is_owned():  # type: ignore[attr-defined]
            self.lock.release()

    def call(self, op: str, fields: Header, payload: bytes = b"") -> Frame:
        """Make a request from any thread, and wait for the reply. An error is left in its header."""
        if self.in_child_process():
            raise ConnectionError("A forked process cannot reach the sandbox's server. Use a thread instead.")
        return self._exchange({"op": op, **fields}, payload, None).take()[:2]

    def display(self, mime_type: str, data: WireValue) -> Header:
        """Wait for the reply. An error is left in its header."""
        self._flush()
        header = {"op": "display", "step": self.step, "mime_type": mime_type}
        return self._exchange(header, b"", ("data", data)).take()[0]

    def call_tool(
        self, fields: Header, arguments: WireValue, on_settled: Callable[[], object] | None
    ) -> Call:
        """Wait for the reply, unless there is an `on_settled` to tell of it."""
        self._flush()
        header = {"op": "tool_call", "step": self.step, **fields}
        return self._exchange(header, b"", ("arguments", arguments), on_settled)

    @property
    def has_open_calls(self) -> bool:
        return bool(self._open or self._waiting)

    def withdraw(self, call: Call) -> None:
        """Once sent, a call stays open until the server answers, since the server counts it too."""
        with self.lock:
            call.on_settled = None
            if call.number in self._waiting:
                self._settle(call.number, StepEnded())

    def await_unblocked_calls(self) -> None:
        """Wait for the calls of tasks and futures, so that a later step can still have their results."""
        if self.has_open_calls:
            with self._interrupts, self.lock:
                calls = [call for call in (*self._open.values(), *self._waiting.values()) if call.on_settled]
            for call in calls:
                if call.on_settled:
                    self._driver.wait(call)

    def notify(self, op: str, fields: Header) -> None:
        """Tell the server something about the running step. It is lost while there is no connection."""
        with self._interrupts, self.lock:
            if self.joined:
                self._driver.send(pack({"op": op, "step": self.step, **fields}))

    def _exchange(
        self,
        header: Header,
        payload: bytes,
        value: tuple[str, WireValue] | None,
        on_settled: Callable[[], object] | None = None,
    ) -> Call:
        number = header["id"] = next(self._ids)
        call = None
        try:
            # Under one lock, or a new connection could drop the slot before its call is known.
            with self._interrupts, self.lock:
                slot = None
                if value is not None:
                    header[value[0]], payload = self.slots.offer(value[1])
                    slot = header[value[0]].get("slot")
                    if self._open and any(other.of_step for other in self._open.values()):
                        header["accompanied"] = True
                call = Call(pack(header, payload), value is not None, slot)
                call.number, call.on_settled = number, on_settled
                if header["op"] == "tool_call":
                    call.module = header["name"].rpartition(".")[0]
                self._waiting[number] = call
                if call.of_step and not 0 < header["step"] == self.step:
                    self._settle(number, StepEnded())
                self._send_waiting()
            self.release_stray_lock()
            if on_settled is None:
                self._driver.wait(call)
        except BaseException:
            if call is not None:
                self.withdraw(call)
            raise
        return call

    def _send_waiting(self) -> None:
        while self._waiting and self.joined and len(self._open) < MAX_OPEN_CALLS:
            if (number := self._next_to_send()) is None:
                return
            if self._open and sum(len(call.frame) for call in self._open.values()) > MAX_OPEN_CALL_BYTES:
                return
            call = self._open[number] = self._waiting.pop(number)
            self._driver.send(call.frame)

    def _next_to_send(self) -> int | None:
        """A module takes only half of the places that others leave, so a slow one holds up no other."""
        full: set[str] = set()
        for number, call in islice(self._waiting.items(), _MAX_PASSED):
            if not call.module:
                return number
            if call.module not in full:
                taken = sum(each.module == call.module for each in self._open.values())
                if taken < MAX_OPEN_CALLS - len(self._open):
                    return number
                full.add(call.module)
        return None

    def _settle(self, number: int, outcome: tuple[Header, bytes, WireValue | None] | BaseException) -> None:
        call = self._open.pop(number, None) or self._waiting.pop(number, None)
        if call is not None:
            self.slots.release(call.slot)
            call.outcome = outcome
            call.settled.release()
            tell, call.on_settled = call.on_settled, None
            if tell is not None:
                tell()

    def on_reply(self, header: Header, payload: bytes) -> None:
        with self.lock:
            try:
                value = header.get("value")
                wire_value = self.slots.receive(value, payload) if isinstance(value, dict) else None
                self._settle(header["re"], (header, payload, wire_value))
            except Exception as error:
                self._settle(header["re"], error)
            self._send_waiting()

    def end_step(self) -> None:
        """Fail the calls that threads of the step still wait for."""
        with self.lock:
            self.step = 0
            for number, call in [*self._waiting.items(), *self._open.items()]:
                if call.of_step:
                    self._settle(number, StepEnded())
            self._send_waiting()

    def reconnect(self, *, joined: bool, result_slot: int | None) -> None:
        """The step's calls will be sent again under their old ids, which a client answers only once."""
        self.epoch += 1
        self.joined = joined
        self._open, self._waiting = {}, OrderedDict({**self._open, **self._waiting})
        for number, call in list(self._waiting.items()):
            if not call.of_step:
                self._settle(number, ConnectionError("The connection was lost when the server restarted."))
        self.slots.reset(keep={result_slot, *(call.slot for call in self._waiting.values())})

    def hand_over(self) -> Any:
        return self.epoch, self.joined, self._ids, vars(self.slots)

    def take_over(self, state: Any) -> None:
        """In a restored guest. The threads that waited for replies have gone."""
        self.epoch, self.joined, self._ids, slots = state
        vars(self.slots).update(slots)
        self._open, self._waiting, self._pid = {}, OrderedDict(), _getpid()

    def rejoin(self) -> None:
        self.joined = True
        self._send_waiting()
