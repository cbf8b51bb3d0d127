"""On a server's PYTHONPATH, makes its backend never close, and its wait for that short."""

import threading

from process_backend import ProcessBackend

from executor_server.app import process


async def close(self):
    threading.Event().wait()


ProcessBackend.close = close
process._CLEAN_UP_SECONDS = 1
