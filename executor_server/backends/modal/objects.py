"""Reads the objects that the owner of an embedded server packed with `sandgate.modal_objects`."""

from __future__ import annotations

import io
import pickle
from typing import Any

import modal
from modal._utils.async_utils import synchronizer

from ...errors import Reason, ServiceError


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: bytes, client: modal.Client) -> None:
        super().__init__(io.BytesIO(packed))
        # What belonged to the owner's process is replaced by this one's.
        self._own = {"client": synchronizer._translate_in(client), "synchronizer": synchronizer, "task": None}

    def persistent_load(self, pid: Any) -> Any:
        return self._own[pid]


def unpack(packed: bytes, client: modal.Client) -> dict[str, Any]:
    try:
        return dict(synchronizer._translate_out(_Unpickler(packed, client).load()))
    except Exception as error:
        raise ServiceError(
            Reason.INVALID_ARGUMENT,
            f"create_objects could not be read ({type(error).__name__}). "
            "Make it with sandgate.modal_objects.modal_settings, in the server's Python environment.",
        ) from error
