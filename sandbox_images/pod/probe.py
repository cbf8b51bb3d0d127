"""The network check's program: `probe.py listen PORT`, or `probe.py connect PORT ADDRESS SECONDS`."""

import os
import signal
import socket
import sys
import time


def listen(port: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(("", port), family=family, dualstack_ipv6=both) as server:
        while True:
            server.accept()[0].close()


def connects(port: int, address: str, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            socket.create_connection((address, port), timeout=min(left, 2)).close()
        except OSError:
            time.sleep(0.05)
        else:
            return True
    return False


if __name__ == "__main__":
    if sys.argv[1] == "listen":
        listen(int(sys.argv[2]))
    else:
        print("open" if connects(int(sys.argv[2]), sys.argv[3], float(sys.argv[4])) else "closed")
