"""`sandgate mcp --servers`. tests/frameworks/test_mcp_servers.py has the same with version 2 of the SDK."""

import asyncio
import contextlib
import os
import signal
import sys

import psutil
import pytest
from mcp import types

from tests.cli.command import refused, sandgate
from tests.code_mode.gateway import LOCAL, check_a_task, connected
from tests.processes import has_ended
from tests.services import eventually

pytestmark = pytest.mark.slow


async def test_a_task_among_servers_that_work_and_that_do_not(server, tmp_path):
    await check_a_task(tmp_path, server)


async def test_a_cancelled_step_waits_for_no_server_and_a_client_that_cannot_ask_denies(server, tmp_path):
    servers = {"shop": LOCAL, "mute": {"command": "sleep", "args": [600]}}
    options = ["--ask", "refund", "--call-timeout", 600]
    async with connected(tmp_path, server, servers, *options, elicits=False) as model:
        assert "cannot ask" in await model.run("shop.refund('a')", failed=True)
        await model.run("shop.grow()")
        await model.until("search_tools", "shop.novelty", query="novelty")
        assert await model.run("shop.novelty(), shop.history()") == "('new', [])"

        pid = int(await model.run("shop.about()['pid']"))
        mark = tmp_path / "began"
        code = f"import asyncio\nasync def mark(): open({str(mark)!r}, 'w').close()\n"
        call = asyncio.create_task(model.run(code + "await asyncio.gather(shop.hang(), mute.any(), mark())"))
        await asyncio.to_thread(eventually, mark.exists)
        which = types.CancelledNotificationParams(requestId=model.client._request_id - 1)
        assert "shop.hang" in await model.text("search_tools", query="hang")
        await model.client.send_notification(
            types.ClientNotification(types.CancelledNotification(params=which))
        )
        call.cancel()
        await asyncio.wait([call])
        assert await model.run("shop.about()['pid']") == str(pid)

        command = psutil.Process(pid).parent()
        children = [each.pid for each in command.children()]
        os.kill(command.pid, signal.SIGTERM)
        await asyncio.to_thread(eventually, lambda: all(map(has_ended, children)))
        assert len(children) == 2


async def test_a_slow_call_times_out_alone(monkeypatch):
    from sandgate.cli.mcp.servers.config import Entry
    from sandgate.cli.mcp.servers.upstream import Upstream

    monkeypatch.setattr("sys.stderr", sys.__stderr__)
    shop = Upstream("shop", Entry(type="stdio", **LOCAL), 0.01, lambda: None)
    try:
        with pytest.raises(TimeoutError, match=r"still starting\. The call did not run"):
            await shop.call("hang", {})
        await shop.settle(200)
        with pytest.raises(TimeoutError, match="may still run"):
            await shop.call("hang", {})
        shop._timeout = 200
        assert not (await shop.call("history", {}))["isError"]
    finally:
        await shop.close()


async def test_a_search_does_not_wait_again_for_a_server_that_failed(monkeypatch):
    from sandgate.cli.mcp.servers import upstream
    from sandgate.cli.mcp.servers.config import Entry

    @contextlib.asynccontextmanager
    async def fail_and_then_hang(*arguments):
        if not shop.trouble.endswith("exist."):
            raise FileNotFoundError
        yield await asyncio.Event().wait()

    monkeypatch.setattr(upstream, "connect", fail_and_then_hang)
    monkeypatch.setattr(upstream, "_RETRY_SECONDS", -1)
    shop = upstream.Upstream("shop", Entry(), 200, lambda: None)
    try:
        await shop.settle(200)
        await asyncio.wait_for(shop.settle(600), 100)
        assert "does not exist" in shop.trouble
    finally:
        await shop.close()


@pytest.mark.long
def test_guards_that_would_guard_nothing_are_refused():
    refused(sandgate("mcp", "--deny", "drop"), 2, "--servers")
    refused(sandgate("mcp", "--servers", "any.json", env={"SANDGATE_MCP_PARENT": "1"}), 2, "started itself")
