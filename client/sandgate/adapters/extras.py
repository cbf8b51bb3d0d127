"""Says which extra an adapter needs, when its framework is not there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from executor_api.extras import how_to_install


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the imports in an adapter's __init__.py."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"This adapter's framework is missing or of another version ({error}). {how_to_install(extra)}",
            name=error.name,
        ) from error
