"""One command as a client sees it: what to send next, and what has come back. It does no I/O."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from executor_api.limits import CHUNK_BYTES, MIB
from executor_api.v1 import command_pb2 as pb

from ..errors import InvalidRequestError, LimitExceededError
from .arguments import check_environment, check_seconds, is_whole

CommandLine = str | Sequence[str | os.PathLike[str]]
Stdin = bytes | bytearray | memoryview | str

DEFAULT_OUTPUT_BYTES = 10 * MIB
# The server has the exact rule. This keeps a request within gRPC's limit, so that the server can apply it.
_MAX_COMMAND_BYTES = 2 * MIB


@dataclass(frozen=True)
class ExecResult:
    """How a command ended. All of it comes from the sandbox, so the code may have forged any of it."""

    # Its exit status, or 128 plus the number of the signal that ended it.
    exit_code: int
    stdout: bytes = b""
    stderr: bytes = b""
    timed_out: bool = False
    # stdout or stderr has lost its beginning.
    truncated: bool = False
    # If False, stderr says why: exit_code is 127 for a missing program, 125 for `cwd`, and otherwise 126.
    started: bool = True
    # From a Sandbox: a line about each file that did not reach `output_dir`.
    undelivered: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProcessOutput:
    """What a process has printed so far. If `truncated`, some earlier output was dropped."""

    stdout: bytes
    stderr: bytes
    truncated: bool


def build_command(
    command: CommandLine,
    cwd: str | os.PathLike[str] | None,
    env: Mapping[str, str] | None,
    timeout: float | None,
    *,
    background: bool = False,
) -> pb.Command:
    if isinstance(command, bytes) or not isinstance(command, Sequence):
        raise InvalidRequestError(
            f"A command must be a str or a list of str, not a {type(command).__name__}."
        )
    built = pb.Command(
        argv=[_text(word) for word in (("/bin/sh", "-c", command) if isinstance(command, str) else command)],
        cwd="" if cwd is None else _text(cwd),
        env=None if env is None else check_environment(env),
        timeout_seconds=check_seconds(timeout),
        background=background,
    )
    if built.ByteSize() > _MAX_COMMAND_BYTES:
        raise LimitExceededError(
            "The command and its variables are over the limit of 2 MiB. Pass data on stdin or in a file."
        )
    return built


def _text(word: object) -> str:
    if isinstance(word, os.PathLike):
        # On Windows too, a path in the sandbox has forward slashes.
        word = word.as_posix() if hasattr(word, "as_posix") else os.fspath(word)
    if not isinstance(word, str):
        raise InvalidRequestError(f"A command's arguments and cwd must be str, not {type(word).__name__}.")
    try:
        word.encode()
    except UnicodeEncodeError as error:
        message = f"The command holds {word[error.start]!r}, which is not valid Unicode. Pass it on stdin."
        raise InvalidRequestError(message) from None
    return word


class _Tail:
    """The last `limit` bytes of a stream."""

    def __init__(self, limit: int) -> None:
        self.offset = 0
        self._limit = limit
        self._data = bytearray()

    @property
    def truncated(self) -> bool:
        return len(self._data) < self.offset

    def add(self, offset: int, data: bytes) -> bytes:
        """Return the part that is new. Another thread's response may have had the rest."""
        new = data[max(self.offset - offset, 0) :]
        if offset > self.offset:
            self._data.clear()
        self.offset = max(self.offset, offset + len(data))
        self._data += new
        del self._data[: max(len(self._data) - self._limit, 0)]
        return new

    def __bytes__(self) -> bytes:
        return bytes(self._data)


class CommandProtocol:
    """Several threads may follow the command at once."""

    def __init__(self, command: pb.Command, stdin: Stdin, max_output_bytes: int) -> None:
        if not is_whole(max_output_bytes, 0):
            raise InvalidRequestError(f"max_output_bytes must be 0 or more, not {max_output_bytes!r}.")
        try:
            self._stdin = memoryview(stdin.encode() if isinstance(stdin, str) else stdin).cast("B")
        except (TypeError, UnicodeEncodeError):
            raise InvalidRequestError("stdin must be bytes, or a str of valid Unicode.") from None
        self.id = os.urandom(12).hex()
        self.command = command
        self.generation = 0
        # Whether a request may have reached the sandbox, and whether one is known to have.
        self.may_have_started = self.started = False
        self.exit: pb.CommandExit | None = None
        self._taken, self._wants_stdin = 0, True
        self._stdout, self._stderr = _Tail(max_output_bytes), _Tail(max_output_bytes)
        self._lock = threading.Lock()

    def request(self, session_id: str, wait: float | None) -> pb.RunCommandRequest:
        end = self._taken + (CHUNK_BYTES if self._wants_stdin else 0)
        return pb.RunCommandRequest(
            session_id=session_id,
            generation=self.generation,
            command_id=self.id,
            start=None if self.started else self.command,
            stdin=bytes(self._stdin[self._taken : end]),
            stdin_offset=self._taken,
            more_stdin=end < len(self._stdin),
            stdout_offset=self._stdout.offset,
            stderr_offset=self._stderr.offset,
            wait_seconds=wait,
        )

    def receive(self, response: pb.RunCommandResponse) -> tuple[bytes, bytes]:
        """Return what is new of stdout and of stderr."""
        with self._lock:
            self.may_have_started = self.started = True
            self._taken, self._wants_stdin = response.stdin_offset, response.wants_stdin
            stdout = self._stdout.add(response.stdout_offset, response.stdout)
            stderr = self._stderr.add(response.stderr_offset, response.stderr)
            if response.HasField("exit"):
                self.exit = response.exit
        return stdout, stderr

    def output(self) -> ProcessOutput:
        with self._lock:
            truncated = self._stdout.truncated or self._stderr.truncated
            return ProcessOutput(bytes(self._stdout), bytes(self._stderr), truncated)

    def result(self, undelivered: tuple[str, ...]) -> ExecResult:
        ending, output = self.exit, self.output()
        assert ending is not None
        facts = ending.timed_out, output.truncated, not ending.not_started, undelivered
        return ExecResult(ending.code, output.stdout, output.stderr, *facts)
