"""`sandgate doctor`: whether each backend is ready, and what to do if not."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Annotated

import typer

from ...errors import SandgateError
from ..exits import FAILED, UsageError, in_own_terms
from ..options import AsJson, ServerOptions
from ..terminal import print_json, print_table

if TYPE_CHECKING:
    from executor_api.v1.session_pb2 import Profile

    from ...client.blocking import Client

# A tenant at its cap should hear so, and not wait a minute for each profile.
_RETRY_SECONDS = 3
_COST_UNKNOWN = "The server is too old to say what one would cost."


class State(enum.StrEnum):
    READY = "ready"
    NOT_READY = "not ready"
    UNKNOWN = "unknown"


def doctor(
    *,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="PROFILE", help="Report only on these.")
    ] = None,
    start: Annotated[
        bool,
        typer.Option(
            "--start",
            help="Try the named profiles, or the default one, even if that pulls an image or costs money.",
        ),
    ] = False,
    as_json: AsJson = False,
    server: ServerOptions,
) -> None:
    """Say whether each backend is ready, and what to do if not.

    A profile is ready only if it has just run code.

    The exit status is 0 if the named profiles are ready. With none named, the default one decides.
    """
    from ...client.blocking import Client

    named = list(dict.fromkeys(name.strip().lower() for name in names or ()))
    arguments = server.arguments()
    with Client(**arguments) as client, Client(**arguments, retry_seconds=_RETRY_SECONDS) as starter:
        found = {profile.name: profile for profile in client.list_profiles(check=True)}
        if unknown := [name for name in named if name not in found]:
            raise UsageError(f"There is no profile {unknown[0]!r}. Choose from: {', '.join(found)}.")
        deciding = named or list(found)[:1]
        states = {name: _examine(starter, found[name], start and name in deciding) for name in named or found}
    reports, rows, remarks = [], [], {}
    for name, (state, problem) in states.items():
        backend, ready = found[name].backend, state is State.READY
        if ready and found[name].remark:
            remarks[name] = " ".join(found[name].remark.split())
        report = {
            "name": name,
            "backend": backend,
            "ready": ready,
            "state": state,
            "problem": problem or None,
        }
        reports.append(report | ({"remark": remarks[name]} if name in remarks else {}))
        rows.append([name, backend, state, in_own_terms(" ".join(problem.split()))])
    if as_json:
        print_json(reports)
    else:
        print_table(["PROFILE", "BACKEND", "STATE", "WHAT TO DO"], rows)
        if remarks:
            print()
            print_table(["PROFILE", "ALSO"], [list(pair) for pair in remarks.items()])
    raise typer.Exit(0 if deciding and all(states[name][0] is State.READY for name in deciding) else FAILED)


def _examine(client: Client, profile: Profile, at_any_cost: bool) -> tuple[State, str]:
    """The start is an ordinary session, so that a shared server counts it against its caps and audits it."""
    if profile.problem:
        return State.NOT_READY, profile.problem
    cost = profile.start_cost if profile.HasField("start_cost") else _COST_UNKNOWN
    if cost and not at_any_cost:
        how = f"To find out whether it works, run `sandgate doctor {profile.name} --start`."
        return State.UNKNOWN, f"No start was tried. {cost} {how}"
    problem = _try_code(client, profile.name)
    return State.NOT_READY if problem else State.READY, problem


def _try_code(client: Client, profile: str) -> str:
    try:
        with client.create_session(profile) as session:
            result = session.run("6 * 7")
    except SandgateError as error:
        return str(error)
    if result.error is not None:
        return result.error.message
    return "" if result.text == "42" else f"The sandbox gave {result.text[:50]!r} for 6 * 7. Check its image."
