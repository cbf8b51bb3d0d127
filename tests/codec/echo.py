"""Decodes the value on stdin and writes it back, in an interpreter that has only the standard library."""

import json
import sys

from executor_api.codec import DecodeError, decode, describe, encode

request = json.load(sys.stdin)
try:
    value = decode(request["json"].encode(), bytes.fromhex(request["binary"]), missing=request["missing"])
except DecodeError as error:
    json.dump({"error": str(error)}, sys.stdout)
else:
    encoded = encode(value)
    reply = {"json": encoded.json.decode(), "binary": b"".join(encoded.binary).hex(), "text": describe(value)}
    reply["modules"] = sorted(sys.modules)
    json.dump(reply, sys.stdout)
