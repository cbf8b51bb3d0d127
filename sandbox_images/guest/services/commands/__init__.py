"""Hands commands and forwarded connections to the runner, a process that `runner.py` describes."""

from __future__ import annotations

import _socket
import contextlib
import marshal
import os
import sys
from _thread import RLock

from executor_api.framing import pack

from ...driver import own_children
from ...errors import RequestError
from ...residents import Process, Resident, Turn, private_copy, source_of, start_own_thread
from .search_path import PythonOnPath

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from executor_api.framing import Header

    from ...driver import Driver
    from ...environment import Environment
    from ...link import Link

_REMEMBERED_IDS = 100_000
# Each may import only those before it, and the standard library.
_RUNNER_MODULES = ("trees", "channels", "runner")
_PYTHON = sys.executable
# The bytes behind os.environ. Unlike os.environb, they can be copied while a step changes them.
_variables: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
_LOST = {"code": "not_found", "message": "The process that ran the sandbox's commands was killed."}


class Commands(Resident):
    """The thread that reads frames calls `serve` and `reconnect`. One more thread passes replies back."""

    def __init__(self, driver: Driver, link: Link, environment: Environment) -> None:
        self._driver = driver
        self._link = link
        self._environment = environment
        self._workspace = os.fsencode(environment.workspace)
        self._python = PythonOnPath(environment)
        self._runner: _socket.socket | None = None
        self._lock = RLock()
        # The connection and the command of each request that the runner has yet to answer.
        self._open: dict[int, tuple[int, str]] = {}
        # Kept here, so that a command is not started again even if the runner is killed.
        self._used_ids: dict[str, None] = {}
        self._turn = Turn()
        Process.residents.insert(0, self)
        os.register_at_fork(after_in_child=self._leave_runner)

    def serve(self, header: Header, payload: bytes) -> None:
        name, start = header["name"], header.pop("start", None)
        if start is not None:
            size, slot = start["size"], start.get("slot")
            words = payload[:size] if slot is None else bytes(self._link.slots.take(slot))
            payload = payload[size:] if slot is None else payload
        with self._lock:
            runner = self._runner or self._launch()
            if start is not None and name not in self._used_ids:
                header["start"] = {**start, **self._read_start(words, start["argc"])}
            if start is not None or header["op"] == "command_kill":
                self._remember(name)
            self._open[header["id"]] = self._link.epoch, name
        _send(runner, (header, payload))

    def reconnect(self) -> None:
        """The server that was waiting for replies has gone, and its forwarded connections with it."""
        with self._lock:
            self._open.clear()
            runner = self._runner
        if runner is not None:
            _send(runner, ({"op": "reconnect"}, b""))

    def _read_start(self, words: bytes, argc: int) -> Header:
        folder, *rest = words.split(b"\0")
        env = _variables.copy()
        env[b"PATH"] = self._python.added_to(env.get(b"PATH", os.defpath.encode()))
        env[b"PWD"] = os.path.normpath(cwd := os.path.join(self._workspace, folder))
        env.update(entry.partition(b"=")[::2] for entry in rest[argc:])
        return {"argv": rest[:argc], "cwd": cwd, "env": env}

    def _remember(self, name: str) -> None:
        self._used_ids[name] = None
        if len(self._used_ids) > _REMEMBERED_IDS * 1.1:
            self._used_ids = dict.fromkeys(list(self._used_ids)[-_REMEMBERED_IDS:])

    def _launch(self) -> _socket.socket:
        sources = {name: source_of(f"{__name__}.{name}") for name in _RUNNER_MODULES}
        try:
            near, far = _socket.socketpair()
            runner = _socket.socket(fileno=private_copy(near.fileno()))
            near.close()
            try:
                runner.settimeout(None)  # The code may have set a default.
                far.settimeout(None)
                files: list[Any] = [(os.POSIX_SPAWN_DUP2, far.fileno(), 0)]
                files += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
                # Not on the command line, where a model's `pkill -f main` would find it.
                runner.sendall(launch := source_of(f"{__name__}.launch").encode())
                argv = [_PYTHON, "-I", "-S", "-c", f"import os;exec(os.read(0,{len(launch)}))"]
                pid = os.posix_spawn(_PYTHON, argv, _variables.copy(), file_actions=files)
                own_children.add(pid)
                start_own_thread(self._pass_replies, runner, pid)
            except BaseException:
                runner.close()
                raise
            finally:
                far.close()
        except (OSError, RuntimeError) as error:
            message = f"The sandbox cannot start a process ({error}). End some processes or threads."
            raise RequestError("no_room", message) from None
        self._runner = runner
        _send(runner, sources)
        return runner

    def _pass_replies(self, runner: _socket.socket, launcher: int) -> None:
        with self._turn.lock:
            if launcher:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(launcher, 0)
                own_children.discard(launcher)
            self._pass_until_end(runner)

    def _pass_until_end(self, runner: _socket.socket) -> None:
        try:
            # Nothing is read ahead, since the next reply may be for a restored guest to read.
            while self._turn.wait(runner.recv, 1, _socket.MSG_PEEK):
                size = int.from_bytes(_read(runner, 4), "big")
                self._reply(*marshal.loads(_read(runner, size)))
        except (OSError, EOFError, ValueError, MemoryError):
            pass
        finally:
            with self._lock:
                self._runner, unanswered = None, list(self._open)
            # The socket closes when `serve`, too, lets go of it.
            with contextlib.suppress(OSError):
                runner.shutdown(_socket.SHUT_RDWR)
            for request in unanswered:
                self._reply({"re": request, "error": _LOST}, b"")

    def _reply(self, header: Header, payload: bytes) -> None:
        with self._lock:
            epoch, name = self._open.pop(header["re"], (None, ""))
            if header.pop("refused", False):
                self._used_ids.pop(name, None)
        with self._link.lock:
            if epoch == self._link.epoch:
                self._driver.send(pack(header, payload))

    def _leave_runner(self) -> None:
        """The runner ends when its socket does, which a forked child must not put off."""
        if self._runner is not None and not Process.copying:
            self._runner.close()

    def pause(self, seconds: float) -> bool:
        return self._turn.lock.acquire(timeout=seconds)

    def resume(self) -> None:
        self._turn.lock.release()

    def descriptors(self) -> list[int]:
        return [self._runner.fileno()] if self._runner else []

    def anchors(self) -> list[object]:
        return [self._environment]

    def park(self) -> None:
        if self._runner is not None:
            self._runner.close()

    def hand_over(self) -> Any:
        return self._runner, self._open, self._used_ids, self._python

    def take_over(self, state: Any) -> None:
        self._runner, self._open, self._used_ids, self._python = state
        own_children.clear()
        if self._runner is not None:
            start_own_thread(self._pass_replies, self._runner, 0)


def _read(runner: _socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := runner.recv(size - len(data), _socket.MSG_WAITALL)):
            raise EOFError
        data += more
    return data


def _send(runner: _socket.socket, message: object) -> None:
    data = marshal.dumps(message)  # type: ignore[arg-type]
    # If the runner has died, the thread that reads from it says so.
    with contextlib.suppress(OSError):
        runner.sendall(len(data).to_bytes(4, "big") + data, getattr(_socket, "MSG_NOSIGNAL", 0))
