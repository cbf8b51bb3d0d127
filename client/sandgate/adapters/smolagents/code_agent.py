"""smolagents' CodeAgent, with Sandgate behind `executor_type`."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import smolagents
from rich.text import Text
from smolagents.local_python_executor import PythonExecutor
from smolagents.memory import ActionStep, SystemPromptStep, ToolCall
from smolagents.monitoring import LogLevel
from smolagents.utils import AgentError, AgentExecutionError

from ...client.turns import in_a_turn
from ...errors import ConfigurationError, ReentryError, SandgateError
from ...protocol.arguments import names
from ...sandbox.source.parsing import collector_paused
from .console import guard_console
from .executor import SandboxExecutor
from .going_back import StepCheckpoints, steps_to_keep
from .options import OPEN_BY_DEFAULT, Translation
from .output import StepFailedError, StepHandle
from .saved import loading, saving
from .tools import OwnTools
from .uploads import find_uploads

_INTERRUPTED = "Agent interrupted."
_IMPORTS = "the whole standard library, and the packages that your sandbox has (see below)."


class CodeAgent(smolagents.CodeAgent):
    """Takes the arguments of `smolagents.CodeAgent`, and runs the model's code in a sandbox.

    Args:
        executor_type: A profile, such as "wasm", "docker", "e2b" or "modal": tools then run in the sandbox.
            With None the code runs on Wasm, and tools in this process. "local" and "blaxel" are smolagents'.
        executor_kwargs: The arguments of smolagents' executor of that name, and SandboxExecutor's.
        host_tools: Names of tools that stay in this process, whatever `executor_type` is.
        observe_images: Show the model the plots that its code shows, through `observations_images`.
        share_files: This agent and those that it manages see each other's files.
        checkpoints: How many of the latest steps `go_back` can undo. True is 10.
    """

    python_executor: Any
    authorized_imports: Any

    def __init__(
        self,
        tools: list[smolagents.Tool],
        model: smolagents.Model,
        prompt_templates: Any = None,
        additional_authorized_imports: list[str] | None = None,
        planning_interval: int | None = None,
        executor: PythonExecutor | None = None,
        executor_type: str | None = None,
        executor_kwargs: dict[str, Any] | None = None,
        *args: Any,
        host_tools: Iterable[str] = (),
        observe_images: bool = False,
        share_files: bool = False,
        checkpoints: bool | int = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(executor_kwargs, Mapping | None):
            raise ConfigurationError(
                f"executor_kwargs must be a dict, not a {type(executor_kwargs).__name__}."
            )
        options = dict(executor_kwargs or {})
        profile = options.get("backend", "wasm") if executor_type is None else executor_type
        if not isinstance(profile, str) or not profile.strip():
            raise ConfigurationError(
                f"executor_type must be a profile's name, such as 'docker', not {profile!r}."
            )
        if executor_type is None and profile.strip().lower() in OPEN_BY_DEFAULT:
            # Only a program that named smolagents' executor had its open network.
            options.setdefault("network", None)
        on_host = names("host_tools", host_tools)
        if (on_host or share_files) and (executor is not None or executor_type in loading.LEFT_TO_SMOLAGENTS):
            name = "host_tools" if on_host else "share_files"
            raise ConfigurationError(
                f"{name} is for a sandbox that the agent makes. Remove it, or give it to the executor."
            )
        if on_host:
            options["host_tools"] = [*names("host_tools", options.get("host_tools", ())), *on_host]
        if share_files:
            options["share_files"] = True
        self.observe_images = observe_images
        self.checkpoints = steps_to_keep(checkpoints)
        self._checkpoints: StepCheckpoints | None = None
        self._in_step = False
        self.interrupt_switch = False
        self._tools_inside = executor_type is not None
        self._injected = executor is not None
        self._managed_call = False
        self._handle: StepHandle | None = None
        self._activity = ""
        # The prompt is first built before smolagents sets this.
        self.python_executor = executor
        first: tuple[Any, ...] = (tools, model, prompt_templates, additional_authorized_imports)
        rest: tuple[Any, ...] = (planning_interval, executor, profile, options, *args)
        super().__init__(*first, *rest, **kwargs)
        try:
            self._take_up_sandbox()
        except BaseException:
            if not self._injected:
                self.python_executor.cleanup()
            raise

    @property
    def _sandbox(self) -> SandboxExecutor | None:
        return self.python_executor if isinstance(self.python_executor, SandboxExecutor) else None

    def _take_up_sandbox(self) -> None:
        if (sandbox := self._sandbox) is not None:
            sandbox.confine(self.managed_agents)
            self._checkpoints = (
                StepCheckpoints(sandbox.sandbox, self.checkpoints) if self.checkpoints else None
            )
            for agent in self._team():
                guard_console(agent.logger.console)
            self.memory.system_prompt = SystemPromptStep(system_prompt=self.system_prompt)

    def create_python_executor(self) -> PythonExecutor:
        if self._injected:
            return self.python_executor  # type: ignore[no-any-return]
        if self.executor_type in loading.LEFT_TO_SMOLAGENTS:
            return super().create_python_executor()
        translation = Translation(self.executor_type, self.executor_kwargs)
        for warning in translation.warnings:
            warnings.warn(warning, stacklevel=4)
        options: dict[str, Any] = {"progress": self._log_progress, **translation.options}
        options["packages"] = [
            *self.additional_authorized_imports,
            *names("packages", options.get("packages", ())),
        ]
        options.setdefault("install_hint", "the user can add it with `additional_authorized_imports=`")
        if self.max_print_outputs_length is not None:
            options.setdefault("max_output_chars", max(self.max_print_outputs_length, 1))
        if self._tools_inside:
            options.setdefault("sandbox_tools", OwnTools(["*"]))
        executor: Any = SandboxExecutor(**options)
        executor.additional_functions = {**executor.additional_functions, **translation.functions}
        executor.additional_imports, executor.logger = self.additional_authorized_imports, self.logger
        return executor  # type: ignore[no-any-return]

    def _log_progress(self, activity: str, fraction: float | None) -> None:
        if activity != self._activity:
            self._activity = activity
            self.logger.log(Text("".join(filter(str.isprintable, activity))), level=LogLevel.INFO)

    def initialize_system_prompt(self) -> str:
        if (sandbox := self._sandbox) is None or sandbox.closed:
            return super().initialize_system_prompt()
        # smolagents puts this list in its rule on imports, but only its local executor enforces it.
        listed, self.authorized_imports = self.authorized_imports, _IMPORTS
        try:
            prompt = super().initialize_system_prompt()
        finally:
            self.authorized_imports = listed
        return prompt if (facts := sandbox.instructions) in prompt else f"{prompt}\n\n{facts}"

    def _team(self) -> list[Any]:
        """This agent, and those that it manages at any depth."""
        team: list[Any] = [self]
        for agent in team:
            team += [member for member in agent.managed_agents.values() if member not in team]
        return team

    def _revive(self) -> None:
        """A program may go on after `cleanup`, as it could on the local executor."""
        if (sandbox := self._sandbox) is not None and sandbox.closed and not self._injected:
            self.python_executor = self.create_python_executor()
            self._take_up_sandbox()

    def run(
        self,
        task: str,
        stream: bool = False,
        reset: bool = True,
        images: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As `smolagents.CodeAgent.run`. A fault that the model cannot mend is raised as a SandgateError."""
        self._revive()
        # A manager's code writes the arguments of its calls, and must not be able to name a host file.
        by_user = self._sandbox is not None and not self._managed_call and not in_a_turn()
        if by_user and (uploads := find_uploads(task, images)):
            task, images = uploads.task, uploads.images or None
            for agent in self._team():
                if isinstance(agent, CodeAgent) and agent._sandbox is not None:
                    agent._revive()
                    agent.python_executor.add_files(uploads.files)
        return super().run(task, stream, reset, images, *args, **kwargs)

    def __call__(self, task: str, **kwargs: Any) -> Any:
        self._managed_call = True
        try:
            return super().__call__(task, **kwargs)
        finally:
            self._managed_call = False

    def step(self, memory_step: ActionStep) -> Any:
        # Only `run` would clear it, and an old interrupt must not stop every step by hand.
        self.interrupt_switch = False
        return super().step(memory_step)

    def go_back(self, step: ActionStep | int | None = None) -> None:
        """Undo a step and all that came after it, in the memory and in the sandbox. By default, the last.

        A number means the latest step that has it. Go on with `run(task, reset=False)`.
        """
        if self._checkpoints is None:
            raise ConfigurationError("go_back needs a sandbox, and an agent made with checkpoints=True.")
        if self._in_step:
            raise ReentryError(
                "The agent cannot go back during a step or its callbacks, since that step is not yet in the "
                "memory. Do it after the run, or when run(stream=True) has given an ActionStep."
            )
        self._checkpoints.go_back(self, step)

    def _finalize_step(self, memory_step: Any) -> None:
        with self._stepping():
            super()._finalize_step(memory_step)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False

    def _step_stream(self, memory_step: ActionStep) -> Generator[Any]:
        if self._checkpoints is not None and (problem := self._checkpoints.before(self, memory_step)):
            self._log_progress(f"This step cannot be undone. {problem}", None)
        with self._stepping(), contextlib.closing(super()._step_stream(memory_step)) as events:
            for event in events:
                yield event
                # smolagents runs the code between this event and the next.
                if isinstance(event, ToolCall) and (sandbox := self._sandbox) is not None:
                    yield self._execute(sandbox, events, memory_step)

    def _execute(self, sandbox: SandboxExecutor, events: Iterator[Any], memory_step: ActionStep) -> Any:
        handle = self._handle = StepHandle()
        if self.interrupt_switch:
            handle.stop.pull()
        try:
            with sandbox.watching(handle):
                return next(events)
        except AgentExecutionError as error:
            # smolagents wraps whatever the executor raised, and goes on to the next step.
            fault = error.__context__
            if not isinstance(fault, SandgateError) or isinstance(fault, StepFailedError):
                raise
            memory_step.error = error
        finally:
            self._handle = None
            if self.observe_images and handle.images:
                # A new list, since all steps of a run share the one that holds the task's images.
                memory_step.observations_images = [*(memory_step.observations_images or ()), *handle.images]
        raise fault

    def _handle_max_steps_reached(self, task: str) -> Any:
        if self.interrupt_switch and self._sandbox is not None:
            raise AgentError(_INTERRUPTED, self.logger)
        return super()._handle_max_steps_reached(task)

    def interrupt(self) -> None:
        """Stop the running step, also a managed agent's, and end the run. Call it from any thread."""
        self.interrupt_switch = True
        if (handle := self._handle) is not None and (sandbox := self._sandbox) is not None:
            sandbox.interrupt(handle)

    def cleanup(self) -> None:
        """Destroy this agent's sandbox, and those that its managed agents made or were given by it."""
        with contextlib.ExitStack() as stack:
            for agent in self._team():
                if agent is self or (isinstance(agent, CodeAgent) and not agent._injected):
                    stack.callback(smolagents.CodeAgent.cleanup, agent)

    def _executor_to_save(self) -> tuple[str, Mapping[str, Any]]:
        sandbox = self._sandbox
        if self._injected and sandbox is not None:
            defaults = inspect.signature(SandboxExecutor).parameters
            options = {
                name: value for name, value in sandbox.options.items() if value != defaults[name].default
            }
            options.pop("backend", None)
            if "timeout" in options:
                options["step_timeout"] = options.pop("timeout")
            # A named executor would open the network.
            return sandbox.options["backend"], {"network": None, **options}
        if self._injected or sandbox is None or self._tools_inside:
            return self.executor_type, self.executor_kwargs
        return self.executor_type, {"sandbox_tools": [], **self.executor_kwargs}

    @contextlib.contextmanager
    def _saving(self) -> Iterator[list[str]]:
        left_out: list[str] = []
        stock = [
            a for a in self._team() if isinstance(a, smolagents.CodeAgent) and not isinstance(a, CodeAgent)
        ]
        # smolagents parses the source of each tool that it saves.
        with saving.without_secrets(stock, left_out), collector_paused():
            yield left_out
        if left_out:
            warnings.warn(
                f"Secrets and live objects are not saved: {', '.join(left_out)}. "
                "Pass them in executor_kwargs when you load the agent.",
                stacklevel=4,
            )

    def to_dict(self) -> dict[str, Any]:
        with self._saving() as left_out:
            saved = super().to_dict()
            saved["executor_type"], options = self._executor_to_save()
            saved["executor_kwargs"] = saving.savable(options, left_out)
        saved["requirements"] = sorted({*saved["requirements"], "sandgate"})
        if self.observe_images:
            saved["observe_images"] = True
        if self.checkpoints:
            saved["checkpoints"] = self.checkpoints
        return saved

    def save(self, output_dir: str | Path, relative_path: str | None = None) -> None:
        with self._saving():
            super().save(output_dir, relative_path)
        saving.point_at_sandgate(Path(output_dir, "app.py"), type(self).__name__)
        saving.keep_off_the_index(Path(output_dir, "requirements.txt"))

    @classmethod
    def from_dict(cls, agent_dict: dict[str, Any], **kwargs: Any) -> Self:
        """The agent is sandboxed, unless `executor_type="local"` is passed here."""
        agent: Self = loading.load(CodeAgent, cls, agent_dict, kwargs, share_model=True)
        return agent

    @classmethod
    def from_folder(cls, folder: str | Path, **kwargs: Any) -> Self:
        agent: Self = loading.load(
            CodeAgent, cls, loading.read_folder(Path(folder)), kwargs, share_model=False
        )
        return agent
