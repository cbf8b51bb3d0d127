"""A log handler that never waits for its reader."""

from __future__ import annotations

import logging
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

# About 25,000 audit lines.
BUFFER_BYTES = 8 << 20
# A pipe that has any room takes this much without blocking.
_PIECE_BYTES = getattr(select, "PIPE_BUF", 512)
_FLUSH_SECONDS = 2
_RETRY_SECONDS = 0.2


class BufferedHandler(logging.Handler):
    """Writes a line at once if that cannot block, so that the line survives a SIGKILL.

    Otherwise the line waits for a thread. Lines that do not fit the buffer are dropped, and a line in
    their place says how many they were.
    """

    def __init__(self, fd: int, on_dropped: Callable[[int], object], limit: int = BUFFER_BYTES) -> None:
        super().__init__()
        self._on_dropped = on_dropped
        self._fd = fd
        self._limit = limit
        # Lines, and between them the counts of those that were dropped. The first is being written.
        self._backlog: deque[bytes | int] = deque()
        self._bytes = 0
        self._changed = threading.Condition()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            line = self._encode(record)
        except Exception:
            # The usual report of a bad record goes to stderr, which is what may be stuck.
            self._on_dropped(1)
            return
        with self._changed:
            if not self._backlog:
                if not (line := self._write_now(line)):
                    return
            elif self._bytes + len(line) > self._limit:
                if len(self._backlog) > 1 and isinstance(last := self._backlog[-1], int):
                    self._backlog[-1] = last + 1
                else:
                    self._backlog.append(1)
                self._on_dropped(1)
                return
            self._backlog.append(line)
            self._bytes += len(line)
            if len(self._backlog) == 1:
                threading.Thread(target=self._write_backlog, name="sandgate-log", daemon=True).start()

    def flush(self) -> None:
        """Give the reader a moment to catch up. `logging` calls this at exit."""
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, _FLUSH_SECONDS)

    def _encode(self, record: logging.LogRecord) -> bytes:
        return f"{self.format(record)}\n".encode(errors="backslashreplace")

    def _write_now(self, data: bytes) -> bytes:
        """Return what is left. Windows cannot tell whether a write would block."""
        if sys.platform != "win32":
            ready = select.poll()
            ready.register(self._fd, select.POLLOUT)
            try:
                while data and ready.poll(0) == [(self._fd, select.POLLOUT)]:
                    data = data[os.write(self._fd, data[:_PIECE_BYTES]) :]
            except OSError:
                pass
        return data

    def _write_backlog(self) -> None:
        """Runs from when the backlog gets its first line until it is empty again."""
        while True:
            item = self._backlog[0]
            data = self._notice(item) if isinstance(item, int) else item
            while data:
                try:
                    data = data[os.write(self._fd, data) :]
                except OSError:
                    # A full disk can get room again, and a named pipe a new reader.
                    time.sleep(_RETRY_SECONDS)
            with self._changed:
                self._backlog.popleft()
                self._bytes -= 0 if isinstance(item, int) else len(item)
                if not self._backlog:
                    self._changed.notify_all()
                    return

    def _notice(self, count: int) -> bytes:
        fields = {"event": "log_lines_dropped", "count": count}
        record = {"levelname": "WARNING", "msg": f"{count} lines were dropped", "fields": fields}
        return self._encode(logging.makeLogRecord(record))
