"""`sandgate mcp`, through the official client. scripts/test-versions covers version 2 of the SDK."""

import asyncio
import base64
import contextlib
import io
import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client, types
from PIL import Image

from sandgate import Client
from tests.cli.command import COMMAND, refused, sandgate, started
from tests.processes import has_ended
from tests.services import eventually
from tests.steps import crash

pytestmark = pytest.mark.slow


def wire(message):
    """The versions of the SDK spell a field's name alike only on the wire."""
    return message.model_dump(by_alias=True)


class Tools:
    def __init__(self, session):
        self.session = session

    async def text(self, name, failed=False, **arguments):
        result = await self.session.call_tool(name, arguments)
        assert wire(result)["isError"] == failed, result
        return result.content[0].text

    async def run(self, code, failed=False):
        return await self.text("run_python", failed, code=code)

    async def cancel(self, code, client):
        """Start the code, and cancel the call once it is running."""
        call = asyncio.create_task(self.session.call_tool("run_python", {"code": code}))
        await asyncio.to_thread(eventually, lambda: any(info.running for info in client.list_sessions()))
        await asyncio.sleep(0.5)
        call.cancel()
        await asyncio.wait([call])
        # Version 2 tells the server by itself.
        if version("mcp").startswith("1."):
            which = types.CancelledNotificationParams(requestId=self.session._request_id - 1)
            await self.session.send_notification(
                types.ClientNotification(types.CancelledNotification(params=which))
            )


@contextlib.asynccontextmanager
async def connected(*options):
    arguments = [*COMMAND[1:], "mcp", *map(str, options)]
    server = StdioServerParameters(command=COMMAND[0], args=arguments, env=dict(os.environ))
    async with stdio_client(server, sys.__stderr__) as streams, ClientSession(*streams) as session:
        await session.initialize()
        yield Tools(session)


def png():
    file = io.BytesIO()
    Image.new("RGB", (3, 2), "red").save(file, "PNG")
    return file.getvalue()


async def test_state_errors_images_and_files(each, tmp_path):
    given, out = tmp_path / "given.txt", tmp_path / "out"
    given.write_text("first")
    async with connected(*each, "-f", given, "-o", out, "--timeout", 30, "--max-output-chars", 500) as tools:
        declared = {tool.name: tool for tool in (await tools.session.list_tools()).tools}
        assert "'given.txt'" in declared["run_python"].description and "install_packages" not in declared
        assert await tools.run("x = 21; print('é'); x * 2") == "é\n42"
        failure = await tools.run("print('before'); x / 0", failed=True)
        assert failure.startswith("before\n") and "ZeroDivisionError" in failure
        assert "\\ud800" in await tools.run("'\\ud800'")
        assert len(await tools.run("print('y' * 100_000)")) < 700
        assert "after 30 seconds" in await tools.text("describe_sandbox")

        given.write_text("second")
        assert await tools.text("read_file", path="given.txt") == "second"
        encoded = base64.b64encode(png()).decode()
        await tools.text("write_file", path="a/red.png", content=encoded, encoding="base64")
        assert (out / "a/red.png").read_bytes() == png()
        [image] = (await tools.session.call_tool("read_file", {"path": "a/red.png"})).content
        assert (wire(image)["mimeType"], image.data) == ("image/png", encoded)
        show = "display(type('P', (), {'_repr_png_': lambda _: open('a/red.png', 'rb').read()})())"
        assert (await tools.session.call_tool("run_python", {"code": show})).content[1] == image

        await tools.run("open('raw data', 'wb').write(bytes(range(256)))")
        [_, attached] = (await tools.session.call_tool("read_file", {"path": "raw data"})).content
        assert (
            base64.b64decode(attached.resource.blob) == (out / "raw data").read_bytes() == bytes(range(256))
        )
        assert await tools.text("list_files", path="a") == f"red.png\t{len(png())}"

        assert (await tools.text("checkpoint")).startswith("Checkpoint 1.")
        await tools.run("import os; x = 0; os.remove('a/red.png')")
        assert "There are: 1." in await tools.text("restore", True, checkpoint=2)
        assert "tools" in await tools.text("restore", checkpoint=1)
        assert await tools.run("import os; x, os.listdir('a')") == "(21, ['red.png'])"

        assert "base64" in await tools.text("write_file", True, path="b", content="?", encoding="base64")
        assert "'code'" in await tools.text("run_python", True)
        assert "'string'" in await tools.text("run_python", True, code=1)
        assert "'more'" in await tools.text("run_python", True, code="1", more=1)
        assert "no tool" in await tools.text("install_packages", True, packages=["six"])
        await tools.run("open('big', 'wb').truncate(9 << 20)")
        assert "run_python" in await tools.text("read_file", True, path="big")
        await tools.text("reset_sandbox")
        assert await tools.run("import os; 'x' in dir(), os.listdir()") == "(False, ['given.txt'])"


async def test_the_model_reaches_no_other_path_of_the_host(each, tmp_path):
    secret, given, out = tmp_path / "secret", tmp_path / "given", tmp_path / "out"
    secret.write_text("private")
    given.mkdir()
    out.mkdir()
    (given / "link").symlink_to(secret)
    (given / "plain").write_text("plain")
    (out / "way").symlink_to(tmp_path)
    async with connected(*each, "-f", given, "-o", out) as tools:
        for path in (str(secret), "../secret", "given/../../secret", "given/link"):
            assert "private" not in await tools.text("read_file", True, path=path)
        await tools.text("list_files", True, path=str(tmp_path))
        for path in (str(secret), "../secret", "given/link", "given/plain", "way/secret"):
            await tools.session.call_tool("write_file", {"path": path, "content": "changed"})
        await tools.text("write_file", path="named", content=str(secret))
        await tools.run(f"import os; os.symlink({str(secret)!r}, 'made')")
    assert (secret.read_text(), (given / "plain").read_text()) == ("private", "plain")
    assert (out / "named").read_text() == str(secret) and not os.path.lexists(out / "made")


async def test_cancelling_interrupts_the_step(each):
    with Client(each[1]) as client:
        async with connected(*each, "--timeout", 3000) as tools:
            await tools.run("x = 42")
            await tools.cancel("while True: pass", client)
            assert await tools.run("x") == "42"


async def test_each_loss_is_told_once_and_then_mended(wasm, client, tmp_path):
    (tmp_path / "given").write_text("given")
    async with connected(*wasm, "-f", tmp_path / "given", "--allow-install") as tools:

        async def is_fresh():
            return await tools.run("import six; was = 'x' in dir(); x = 1; was or open('given').read()")

        assert "use install_packages" in await tools.run("import six", failed=True)
        await tools.text("install_packages", packages=["six"])
        assert "replaced" in await tools.run("x = 1; import os; os._exit(1)", failed=True)
        assert await is_fresh() == "given"

        client.delete_session(client.list_sessions()[0].id)
        assert "was lost" in await tools.run("x", failed=True)
        assert await is_fresh() == "given"

        stubborn = "while True:\n    try:\n        while True: pass\n    except BaseException: pass"
        await tools.cancel(stubborn, client)
        assert "was lost" in await tools.run("x", failed=True)
        assert await is_fresh() == "given"


async def test_a_file_call_that_meets_a_loss_tells_what_it_did(wasm, client):
    async with connected(*wasm) as tools:

        async def work_and_crash():
            await tools.run("x = 1")
            crash(client, client.list_sessions()[0].id)

        await work_and_crash()
        result = await tools.session.call_tool("write_file", {"path": "a", "content": "new"})
        assert not wire(result)["isError"] and "are gone" in result.content[-1].text
        assert await tools.run("open('a').read()") == "new"
        await work_and_crash()
        assert "was lost" in await tools.text("read_file", True, path="a")


async def test_the_private_server_is_started_again():
    async with connected() as tools:
        assert await tools.run("x = 1") == "1"
        [command] = [child for child in psutil.Process().children() if "mcp" in child.cmdline()]
        [server] = command.children()
        server.terminate()
        eventually(lambda: has_ended(server.pid))
        assert "was lost" in await tools.run("x", failed=True)
        assert await tools.run("'x' in dir()") == "False"


@pytest.mark.docker
async def test_an_image_as_the_last_value(address_of):
    async with connected("--server", address_of("docker"), "-p", "pillow") as tools:
        code = "from PIL import Image; Image.new('RGB', (3, 2), 'red')"
        [_, image] = (await tools.session.call_tool("run_python", {"code": code})).content
    assert Image.open(io.BytesIO(base64.b64decode(image.data))).getpixel((2, 1)) == (255, 0, 0)


@pytest.mark.parametrize(
    "ending", [None, signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.long)]
)
def test_stdout_is_all_protocol_and_no_ending_leaves_a_session(wasm, client, ending):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    noisy = "import os; os.write(1, b'noise\\n'); print('{')"
    with started("mcp", *wasm) as process:

        def send(method, **fields):
            process.stdin.write(json.dumps({"jsonrpc": "2.0", "method": method, **fields}).encode() + b"\n")
            process.stdin.flush()

        send("initialize", id=1, params=hello)
        assert json.loads(process.stdout.readline())["result"]["serverInfo"]["name"] == "sandgate"
        send("notifications/initialized")
        send("tools/call", id=2, params={"name": "run_python", "arguments": {"code": noisy}})
        assert json.loads(process.stdout.readline())["result"]["content"][0]["text"] == "noise\n{"
        send("tools/call", id=3, params={"name": "run_python", "arguments": {"code": "while True: pass"}})
        eventually(lambda: client.list_sessions()[0].running)
        process.send_signal(ending) if ending else process.stdin.close()
        assert process.wait(50) == (128 + ending if ending else 0)
        assert all(json.loads(line)["jsonrpc"] for line in process.stdout)
        assert b"Traceback" not in process.stderr.read()
    assert client.list_sessions() == []


async def test_the_protocol_is_not_read_from_stdin(wasm):
    """On Windows, NumPy cannot be imported while a thread waits to read stdin."""
    async with connected(*wasm):
        [command] = [child for child in psutil.Process().children() if "mcp" in child.cmdline()]
        assert os.readlink(f"/proc/{command.pid}/fd/0") == os.devnull


def test_a_wrong_option_fails_before_the_protocol_starts():
    refused(sandgate("mcp", "-f", "absent.csv"), 2, "absent.csv")


def test_a_missing_extra_gives_the_install_command():
    program = "import sys; sys.modules['mcp'] = None; from sandgate.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "mcp"], capture_output=True, text=True, input="")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "`sandgate[mcp]`, run: pip install" in done.stderr
