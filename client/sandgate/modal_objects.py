"""Sends Modal's live objects, such as a `modal.Image`, to the embedded server.

Plain pickle cannot: the objects hold closures, and the public wrapper around each is tied to the process
that made it. So the objects are unwrapped and pickled by value, and the server wraps them again.
"""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

_PLAIN = (str, int, float, bool, type(None))


def modal_settings(
    app_name: str | None = None, create_kwargs: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Turn the arguments of smolagents' ModalExecutor into settings for the `modal` backend.

    Raises TypeError, with the argument's name, for one that cannot be sent.
    """
    arguments = dict(create_kwargs or {})
    settings: dict[str, Any] = {} if app_name is None else {"app_name": app_name}
    if (app := arguments.pop("app", None)) is not None:
        # An app that has not been looked up or run has no id yet.
        settings["app_name"] = getattr(app, "app_id", None) or getattr(app, "name", None)
        if not settings["app_name"]:
            raise TypeError("create_kwargs['app'] must be a modal.App that has a name or is running.")
    if arguments.pop("client", None) is not None:
        raise TypeError(
            "create_kwargs['client'] cannot be sent to the server. Give it credentials with MODAL_TOKEN_ID "
            "and MODAL_TOKEN_SECRET, or with the settings token_id and token_secret."
        )
    settings["create_kwargs"] = {name: value for name, value in arguments.items() if _is_plain(value)}
    if objects := {name: value for name, value in arguments.items() if not _is_plain(value)}:
        settings["create_objects"] = _pack(objects)
    return settings


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, _PLAIN)


def _pack(objects: dict[str, Any]) -> bytes:
    from modal._utils.async_utils import TaskContext, synchronizer
    from modal._vendor import cloudpickle
    from modal.client import _Client

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: object) -> str | None:
            """Leave out connections, and so the credentials in them. The server puts in its own."""
            if isinstance(value, _Client):
                return "client"
            if isinstance(value, TaskContext):
                return "task"
            return "synchronizer" if value is synchronizer else None

    def dumps(value: object) -> bytes:
        packed = io.BytesIO()
        Pickler(packed).dump(synchronizer._translate_in(value))  # type: ignore[no-untyped-call]
        return packed.getvalue()

    for name, value in objects.items():
        try:
            dumps(value)
        except Exception as error:
            raise TypeError(f"create_kwargs[{name!r}] cannot be sent to the server: {error}") from error
    return dumps(objects)
