"""A package index and a mirror of Pyodide's distribution on loopback, with wheels that are built here."""

import base64
import hashlib
import io
import json
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from packaging.utils import canonicalize_name

WASM_TAG = "cp314-cp314-pyemscripten_2026_0_wasm32"
# The smallest shared library that Emscripten loads: a Wasm header, and a section that asks for no memory.
EMPTY_LIBRARY = b"\0asm\1\0\0\0" + b"\0\x0f\x08dylink.0" + b"\1\4\0\0\0\0"


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def build_wheel(name, version, requires=(), *, tag="py3-none-any", extras=(), python=None, files=None):
    """Return the file name and the bytes of a wheel whose module knows its version and tag."""
    module = canonicalize_name(name).replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Python: {python}"] if python else []
    metadata += [f"Provides-Extra: {extra}" for extra in extras]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    members = {
        f"{module}/__init__.py": f"VERSION = {version!r}\nTAG = {tag!r}\n",
        **(files or {}),
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/RECORD"])
    return f"{module}-{version}-{tag}.whl", zipped(members)


def closed_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        site = self.server.site
        site.requests.append(f"{self.command} {self.path}")
        if site.stall and site.stall in self.path:
            site.stalled.set()
            site.resume.wait(120)
        body = site.files.get(self.path)
        status = site.status or (404 if body is None else 200)
        if site.login:
            expected = "Basic " + base64.b64encode(site.login.encode()).decode()
            status = status if self.headers.get("Authorization") == expected else 401
        body = body if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if self.path.endswith("/") else "application/zip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *arguments):
        pass


class Site:
    def __init__(self, tls=None):
        self.files = {}
        self.requests = []
        # "user:password", if one is needed.
        self.login = None
        # An HTTP status with which to answer everything.
        self.status = None
        # Requests whose path has this text wait for `resume`.
        self.stall = None
        self.stalled, self.resume = threading.Event(), threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.site = self
        self._server.handle_error = lambda *arguments: None
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        self.resume.set()
        self._server.shutdown()
        self._server.server_close()


class Index(Site):
    @property
    def url(self):
        return f"{self.address}/simple"

    def add(self, name, version, requires=(), **options):
        filename, data = build_wheel(name, version, requires, **options)
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            metadata = archive.read(next(n for n in archive.namelist() if n.endswith("/METADATA")))
        self.files[f"/files/{filename}.metadata"] = metadata
        attributes = 'data-core-metadata="true"'
        if python := options.get("python"):
            attributes += f' data-requires-python="{python.replace(">", "&gt;")}"'
        return self.add_file(name, filename, data, attributes)

    def add_file(self, name, filename, data, attributes=""):
        path, page = f"/files/{filename}", f"/simple/{canonicalize_name(name)}/"
        self.files[path] = data
        link = f'<a href="{path}#sha256={hashlib.sha256(data).hexdigest()}" {attributes}>{filename}</a>\n'
        self.files[page] = self.files.get(page, b"") + link.encode()
        return path

    def downloads(self):
        return [line for line in self.requests if line.startswith("GET") and line.endswith(".whl")]


class Mirror(Site):
    def __init__(self, tls=None):
        super().__init__(tls)
        self.url = f"{self.address}/full/"
        self.packages = {}

    def add(self, name, version, depends=(), *, requires=None, tag=WASM_TAG, **options):
        wheel = build_wheel(name, version, depends if requires is None else requires, tag=tag, **options)
        return self._add(name, version, depends, *wheel, "package")

    def add_library(self, name, version, depends=()):
        data = zipped({f"{name}.so": EMPTY_LIBRARY})
        return self._add(name, version, depends, f"{name}-{version}.zip", data, "shared_library")

    def _add(self, name, version, depends, filename, data, package_type):
        self.files[f"/full/{filename}"] = data
        self.packages[canonicalize_name(name)] = {
            "name": name,
            "version": version,
            "file_name": filename,
            "sha256": hashlib.sha256(data).hexdigest(),
            "depends": list(depends),
            "package_type": package_type,
            "install_dir": "site" if package_type == "package" else "dynlib",
        }
        return f"/full/{filename}"

    def write_lock(self, path):
        path.write_text(json.dumps({"info": {"abi_version": "2026_0"}, "packages": self.packages}))
        return path
