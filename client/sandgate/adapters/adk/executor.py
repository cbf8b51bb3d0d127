"""ADK's code executor."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Self

from google.adk.agents.invocation_context import InvocationContext
from google.adk.code_executors import BaseCodeExecutor
from google.adk.code_executors.code_execution_utils import CodeExecutionInput, CodeExecutionResult
from google.adk.sessions import Session
from pydantic import PositiveInt, PrivateAttr

from ... import errors
from ...client.stop import Stop
from ...protocol.arguments import check_code, names
from ..recipe import Recipe
from ..values import NEW_SANDBOX
from .places import Key, Place, Places

_LOOK_SECONDS = 0.1


class SandgateCodeExecutor(BaseCodeExecutor):
    """Keeps a sandbox for each of ADK's sessions. It takes its own fields, ADK's, and Sandbox's options."""

    stateful: bool = True
    # Past this many, the sandbox that has been idle longest ends.
    max_sandboxes: PositiveInt = 32

    _places: Places = PrivateAttr()

    def __init__(self, backend: str | None = None, **options: Any) -> None:
        super().__init__(**{name: options.pop(name) for name in type(self).model_fields if name in options})
        if self.optimize_data_file:  # ADK's own code then reads each file with pandas.
            options["packages"] = [*names("packages", options.get("packages", ())), "pandas"]
        # With either of these, every user's code would share one place.
        recipe = Recipe(backend, without=("output_dir", "session_id"), **options)
        self._places = Places(recipe, self.max_sandboxes)

    def execute_code(
        self, invocation_context: InvocationContext, code_execution_input: CodeExecutionInput
    ) -> CodeExecutionResult:
        try:
            check_code(code_execution_input.code)
        except errors.InvalidRequestError as error:
            return CodeExecutionResult(stderr=str(error), exit_code=1)
        key = _key(invocation_context.session) if code_execution_input.execution_id else None
        with self._places.using(key) as place, _stop_on_abort(invocation_context) as stop:
            try:
                return self._run(place, invocation_context, code_execution_input, stop)
            except errors.SessionNotFoundError:
                # Such as after hours with no code. The server is well, so the conversation can go on.
                place.sandbox.reset()
                return CodeExecutionResult(stderr=f"The code did not finish.\n{NEW_SANDBOX}", exit_code=1)

    def _run(
        self, place: Place, context: InvocationContext, given: CodeExecutionInput, stop: Stop
    ) -> CodeExecutionResult:
        gone = not place.was_used and given.execution_id and _ran_code_before(context)
        place.receive(given.input_files)
        result = place.sandbox.run(given.code, timeout=self.timeout_seconds, stop=stop)
        place.was_used = True
        # Without that service, ADK fails the run at the first file.
        files, notes = place.collect(result) if context.artifact_service else ([], [])
        text = "\n".join([*([NEW_SANDBOX] if gone else []), result.report(), *notes])
        # ADK takes any stderr for a failure, and then shows the model nothing else.
        if result.error is not None:
            return CodeExecutionResult(stderr=text, output_files=files, exit_code=1)
        return CodeExecutionResult(stdout=text, output_files=files, exit_code=0)

    def release(self, session: Session) -> None:
        """End the sandbox of a conversation that is over."""
        self._places.release(_key(session))

    def close(self) -> None:
        """End every sandbox, even in mid-step. Later code starts a new one."""
        self._places.release_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _key(session: Session) -> Key:
    return session.app_name, session.user_id, session.id


def _ran_code_before(context: InvocationContext) -> bool:
    """A stored conversation outlives its sandbox, and even this process."""
    return any(
        part.code_execution_result
        for event in context.session.events
        if event.content and context.agent and event.author == context.agent.name
        for part in event.content.parts or ()
    )


@contextlib.contextmanager
def _stop_on_abort(context: InvocationContext) -> Iterator[Stop]:
    """ADK abandons the executor's thread when a run is cancelled, and only sets a flag."""
    stop, done = Stop(), threading.Event()

    def watch() -> None:
        while not context.is_aborted:
            if done.wait(_LOOK_SECONDS):
                return
        stop.pull()

    threading.Thread(target=watch, name="sandgate-abort", daemon=True).start()
    try:
        yield stop
    finally:
        done.set()
