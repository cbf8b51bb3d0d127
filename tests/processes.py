"""Tells whether a process has ended."""

import psutil


def has_ended(pid):
    """A zombie counts, but only once its other threads have ended too, since its parent learns of it then."""
    try:
        process = psutil.Process(int(pid))
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
