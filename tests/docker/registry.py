"""An image registry on loopback, holding one image that has no Python."""

import gzip
import hashlib
import io
import json
import random
import tarfile
import threading
from http.server import ThreadingHTTPServer

from tests.packages import loopback

MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


class Handler(loopback.Handler):
    def answer(self):
        found = self.server.files.get(self.path)
        body = found or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        self.send_response(200 if found else 404)
        self.send_header(
            "Content-Type", MANIFEST if found and "/manifests/" in self.path else "application/json"
        )
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", digest(body))
        self.end_headers()
        return body


class Registry(ThreadingHTTPServer):
    def __init__(self, architecture, labels):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        archive, member = io.BytesIO(), tarfile.TarInfo("noise")
        member.size = 2 << 20
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.addfile(member, io.BytesIO(random.randbytes(member.size)))
        layer = gzip.compress(archive.getvalue(), 1)
        rootfs = {"type": "layers", "diff_ids": [digest(archive.getvalue())]}
        config = {"architecture": architecture, "os": "linux", "config": {"Labels": labels}, "rootfs": rootfs}
        config = json.dumps(config).encode()

        def entry(kind, data):
            return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": digest(data)}

        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": entry("container.image.v1+json", config),
        }
        manifest = json.dumps({**manifest, "layers": [entry("image.rootfs.diff.tar.gzip", layer)]}).encode()
        self.files = {f"/v2/bare/blobs/{digest(blob)}": blob for blob in (layer, config)}
        self.files |= {f"/v2/bare/manifests/{name}": manifest for name in ("latest", digest(manifest))}
        self.files["/v2/"] = b"{}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
