"""Outlives a kernel on an operator's gateway: `keeper.py PID LIFETIME_SECONDS FOLDER CONNECTION_FILE`.

Its stdin ends when the kernel does. It then removes what the kernel leaves, or does so at the lifetime.
"""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import time

# Far longer than a gateway takes to give up, which by default is five tries three seconds apart.
HOLD_SECONDS = 90


def wait_for_kernel(deadline: float) -> None:
    while (left := deadline - time.monotonic()) > 0:
        if select.select([0], [], [], min(left, 3600))[0]:
            return


def prevent_restarts(connection_file: str) -> None:
    """A gateway restarts a dead kernel, which would idle for ever if no server is left to delete it.

    Only the token could delete it, and that stays out of the code's reach. But a gateway drops a kernel
    whose restarts keep failing, and they fail while the kernel's port is taken.
    """
    held: dict[int, socket.socket] = {}
    deadline, missing = time.monotonic() + HOLD_SECONDS, 0
    # The file goes when the kernel is deleted, and also for a moment when it is given new ports.
    while time.monotonic() < deadline and missing < 20:
        missing = 0 if os.path.exists(connection_file) else missing + 1
        with contextlib.suppress(OSError, ValueError, KeyError), open(connection_file) as file:
            address = json.load(file)
            if address["transport"] == "tcp" and (port := address["shell_port"]) not in held:
                held[port] = socket.create_server((address["ip"], port))
        time.sleep(0.05)


def main() -> None:
    _, pid, lifetime, folder, connection_file = sys.argv
    # The kernel waits for the parent, and the code then finds no child that it did not start.
    if os.fork():
        return
    wait_for_kernel(time.monotonic() + float(lifetime))
    # A gateway makes each kernel the leader of a process group.
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(int(pid), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)
    prevent_restarts(connection_file)


if __name__ == "__main__":
    main()
