"""The OpenAI Agents SDK, with its scripted model."""

import asyncio
import io
import json
import tarfile
import urllib.request
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox import errors as sdk
from agents.sandbox.entries import File, LocalDir
from agents.sandbox.manifest import Environment
from agents.testing import ScriptedModel, assistant_message, function_call

from sandgate import AsyncSandbox, Client, errors
from sandgate.adapters.openai_agents import SandgateSandboxClient, SandgateSandboxClientOptions
from tests.services import eventually

MANIFEST = Manifest(
    entries={"data.txt": File(content=b"first"), "key.txt": File(content=b"key", ephemeral=True)},
    environment=Environment(value={"REGION": "eu"}),
)
# As version 1 wrote it.
SAVED = {
    "type": "sandgate",
    "format_version": 1,
    "sandgate_session_id": None,
    "session_id": "5f0c2a4e-8f0b-4d53-9a57-0d6c1f3e7b21",
    "snapshot": {"type": "noop", "id": "5f0c2a4e"},
    "manifest": {
        "version": 1,
        "root": "/workspace",
        "entries": {"a.txt": {"type": "file", "content": "kept"}},
    },
    "workspace_root_ready": True,
}


@pytest.fixture
def client(server, sessions):
    return SandgateSandboxClient(server=server)


@pytest.fixture(autouse=True)
def default_snapshots(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def scripted(*commands):
    calls = [
        [function_call("exec_command", {"cmd": command, "yield_time_ms": 600_000}, call_id=str(number))]
        for number, command in enumerate(commands)
    ]
    return ScriptedModel([*calls, [assistant_message("done")]])


async def run(*commands, **config):
    agent = SandboxAgent(name="Test", model=scripted(*commands), default_manifest=MANIFEST)
    result = await Runner.run(agent, "Go.", run_config=RunConfig(sandbox=SandboxRunConfig(**config)))
    return [each.output for each in result.new_items if each.type == "tool_call_output_item"]


async def shell(session, line):
    result = await session.exec(line)
    assert result.ok(), result.stderr
    return result.stdout.decode()


def through_json(client, state):
    return client.deserialize_session_state(json.loads(json.dumps(client.serialize_session_state(state))))


def test_the_documented_program_runs_on_the_embedded_server(first_program, capsys):
    model = scripted("python3 -c \"print('sum', sum(map(int, open('data.txt').read().split())))\"")
    exec(first_program("openai-agents").replace('"gpt-6.1-sol"', "model"), {"model": model})
    asyncio.get_event_loop().close()  # The SDK leaves it open for another `run_sync`.
    asyncio.set_event_loop(None)
    assert capsys.readouterr().out == "done\n" and "sum 60" in str(model.calls[-1].input)


async def test_an_agent_has_its_manifest_and_goes_on_after_a_bad_command(client, sessions):
    shown, refused, failed = await run("cat data.txt; echo $REGION", "echo \0", "exit 3", client=client)
    assert "firsteu" in shown and "NUL" in refused and "code 3" in failed
    assert not sessions()


async def test_an_agent_resumes_from_a_snapshot_in_a_new_sandbox(client, sessions, tmp_path):
    session = await client.create(manifest=MANIFEST, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    async with session:
        await shell(
            session,
            "echo second > data.txt; echo changed > key.txt; ln data.txt hard; ln -s /bin/sh outside; "
            "mkfifo pipe; mkdir sub; echo 'echo ran' > 'sub/key.txt'; chmod +x sub/key.txt",
        )
    assert not sessions()
    [seen] = await run(
        "cat hard key.txt; ./outside -c sub/key.txt",
        client=client,
        session_state=through_json(client, session.state),
    )
    assert "second\nkeyran" in seen


async def test_resume_attaches_to_a_sandbox_that_still_runs(client, sessions):
    first = await client.create(manifest=MANIFEST)
    await first.start()
    await shell(first, "echo unsaved > data.txt")
    state = through_json(client, first.state)
    await first._inner.sandbox.detach()
    [seen] = await run("cat data.txt", client=client, session_state=state)
    assert "unsaved" in seen and not sessions()


@pytest.mark.parametrize("loss", ["crash", "deleted"])
async def test_a_lost_workspace_never_replaces_the_snapshot(client, server, tmp_path, loss):
    session = await client.create(manifest=MANIFEST, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    async with session:
        await shell(session, "echo saved > data.txt")
        await session.stop()
        if loss == "crash":
            pid = (await session._inner.sandbox.run("import os; os.getpid()")).value
            assert (await session.exec(f"kill -9 {pid}; sleep 600")).exit_code == 125
        else:
            with Client(server) as other:
                other.delete_session(session.state.sandgate_session_id)
        assert not await session.running()
        await session.stop()
        await session.start()
        assert await shell(session, "cat data.txt") == "saved\n"


async def test_a_loss_that_the_snapshot_is_first_to_meet_fails_it(client, server, tmp_path):
    session = await client.create(manifest=MANIFEST, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    async with session:
        await session.stop()
        async with AsyncSandbox(server=server, session_id=session.state.sandgate_session_id) as box:
            await box.run("import os; os._exit(1)")
        with pytest.raises(sdk.WorkspaceArchiveReadError):
            await session.stop()
    async with await client.resume(session.state) as again:
        assert await shell(again, "cat data.txt") == "first"


async def test_a_state_of_version_1_opens(client):
    async with await client.resume(client.deserialize_session_state(dict(SAVED))) as session:
        assert await shell(session, "cat a.txt") == "kept"


async def test_files_and_commands_fail_with_the_sdks_errors(client, tmp_path, monkeypatch):
    (tmp_path / "tool").write_text("#!/bin/sh\necho ran")
    (tmp_path / "tool").chmod(0o755)
    monkeypatch.chdir(tmp_path.parent)
    session = await client.create(manifest=Manifest(entries={"bin": LocalDir(src=Path(tmp_path.name))}))
    async with session:
        await session.apply_patch({"type": "create_file", "path": "new/a.txt", "diff": "+hello\n"})
        assert await shell(session, "bin/tool; cat new/a.txt; ln -s /tmp out") == "ran\nhello"
        with pytest.raises(sdk.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(sdk.WorkspaceArchiveWriteError):
            await session.write(Path("new"), io.BytesIO(b"x"))
        with pytest.raises(sdk.InvalidManifestPathError):
            await session.write(Path("out/x"), io.BytesIO(b"x"))
        with pytest.raises(sdk.ExecTimeoutError):
            await session.exec("sleep 600", timeout=0.1)
        with pytest.raises(errors.UnenforceableError, match="one user"):
            await session.exec("id", user="root")
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            tar.addfile(tarfile.TarInfo("../above"))
        for data in (archive.getvalue(), b"not a tar"):
            with pytest.raises(sdk.WorkspaceArchiveWriteError):
                await session.hydrate_workspace(io.BytesIO(data))


async def test_an_exposed_port_is_reached_on_the_loopback(client):
    options = SandgateSandboxClientOptions(exposed_ports=(8000,))
    async with await client.create(manifest=MANIFEST, options=options) as session:
        await shell(session, "python -m http.server -b 127.0.0.1 8000 > /dev/null 2>&1 &")
        url = (await session.resolve_exposed_port(8000)).url_for("http")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with await asyncio.to_thread(opener.open, f"{url}data.txt") as page:
            assert page.read() == b"first"


async def test_a_root_that_cannot_be_made_is_explained(client, sessions):
    session = await client.create(manifest=Manifest(root="/usr/project"))
    with pytest.raises(sdk.WorkspaceStartError, match="Put the manifest's root in /workspace"):
        await session.start()
    assert not sessions()


async def test_a_cancelled_run_leaves_no_session(client, server, sessions):
    running = asyncio.create_task(run("touch begun; sleep 600", client=client))
    [made] = await asyncio.to_thread(eventually, sessions)
    with Client(server) as other:
        watcher = other.attach(made.id)
        await asyncio.to_thread(eventually, lambda: watcher.exec("test -e begun").exit_code == 0)
        watcher.detach()
    running.cancel()
    await asyncio.wait([running])
    assert running.cancelled() and not sessions()
