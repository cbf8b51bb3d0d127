"""Where packages come from: a profile's index, or else the user's settings for uv or pip."""

from __future__ import annotations

import configparser
import os
import ssl
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote, urlsplit

import platformdirs
import pydantic

from ..errors import Reason, ServiceError
from .requirements import parse

_UV_INDEXES = ("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
# Prefixes of uv's variables on reaching an index. The others are about the user's own environment.
_UV_ACCESS = (
    *("UV_INDEX_", "UV_HTTP_", "UV_KEYRING_PROVIDER", "UV_CREDENTIALS_DIR", "UV_INSECURE_HOST", "UV_OFFLINE"),
    *("UV_NATIVE_TLS", "UV_SYSTEM_CERTS", "UV_EXCLUDE_NEWER", "UV_CONFIG_FILE", "UV_NO_CONFIG"),
    "UV_NO_SYSTEM_CONFIG",
)
_UV_INDEX_KEYS = {"index", "index-url", "extra-index-url", "find-links", "no-index"}
_TRUE = ("1", "true", "yes", "on")
_PATH_VARIABLES = ("UV_CONFIG_FILE", "NETRC")


class IndexSettings(pydantic.BaseModel):
    """A profile's `index` table."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    # Takes the place of every index in the user's settings.
    index_url: pydantic.SecretStr | None = None
    # Searched first. A name that one of them has is never taken from a later index.
    extra_index_urls: tuple[pydantic.SecretStr, ...] = ()
    # For `index_url`.
    username: str | None = None
    password_file: Path | None = None
    password_env: str | None = None
    ca_file: Path | None = None
    # Folders of wheels, which are also used offline.
    find_links: tuple[Path, ...] = ()
    constraints: tuple[str, ...] = ()
    offline: bool = False
    # For one resolution or one download.
    timeout_seconds: float = pydantic.Field(default=600, gt=0, allow_inf_nan=False)
    # How long an answer is reused before the index is asked for newer versions.
    refresh_seconds: float = pydantic.Field(default=7 * 24 * 3600, ge=0)

    @pydantic.field_validator("constraints")
    @classmethod
    def _check_constraints(cls, constraints: tuple[str, ...]) -> tuple[str, ...]:
        try:
            parsed = [parse(constraint) for constraint in constraints]
        except ServiceError as error:
            raise ValueError(error.message) from None
        if any(constraint.extras for constraint in parsed):
            raise ValueError("a constraint cannot have extras")
        return tuple(sorted(map(str, parsed)))

    @pydantic.model_validator(mode="after")
    def _check_addresses(self) -> Self:
        if not self.index_url and (
            self.extra_index_urls or self.username or self.password_file or self.password_env
        ):
            raise ValueError("extra_index_urls, username and the password need an index_url")
        if self.password_file and self.password_env:
            raise ValueError("give password_file or password_env, not both")
        for url in self._urls():
            if not url.startswith(("https://", "http://", "file://")) or len(url.split()) != 1:
                raise ValueError(
                    "an index's address starts with https://, http:// or file:// and has no spaces"
                )
            try:
                _ = urlsplit(url).port
            except ValueError:
                raise ValueError(
                    "an index's address is malformed; percent-encode any password that is in it"
                ) from None
        return self

    def _urls(self) -> list[str]:
        return [url.get_secret_value() for url in (self.index_url, *self.extra_index_urls) if url]

    def identity(self) -> list[str]:
        """What decides which packages are visible. Profiles share cached wheels only if it is equal."""
        return [*self._urls(), self.username or "", *map(str, self.find_links)]


@dataclass(frozen=True, repr=False)
class Access:
    """How to run uv. Credentials are in its environment only, which other users cannot list."""

    environment: dict[str, str]
    # Whether the user's uv.toml applies.
    user_config: bool
    no_index: bool
    # Changes when the user points uv or pip elsewhere.
    indexes: list[str]


def access(settings: IndexSettings) -> Access:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("UV_") or name.startswith(_UV_ACCESS) or name in _UV_INDEXES
    }
    pip = _pip_settings()
    configured: list[str] = []
    no_index = False
    if settings.index_url:
        for name in (*_UV_INDEXES, "UV_INDEX_STRATEGY", "UV_CONFIG_FILE", "UV_NO_CONFIG"):
            environment.pop(name, None)
        environment["UV_DEFAULT_INDEX"] = _with_credentials(settings.index_url.get_secret_value(), settings)
        environment["UV_INDEX"] = " ".join(url.get_secret_value() for url in settings.extra_index_urls)
    elif not (configured := _uv_configured_indexes()) and not any(map(environment.get, _UV_INDEXES)):
        environment.update(_pip_indexes(pip))
        no_index = pip.get("no-index", "").lower() in _TRUE

    environment = {name: value for name, value in environment.items() if value or name[:3] != "UV_"}
    borrowed = {
        "UV_INSECURE_HOST": " ".join(pip.get("trusted-host", "").split()),
        # uv's own three retries take over ten seconds to report a closed port.
        "UV_HTTP_RETRIES": "2",
        # Private authorities are in the system's store, but a slim image may have no store.
        "UV_SYSTEM_CERTS": "1" if sys.platform != "linux" or ssl.get_default_verify_paths().cafile else None,
    }
    for name, fallback in borrowed.items():
        if fallback and not environment.get(name):
            environment[name] = fallback
    environment |= connection_variables(settings, pip)
    # uv runs in a folder of its own.
    for name in _PATH_VARIABLES:
        if environment.get(name):
            environment[name] = _absolute(environment[name])
    indexes = [] if settings.index_url else [*configured, *(environment.get(n, "") for n in _UV_INDEXES)]
    return Access(environment, not settings.index_url, no_index, indexes)


def connection_variables(settings: IndexSettings, pip: dict[str, str] | None = None) -> dict[str, str]:
    """The certificates and the proxy of last resort, for every download that the server makes."""
    pip, given = _pip_settings() if pip is None else pip, os.environ.get
    files = {
        "SSL_CERT_FILE": settings.ca_file
        or given("SSL_CERT_FILE")
        or pip.get("cert")
        or given("REQUESTS_CA_BUNDLE"),
        "SSL_CLIENT_CERT": given("SSL_CLIENT_CERT") or pip.get("client-cert"),
    }
    variables = {name: _absolute(path) for name, path in files.items() if path}
    if proxy := given("ALL_PROXY") or pip.get("proxy"):
        variables["ALL_PROXY"] = proxy
    return variables


def _absolute(path: str | Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _with_credentials(url: str, settings: IndexSettings) -> str:
    try:
        if settings.password_file:
            password = settings.password_file.read_text(encoding="utf-8-sig").strip()
        else:
            password = os.environ[settings.password_env] if settings.password_env else ""
    except (OSError, KeyError, UnicodeError) as error:
        raise ServiceError(
            Reason.BACKEND_NOT_READY,
            "The package index's password cannot be read. "
            "The server's operator must check the profile's password_file or password_env.",
        ) from error
    if not password and not settings.username:
        return url
    parts = urlsplit(url)
    user = quote(settings.username, safe="") if settings.username else parts.username or "__token__"
    secret = quote(password, safe="") or parts.password or ""
    return parts._replace(netloc=f"{user}:{secret}@{parts.netloc.rpartition('@')[2]}").geturl()


def _config_folders(program: str) -> list[Path]:
    """The system's folders and then the user's, so that later ones win."""
    system = platformdirs.site_config_dir(program, appauthor=False, multipath=True).split(os.pathsep)
    return [
        *map(Path, system),
        Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), program),
        platformdirs.user_config_path(program, appauthor=False, roaming=True),
    ]


def _uv_configured_indexes() -> list[str]:
    if named := os.environ.get("UV_CONFIG_FILE"):
        files = [Path(named)]
    elif os.environ.get("UV_NO_CONFIG", "").lower() in _TRUE:
        files = []
    else:
        files = [folder / "uv.toml" for folder in (Path("/etc/uv"), *_config_folders("uv"))]
    found: list[str] = []
    for file in files:
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8"))
            table = {**table, **table.get("pip", {})}
        except (OSError, ValueError, TypeError):
            # uv itself reports a file that it cannot use.
            continue
        found += [repr(table[key]) for key in sorted(_UV_INDEX_KEYS) if table.get(key)]
    return found


def _pip_settings() -> dict[str, str]:
    """Read pip's files and variables in pip's own order. pip need not be installed."""
    name = "pip.ini" if sys.platform == "win32" else "pip.conf"
    folders = [Path("/etc"), Path(os.path.expanduser("~/.pip")), *_config_folders("pip"), Path(sys.prefix)]
    named = os.environ.get("PIP_CONFIG_FILE")
    files = [] if named == os.devnull else [folder / name for folder in folders]
    if named:
        files.append(Path(named))
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read(files, encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):
        # To go on would send the names of private packages to the public index.
        raise ServiceError(
            Reason.BACKEND_NOT_READY,
            "pip's configuration on the server is malformed. Run `pip config list` there to find the fault.",
        ) from None
    pairs = [pair for section in ("global", "install") if section in parser for pair in parser.items(section)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value.strip() for key, value in pairs if value.strip()}


def _pip_indexes(pip: dict[str, str]) -> dict[str, str]:
    # pip passes over a folder that is missing, where uv would fail.
    links = [
        link if "://" in link else _absolute(link)
        for link in pip.get("find-links", "").split()
        if "://" in link or os.path.exists(os.path.expanduser(link))
    ]
    found = {
        "UV_DEFAULT_INDEX": pip.get("index-url", ""),
        "UV_INDEX": " ".join(pip.get("extra-index-url", "").split()),
        "UV_FIND_LINKS": ",".join(links),
    }
    if found["UV_INDEX"] and "UV_INDEX_STRATEGY" not in os.environ:
        # What pip does with the same settings.
        found["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    return found
