"""The guest without its I/O: frames come in through `receive`, and leave through the driver."""

from __future__ import annotations

import sys

from executor_api.codec import CodecError, describe
from executor_api.framing import Parser, pack, sync_marker

from .environment import Environment
from .errors import RequestError
from .interrupts import Interrupts, Job
from .link import Link
from .output import Output
from .slots import WireValue
from .steps.run import Steps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from executor_api.framing import Frame, Header

    from .checkpoints.service import Checkpoints
    from .driver import Driver
    from .services.commands import Commands
    from .services.files import Files

    Server = Callable[[Header, bytes], Frame | None]

_ABOUT_CHECKPOINTS = ("checkpoint", "restore", "release_checkpoint", "save_state", "load_state")


class Guest:
    """Make it on the thread that will call `work`. Any one thread may call `receive`."""

    def __init__(self, driver: Driver, workspace: str) -> None:
        self.driver = driver
        self.environment = Environment(workspace, driver.threaded)
        self.interrupts = Interrupts(self._on_stop_asked, driver.signal_again)
        self.link = Link(driver, self.interrupts, self.flush)
        self.output = Output(driver, self.interrupts, self.link)
        self.steps = Steps(driver, self.link, self.output, self.interrupts, self.environment)
        self.orphan_seconds = 0.0
        self._parser = Parser(tolerant=True)
        self._jobs: list[Job] = []
        self._files: Files | None = None
        self._commands: Commands | None = None
        self._checkpoints: Checkpoints | None = None
        # The latest step, and its reply once it has one.
        self._step: Job | None = None
        self._outcome: Frame | None = None
        self._served_at_once: dict[str, Callable[[Header, bytes], object]] = {
            "open": self._open,
            "rejoin": self._rejoin,
            "fetch": self._fetch,
            "interrupt": self._interrupt,
            "discard": self._discard,
            "stage": lambda header, data: self.link.slots.stage(header["slot"], data, header.get("size", 0)),
            "release": lambda header, _: self.link.slots.release(header["slot"]),
            "ping": lambda header, _: None,
        }
        if driver.threaded:
            self._served_at_once.update(command_exchange=self._command, command_kill=self._command)
            self._served_at_once["usage"] = self._usage
        self.interrupts.listen()

    def flush(self) -> None:
        """Send all output that is waiting."""
        self.driver.collect_output()
        self.output.flush()

    def receive(self, data: bytes) -> None:
        self._retry_if_out_of_memory(self._parser.feed, data)
        while frame := self._retry_if_out_of_memory(self._parser.next_frame):
            header, payload = frame
            try:
                self._dispatch(header, payload)
            except Exception as error:
                if "id" in header:
                    self.driver.send(pack({"re": header["id"], "error": self._error_for(error)}))

    def _retry_if_out_of_memory(
        self, function: Callable[..., Frame | None], *arguments: bytes
    ) -> Frame | None:
        try:
            return function(*arguments)
        except MemoryError:
            self.steps.free_reserve()
            return function(*arguments)

    def restart_stream(self) -> None:
        """Drop any half frame, because the bytes that follow come from a new connection."""
        self._parser = Parser(tolerant=True)

    def _dispatch(self, header: Header, payload: bytes) -> None:
        if "re" in header:
            self.link.on_reply(header, payload)
        elif header["op"] in self._served_at_once:
            self._served_at_once[header["op"]](header, payload)
        elif "id" in header:
            job = Job(header, payload, self.link.epoch)
            if self.link.step and (header["op"] in ("install", "installed") or _is_about_files(header["op"])):
                # The step waits for a tool, which may need a package or the sandbox's files.
                self.driver.run_in_background(lambda: self._work_in_background(job))
                return
            if header["op"] == "run":
                with self.link.lock:
                    self.link.slots.release(self._result_slot())
                    self._step, self._outcome = job, None
                    self.link.rejoin()
            elif header["op"] == "checkpoint" and not self.driver.why_no_forks:
                self.driver.expect_forks()
                # Every copy must have the same residents.
                self._command_service()
            self._jobs.append(job)
            self.driver.job_arrived()

    def _result_slot(self) -> int | None:
        return self._outcome[0].get("value", {}).get("slot") if self._outcome else None

    def _open(self, header: Header, _: bytes) -> None:
        first = not self.link.epoch
        if self._commands is not None:
            self._commands.reconnect()
        with self.link.lock:
            running = self._step is not None and self._outcome is None
            self.link.reconnect(joined=not running, result_slot=self._result_slot())
            self._discard({}, b"")
            self.driver.send(sync_marker(header["nonce"]))
            self.orphan_seconds = header.get("orphan_seconds") or self.orphan_seconds
            self.environment.configure(header)
            tunnel, threaded = bool(header.get("tunnel")), self.driver.threaded
            if first and (tunnel or not threaded):
                from .network import install

                install(self.link.call, threaded=threaded, tunnel=tunnel, network=self.environment.network)
            state = {
                "tools": self.steps.tools.host_names(),
                "step": self._step.header["step"] if self._step else 0,
                "terms": self._step.header.get("terms") if self._step else None,
                "running": running,
                "commands": threaded,
            }
            self.driver.send(pack({"re": header["id"], **self.environment.describe(), **state}))

    def _rejoin(self, header: Header, _: bytes) -> None:
        with self.link.lock:
            job = self._step
            if job is None or job.header["step"] != header["step"]:
                raise RequestError("unknown_step", f"Step {header['step']} is not the sandbox's latest.")
            job.id, job.epoch = header["id"], self.link.epoch
            self.output.catch_up(header["step"])
            self.link.rejoin()
            if self._outcome is not None:
                self._reply(job, *self._outcome)

    def _command(self, header: Header, payload: bytes) -> None:
        self._command_service().serve(header, payload)

    def _command_service(self) -> Commands:
        if self._commands is None:
            from .services.commands import Commands

            self._commands = Commands(self.driver, self.link, self.environment)
        return self._commands

    def _usage(self, header: Header, _: bytes) -> None:
        from .services.usage import measure

        self.driver.send(pack({"re": header["id"], **measure()}))

    def _fetch(self, header: Header, _: bytes) -> None:
        self.driver.send(pack({"re": header["id"]}, self.link.slots.fetch(header["slot"], header["offset"])))

    def _discard(self, header: Header, _: bytes) -> None:
        if header.get("slot") is not None:
            self.link.slots.discard(header["slot"])
        elif self._files is not None:
            self._files.abandon()

    def _interrupt(self, header: Header, _: bytes) -> None:
        for job in self._jobs[:]:
            if (job.id, job.epoch) == (header["request"], self.link.epoch):
                self.interrupts.ask(job)
                self.driver.wake()

    def _on_stop_asked(self, job: Job) -> None:
        if job is self._step:
            self.driver.stop_step(job)

    def work(self) -> None:
        """Serve the requests that wait for the main thread."""
        while self._jobs:
            job = self._jobs[0]
            try:
                self.interrupts.switch_to(job)
                reply = self._serve(job)
            except BaseException as error:
                self.interrupts.switch_to(None)
                reply = {"error": self._error_for(error)}, b""
            self.interrupts.switch_to(None)
            self._finish(job, *reply)
            del reply

    def _finish(self, job: Job, fields: Header, payload: bytes) -> None:
        with self.link.lock:
            del self._jobs[0]
            job.done, job.payload = True, b""
            # Under the lock, or a new connection could drop the slot of a result that it will rejoin.
            if "value" in fields:
                fields["value"], payload = self.link.slots.offer(fields["value"])
            if job is self._step:
                self._outcome = fields, payload
            self._reply(job, fields, payload)

    def _work_in_background(self, job: Job) -> None:
        try:
            serve = self._server_of(job.header["op"])
            reply: Frame = self._noted(job.header, job.payload, serve) or ({}, b"")
        except Exception as error:
            reply = {"error": self._error_for(error)}, b""
        with self.link.lock:
            self._reply(job, *reply)

    def _reply(self, job: Job, fields: Header, payload: bytes) -> None:
        if job.epoch == self.link.epoch:
            try:
                frame = pack({"re": job.id, **fields}, payload)
            except MemoryError as error:  # A frame is a copy of its payload.
                self.steps.free_reserve()
                frame = pack({"re": job.id, "error": self._error_for(error)})
            self.driver.send(frame)

    def _serve(self, job: Job) -> Frame:
        op = job.header["op"]
        if op == "run":
            return self.steps.run(job)
        if op in _ABOUT_CHECKPOINTS:
            return self._checkpoint_service().serve(job.header, job.payload) or ({}, b"")
        return self._noted(job.header, job.payload, self._allow_interrupt) or ({}, b"")

    def _allow_interrupt(self, header: Header, payload: bytes) -> Frame | None:
        return self.interrupts.allow(self._server_of(header["op"]), header, payload)

    def _noted(self, header: Header, payload: bytes, serve: Server) -> Frame | None:
        if self._checkpoints is None:
            return serve(header, payload)
        return self._checkpoints.note(header, payload, serve)

    def _checkpoint_service(self) -> Checkpoints:
        if self._checkpoints is None:
            from .checkpoints.service import Checkpoints

            parts = self.driver, self.interrupts, self.environment, self.steps
            self._checkpoints = Checkpoints(*parts, self._allow_interrupt)
        # A transfer that was broken off may have files open, or half written.
        if self._files is not None:
            self._files.abandon()
        return self._checkpoints

    def hand_over(self) -> Any:
        """What a restored guest must not take from its checkpoint. The first job is the restore."""
        parts = self.link.hand_over(), self.output.hand_over()
        return self._jobs, self._parser, self._step, self._outcome, self.orphan_seconds, parts

    def take_over(self, state: Any) -> None:
        jobs, self._parser, self._step, self._outcome, self.orphan_seconds, (link, output) = state
        # `work` is still serving the request for the checkpoint, and must answer the restore instead.
        vars(self._jobs[0]).update(vars(jobs[0]))
        self._jobs[1:] = jobs[1:]
        self.link.take_over(link)
        self.output.take_over(output)

    def _server_of(self, op: str) -> Server:
        if _is_about_files(op):
            if self._files is None:
                from .services.files import Files

                self._files = Files(self.environment)
            return self._files.serve
        serve: Server | None = getattr(self, f"_serve_{op}", None)
        if serve is None:
            raise RequestError("protocol", f"The guest knows no request named {op!r}.")
        return serve

    def _serve_set_variable(self, header: Header, payload: bytes) -> None:
        self.steps.state.namespace[header["name"]] = self.link.slots.receive(
            header["value"], payload
        ).decode()

    def _serve_get_variable(self, header: Header, _: bytes) -> Frame:
        name, namespace = header["name"], self.steps.state.namespace
        if name not in namespace:
            raise RequestError("not_found", f"The sandbox has no variable named {name!r}.")
        value = namespace[name]
        # Looking at a variable must not use it up.
        encoded = WireValue.encode(value, header.get("options") or {}, drain_iterators=False)
        return {"value": encoded, "text": describe(value)}, b""

    def _serve_set_environment(self, header: Header, payload: bytes) -> None:
        from .services.variables import set_environment

        set_environment(payload)

    def _serve_trust(self, header: Header, payload: bytes) -> None:
        from .network import proxy, trust

        proxy.send_to_server(header["hosts"])
        trust.add(payload, self.environment.private_folder())

    def _serve_add_tool(self, header: Header, payload: bytes) -> None:
        self.steps.tools.add(header, payload)

    def _serve_commit_tools(self, header: Header, _: bytes) -> None:
        self.steps.tools.commit(bool(header.get("empty")))

    def _serve_install(self, header: Header, _: bytes) -> None:
        from .services.wheels import install

        install(self.environment, header, self.link.slots.take(header["slot"]))

    def _serve_installed(self, header: Header, _: bytes) -> Frame:
        wheels = sys.modules.get(f"{__package__}.services.wheels")
        if wheels is not None:
            wheels.activate(self.environment)
        return {"installed": self.environment.installed()}, b""

    def _error_for(self, error: BaseException) -> Header:
        code, message = "protocol", f"The guest failed with {type(error).__name__}: {describe(error, 2000)}"
        if isinstance(error, RequestError):
            code, message = error.code, describe(error)
        elif isinstance(error, KeyboardInterrupt):
            code, message = "interrupted", "The request was interrupted."
        elif isinstance(error, MemoryError) or (isinstance(error, CodecError) and error.code == "memory"):
            code, message = "memory", "The sandbox ran out of memory. Send less, or raise memory_mb."
        elif isinstance(error, CodecError):
            code, message = "value", describe(error)
        return {"code": code, "message": message}


def _is_about_files(op: str) -> bool:
    return op.endswith(("_file", "_files", "_folder"))
