"""Starts the real `sandgate` command, on pipes or on a terminal."""

import contextlib
import os
import signal
import subprocess
import sys

import pexpect

COMMAND = [sys.executable, "-P", "-m", "sandgate"]


def sandgate(*arguments, env=None, stdin=b"", **options):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(
        command, input=stdin, capture_output=True, env=os.environ | (env or {}), timeout=240, **options
    )
    done.out, done.err = done.stdout.decode(), done.stderr.decode()
    return done


@contextlib.contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, *map(str, arguments)], preexec_fn=_hear_signals, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def on_terminal(*arguments):
    return pexpect.spawn(
        COMMAND[0],
        [*COMMAND[1:], *map(str, arguments)],
        env=os.environ | {"TERM": "dumb"},
        encoding="utf-8",
        timeout=120,
        preexec_fn=_hear_signals,
    )


def _hear_signals():
    # A test run that a shell put in the background ignores Ctrl-C, and so would its children.
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def refused(done, status, *words):
    """It failed with one line, which has these words."""
    assert (done.returncode, done.out) == (status, ""), done.err
    assert done.err.startswith("sandgate: ") and done.err.count("\n") == 1, done.err
    assert [word for word in words if word not in done.err] == [], done.err
