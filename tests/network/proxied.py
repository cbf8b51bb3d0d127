"""Runs code behind the guest's proxy, on any Python: `proxied.py PORT CODE`.

Each request goes to the test at PORT as a line of JSON. The machine is taken to have no certificates.
"""

import json
import socket
import sys

from sandbox_images.guest import network
from sandbox_images.guest.network import authorities


def call(op, fields, payload=b""):
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as line, line.makefile("rb") as replies:
        line.sendall(json.dumps([{"op": op, **fields}, payload.hex()]).encode() + b"\n")
        header, data = json.loads(replies.readline())
    return header, bytes.fromhex(data)


if __name__ == "__main__":
    authorities._BUNDLES = ()
    network.install(call, threaded=True, tunnel=True, network=["a.test"])
    exec(sys.argv[2], {"call": call})
