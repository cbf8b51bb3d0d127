"""Which of this machine's processes still run, and a lack of descriptors in the test's own."""

import contextlib
import os

import psutil
import pytest


def runs(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def running(processes):
    return list(filter(runs, processes))


def has_ended(pid):
    """A zombie counts, but only once its other threads have ended too, since its parent learns of it then."""
    try:
        process = psutil.Process(int(pid))
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def descriptors_left(spare):
    """Let this process open only so many more files."""
    import resource  # Windows has none.

    limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, limits[1]))
    try:
        with pytest.raises(OSError, match="Too many"):
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(spare):
            os.close(held.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for descriptor in held:
            os.close(descriptor)
