"""A guest that code has taken over: each step's code runs with the means to send any frame."""

import json
import os
import sys

from executor_api import framing

HELLO = {
    "python": "3.11.0",
    "platform": "linux-x86_64",
    "libc": "",
    "pid": os.getpid(),
    "threaded": True,
    "workspace": "/",
    "installed": {},
    "tools": [],
    "step": 0,
}


def raw(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def send(header, payload=b""):
    raw(framing.pack(header, payload))


def raw_header(head):
    raw(framing.MAGIC + len(head).to_bytes(4) + bytes(4) + head + framing.TRAILER)


def frames():
    parser = framing.Parser(tolerant=True)
    while data := os.read(0, 1 << 20):
        parser.feed(data)
        while frame := parser.next_frame():
            yield frame


def main():
    # `answers` maps an op to a function of its header, and `held` is the one slot.
    answers, held = {}, bytearray()
    incoming = frames()

    def describe(value, binary=b""):
        text = value if isinstance(value, bytes) else json.dumps(value).encode()
        sizes = {"json": len(text), "binary": len(binary)}
        if len(text + binary) <= framing.MAX_PAYLOAD_BYTES:
            return sizes, text + binary
        held[:] = text + binary
        return {**sizes, "slot": 1}, b""

    def result(value, binary=b"", **fields):
        description, payload = describe(value, binary)
        send({"re": scope["request"], "value": description, "text": "", **fields}, payload)

    def ask(op, key, value, binary=b"", **fields):
        description, payload = describe(value, binary)
        send({"op": op, "id": 1, "step": scope["step"], key: description, **fields}, payload)
        return next(header for header, _ in incoming if "re" in header)

    scope = {**globals(), **locals()}
    for header, payload in incoming:
        op = header.get("op")
        if op in answers:
            answers[op](header)
        elif op == "open":
            raw(framing.sync_marker(header["nonce"]))
            send({"re": header["id"], **HELLO})
        elif op == "run":
            scope.update(request=header["id"], step=header["step"])
            exec(payload, scope)
        elif op == "fetch":
            send({"re": header["id"]}, held[header["offset"] : header["offset"] + (1 << 20)])
        elif op and "id" in header:
            send({"re": header["id"]})


main()
