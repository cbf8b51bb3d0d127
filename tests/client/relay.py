"""A TCP relay on loopback that a test can cut or stall."""

import contextlib
import socket
import threading
import time


def hang_up(*sockets):
    for each in sockets:
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()


class Relay:
    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.target = (host, int(port))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets = []
        self.trigger = None
        self.cuts = 0
        self.stalled_until = 0
        threading.Thread(target=self.accept, daemon=True).start()

    def cut_at(self, marker):
        """Drop the next bytes that hold `marker`, and the connection with them."""
        self.trigger = marker

    def stall(self, seconds):
        self.stalled_until = time.monotonic() + seconds

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                try:
                    far = socket.create_connection(self.target)
                except OSError:
                    near.close()
                    continue
                self.sockets += [near, far]
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self.pump, args=pair, daemon=True).start()

    def pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if self.trigger and self.trigger in data:
                    self.trigger = None
                    self.cut()
                    return
                time.sleep(max(0, self.stalled_until - time.monotonic()))
                sink.sendall(data)
        hang_up(source, sink)

    def cut(self):
        self.cuts += 1
        sockets, self.sockets = self.sockets, []
        hang_up(*sockets)

    def close(self):
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()
