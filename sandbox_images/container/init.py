"""A container's first process: `init.py LIFETIME_SECONDS COMMAND...`.

The kernel keeps a container's other processes from stopping or killing this one, so the lifetime holds
whatever the code does. The container is removed as it exits, so it first says why on stderr.
"""

import os
import resource
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    # `signal` itself imports enum, and the guest would wait for that.
    import _signal as signal

AWAITED = {signal.SIGINT, signal.SIGCHLD}
PR_SET_DUMPABLE = 4


def start(command: list[str]) -> int:
    if child := os.fork():
        return child
    signal.pthread_sigmask(signal.SIG_UNBLOCK, AWAITED)
    # The guest knows its orphaned descendants by their session.
    os.setsid()
    # The engine's machine may collect core dumps on its own disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        # When memory runs out, this process must be the last to go.
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")
    except OSError:
        pass
    try:
        os.execvp(command[0], command)
    except OSError as error:
        os.write(2, f"{command[0]}: {error.strerror}\n".encode())
    os._exit(127)


def forbid_tracing() -> None:
    """The code runs as the same user, and could otherwise write to this process's memory."""
    try:
        import ctypes
    except ImportError:
        return
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)


def memory_ran_out() -> bool:
    for path in ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"):
        try:
            with open(path) as counters:
                return any(line.startswith("oom_kill ") and int(line.split()[1]) for line in counters)
        except OSError:
            continue
    return False


def supervise(child: int, deadline: float) -> tuple[str, int]:
    while (left := deadline - time.monotonic()) > 0:
        received = signal.sigtimedwait(AWAITED, min(left, 3600))
        if received and received.si_signo == signal.SIGINT:
            os.kill(child, signal.SIGINT)
        # Bounded, so that a stream of orphans cannot hold off the deadline.
        while time.monotonic() < deadline and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
                status = 128 - code if code < 0 else code
                return "memory" if status == 128 + signal.SIGKILL and memory_ran_out() else "exited", status
    return "expired", 124


def main() -> None:
    deadline = time.monotonic() + float(sys.argv[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, AWAITED)
    child = start(sys.argv[2:])
    os.close(0)
    os.close(1)
    forbid_tracing()
    why, status = supervise(child, deadline)
    # The write would wait for ever on a full pipe.
    signal.signal(signal.SIGALRM, lambda *_: os._exit(status))
    signal.alarm(1)
    os.write(2, f"\nsandgate-init: {why} {status}\n".encode())
    os._exit(status)


if __name__ == "__main__":
    main()
