"""Waits in a new pod for the guest, and becomes it: `entry.py FOLDER ORPHAN_SECONDS`.

The relay writes to a named pipe: eight digits, that many bytes of arguments, and then the guest's input.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal


def read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit("The guest's source did not arrive whole.")
    return data


def main(folder: str, orphan_seconds: str) -> None:
    signal.setitimer(signal.ITIMER_REAL, min(float(orphan_seconds), 1e8))
    os.mkfifo(f"{folder}/boot", 0o600)
    pipe = os.open(f"{folder}/boot", os.O_RDONLY)
    os.unlink(f"{folder}/boot")
    os.dup2(pipe, 0)
    os.close(pipe)
    command = read(int(read(8))).split(b"\0")
    signal.setitimer(signal.ITIMER_REAL, 0)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
