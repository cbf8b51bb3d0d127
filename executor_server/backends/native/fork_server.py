"""The server's handle on sandbox_images/native/fork_server.py."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

assert sys.platform == "linux"

from ... import cache
from ...errors import Reason, ServiceError
from .. import bubblewrap
from ..layout import WORKSPACE
from .channel import Channel
from .launcher import Launcher, last_words
from .view import PACKAGES, USER

_NOBODY = 65534
_START_SECONDS = 300


class ForkServerGone(Exception):
    """It ended or hung before it had started the sandbox, so no code has run."""


class ForkServer:
    """Its sandboxes outlast it."""

    def __init__(self, has_packages: bool) -> None:
        self.has_packages = has_packages
        self._control = Channel()
        self._lifeline: IO[bytes] | None = None

    @classmethod
    async def start(cls, launcher: Launcher, packages: Path | None, preload: Sequence[str]) -> ForkServer:
        server = cls(packages is not None)
        try:
            with tempfile.TemporaryFile() as output:
                await server._launch(launcher, packages, preload, output)
                await server._await_ready(launcher, output)
        except BaseException:
            server.close()
            raise
        return server

    def fork(self, terms: Mapping[str, object], descriptors: Sequence[int]) -> None:
        try:
            self._control.send(json.dumps(terms).encode(), descriptors)
        except (ConnectionError, BlockingIOError) as error:
            raise ForkServerGone from error

    def close(self) -> None:
        self._control.close()
        if self._lifeline:
            self._lifeline.close()

    async def _launch(
        self, launcher: Launcher, packages: Path | None, preload: Sequence[str], output: IO[bytes]
    ) -> None:
        with self._control.far_end as control, contextlib.ExitStack() as stack:
            source, sink = os.pipe()
            stdin, self._lifeline = stack.enter_context(os.fdopen(source, "rb")), os.fdopen(sink, "wb")
            options, held = _options(), []
            if packages is not None:
                # The keeper has this open until the last sandbox has ended, and so the folder stays.
                held.append(stack.enter_context(cache.hold(cache.seal_of(packages))).fileno())
                options += ["--ro-bind", str(packages), PACKAGES]
            job = {
                "control": control.fileno(),
                "held": held,
                "become": _NOBODY if bubblewrap.is_root() else None,
                "preload": preload,
                "packages": PACKAGES,
                "filter": launcher.syscall_filter.hex(),
            }
            process = await launcher.start(
                "fork_server", job, options, descriptors=[control.fileno(), *held], output=output, stdin=stdin
            )
        threading.Thread(target=process.wait, name="sandgate-reaper", daemon=True).start()

    async def _await_ready(self, launcher: Launcher, output: IO[bytes]) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS):
                kind, problem, _ = await self._control.receive()
                if kind == "root":
                    raise ServiceError(
                        Reason.BACKEND_NOT_READY,
                        f"The server runs as root, and cannot run sandboxes as the user nobody ({problem}). "
                        "Run it as an ordinary user.",
                    )
                if kind != "started":
                    raise _why_not_started(launcher, last_words(output))
                kind, problem, _ = await self._control.receive()
        except TimeoutError:
            kind, problem = "", f"it took over {_START_SECONDS} s"
        if kind != "ready":
            raise ServiceError(
                Reason.BACKEND_NOT_READY,
                f"`preload` failed: {problem or last_words(output) or 'Python crashed'}. Add what is missing "
                "to the profile's `packages`, or take the module out of `preload`.",
            )


def _why_not_started(launcher: Launcher, said: str) -> ServiceError:
    for path in launcher.view.python.stdlib if bubblewrap.is_root() else ():
        if bubblewrap.is_closed_to(_NOBODY, path):
            return ServiceError(
                Reason.BACKEND_NOT_READY,
                f"The server runs as root, so sandboxes run as the user nobody, who cannot read {path!r}. "
                "Open that folder with `chmod -R o+rX`, or run the server as an ordinary user.",
            )
    return bubblewrap.refusal(said)


def _options() -> list[str]:
    if bubblewrap.is_root():
        # Only root may be able to reach Python's folder, so the fork server changes its user once inside.
        user = ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_SYS_ADMIN"]
    else:
        user = ["--unshare-user", "--uid", str(USER), "--gid", str(USER)]
    return [
        *user,
        "--as-pid-1",
        *("--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev", "--dir", WORKSPACE),
        *("--perms", "1777", "--tmpfs", "/tmp", "--dir", "/var/tmp"),
    ]
