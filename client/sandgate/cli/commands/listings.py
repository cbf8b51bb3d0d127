"""`sandgate ls`, `usage`, `rm` and `profiles`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...errors import SessionNotFoundError
from ...protocol.usage import state_of, usage_fields
from ..exits import FAILED
from ..options import AsJson, ServerOptions, TenantName, parse_labels
from ..terminal import one_line, print_json, print_table, say, tell

if TYPE_CHECKING:
    from executor_api.v1 import session_pb2 as pb


def ls(
    *,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="KEY=VALUE", help="Only sessions with this label. Can repeat."),
    ] = None,
    tenant: TenantName = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only the ids.")] = False,
    as_json: AsJson = False,
    server: ServerOptions,
) -> None:
    """List your sessions on a shared server.

    With an admin's token, list every tenant's.
    """
    server.require_shared("`sandgate ls`")
    wanted = parse_labels(labels).items()
    with server.connect() as client:
        listed = client.list_sessions(tenant=tenant, with_usage=as_json or not quiet)
    # An older server ignores `tenant`, and these ids may be on their way to `sandgate rm`.
    name = (tenant or "").strip().lower()
    sessions = [one for one in listed if wanted <= dict(one.labels).items() and name in ("", one.tenant)]
    if as_json:
        print_json([_session_fields(session) for session in sessions])
    elif quiet:
        for session in sessions:
            say(one_line(session.id))
    else:
        print_table(
            ["ID", "PROFILE", "TENANT", "STATE", "STEPS", "AGE", "MEMORY", "CPU", "CPU-TIME", "LABELS"],
            [
                [
                    session.id,
                    session.profile,
                    session.tenant,
                    state_of(session),
                    str(session.last_step),
                    _age(time.time() - session.create_time.seconds),
                    *_usage_cells(session.usage),
                    ",".join(f"{key}={value}" for key, value in sorted(session.labels.items())),
                ]
                for session in sessions
            ],
        )


def usage(*, tenant: TenantName = None, as_json: AsJson = False, server: ServerOptions) -> None:
    """Show what your tenant uses on a shared server, against its caps.

    With an admin's token, show every tenant. Totals count from the server's start.
    """
    server.require_shared("`sandgate usage`")
    with server.connect() as client:
        # This has the server measure afresh.
        client.list_sessions(tenant=tenant, with_usage=True)
        tenants = client.get_status(tenant=tenant).tenants
    if as_json:
        plain = ("name", "sessions", "memory_mb")
        print_json(
            [
                {name: getattr(one, name) for name in plain}
                | {"max_sessions": one.max_sessions or None, "max_memory_mb": one.max_memory_mb or None}
                | {"usage": usage_fields(one.usage)}
                for one in tenants
            ]
        )
        return
    print_table(
        ["TENANT", "SESSIONS", "RESERVED-MB", "MEMORY", "CPU", "CPU-TIME", "IN", "OUT"],
        [
            [
                one.name,
                f"{one.sessions}/{one.max_sessions or '-'}",
                f"{one.memory_mb}/{one.max_memory_mb or '-'}",
                *_usage_cells(one.usage),
                _size(one.usage.bytes_in),
                _size(one.usage.bytes_out),
            ]
            for one in tenants
        ],
    )


def rm(
    ids: Annotated[list[str], typer.Argument(metavar="ID", help="Sessions, as `sandgate ls` lists them.")],
    server: ServerOptions,
) -> None:
    """Delete sessions on a shared server, even in mid-step.

    Prints the id of each that was deleted. The exit status is 1 if any was not found.
    """
    server.require_shared("`sandgate rm`")
    failed = False
    with server.connect() as client:
        for session_id in dict.fromkeys(one_line(given.strip()) for given in ids):
            try:
                client.delete_session(session_id)
            except SessionNotFoundError:
                tell(f"There is no session {session_id!r}. See `sandgate ls`.")
                failed = True
            else:
                say(session_id)
    raise typer.Exit(FAILED if failed else 0)


def profiles(*, as_json: AsJson = False, server: ServerOptions) -> None:
    """List the profiles that --backend can name, with their limits.

    The first is the default. `sandgate doctor` says which are ready.
    """
    with server.connect() as client:
        listed = client.list_profiles()
    if as_json:
        print_json([_profile_fields(profile, default=profile is listed[0]) for profile in listed])
        return
    print_table(
        ["NAME", "BACKEND", "TIMEOUT", "MEMORY", "NETWORK", "NOTES"],
        [_profile_row(profile, default=profile is listed[0]) for profile in listed],
    )


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def _size(count: int) -> str:
    for unit, size in (("GB", 1 << 30), ("MB", 1 << 20), ("KB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count}B"


def _usage_cells(used: pb.Usage) -> list[str]:
    return [
        _size(used.memory_bytes) if used.HasField("memory_bytes") else "-",
        f"{used.cpu_cores:.0%}" if used.HasField("cpu_cores") else "-",
        f"{used.cpu_seconds:.1f}s" if used.HasField("cpu_seconds") else "-",
    ]


def _limit_fields(limits: pb.Limits) -> dict[str, Any]:
    from executor_api.v1.session_pb2 import NETWORK_MODE_OPEN

    return {
        "timeout_seconds": limits.timeout_seconds or None,
        "memory_mb": limits.memory_mb or None,
        "network": list(limits.network.hosts) or limits.network.mode == NETWORK_MODE_OPEN,
    }


def _session_fields(session: pb.Session) -> dict[str, Any]:
    plain = ("id", "profile", "tenant", "running", "generation", "last_step", "python_version")
    return {
        **{name: getattr(session, name) for name in plain},
        "create_time": session.create_time.ToJsonString(),
        "expire_time": session.expire_time.ToJsonString() if session.HasField("expire_time") else None,
        "limits": _limit_fields(session.limits),
        "packages": list(session.packages),
        "labels": dict(sorted(session.labels.items())),
        "usage": usage_fields(session.usage),
    }


def _profile_fields(profile: pb.Profile, *, default: bool) -> dict[str, Any]:
    can = profile.capabilities
    return {
        "name": profile.name,
        "backend": profile.backend,
        "default": default,
        "defaults": _limit_fields(profile.defaults),
        "ceilings": _limit_fields(profile.ceilings),
        "capabilities": [field.name for field, _ in can.ListFields()],
        "unenforced": list(profile.unenforced),
        "problem": profile.problem or None,
    }


def _profile_row(profile: pb.Profile, *, default: bool) -> list[str]:
    usual, most = _limit_fields(profile.defaults), _limit_fields(profile.ceilings)

    def amount(key: str, unit: str) -> str:
        return f"{usual[key] or 0:g} {unit}" + (f" (max {most[key]:g})" if most[key] else "")

    network = usual["network"]
    notes = ["default"] if default else []
    if profile.unenforced:
        notes.append(f"does not enforce {', '.join(profile.unenforced)}")
    if profile.problem:
        notes.append("not ready")
    return [
        profile.name,
        profile.backend,
        amount("timeout_seconds", "s"),
        amount("memory_mb", "MB"),
        ",".join(network) if isinstance(network, list) else "open" if network else "closed",
        "; ".join(notes),
    ]
