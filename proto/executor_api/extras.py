"""Says how to install one of Sandgate's extras, for the errors of both client and server."""

from __future__ import annotations


def how_to_install(extra: str) -> str:
    """The last sentence of an error.

    The command names the extra's own libraries, so it works wherever Sandgate came from. It must not name
    Sandgate, which is on no index: whatever pip found there under that name would be someone else's.
    """
    from importlib import metadata  # It is slow to load.

    libraries = {
        f'"{requirement.partition(";")[0]}"'
        for name in ("sandgate", "sandgate-client")
        for installed in metadata.distributions(name=name)
        for requirement in installed.requires or ()
        if requirement.endswith(f"; extra == '{extra}'")
    }
    if not libraries:  # Sandgate is on the path, but was not installed.
        return f'To add `sandgate[{extra}]`, run this in a clone of Sandgate: pip install ".[{extra}]"'
    return f"To add `sandgate[{extra}]`, run: pip install {' '.join(sorted(libraries))}"
