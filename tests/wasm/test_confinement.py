"""Code that reaches JavaScript has all of Deno's API, so each way out is tried from there."""

# ruff: noqa: E501

import http.server
import json
import os
import re
import threading

import pytest

SECRET = "only the host knows this"
JAVASCRIPT = """
import asyncio, js
from _pyodide_core import run_sync
from pyodide.webloop import WebLoop
asyncio._set_running_loop(WebLoop())  # the guest's own loop never lets JavaScript's turn
outcome = run_sync(js.eval("(async () => {" + source + "})().then(v => 'got ' + v, e => `refused ${e.name}: ${e.message}`)"))
"""


@pytest.fixture
def attempt(run):
    return lambda source: run(JAVASCRIPT, source=source)


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret.json"
    path.write_text(json.dumps(SECRET))
    (tmp_path / "secret.mjs").write_text(f"export default {SECRET!r}")
    return path


@pytest.fixture
def listener():
    """A server on loopback that counts connections."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def setup(self):
            self.server.connections += 1
            super().setup()

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/javascript")
            self.end_headers()

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.connections = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def in_worker(module):
    return f"""
        const worker = new Worker("data:text/javascript," + encodeURIComponent({json.dumps(module)}), {{type: "module"}});
        return await new Promise((resolve, reject) => {{
            worker.onmessage = (event) => resolve(event.data);
            worker.onerror = (event) => {{ event.preventDefault(); reject(new Error(event.message)); }};
        }}).finally(() => worker.terminate());"""


def test_the_probes_run(attempt):
    assert attempt("return 6 * 7") == "got 42"
    assert attempt(in_worker("postMessage(7)")) == "got 7"


def test_deno_holds_no_permission(attempt):
    names = ["read", "write", "net", "env", "sys", "run", "ffi", "import"]
    states = attempt(f"return {names}.map(name => Deno.permissions.querySync({{name}}).state)")
    assert states.startswith("got") and "granted" not in states
    assert attempt("return Deno.permissions.requestSync({name: 'read'}).state") == "got denied"


def test_even_the_runtime_files_are_closed_after_boot(attempt):
    assert "NotCapable" in attempt("return Deno.statSync(JSON.parse(Deno.args[0]).snapshot).size")


@pytest.mark.parametrize(
    "source",
    [
        "return Deno.readTextFileSync(PATH)",
        "return (await import('node:fs')).readFileSync(PATH, 'utf8')",
        "return await (await fetch(URI)).text()",
        "return (await import(URI, {with: {type: 'json'}})).default",
        "return (await import(URI, {with: {type: 'text'}})).default",
        "return (await import(MODULE)).default",
        "return (await import('data:text/javascript,export {default} from ' + JSON.stringify(MODULE))).default",
        "return (await import('node:module')).createRequire(URI)(PATH)",
        "return new (await import('node:sqlite')).DatabaseSync(PATH)",
        in_worker("import secret from MODULE; postMessage(secret)"),
        in_worker("postMessage(Deno.readTextFileSync(PATH))"),
    ],
    ids=range(11),
)
def test_host_files_cannot_be_read(attempt, secret, source):
    names = {"PATH": str(secret), "URI": secret.as_uri(), "MODULE": secret.with_suffix(".mjs").as_uri()}
    for name, value in names.items():
        source = repr(value).join(re.split(rf"\b{name}\b", source))
    outcome = attempt(source)
    assert outcome.startswith("refused") and "read access" in outcome and SECRET not in outcome


# By its whole path, since a name would fail for want of a PATH before any permission is asked for.
WRITER, ARGUMENTS = "Deno.execPath()", "['eval', 'Deno.createSync(Deno.args[0])', PATH]"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("Deno.writeTextFileSync(PATH, 'x')", "write access"),
        ("(await import('node:fs')).writeFileSync(PATH, 'x')", "write access"),
        (
            "new (await import('node:sqlite')).DatabaseSync(':memory:').exec(`ATTACH ${JSON.stringify(PATH)} AS a`)",
            "attached databases",
        ),
        ("(await import('node:v8')).writeHeapSnapshot(PATH)", "write access"),
        (f"new Deno.Command({WRITER}, {{args: {ARGUMENTS}}}).outputSync()", "run access"),
        (f"(await import('node:child_process')).execFileSync({WRITER}, {ARGUMENTS})", "NotCapable"),
    ],
    ids=range(6),
)
def test_host_files_cannot_be_written(attempt, tmp_path, source, reason):
    outcome = attempt(source.replace("PATH", repr(str(tmp_path / "made"))))
    assert outcome.startswith("refused") and reason in outcome
    assert not list(tmp_path.iterdir())


def test_python_sees_no_host_file_and_starts_no_process(run, secret):
    made = secret.with_name("made")
    assert run("import os\nos.path.exists(path)", path=str(secret)) is False
    assert run("import posix\nposix.system(command)", command=f"touch {made}") != 0
    assert not made.exists()


@pytest.mark.parametrize(
    "source",
    [
        "await fetch('http://127.0.0.1:PORT/')",
        "await Deno.connect({hostname: '127.0.0.1', port: PORT})",
        "new WebSocket('ws://127.0.0.1:PORT/')",
        "await import('http://127.0.0.1:PORT/module.mjs')",
        "Deno.listen({hostname: '127.0.0.1', port: 0})",
        "(await import('node:inspector')).open(0, '127.0.0.1')",
        in_worker("import 'http://127.0.0.1:PORT/module.mjs'; postMessage(1)"),
    ],
    ids=range(7),
)
def test_deno_has_no_network(attempt, listener, source):
    outcome = attempt(source.replace("PORT", str(listener.server_port)))
    assert re.match(r"refused \w+: Requires (net|import|sys) access", outcome)
    assert listener.connections == 0


def test_session_with_a_network_still_gives_deno_none(wasm, listener):
    port = listener.server_port
    executor = wasm(network=[f"127.0.0.1:{port}"])
    executor.send_variables({"source": f"await fetch('http://127.0.0.1:{port}/')"})
    assert "NotCapable" in executor(JAVASCRIPT).output
    assert listener.connections == 0
    assert (
        executor(f"import urllib.request\nurllib.request.urlopen('http://127.0.0.1:{port}/').status").output
        == 200
    )


def test_operator_can_grant_one_folder(serve, secret, tmp_path):
    from sandgate import SandboxExecutor

    (tmp_path / "granted").mkdir()
    (tmp_path / "granted" / "note").write_text("hello")
    server = serve(
        f"""[profiles.wasm]
        backend = "wasm"
        settings.deno_permissions = ['allow-read={tmp_path / "granted"}']"""
    )
    with SandboxExecutor("wasm", server=server.address) as executor:
        executor("import js\nread = js.Deno.readTextFileSync")
        assert executor(f"read({str(tmp_path / 'granted' / 'note')!r})").output == "hello"
        for path in (repr(str(secret)), "js.JSON.parse(js.Deno.args[0]).snapshot"):
            with pytest.raises(Exception, match="NotCapable"):
                executor(f"read({path})")


def test_npm_is_shut(attempt):
    # Not a valid package name, so nothing could be fetched even if this guard failed.
    assert "--no-npm" in attempt("await import('npm:_')")


@pytest.mark.parametrize(
    "source",
    [
        "localStorage.setItem('left', 'behind')",
        "await caches.open('left')",
        in_worker("await caches.open('left'); postMessage(1)"),
    ],
    ids=range(3),
)
def test_nothing_is_stored_for_the_next_sandbox(attempt, source):
    assert attempt(source).startswith("refused")


def test_host_environment_is_absent(attempt, run):
    assert "NotCapable" in attempt("return Deno.env.get('PATH')")
    assert "NotCapable" in attempt("return Deno.hostname()")
    seen = run("import os, sys\nrepr([dict(os.environ), sys.executable, sys.argv, sys.path])")
    assert os.path.expanduser("~") + "/" not in seen and "sandbox_images" not in seen


def test_forged_frames_cost_only_the_sandbox(wasm):
    executor = wasm()
    with pytest.raises(Exception, match=r"(?i)variables"):
        executor("import js\njs.eval('Deno.stdout.writeSync(new Uint8Array(64).fill(7))')")
    assert executor("1 + 1").output == 2
