"""Plays the server's part against a real guest process."""

import itertools
import os
import select
import socket
import subprocess
import sys

from executor_api import codec, framing
from executor_api.limits import CHUNK_BYTES
from executor_server import guest_source
from tests.services import eventually

PATIENCE = 60
# No backend stands behind this guest, and a busy one would not notice that the tests were killed.
DIES_WITH_PARENT = ["setpriv", "--pdeathsig", "KILL"]


class Refused(Exception):
    def __init__(self, error):
        super().__init__(error["message"])
        self.code = error["code"]


class Peer:
    def __init__(
        self,
        folder,
        python=sys.executable,
        *,
        text=False,
        listen=False,
        dial=None,
        orphan_seconds=300,
        command=None,
        bundle=None,
    ):
        self.workspace = folder / "workspace"
        self.socket_path = str(folder / "s") if listen else None
        self.text = text
        self.tools = {}
        self.displays = []
        self.output = []
        self.log = []
        self.requests = []
        self._replies = {}
        self._ids = itertools.count(1)
        boot = guest_source.boot_command(
            python,
            workspace=str(self.workspace),
            orphan_seconds=orphan_seconds,
            text=text,
            listen=self.socket_path,
            dial=dial and dial.getsockname(),
        )
        (folder / "tmp").mkdir()
        self.process = subprocess.Popen(
            [*DIES_WITH_PARENT, *(command(boot) if command else boot)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": os.defpath, "TMPDIR": str(folder / "tmp"), "HOME": str(folder / "tmp")},
            start_new_session=True,
        )
        self.process.stdin.write(bundle or guest_source.bundle())
        self.process.stdin.flush()
        self.use_stdio()
        self.connections = []
        if dial and dial.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            dial.settimeout(PATIENCE)
            self.connections.append(dial.accept()[0])
            self._in = self._out = self.connections[-1].fileno()
        if listen:
            eventually(lambda: os.path.exists(self.socket_path))
            self.connect()
        self.hello = self.open()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self.process.stdin.close()
        if self.socket_path:
            self.process.kill()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            self.process.stdout.close()
            for connection in self.connections:
                connection.close()

    def use_stdio(self):
        self._in, self._out = self.process.stdout.fileno(), self.process.stdin.fileno()

    def connect(self):
        self.connections.append(socket.socket(socket.AF_UNIX))
        self.connections[-1].connect(self.socket_path)
        self._in = self._out = self.connections[-1].fileno()

    def reconnect(self):
        if self.socket_path:
            self.connect()
        else:
            self.use_stdio()
        self.write(framing.filler())
        return self.open()

    def open(self, **fields):
        nonce = os.urandom(8).hex()
        self._parser = framing.Parser(marker=framing.sync_marker(nonce))
        self._lines = framing.FromText()
        return self.ask("open", nonce=nonce, **fields)[0]

    def write(self, data):
        view = memoryview(framing.to_text(data) if self.text else data)
        while view:
            view = view[os.write(self._out, view) :]

    def notify(self, op, payload=b"", **fields):
        self.write(framing.pack({"op": op, **fields}, payload))

    def send(self, op, payload=b"", **fields):
        number = next(self._ids)
        self.notify(op, payload, id=number, **fields)
        return number

    def ask(self, op, payload=b"", **fields):
        return self.reply_to(self.send(op, payload, **fields))

    def reply_to(self, number):
        self.read_until(lambda: number in self._replies)
        header, payload = self._replies.pop(number)
        if "error" in header:
            raise Refused(header["error"])
        return header, payload

    def read_until(self, condition):
        while not condition():
            frame = self._parser.next_frame()
            if frame is None:
                assert select.select([self._in], [], [], PATIENCE)[0], "the guest is silent"
                data = os.read(self._in, CHUNK_BYTES)
                assert data, "the guest has gone"
                self._parser.feed(self._lines.feed(data) if self.text else data)
            else:
                self._handle(*frame)

    def _handle(self, header, payload):
        if "re" in header:
            self._replies[header["re"]] = header, payload
        elif header["op"] == "output":
            self.output.append((header["stderr"], payload.decode()))
        elif header["op"] == "log":
            self.log.append((header["cut"], payload.decode()))
        elif header["op"] == "display":
            self.displays.append((header["mime_type"], self.pull(header["data"], payload)))
            self.write(framing.pack({"re": header["id"]}))
        elif self.tools.get(header.get("name")):
            self.answer(header, self.tools[header["name"]](**self.decode(header["arguments"], payload)))
        else:
            self.requests.append((header, payload))

    def answer(self, call, value):
        description, payload = self.encode(value)
        self.write(framing.pack({"re": call["id"], "value": description}, payload))

    def stage(self, data):
        slot = next(self._ids)
        for start in range(0, len(data), CHUNK_BYTES):
            self.notify("stage", data[start : start + CHUNK_BYTES], slot=slot)
        return slot

    def encode(self, value):
        encoded = codec.encode(value, fallback="pickle")
        description = {"json": len(encoded.json), "binary": encoded.binary_size}
        data = b"".join([encoded.json, *encoded.binary])
        return (
            (description, data)
            if len(data) <= CHUNK_BYTES
            else ({**description, "slot": self.stage(data)}, b"")
        )

    def pull(self, description, payload):
        data = bytearray(payload)
        while len(data) < description["json"] + description["binary"]:
            data += self.ask("fetch", slot=description["slot"], offset=len(data))[1]
        return bytes(data)

    def decode(self, description, payload):
        data, size = self.pull(description, payload), description["json"]
        return codec.decode(data[:size], data[size:], plain=description.get("plain", False))

    @property
    def logs(self):
        return "".join(text for _, text in self.output)

    def start(self, code, **options):
        self.output.clear()
        self.step = next(self._ids)
        return self.send("run", code.encode(), step=self.step, options=options)

    def finish(self, request):
        header, payload = self.reply_to(request)
        if "value" in header:
            header["value"] = self.decode(header["value"], payload)
        return header

    def run(self, code, **options):
        return self.finish(self.start(code, **options))

    def value(self, code):
        result = self.run(code)
        assert "failure" not in result, result["failure"]["message"]
        return result["value"]

    def error(self, code):
        return self.run(code)["failure"]["message"]

    def is_interrupted(self, code):
        """Interrupt the code once it has printed, and say whether that ended it."""
        request = self.start(code)
        self.read_until(lambda: self.output)
        self.notify("interrupt", request=request)
        return self.finish(request)["failure"]["kind"] == "interrupted"

    def set(self, name, value):
        description, payload = self.encode(value)
        self.ask("set_variable", payload, name=name, value=description)

    def get(self, name):
        header, payload = self.ask("get_variable", name=name, options={})
        return self.decode(header["value"], payload)

    def declare(self, parameters=("x",), **tools):
        """A tool given as None is left unanswered, in `requests`."""
        self.tools = tools
        for position, name in enumerate(tools):
            self.ask(
                "add_tool", first=not position, name=name, description="A tool.", parameters=list(parameters)
            )
        self.ask("commit_tools", empty=not tools)
