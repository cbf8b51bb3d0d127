"""How slow work tells a waiting person what it is doing."""

from __future__ import annotations

from collections.abc import Callable

# Takes one line of text and the fraction done, if known. Call it on the event loop's thread.
Progress = Callable[[str, float | None], None]


def no_progress(activity: str, fraction: float | None) -> None:
    """For work that nobody waits on."""
