"""`sandgate mcp --servers`, real servers and the official client, with either version of the SDK."""

import asyncio
import contextlib
import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import mcp
import psutil
from mcp import types

from tests.processes import has_ended
from tests.services import eventually

IS_FIRST = version("mcp").startswith("1.")
SHOP = str(Path(__file__).with_name("shop_server.py"))
LOCAL = {"command": sys.executable, "args": [SHOP], "env": {"SHOP_KEY": "${KEY}"}}
KEY = "open-sesame"


class Model:
    def __init__(self):
        self.asked, self.answers = [], []

    async def text(self, name, failed=False, **arguments):
        async with asyncio.timeout(200):
            result = (await self.client.call_tool(name, arguments)).model_dump(by_alias=True)
        text = result["content"][0]["text"]
        assert result["isError"] == failed and KEY not in text, text
        return text

    async def run(self, code, failed=False):
        return await self.text("run_python", failed, code=code)

    async def until(self, name, wanted, **arguments):
        async with asyncio.timeout(200):
            while wanted not in (text := await self.text(name, **arguments)):
                await asyncio.sleep(0.1)
        return text

    async def elicit(self, context, params):
        self.asked.append(params.message)
        return types.ElicitResult(**self.answers.pop(0))


@contextlib.asynccontextmanager
async def connected(folder, address, servers, *options, elicits=True, mode="auto"):
    (file := folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    program = mcp.StdioServerParameters(
        command=sys.executable,
        args=["-P", "-m", "sandgate", "mcp", "--server", address, "--servers", str(file), *map(str, options)],
        env={**os.environ, "KEY": KEY, "OTHER": "1"},
    )
    model = Model()
    callback = {"elicitation_callback": model.elicit} if elicits else {}
    async with contextlib.AsyncExitStack() as stack:
        transport = mcp.stdio_client(program, stack.enter_context((folder / "stderr").open("w")))
        stack.callback(lambda: print((folder / "stderr").read_text()))
        if IS_FIRST:
            session = mcp.ClientSession(*await stack.enter_async_context(transport), **callback)
            model.client = await stack.enter_async_context(session)
            await session.initialize()
        else:
            model.client = await stack.enter_async_context(mcp.Client(transport, mode=mode, **callback))
        yield model


@contextlib.contextmanager
def web_shop():
    """Gives its address. Requests wait in the socket until the server has started."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen(
            [sys.executable, SHOP, str(listener.fileno())], pass_fds=[listener.fileno()]
        )
    with process:
        try:
            yield address
        finally:
            process.kill()


async def check_approval(model):
    """The command has --ask shop.refund."""
    model.answers = [{"action": "accept"}, {"action": "decline"}]
    code = "print('once')\nshop.refund('a\\n\\u202e')\n"
    code += "try: shop.refund('b')\nexcept PermissionError as e: print(e)"
    assert await model.run(code) == "once\nshop.refund() did not run. The user did not approve it."
    assert model.asked[0] == 'Allow the code to call shop.refund?\n"order": "a\\n\\u202e"'
    assert await model.run("shop.history()") == repr(["a\n\u202e"])

    model.answers = [{"action": "accept", "content": {"all": True}}, {"action": "cancel"}]
    code = "import asyncio\nawait asyncio.gather(*[shop.refund(n) for n in 'xyz'], return_exceptions=True)"
    assert await model.run(code) == "[None, None, None]"
    assert (await model.run(code)).count("CallDeniedError") == 3
    assert await model.run("sorted(shop.history())") == "['x', 'y', 'z']"
    assert len(model.asked) == 4


async def check_a_task(folder, address, check_more=None):
    with web_shop() as url, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        headers = {"Authorization": "Bearer ${KEY}"}
        servers = {
            "shop": LOCAL,
            "web-shop": {"url": f"{url}/mcp", "headers": headers, "disabledTools": ["refund"]},
            "old": {"url": f"{url}/sse", "headers": headers},
            "locked": {"url": url + "/mcp?key=${KEY}"},
            "away": {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/" + "${KEY}"},
            "absent": {"command": str(folder / "absent")},
            "mute": {"command": "sleep 600"},
        }
        options = ["--ask", "shop.refund", "--deny", "delete_*", "--max-calls", 30, "--call-timeout", 600]
        async with connected(folder, address, servers, *options) as model:
            listed = (await model.client.list_tools()).model_dump_json()
            assert "web_shop" in listed and "get_item" not in listed

            # No call waits for `mute`, which never answers.
            code = "import web_shop\n[each.get_item('tea', count=2) for each in (shop, web_shop, old)]"
            assert await model.run(code) == repr([{"name": "tea", "cents": 600}] * 3)
            found = await model.text("search_tools", query="prices of articles")
            assert "web_shop.get_item: Gives the price" in found and "'mute' is still starting" in found
            stub = await model.text("describe_tools", names=["shop.get_item", "shop.history", "delete_all"])
            assert "def get_item(name: str, count: int = 1) -> ShopGetItemResult:" in stub
            assert "def history() -> list[str]:" in stub and "no tool 'delete_all'" in stub
            assert "'names'" in await model.text("describe_tools", True)

            image = {"type": "image", "data": b"\x89PNG", "mimeType": "image/png"}
            assert await model.run(f"shop.unstructured() == [{{'a': [1]}}, '12', {image}]") == "True"
            code = "import asyncio\nsum(await asyncio.gather(*[web_shop.meet() for _ in range(12)]))"
            assert await model.run(code) == "66"
            for status in (404, 400):
                code = f"web_shop.forget({status})\n"
                code += "await asyncio.gather(*[web_shop.note() for _ in range(3)])"
                assert await model.run(code) == "[None, None, None]"
                assert await model.run("web_shop.history()") == repr(["noted"] * 3)
            assert await model.run("import os; a = shop.about(); a['key'], a['other']") == f"({len(KEY)}, 0)"
            assert "PATH" in await model.run("print(os.environ)")
            for code, words in {
                "shop.fail()": "RuntimeError: shop.fail failed: Sold out.",
                "shop.get_item(nme='a')": "unexpected keyword argument 'nme'",
                "shop.get_item('\\ud800')": "must be JSON",
                "shop.get_item('a', float('nan'))": "must be JSON",
                "shop.delete_all()": "no tool",
                "web_shop.refund('a')": "no tool",
                "[shop.history() for _ in range(31)]": "may make 30 tool calls",
                "locked.any()": "'locked' is down: it answered with HTTP status 401",
                "away.any()": "ConnectionError: The server 'away' is down",
                "absent.any()": "does not exist",
            }.items():
                assert words in await model.run(code, failed=True)
            await check_approval(model)
            if check_more:
                await check_more(model)

            # The variables outlast a server, which is started again.
            assert "which may have run" in await model.run("shop.crash()", failed=True)
            assert await model.run("shop.about()['pid'] != a['pid']") == "True"
            assert "ConnectionError" in await model.run("web_shop.crash()", failed=True)
            pid = int(await model.run("shop.about()['pid']"))
            [mute] = [each.pid for each in psutil.Process(pid).parent().children() if each.name() == "sleep"]
    eventually(lambda: has_ended(pid) and has_ended(mute))
