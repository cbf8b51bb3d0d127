import contextlib
import subprocess

import psutil
import pytest

from sandgate import Client
from sandgate_conformance.keyed_site import VALUE
from tests.faults import fault_run
from tests.faults.history import is_alarm, read_events, server_leaks, untried, violations


@pytest.mark.docker
def test_a_short_run_breaks_no_promise(tmp_path):
    summary, found = fault_run.run(tmp_path, faults=24, seed=1, workload="steps")
    assert found == []
    assert set(summary["faults"]) == set(fault_run.WEIGHTS) and summary["steps"]["ok"] > 50


@pytest.mark.long
def test_a_short_run_with_projects_breaks_no_promise(tmp_path):
    summary, found = fault_run.run(tmp_path, faults=20, seed=1, workload="all", calls_between=15)
    assert found == []
    assert set(summary["faults"]) == set(fault_run.WEIGHTS) and summary["calls"]["look"] > 20


@pytest.mark.long
def test_what_is_left_behind_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(fault_run, "LEAK_SECONDS", 1)
    with contextlib.closing(fault_run.FaultRun(tmp_path, 1, "steps")) as trial:
        trial.begin(workers=0)
        with Client(trial.server.address, retry_seconds=0) as client:
            left = [client.create_session(profile, progress=False) for profile in trial.profiles]
            (tmp_path / "client-log").write_text(VALUE)
            (tmp_path / "noise").write_text("a warning")
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stray:
                trial.descendants.add(psutil.Process(stray.pid))
                found = "\n".join(trial.finish()[1])
            for session in left:
                session.detach()
    for what in ("sessions", "containers", "containers beside the pool's", "the server's children"):
        assert f"{what} leaked" in found
    assert f"processes leaked: [psutil.Process(pid={stray.pid}," in found
    assert "what the server holds leaked" in found and all(session.id in found for session in left)
    assert "the secret's value is in client-log" in found and "a client printed a warning" in found


def step(token="t", time=0, session="s", profile="docker", count=1):
    """The events of a step that goes well, and takes a second."""
    logs = f"{token}\n" * 2
    events = {
        "begin": {"kind": "step", "session": session, "profile": profile, "size": 0, "raced": False},
        "mark": {"session": session},
        "streamed": {"text": logs},
        "end": {
            "outcome": "ok",
            "time": time + 1,
            "logs": logs,
            "output": [token, session, token, len(token), 0, count],
            "message": "",
        },
    }
    common = {"worker": "w", "token": token, "time": time}
    return {name: {"event": name, **common, **fields} for name, fields in events.items()}


@pytest.mark.parametrize(
    ("event", "change", "keep_original", "complaint"),
    [
        ("mark", {}, True, "ran 2 times"),
        ("mark", {"session": "other"}, False, "another session"),
        ("streamed", {"text": "u\n"}, False, "was streamed"),
        ("end", {"logs": "u\n"}, False, "has the logs"),
        ("end", {"logs": ""}, False, "has the logs"),
        ("end", {"logs": "[Some output may be missing.]\nt\n"}, False, "has the logs"),
        ("end", {"output": ["t", "s", "t", 1, 1, 1]}, False, "gave"),
        ("end", {"outcome": "untyped"}, False, "ended with untyped"),
        ("end", {"outcome": "interrupted"}, False, "ended with interrupted"),
        ("end", {"time": 999}, False, "took 999"),
        ("end", {"token": "u"}, False, "never ended"),
        ("holdings", {"descriptors": 50}, True, "leaked descriptors"),
        ("holdings", {"threads": 4}, True, "leaked threads"),
        ("holdings", {"loops": 4}, True, "leaked loops"),
    ],
)
def test_the_judge_notices(event, change, keep_original, complaint):
    events = step() | {
        "holdings": {"event": "holdings", "worker": "w", "threads": 1, "descriptors": 5, "loops": 0}
    }
    assert list(violations(events.values())) == []
    events["extra" if keep_original else event] = events[event] | change
    assert complaint in " ".join(violations(events.values()))


def fault(kind, time=25, **fields):
    return {"event": "fault", "kind": kind, "time": time, "until": time, "victim": None, **fields}


def kill(victim, profile="docker", **fields):
    return fault("kill_sandbox", victim=victim, profile=profile, **fields)


def test_a_run_names_what_it_left_untried():
    events, calls = [*step().values(), kill("s")], {"docker": {"step"}}
    assert list(untried(events, calls)) == []
    assert list(untried(events[:-1], calls)) == ["no docker sandbox was killed"]
    failed = [event | {"outcome": "sandbox_lost"} if event["event"] == "end" else event for event in events]
    assert list(untried(failed, calls)) == ["no step succeeded on docker"]
    found = list(untried(events, fault_run.calls_of("all")))
    assert "no fork succeeded on native" in found and "no command succeeded on wasm" not in found


def test_an_error_or_stray_text_in_the_servers_log_is_an_alarm():
    lines = ['{"level": "warning"}', '{"level": "error"}', "Traceback (most recent call last):"]
    assert list(map(is_alarm, lines)) == [False, True, True]


def loss(outcome, profile, session="s", last_good=20):
    """A session whose steps go well at 0 and at `last_good` seconds, and whose step at 30 fails."""
    times = (0, last_good, 30)
    steps = [step(f"{session}{n}", time, session, profile, n + 1) for n, time in enumerate(times)]
    steps[-1]["end"] |= {"outcome": outcome}
    return [event for one in steps for event in one.values()]


@pytest.mark.parametrize(
    ("outcome", "profile", "faults", "explained"),
    [
        ("sandbox_lost", "docker", [kill("s")], True),
        ("sandbox_lost", "docker", [kill("other")], False),
        ("sandbox_lost", "docker", [kill(None)], False),
        ("sandbox_lost", "docker", [kill("s", time=10)], False),
        ("sandbox_lost", "docker", [kill("s", time=40)], False),
        ("sandbox_lost", "docker", [kill(None, "wasm")], False),
        ("sandbox_lost", "docker", [fault("cut_engine")], False),
        ("sandbox_lost", "wasm", [kill(None, "wasm")], True),
        ("outcome_unknown", "docker", [fault("kill_server", spared=["s"])], False),
        ("SessionNotFoundError", "wasm", [fault("kill_server", spared=[])], True),
        ("SessionNotFoundError", "wasm", [fault("cut")], False),
        ("SessionNotFoundError", "docker", [fault("kill_server", spared=["s"])], False),
        ("SessionNotFoundError", "docker", [fault("kill_server", spared=[])], False),
        ("SessionNotFoundError", "docker", [fault("stop_server", spared=[])], False),
        ("SessionNotFoundError", "docker", [kill("s")], False),
        ("SessionNotFoundError", "docker", [kill("s"), fault("kill_server", 26, spared=[])], True),
        ("ServerUnavailableError", "docker", [fault("kill_server", 30, spared=["s"])], False),
        ("BackendUnavailableError", "docker", [fault("cut_engine", 30)], False),
    ],
)
def test_a_loss_needs_a_fault_that_explains_it(outcome, profile, faults, explained):
    found = list(violations([*loss(outcome, profile), *faults]))
    assert ["no fault explains" in line for line in found] == ([] if explained else [True])


@pytest.mark.parametrize(
    ("kind", "spared", "explained"),
    [("kill_server", [], True), ("kill_server", ["s"], False), ("stop_server", [], False)],
)
def test_only_a_killed_server_may_lose_a_container_that_it_was_claiming(kind, spared, explained):
    events = [*loss("SessionNotFoundError", "docker", last_good=1), fault(kind, 2, spared=spared)]
    assert bool(list(violations(events))) != explained


@pytest.mark.parametrize(
    ("profile", "faults", "explained"),
    [
        ("docker", [kill("s"), kill("s"), fault("kill_server", spared=["s"])], True),
        ("docker", [kill("s"), kill("s")], False),
        ("docker", [fault("cut_engine")] * 3, False),
        ("native", [kill(None, "native")] * 3, True),
        ("native", [kill(None, "native"), kill(None, "wasm"), fault("cut_engine")], False),
    ],
)
def test_a_start_gives_up_only_after_three_losses(profile, faults, explained):
    begin = {"event": "begin", "worker": "w", "token": "t", "time": 20, "kind": "start", "profile": profile}
    end = begin | {"event": "end", "time": 30, "outcome": "SandboxReplacedError"}
    assert bool(list(violations([begin, end, *faults]))) != explained


@pytest.mark.parametrize(("other_step", "explained"), [(27, True), (23, False)])
def test_a_kill_ends_a_session_only_before_the_new_server_reaches_the_engine(other_step, explained):
    events = [*loss("SessionNotFoundError", "docker"), fault("kill_server", 22, spared=["s"]), kill("s")]
    assert bool(list(violations([*events, *step("other", other_step, "other").values()]))) != explained


def test_one_kill_explains_one_loss():
    events = [*loss("sandbox_lost", "wasm", "a"), *loss("sandbox_lost", "wasm", "b"), kill(None, "wasm")]
    assert [line.split()[0] for line in violations(events)] == ["b2"]


def test_a_sandbox_may_not_be_replaced_in_silence():
    events = [*step("t", 0).values(), *step("u", 30).values(), kill("s")]
    assert list(violations(events)) == ["u found the variables of earlier steps gone"]


@pytest.mark.parametrize(
    "leak",
    [
        {"descriptor AF_UNIX": 4},
        {"descriptor pipe": 1},
        {"descriptor idle connection": 7},
        {"thread Thread (pump)": 1},
        {"thread docker": 25},
        {"task Link._guard": 1},
    ],
)
def test_the_server_may_keep_only_what_it_pools(leak):
    before = {"descriptor AF_UNIX": 3, "descriptor idle connection": 1, "thread docker": 1}
    after = before | {"descriptor idle connection": 6, "thread docker": 6}
    assert server_leaks(before, after) == {}
    assert server_leaks(before, after | leak) == dict.fromkeys(leak, 1)


def test_a_record_that_a_kill_cut_short_does_not_hide_the_next():
    text = '{"event": "begin"}\n{"event": "end", "stdout": "cu{"event": "fault", "kind": "kill_client"}\n'
    assert read_events(text) == [{"event": "begin"}, {"event": "fault", "kind": "kill_client"}]
