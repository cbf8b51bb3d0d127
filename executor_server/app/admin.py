"""What the operator's commands do: check a configuration or a server, fill the caches, and keep tokens."""

from __future__ import annotations

import asyncio
import contextlib
import datetime
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import grpc
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ..auth.tokens import TokenFile
from ..config.file import ConfigError, load_config, split_address
from ..config.units import to_moment, to_seconds
from ..errors import ServiceError
from ..guest.handle import RELEASED
from ..network_rule import endpoint
from ..packages import to_requirements
from ..profiles.profile import Profile
from .checks import doubts_about, missing_tokens_file
from .shared import checked_config, offline_catalog

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
config_app = typer.Typer(no_args_is_help=True, help="Work with a server's configuration.")
token_app = typer.Typer(
    no_args_is_help=True, help="Make, list and revoke bearer tokens. Changes need no restart."
)
tenant_app = typer.Typer(no_args_is_help=True, help="Suspend and resume tenants. Changes need no restart.")
app.add_typer(tenant_app, name="tenant")
app.add_typer(config_app, name="config")
app.add_typer(token_app, name="token")

_DEFAULT_FILE = Path("sandgate.toml")
ConfigOption = Annotated[
    Path | None, typer.Option("--config", envvar="SANDGATE_CONFIG", help="The server's configuration file.")
]


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except (ConfigError, ServiceError) as error:
        print(f"sandgate: {error}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None


@config_app.command()
def check(
    file: Annotated[Path, typer.Argument(envvar="SANDGATE_CONFIG")] = _DEFAULT_FILE,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a warning too.")] = False,
) -> None:
    """Check a configuration file as the server would, and start nothing."""
    with _reporting_errors():
        config = checked_config(file)
        catalog = offline_catalog(config)
        doubts = list(doubts_about(file, config, catalog))
        if config.tokens_file is not None:
            doubts += [f"{config.tokens_file}: {one}" for one in _token_file(file).read().doubts()]
        for doubt in doubts:
            print(f"sandgate: warning: {doubt}", file=sys.stderr)
        if problem := missing_tokens_file(config):
            raise ConfigError(problem)
        if doubts and strict:
            raise ConfigError(f"{file} has warnings, and --strict allows none.")
    profiles = ", ".join(catalog.pools)
    print(f"{file} is valid. Profiles: {profiles}. Tenants: {', '.join(config.tenants) or 'none listed'}.")


@app.command()
def health(config: ConfigOption = None) -> None:
    """Ask the server on this machine whether it is serving. Exit with 0 if it is, and otherwise with 1."""
    with _reporting_errors():
        # A certificate is seldom valid for this machine's own address.
        address = next((one.address for one in load_config(config).listeners if one.tls is None), None)
        if address is None:
            raise ConfigError('listeners: all have TLS. Add one with address = "unix:PATH" for this check.')
        if not address.startswith("unix:"):
            host, port = split_address(address, "listeners")
            address = endpoint("localhost" if host in ("0.0.0.0", "::") else host, port)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub: Any = health_pb2_grpc.HealthStub(channel)
        try:
            reply = stub.Check(health_pb2.HealthCheckRequest(), timeout=10)
        except grpc.RpcError as error:
            remedy = "Is the server running?" if config else "Name the server's file with --config."
            print(f"sandgate: {address} does not answer ({error.code().name}). {remedy}", file=sys.stderr)
            raise typer.Exit(1) from None
    if reply.status != reply.SERVING:
        print(f"sandgate: {address} is not serving. Its log says why.", file=sys.stderr)
        raise typer.Exit(1)
    print(f"{address} is serving.")


@app.command()
def prepare(
    profiles: Annotated[list[str] | None, typer.Argument(help="By default, all that are configured.")] = None,
    package: Annotated[list[str] | None, typer.Option(help="A package that sessions will ask for.")] = None,
    config: ConfigOption = None,
) -> None:
    """Fill the caches, so that the server can run with no internet."""
    with _reporting_errors():
        settings = load_config(config)
        pools = offline_catalog(settings).pools
        names = [name.lower() for name in profiles or settings.profiles or list(pools)[:1]]
        if unknown := [name for name in names if name not in pools]:
            raise ConfigError(f"There is no profile {unknown[0]!r}. There are: {', '.join(pools)}.")
        for name in names:
            asyncio.run(_prepare(pools[name].profile, to_requirements(package or [])))
    print(f"Prepared {', '.join(names)} in {settings.cache_dir}")


async def _prepare(profile: Profile, packages: tuple[str, ...]) -> None:
    shown: set[str] = set()

    def progress(activity: str, fraction: float | None) -> None:
        if activity not in shown:
            shown.add(activity)
            print(f"{profile.name}: {activity}", file=sys.stderr)

    defaults = profile.config.defaults
    try:
        # A resolution is cached for a whole set, so these are the sets that sessions are likely to name.
        for wanted in dict.fromkeys([(), packages, *((one,) for one in packages)]):
            spec = profile.spec(defaults.memory_mb, defaults.network, wanted)
            await profile.backend.prepare(spec.packages, progress)
            # Some backends learn only from a running sandbox which wheels it needs.
            if not profile.backend.metered:
                await (await profile.start(spec, progress)).end(RELEASED)
    finally:
        await profile.close()


@token_app.command("new")
def new_token(
    tenant: Annotated[str, typer.Argument(help="The tenant whose sessions it opens.")],
    admin: Annotated[
        bool, typer.Option("--admin", help="It may list and delete any tenant's sessions.")
    ] = False,
    note: Annotated[str, typer.Option(help="What it is for.")] = "",
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A time from now, such as 30d or 12h, or a date.")
    ] = None,
    config: ConfigOption = _DEFAULT_FILE,
) -> None:
    """Print a new token. Only its hash is stored, so it cannot be shown again."""
    with _reporting_errors():
        tenants = load_config(config).tenants
        if tenants and tenant.lower() not in tenants and not admin:
            raise ConfigError(f"{config} has no tenant {tenant!r}. There are: {', '.join(tenants)}.")
        token, secret = _token_file(config).add(tenant, admin=admin, note=note, expires=_expiry(expires))
    print(secret)
    if token.expires:
        print(f"It expires at {token.expires}.", file=sys.stderr)
    print(f"Revoke it with: sandgate token revoke {token.id}", file=sys.stderr)


def _expiry(text: str | None) -> datetime.datetime | None:
    if text is None:
        return None
    now, moment = datetime.datetime.now(datetime.UTC), to_moment(text)
    if (seconds := to_seconds(text)) is not None:
        with contextlib.suppress(OverflowError):
            moment = now + datetime.timedelta(seconds=seconds)
    if moment is None:
        raise ConfigError(f"--expires: {text!r} is not a time. Write 30d, 12h or a date such as 2030-01-31.")
    if moment <= now:
        raise ConfigError(f"--expires: {text!r} is not in the future. Give a later time.")
    return moment


@token_app.command("list")
def list_tokens(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    config: ConfigOption = _DEFAULT_FILE,
) -> None:
    """List the tokens' ids, tenants and states."""
    with _reporting_errors():
        stored = _token_file(config).read()
        tenants = load_config(config).tenants
    suspended = {*stored.suspended, *(name for name, rules in tenants.items() if rules.suspended)}
    tokens = [
        (token, "suspended" if token.state == "active" and token.tenant in suspended else token.state)
        for token in stored.tokens
    ]
    if as_json:
        rows = [token.model_dump(exclude={"sha256", "revoked"}) | {"state": state} for token, state in tokens]
        print(json.dumps(rows, indent=2))
        return
    for token, state in tokens:
        print(
            token.id,
            token.tenant,
            "admin" if token.admin else "user",
            token.created,
            repr(token.note),
            state,
            token.expires or "never",
            sep="\t",
        )


@token_app.command()
def revoke(
    token: Annotated[str, typer.Argument(help="The token's id, or the token itself.")],
    config: ConfigOption = _DEFAULT_FILE,
) -> None:
    """Revoke a token. A running server refuses it at once, and ends its running work."""
    with _reporting_errors():
        revoked = _token_file(config).revoke(token)
    print(f"Revoked {revoked.id} of the tenant '{revoked.tenant}'.")


@tenant_app.command()
def suspend(tenant: str, config: ConfigOption = _DEFAULT_FILE) -> None:
    """Refuse all of a tenant's calls, and end its running work. Its tokens are kept."""
    tenant = tenant.strip().lower()
    with _reporting_errors():
        file = _token_file(config)
        known = {*load_config(config).tenants, *(token.tenant for token in file.read().tokens)}
        if tenant not in known:
            raise ConfigError(
                f"There is no tenant {tenant!r}. There are: {', '.join(sorted(known)) or 'none'}."
            )
        file.suspend(tenant)
    print(f"Suspended '{tenant}'. Undo it with: sandgate tenant resume {tenant}")


@tenant_app.command()
def resume(tenant: str, config: ConfigOption = _DEFAULT_FILE) -> None:
    """Let a suspended tenant in again."""
    tenant = tenant.strip().lower()
    with _reporting_errors():
        if (rules := load_config(config).tenants.get(tenant)) and rules.suspended:
            raise ConfigError(f"tenants.{tenant}.suspended: set in {config}. Remove it there, and reload.")
        _token_file(config).resume(tenant)
    print(f"Resumed '{tenant}'.")


def _token_file(config: Path | None) -> TokenFile:
    path = load_config(config).tokens_file
    if path is None:
        raise ConfigError(
            f'tokens_file: not set in {config}. Add a first line such as: tokens_file = "tokens.json"'
        )
    return TokenFile(path)


if __name__ == "__main__":
    app(prog_name="sandgate")
