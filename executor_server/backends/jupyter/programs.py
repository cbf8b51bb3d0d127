"""The source of the programs in sandbox_images/jupyter."""

import functools
from importlib import resources


@functools.cache
def program(name: str) -> str:
    return (resources.files("sandbox_images.jupyter") / f"{name}.py").read_text(encoding="utf-8")
