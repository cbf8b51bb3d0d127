"""What an operator may say about a profile's containers."""

from __future__ import annotations

import os
import re
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from ..base import Settings
from ..layout import DEFAULT_IMAGE

_IMAGE = re.compile(r"[A-Za-z0-9\[][\w.:/@\[\]+-]{0,500}", re.ASCII)
_VOLUME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]+")


def check_image_name(name: str) -> str:
    """The SDK puts the name in a URL's path as it is."""
    if not _IMAGE.fullmatch(name) or ".." in name or "//" in name:
        raise ValueError(f"{name[:100]!r} is not an image's name. Write one such as {DEFAULT_IMAGE!r}.")
    return name


class Mount(Settings):
    # An absolute path on the engine's machine, or the name of a volume.
    source: str
    target: str
    read_only: bool = True

    @property
    def is_volume(self) -> bool:
        return bool(_VOLUME.fullmatch(self.source))

    @model_validator(mode="after")
    def _paths_are_absolute(self) -> Mount:
        if not (self.is_volume or self.source.startswith("/") or PureWindowsPath(self.source).is_absolute()):
            raise ValueError(
                r"`source` is a volume's name, or an absolute path such as /data or C:\data. "
                "A relative path cannot be used, since the engine may be on another machine"
            )
        if not self.target.startswith("/"):
            raise ValueError("`target` is an absolute path in the container, such as /data")
        return self


class DockerSettings(Settings):
    """docs/operators/docker.md describes each."""

    host: str | None = None
    cert_path: Path | None = None
    direct_socket: bool = True

    image: str = Field(
        default_factory=lambda: os.environ.get("SANDGATE_DOCKER_IMAGE") or DEFAULT_IMAGE,
        validate_default=True,
    )
    python: str | None = Field(default=None, min_length=1)
    dockerfile_content: str | None = Field(default=None, min_length=1)
    build_new_image: bool = True
    package_sets: int = Field(default=16, ge=1)

    runtime: str | None = None
    gpus: Literal["all"] | Annotated[int, Field(ge=0, strict=True)] | tuple[str, ...] = 0
    mounts: tuple[Mount, ...] = ()
    environment: dict[str, str] = Field(default_factory=dict, repr=False)
    user: str = "65534:65534"
    cpus: float = Field(default=2, ge=0.01, le=4096)
    pids: int = Field(default=256, ge=16)
    workspace_mb: int | None = Field(default=None, ge=1)
    accept_unenforced_limits: tuple[Literal["memory", "pids", "cpus"], ...] = ()
    container_run_kwargs: dict[str, Any] = Field(default_factory=dict, repr=False)

    @field_validator("image")
    @classmethod
    def _is_an_image(cls, name: str) -> str:
        return check_image_name(name)

    @field_validator("environment")
    @classmethod
    def _are_variables(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise ValueError(f"{name[:100]!r} cannot be set: a name has no '=', and nothing has a NUL")
        return variables

    @model_validator(mode="after")
    def _certificates_have_a_host(self) -> DockerSettings:
        if self.cert_path and not self.host:
            raise ValueError("`cert_path` needs `host`. With DOCKER_HOST, set DOCKER_CERT_PATH instead.")
        return self
