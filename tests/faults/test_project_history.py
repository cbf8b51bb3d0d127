"""Plants one fault at a time in a project's history, and expects the judge to name it."""

import base64
import json
from urllib.parse import quote

import pytest

from sandgate_conformance.keyed_site import VALUE
from tests.faults import in_sandbox
from tests.faults.history import violations
from tests.faults.project_history import PLACEHOLDER
from tests.faults.secret_site import exposures
from tests.faults.test_fault_run import fault, kill

FILES = len(in_sandbox.REPEATS)
PARTS = range(in_sandbox.TOOL_CALLS)


def seen(version, edits, repo=None):
    return {"state": [version] * (FILES + 2), "repo": [repo] * FILES, "edits": edits}


def look(version, edits, repo=None, delivered=None):
    return "look", {"output": seen(version, edits, repo), "delivered": delivered or edits}


def edit(token):
    return "edit", {"output": [[token, part] for part in PARTS]}


def command(runs=1):
    output = {"got": PLACEHOLDER, "runs": runs}
    stdout = f"command\n{json.dumps(output)}\n"
    return {"output": output, "stdout": stdout, "streamed": stdout}


# A project that goes well, by token. Its calls begin 10 s apart.
CALLS = {
    "one": edit("one"),
    "checkpoint": ("checkpoint", {"output": "c"}),
    "first look": look("one", ["one"]),
    "two": edit("two"),
    "second look": look("two", ["one", "two"]),
    "restore": ("restore", {"output": []}),
    "restored": look("one", ["one"], delivered=["one", "two"]),
    "command": ("command", command()),
    "ask": ("ask", {"output": {"got": PLACEHOLDER}}),
    "fork": ("fork", {"output": seen("one", ["one"])}),
    "upload": ("upload", {"output": []}),
    "rewrite": ("rewrite", {}),
    "download": ("download", {"output": ["rewrite"] * FILES, "left": []}),
    "last": look("one", ["one"], "rewrite", ["one", "two"]),
}
REPLACED = {"logs": "[The sandbox was replaced since the last step.]\n"}


def effect(token, part="request", **fields):
    return {"event": "effect", "token": token, "part": part, **fields}


def judge(changes=None, extra=(), recover=False):
    events = [effect(token, part) for token in ("one", "two") for part in PARTS]
    events += [effect("command"), effect("ask"), *extra]
    about = {"session": "s", "profile": "docker", "recover": recover, "checkpoint": "c"}
    for number, (token, (kind, end)) in enumerate(CALLS.items()):
        common = {"worker": "w", "token": token, "time": 10 * number}
        events.append({"event": "begin", "kind": kind, **common, **about})
        events.append({"event": "end", "outcome": "ok", **common, **end, **(changes or {}).get(token, {})})
    return "\n".join(violations(events))


def before(token):
    return 10 * list(CALLS).index(token) - 1


def last(version="one", edits=("one",), repo="rewrite"):
    return {"output": seen(version, edits, repo)}


def mixture(place):
    output = seen("one", ["one"])
    output["state"][place] = "two"
    return {"output": output}


def test_a_project_that_goes_well_has_no_violations():
    assert judge() == judge(recover=True) == ""


@pytest.mark.parametrize(
    ("token", "change", "complaint"),
    [
        ("command", command(runs=2), "ran 2 times"),
        ("command", {"streamed": "command\n"}, "lost or repeated output"),
        ("command", {"outcome": "exit 137"}, "no fault explains"),
        ("two", {"output": [["two", 0]] * len(PARTS)}, "from its tools"),
        ("two", {"outcome": "undelivered"}, "no fault explains"),
        ("restored", mixture(0), "mixture"),
        ("restored", mixture(3), "mixture"),
        ("restored", {"output": seen("two", ["one"])}, "found the state {'two'}"),
        ("restore", {"output": ["first"]}, "left out"),
        ("restore", {"outcome": "CheckpointNotFoundError"}, "no fault explains"),
        ("fork", mixture(1), "mixture"),
        ("fork", {"output": seen(None, [])}, "found the state {None}"),
        ("fork", {"outcome": "SandboxReplacedError"}, "no fault explains"),
        ("last", REPLACED, "found its sandbox replaced"),
        ("last", last("fork"), "found the state {'fork'}"),
        ("last", {"delivered": ["one"]}, "gone from the host: ['two']"),
        ("last", last(edits=[]), "gone from the sandbox: ['one']"),
        ("last", last(repo="upload"), "downloaded edit lost"),
        ("upload", {"output": ["a"]}, "left out"),
        ("download", {"output": ["upload"] * FILES}, "did not deliver"),
        ("download", {"left": ["a"]}, "did not deliver"),
        ("ask", {"output": {"got": "Bearer other"}}, "not the site's"),
        ("ask", {"output": {"failure": "503"}}, "could not use the secret"),
    ],
)
def test_the_judge_notices_a_wrong_result(token, change, complaint):
    assert complaint in judge({token: change})


@pytest.mark.parametrize(
    ("event", "complaint"),
    [
        (effect("command"), "command ran twice"),
        (effect("two", 3), "two ran twice"),
        (effect("other", authorized=False), "without the secret"),
        ({"event": "host_tree", "token": "download", "files": ["a", "torn"]}, "not whole"),
    ],
)
def test_the_judge_notices_a_wrong_effect(event, complaint):
    assert complaint in judge(extra=[event])


@pytest.mark.parametrize(
    ("change", "faults", "complaint"),
    [
        (last(None) | REPLACED, [kill("s", time=before("last"))], ""),
        (last(None), [kill("s", time=before("last"))], "found the state"),
        (last(None) | REPLACED, [kill("other", time=before("last"))], "found the state"),
        (last(None) | REPLACED, [fault("cut", before("last"))], "found the state"),
        (last(None, edits=[]) | REPLACED, [kill("s", time=before("last"))], "gone from the sandbox"),
        (last(None, repo="upload") | REPLACED, [kill("s", time=before("last"))], "downloaded edit lost"),
        (mixture(0) | REPLACED, [kill("s", time=before("last"))], "mixture"),
    ],
)
def test_a_kill_that_was_told_of_costs_only_what_had_not_reached_the_host(change, faults, complaint):
    found = judge({"last": change}, faults)
    assert complaint in found if complaint else not found


def test_a_file_is_whole_only_with_all_of_one_version(tmp_path):
    in_sandbox.write_tree(tmp_path, "v")
    assert in_sandbox.read_tree(tmp_path) == ["v"] * FILES
    (tmp_path / "a").unlink()
    (tmp_path / "deep/c").write_text("v\n" * 99 + "w\n")
    (tmp_path / "e").write_text("v\n" * 1000)
    assert in_sandbox.read_tree(tmp_path) == [None, "v", "torn", "v", "torn"]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"KEY": VALUE}),
        f"/?key={quote(VALUE, safe='')}",
        *(base64.b64encode(f"{user}:{VALUE}".encode()).decode() for user in ("a", "ab", "abc")),
    ],
)
def test_the_judge_finds_the_secrets_value(text):
    assert list(exposures({"history": PLACEHOLDER, "log": text})) == ["the secret's value is in log"]


@pytest.mark.parametrize(
    ("outcome", "went_back"), [("SandboxReplacedError", True), ("CheckpointNotFoundError", False)]
)
def test_a_restore_that_fails_may_have_gone_back_unless_it_found_no_checkpoint(outcome, went_back):
    found = judge({"restore": {"outcome": outcome}}, [kill("s", time=before("restore"))])
    assert ("gone from the sandbox: ['two']" in found) != went_back
