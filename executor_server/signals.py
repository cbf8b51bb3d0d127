"""Signal handlers that also work on Windows."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable


def on_signal(name: str, handler: Callable[[], object]) -> None:
    """Do nothing where the platform has no such signal."""
    number = getattr(signal, name, None)
    if number is None:
        return
    loop = asyncio.get_running_loop()
    try:
        loop.add_signal_handler(number, handler)
    except NotImplementedError:
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(handler))
