"""On a server's PYTHONPATH, makes each try at a silent guest short, and restores one session at a time."""

from executor_server import guest, sweeper

guest._REOPEN_SECONDS = 2
sweeper._AT_ONCE = 1
