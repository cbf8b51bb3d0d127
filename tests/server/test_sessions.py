"""Sessions, profiles, variables and files, as the .proto files specify them."""

import json
import os
import queue
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from executor_api.v1 import files_pb2, namespace_pb2
from executor_api.v1 import session_pb2 as pb
from executor_api.v1.namespace_pb2 import Tool, ToolSource, Variable
from executor_api.v1.value_pb2 import Chunk, Chunked, Value
from tests.server.wire import PROCESS, Wire, refused
from tests.services import eventually


def hosts(*names):
    return pb.Limits(network=pb.Network(mode=pb.NETWORK_MODE_HOSTS, hosts=names))


def test_a_session_describes_itself(wire):
    limits = hosts("API.example.com")
    limits.memory_mb = 512
    session = wire.create(profile=" Capped ", limits=limits, labels={"team": "a"})
    assert (session.profile, session.tenant, session.generation) == ("capped", "default", 1)
    assert (session.limits.timeout_seconds, session.limits.memory_mb) == (60, 512)
    assert list(session.limits.network.hosts) == ["api.example.com"] and dict(session.labels) == {"team": "a"}
    assert session.python_version == ".".join(map(str, sys.version_info[:3]))
    assert session.workspace == wire.value(session, "import os\nos.getcwd()")
    renewed = wire.call("RenewSession", pb.RenewSessionRequest(session_id=session.id)).session
    assert renewed.expire_time.ToMilliseconds() > session.expire_time.ToMilliseconds()
    wire.delete(session)
    with refused("SESSION_NOT_FOUND", "It was deleted."):
        wire.get(session)


@pytest.mark.parametrize(
    ("fields", "reason", "match"),
    [
        ({"profile": "nope"}, "PROFILE_NOT_FOUND", "process, capped, brief"),
        ({"profile": "wasm"}, "PROFILE_NOT_FOUND", "Choose from"),
        ({"profile": "capped", "limits": pb.Limits(memory_mb=4096)}, "LIMIT_EXCEEDED", "ceiling of 2048"),
        ({"profile": "capped", "limits": pb.Limits(timeout_seconds=101)}, "LIMIT_EXCEEDED", "ceiling of 100"),
        ({"profile": "capped", "limits": hosts("example.org")}, "NOT_ALLOWED", "*.example.com"),
        ({"limits": hosts("https://example.com/")}, "INVALID_ARGUMENT", "no scheme"),
        (
            {"limits": pb.Limits(network=pb.Network(hosts=["a.com"]))},
            "INVALID_ARGUMENT",
            "NETWORK_MODE_HOSTS",
        ),
        ({"limits": pb.Limits(memory_mb=1)}, "INVALID_ARGUMENT", "memory_mb"),
        ({"limits": pb.Limits(timeout_seconds=-1)}, "INVALID_ARGUMENT", "timeout"),
        ({"labels": {"a": "x" * 129}}, "LIMIT_EXCEEDED", "128"),
        ({"request_id": "x" * 129}, "LIMIT_EXCEEDED", "128"),
        ({"profile": "é" * 100_000}, "PROFILE_NOT_FOUND", "Choose from"),
        ({"owner_options": Value(json='{"python": "/bin/sh"}')}, "NOT_ALLOWED", "configuration"),
    ],
)
def test_a_refused_creation_names_its_cause_and_leaves_nothing(wire, fields, reason, match):
    before = wire.ids()
    with refused(reason, match):
        wire.create(**fields)
    assert wire.ids() == before


@pytest.mark.parametrize(
    "package",
    ["--index-url=http://127.0.0.1:1", "-e .", "a @ http://127.0.0.1:1/a.whl", "/etc/passwd", "a\nb"],
)
def test_packages_cannot_be_options_urls_or_paths(wire, session, package):
    with refused("INVALID_ARGUMENT"):
        wire.create(packages=[package])
    with refused("INVALID_ARGUMENT"):
        wire.call("InstallPackages", pb.InstallPackagesRequest(session_id=session.id, packages=[package]))


def test_a_sessions_packages_cannot_add_up_past_the_limit(wire):
    def install(numbers):
        unneeded = [f"p{number}; python_version < '3'" for number in numbers]
        request = pb.InstallPackagesRequest(session_id=session.id, packages=unneeded)
        return wire.call("InstallPackages", request).session

    session = wire.create()
    assert len(install(range(200)).packages) == 200
    with refused("LIMIT_EXCEEDED", "256"):
        install(range(200, 400))
    assert len(install(range(256)).packages) == 256
    wire.delete(session)


def test_a_limit_that_cannot_be_enforced_is_refused(serve):
    lacking = 'backend = "process"\nsettings.lacks = ["memory_limit", "closed_network", "host_list"]\n'
    wire = Wire(
        serve(f"[profiles.a]\n{lacking}[profiles.b]\n{lacking}accept_unenforced_network = true").address
    )
    strict, lenient = wire.call("ListProfiles", pb.ListProfilesRequest()).profiles
    assert list(strict.unenforced) == list(lenient.unenforced) == ["memory", "network"]
    assert "accept_unenforced_network" in strict.problem and not lenient.problem
    closed = pb.Limits(network=pb.Network(mode=pb.NETWORK_MODE_CLOSED))
    for profile, limits in [
        ("a", None),
        ("b", closed),
        ("b", hosts("a.com")),
        ("b", pb.Limits(memory_mb=512)),
    ]:
        with refused("UNENFORCEABLE"):
            wire.create(profile=profile, limits=limits)
    assert wire.value(wire.create(profile="b"), "1") == 1


def test_a_repeated_request_id_gives_the_same_session(wire):
    with ThreadPoolExecutor(4) as threads:
        sessions = list(threads.map(lambda _: wire.create(request_id="once"), range(4)))
    assert len({session.id for session in sessions}) == 1
    wire.delete(sessions[0])
    assert wire.create(request_id="once").id != sessions[0].id


def test_a_cancelled_creation_leaves_no_process(serve, tmp_path):
    script = f"import os, time; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); time.sleep(100)"
    wire = Wire(serve(f"{PROCESS}settings.command = {json.dumps([sys.executable, '-c', script])}").address)
    call = wire.stub.CreateSession.future(pb.CreateSessionRequest())
    pid = eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    call.cancel()
    eventually(lambda: not os.path.exists(f"/proc/{pid}"))
    assert wire.ids() == []


def test_pages_neither_skip_nor_repeat_when_sessions_end(serve):
    wire = Wire(serve(PROCESS).address)
    sessions = [wire.create() for _ in range(5)]
    seen, token = [], ""
    while True:
        page = wire.call("ListSessions", pb.ListSessionsRequest(page_size=2, page_token=token))
        seen += [session.id for session in page.sessions]
        wire.delete(page.sessions[-1])
        if not (token := page.next_page_token):
            break
    assert seen == [session.id for session in sessions]
    with refused("INVALID_ARGUMENT", "page_token"):
        wire.call("ListSessions", pb.ListSessionsRequest(page_token="2"))


def test_health_is_served(wire):
    assert wire.health("executor_api.v1.ExecutorService") == "SERVING"


def test_a_port_in_use_is_an_error(server):
    command = [sys.executable, "-m", "executor_server", "--listen", server.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and f"Cannot listen on {server.address}" in done.stderr


def send(wire, session, *items):
    requests = [
        namespace_pb2.SendVariablesRequest(
            session_id=session.id, **{"chunk" if isinstance(item, Chunk) else "variable": item}
        )
        for item in items
    ]
    wire.call("SendVariables", iter(requests))


def test_plain_json_is_never_read_as_tags(wire, session):
    tagged = wire.run(session, "{1, 2}").value.json
    send(wire, session, Variable(name="a", value=Value(json=tagged)))
    send(wire, session, Variable(name="b", value=Value(json=tagged, plain=True)))
    assert wire.value(session, "[type(a).__name__, type(b).__name__]") == ["set", "dict"]


@pytest.mark.parametrize(
    ("items", "reason", "match"),
    [
        ([Value(json="{")], "VALUE_REJECTED", "'v'"),
        ([Value()], "INVALID_ARGUMENT", "null"),
        ([Value(json='"' + "x" * 2**20 + '"')], "LIMIT_EXCEEDED", "chunks"),
        ([Value(chunked=Chunked(json_size=2**28, binary_size=1))], "LIMIT_EXCEEDED", "256 MiB"),
        ([Value(chunked=Chunked(json_size=3)), Chunk(data=b"12")], "INVALID_ARGUMENT", "shorter"),
        ([Value(chunked=Chunked(json_size=3)), Chunk(data=b"1234")], "INVALID_ARGUMENT", "longer"),
        ([Chunk(data=b"1")], "INVALID_ARGUMENT", "announced"),
    ],
)
def test_a_bad_value_leaves_the_old_one(wire, session, items, reason, match):
    wire.run(session, "v = 'old'")
    with refused(reason, match):
        send(
            wire,
            session,
            *(Variable(name="v", value=item) if isinstance(item, Value) else item for item in items),
        )
    assert wire.value(session, "v") == "old"


def test_get_variable(wire, session):
    wire.run(session, "v = list(range(400_000))")
    first, *rest = wire.call("GetVariable", namespace_pb2.GetVariableRequest(session_id=session.id, name="v"))
    data = b"".join(message.chunk.data for message in rest)
    assert len(data) == first.value.chunked.json_size and json.loads(data) == list(range(400_000))
    with refused("VARIABLE_NOT_FOUND", "'w'"):
        list(wire.call("GetVariable", namespace_pb2.GetVariableRequest(session_id=session.id, name="w")))


@pytest.mark.parametrize(
    ("tool", "reason"),
    [
        (Tool(name="a b"), "INVALID_ARGUMENT"),
        (Tool(name="new"), "INVALID_ARGUMENT"),
        (Tool(name="t", parameters_schema="[]"), "INVALID_ARGUMENT"),
        (Tool(name="t", source=ToolSource(code="1 / 0", entry="f")), "TOOL_REJECTED"),
    ],
)
def test_a_bad_tool_leaves_the_old_set(wire, session, tool, reason):
    wire.send_tools(session, Tool(name="old", source=ToolSource(code="def f(): return 1", entry="f")))
    with refused(reason):
        wire.send_tools(session, Tool(name="new"), tool)
    assert wire.value(session, "old()") == 1 and wire.run(session, "new").error.type == "NameError"


def write(wire, session, path, *pieces, **fields):
    first = files_pb2.WriteFileRequest(session_id=session.id, path=path, **fields)
    return wire.call("WriteFile", iter([first, *(files_pb2.WriteFileRequest(data=data) for data in pieces)]))


def read(wire, session, path):
    messages = wire.call("ReadFile", files_pb2.ReadFileRequest(session_id=session.id, path=path))
    return b"".join(message.data for message in messages)


def test_a_file_is_replaced_only_when_whole(wire, session):
    data = os.urandom(2**20)
    assert write(wire, session, "a/b", data, data, b"end").size == 2**21 + 3
    with refused("INVALID_ARGUMENT", "nothing was replaced"):
        write(wire, session, "a/b", b"half", size=8)
    with refused("LIMIT_EXCEEDED", "1 GiB"):
        write(wire, session, "a/b", size=2**30 + 1)
    assert read(wire, session, "a/b") == data + data + b"end"
    assert wire.value(session, "import os\nos.listdir('a')") == ["b"]
    with refused("FILE_ERROR"):
        read(wire, session, "a")
    wire.call("DeleteFile", files_pb2.DeleteFileRequest(session_id=session.id, path="a"))
    with refused("FILE_NOT_FOUND", "a/b"):
        read(wire, session, "a/b")


def test_a_cancelled_stream_replaces_neither_a_file_nor_the_tools(wire, session):
    """gRPC reports the cancellation before or after the stream's end, by chance."""
    write(wire, session, "f", b"old")
    wire.send_tools(session, Tool(name="old"))
    halves = {
        wire.stub.WriteFile: files_pb2.WriteFileRequest(session_id=session.id, path="f", data=b"half"),
        wire.stub.SendTools: namespace_pb2.SendToolsRequest(session_id=session.id, tool=Tool(name="half")),
    }
    for method, half in list(halves.items()) * 30:
        requests = queue.SimpleQueue()
        requests.put(half)
        call = method.future(iter(requests.get, None))
        time.sleep(0.01)
        call.cancel()
        requests.put(None)
        assert wire.value(session, "[open('f').read(), 'old' in globals()]") == ["old", True]


def test_files_are_listed_in_pages(wire, session):
    for path in ("b", "a/x", "a/y", "c"):
        write(wire, session, path, b"12")
    request = files_pb2.ListFilesRequest(session_id=session.id, recursive=True, page_size=3)
    first = wire.call("ListFiles", request)
    request.page_token = first.next_page_token
    second = wire.call("ListFiles", request)
    entries = [*first.entries, *second.entries]
    assert [entry.path for entry in entries] == ["a", "a/x", "a/y", "b", "c"] and not second.next_page_token
    assert (entries[0].kind, entries[1].kind) == (files_pb2.FILE_KIND_FOLDER, files_pb2.FILE_KIND_FILE)
    assert entries[1].size == 2
