"""The console's page in a real browser."""

import contextlib
import io
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

from sandgate import Client, Stop
from sandgate.errors import SessionNotFoundError
from sandgate_conformance.sites import Site
from tests.browser.consoles import console_of, crowd
from tests.cli.command import started
from tests.processes import has_ended
from tests.services import ServerProcess, eventually

SHOW = """
def show(form, data):
    display(type("Shown", (), {f"_repr_{form}_": lambda self: data})())
"""
SPIN = "import time\nprint('spin' + 'ning')\nwhile True: time.sleep(0.02)"
MARKUP = "<img src=x onerror=window.ran=1>"
PROGRAM = """
import sys
from sandgate import Sandbox
for line in sys.stdin:
    box = Sandbox("process", progress=False)
    print(box.run(line).logs, end="", flush=True)
"""


def visit(page, link, address=""):
    page.goto(link)
    if address:
        page.goto(f"{link.partition('#')[0]}#/{address}")


def rows(page):
    return page.locator(".sessions tbody tr")


def entry(page, text):
    return page.locator("article", has=page.locator("header > :first-child").get_by_text(text, exact=True))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


@contextlib.contextmanager
def spinning(session, before=""):
    """A step that outlasts the block on a slow machine, and that a failure does not wait for."""
    stop = Stop()
    with ThreadPoolExecutor() as threads:
        step = threads.submit(session.run, f"{before}\n{SPIN}", timeout=3000, stop=stop)
        try:
            yield step
        finally:
            stop.pull()


def test_the_overview_is_live_and_its_filters_survive_a_reload(page, link, start):
    first = start(labels={"job": "Überblick", "run": "overview"})
    start("beta", labels={"run": "overview"})
    visit(page, link, "?q=run%3Doverview")
    expect(rows(page)).to_have_count(1)
    assert "secret" not in page.url
    expect(rows(page)).to_contain_text(re.compile(r"job=Überblick.*Idle.*alpha.*process"))
    second = start(profile="warm", labels={"run": "overview"})
    second.run("1 / 0")
    expect(rows(page).first).to_contain_text(second.id[:8])
    expect(rows(page).first.locator(".failures")).to_have_text("1")
    expect(page.get_by_role("region", name="Profiles")).to_contain_text(re.compile("warmReady.*1 of 1 warm"))
    expect(page.get_by_role("region", name="Use against caps")).to_contain_text("Sessions2 of 20")
    for name in ("Steps", "Errors", "Start time"):
        expect(page.get_by_role("region", name=name).locator("rect:not(.none)").first).to_be_visible()

    page.get_by_label("Profile", exact=True).select_option("process")
    page.get_by_role("searchbox").fill("  u\u0308BERBLICK ")
    page.reload()
    expect(rows(page)).to_have_text([re.compile("Überblick")])
    expect(page.get_by_label("Profile", exact=True)).to_have_value("process")
    page.get_by_label("State", exact=True).select_option("running")
    expect(page.get_by_text("No session matches")).to_be_visible()
    first.spawn("sleep 3000")
    expect(rows(page)).to_contain_text(re.compile("Überblick.*Running"))


def test_a_timeline_tells_all_that_a_session_did(page, link, start, arguments_for):
    arguments_for("native")
    picture = io.BytesIO()
    Image.new("RGB", (30, 20)).save(picture, "png")
    with Site("listed") as listed, Site("unlisted") as unlisted:
        session = start(profile="native", network=[listed.host])
        visit(page, link, f"sessions/{session.id}")
        session.send_tools({"look_up": lambda word: word.upper()})
        session.run(f"{SHOW}\nprint(look_up('tea'))\nshow('png', {picture.getvalue()!r})\n6 * 7")
        session.run(f"import urllib.request\nurllib.request.urlopen({unlisted.url!r})")
    expect(page.get_by_role("region", name="Use")).to_contain_text(re.compile(r"Memory[\d.]+ MiB of 1 GiB"))
    session.exec("echo $((6 * 7)) >&2; exit 3")
    session.install_packages(["tabulate"])
    session.checkpoint()
    session.run("import os\nos._exit(9)")
    session.run("'again'")
    session.close()

    for _ in ("live", "from the history"):
        first = entry(page, "Step 1").first
        expect(first.locator(".keyword").first).to_have_text("def")
        expect(first.locator(".output")).to_have_text("TEA")
        expect(first.locator(".value")).to_have_text("42")
        expect(first.locator(".calls li")).to_have_text(re.compile(r"look_up.*\d m?s"))
        expect(first.get_by_role("img")).to_have_js_property("naturalWidth", 30)
        expect(entry(page, "Command").locator(".stderr")).to_have_text("42")
        expect(entry(page, "Step 2").locator(".error")).to_contain_text("urlopen")
        expect(page.locator("article header")).to_contain_text(
            [
                "Session started",
                "Step 1Done",
                "Step 2Failed",
                f"Host refused{unlisted.host}",
                "CommandExit 3",
                re.compile("Packages installed.*tabulate"),
                "Checkpoint created",
                "Step 3Sandbox lost",
                "Sandbox replaced",
                "Step 1Donegeneration 2",
                "Session ended",
            ]
        )
        expect(page.locator(".title")).to_contain_text("Ended")
        page.reload()


def test_nothing_from_a_sandbox_or_a_label_runs_or_calls_out(page, link, start):
    session = start(labels={MARKUP: f"\u202e{MARKUP}"})
    with Site("outside") as outside:
        script = f"<script>top.ran = 1; document.body.append('RAN'); fetch('{outside.url}')</script>"
        svg = f'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9">{script}</svg>'
        html = (
            f"<p>a table</p><link rel=preconnect href={outside.url}><img src={outside.url} "
            f"onerror=document.body.append('RAN')><a href={outside.url}>a link</a>"
            f"<meta http-equiv=refresh content='0;url={outside.url}'><iframe src={outside.url}></iframe>"
        )
        session.run(
            f"{SHOW}\nshow('svg', {svg!r})\nshow('html', {html!r})\nshow('html', {script!r})\n"
            f"print({MARKUP!r})\nopen({MARKUP!r}, 'w').close()\nraise ValueError({MARKUP!r})"
        )
        visit(page, link)
        expect(rows(page).first).to_contain_text(f"{MARKUP}=\\u202e{MARKUP}")
        rows(page).first.get_by_role("link").click()
        for part in (".code", ".output", ".error"):
            expect(page.locator(part)).to_contain_text(MARKUP)
        expect(page.locator(".display img")).to_have_js_property("naturalWidth", 9)
        frame = page.frame_locator("iframe")
        frame.get_by_text("a link").click()
        expect(frame.locator("body")).to_have_text("a tablea link")
        with page.expect_download() as saved:
            page.get_by_text("Save this interactive chart").click()
        assert 'sandbox="allow-scripts"' in saved.value.path().read_text()
        sources = [page.locator(f".display {tag}").evaluate("node => node.src") for tag in ("img", "iframe")]
        page.get_by_role("link", name="Files").click()
        expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_be_visible()
        assert page.evaluate("window.ran") is None
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")

        # In a tab of its own, SVG is only saved, and HTML still has no origin.
        with page.expect_download():
            page.evaluate("address => location.assign(address)", sources[0])
        page.goto(sources[1])
        expect(page.locator("body")).to_have_text("a tablea link")
        assert (page.evaluate("origin"), outside.connections) == ("null", 0)


def test_files_are_listed_and_downloaded_even_in_mid_step(page, link, start):
    session, data, name = start(), os.urandom(3 << 20), "a b#?&%é.bin"
    session.write_file(f"out #1/{name}", data)
    with spinning(session):
        visit(page, link, f"sessions/{session.id}")
        expect(page.locator(".output")).to_have_text("spinning")
        page.get_by_role("link", name="Files").click()
        page.get_by_role("link", name="out #1/").click()
        page.reload()
        with page.expect_download() as download:
            button(page, f"Download {name}").click()
        session.exec(["touch", "out #1/two\nlines"])
        expect(page.get_by_role("cell", name="two\\u000alines", exact=True)).to_be_visible()
    assert download.value.path().read_bytes() == data
    assert download.value.suggested_filename.endswith("é.bin")
    session.run("import shutil\nshutil.rmtree('out #1')")
    expect(page.get_by_text("The folder cannot be listed")).to_be_visible()


def test_on_wasm_the_files_are_listed_once_the_step_has_ended(page, link, start, arguments_for):
    arguments_for("wasm")
    session = start(profile="wasm")
    with spinning(session, "open('made.txt', 'w').close()"):
        visit(page, link, f"sessions/{session.id}")
        expect(page.locator(".output")).to_have_text("spinning")
        page.get_by_role("link", name="Files").click()
        expect(page.get_by_text("A step is running")).to_be_visible()
        button(page, "Interrupt").click()
    expect(button(page, "Download made.txt")).to_be_visible()


def test_a_keyboard_can_find_interrupt_and_delete_a_session(page, link, start):
    session = start(labels={"by": "keyboard"})
    with spinning(session) as step:
        visit(page, link)
        expect(rows(page).first).to_contain_text("Running")
        page.keyboard.type("/keyboard")
        expect(rows(page)).to_have_count(1)
        found = rows(page).get_by_role("link")
        eventually(lambda: page.keyboard.press("Tab") or found.evaluate("node => node.matches(':focus')"))
        # A new row above it must not take the focus away.
        start(labels={"by": "keyboard"})
        expect(rows(page)).to_have_count(2)
        page.keyboard.press("Enter")
        expect(page.locator(".output")).to_have_text("spinning")
        expect(button(page, "Interrupt")).to_be_enabled()
        for key in ("Tab", "Tab", "Enter"):
            page.keyboard.press(key)
        expect(entry(page, "Step 1")).to_contain_text("Interrupted")
        assert step.result().error.kind == "interrupted"
    expect(entry(page, "Step interrupted").locator(".took")).to_be_empty()
    expect(button(page, "Interrupt")).to_be_disabled()
    expect(button(page, "Interrupt")).to_be_focused()

    # The first Enter opens the question, whose default is Cancel.
    button(page, "Delete…").press("Enter")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert session.run("6 * 7").value == 42
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(entry(page, "Session ended")).to_contain_text("It was deleted")
    with pytest.raises(SessionNotFoundError):
        session.run("1")
    page.get_by_role("link", name="← Sessions").press("Enter")
    expect(page.get_by_role("searchbox")).to_have_value("keyboard")


def test_the_console_has_only_its_callers_rights(page, link, server, start):
    theirs = start("beta")
    theirs.write_file("private.txt", "text")
    visit(page, link, f"sessions/{theirs.id}")
    expect(page.get_by_text("There is no such session")).to_be_visible()
    with console_of(server.address, server.tokens["ops"]) as admins:
        visit(page, admins, "?tenant=beta&state=idle")
        rows(page).get_by_role("link", name=theirs.id[:8]).click()
        page.get_by_role("link", name="Files").click()
        expect(page.get_by_text("Only the session's own tenant can see its files")).to_be_visible()
        headers = {"Authorization": f"Bearer {admins.partition('=')[2]}"}
        file = f"{admins.partition('#')[0]}api/file?id={theirs.id}&path=private.txt"
        assert page.request.get(file, headers=headers).status == 404


def test_looking_does_not_keep_a_session_alive(page, link, server, start):
    def lease_end():
        with Client(server.address, token=server.tokens["alpha"]) as client:
            return next(one for one in client.list_sessions() if one.id == session.id).expire_time

    session = start()
    session.write_file("a.txt", "text")
    before = lease_end()
    visit(page, link, f"sessions/{session.id}/files")
    expect(page.get_by_role("region", name="Session")).to_contain_text(re.compile(r"Age([2-9]s|\d\ds|\d+m)"))
    button(page, "Refresh").click()
    with page.expect_download():
        button(page, "Download a.txt").click()
    assert abs(lease_end().ToMilliseconds() - before.ToMilliseconds()) < 500


def test_a_narrow_dark_window_needs_no_sideways_scrolling(page, link, start):
    def ground():
        return page.evaluate("getComputedStyle(document.documentElement).backgroundColor")

    session = start(labels={"k" * 128: "v" * 128})
    session.run(f"print({'x' * 500!r})\nopen({'n' * 200!r}, 'w').close()")
    page.set_viewport_size({"width": 360, "height": 700})
    views = {"": ".label", f"sessions/{session.id}": ".output", f"sessions/{session.id}/files": ".files td"}
    for address, content in views.items():
        visit(page, link, address)
        expect(page.locator(content).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light = ground()
    page.emulate_media(color_scheme="dark")
    assert ground() != light
    button(page, "Theme: auto").click()
    page.reload()
    assert ground() == light


def test_a_long_timeline_follows_its_end_and_drops_its_start(page, link, start):
    session = start()
    for _ in range(505):
        session.run("pass")
    visit(page, link, f"sessions/{session.id}")
    expect(page.locator("article").last).to_contain_text("Step 505Done")
    button(page, "Follow ↓").click()
    session.run("print('line\\n' * 99 + '\\x1b[31m10%\\r100%')")
    expect(page.locator(".output")).to_have_text("line " * 99 + "100%")
    expect(page.locator("article").last).to_be_in_viewport(ratio=0.9)
    expect(page.locator("article")).to_have_count(500)


def test_a_thousand_sessions_take_one_page_of_rows_and_are_all_found(page):
    with crowd(1000) as address, console_of(address) as link:
        visit(page, link)
        expect(page.locator("footer")).to_contain_text("1–50 of 1,000")
        assert page.evaluate("document.querySelectorAll('*').length") < 1500
        button(page, "Memory").click()
        expect(rows(page).first).to_contain_text("999 MiB")
        button(page, "Next").click()
        page.reload()
        expect(rows(page).first).to_contain_text("949 MiB")
        page.get_by_role("searchbox").fill("job-0-of")
        expect(rows(page)).to_have_text([re.compile("^00000000")])


def test_the_command_outlasts_its_server_which_shows_no_code_by_default(page, tmp_path):
    with (
        ServerProcess(tmp_path, 'profiles.process.backend = "process"') as server,
        started("console", "--server", server.address) as command,
    ):
        link = command.stdout.readline().decode().strip()
        page.goto(link.partition("#")[0])
        expect(page.get_by_role("alert")).to_contain_text("needs the console's link")
        page.goto(link)
        expect(page.locator(".empty")).to_contain_text(re.compile("No sessions yet.*sandgate run"))
        button(page, "Check unused profiles").click()
        expect(page.get_by_role("region", name="Profiles")).to_contain_text("processReady")
        server.stop(signal.SIGKILL)
        expect(page.get_by_role("alert")).to_contain_text("The server is away")
        server.start()
        with Client(server.address) as client, client.create_session(progress=False) as session:
            session.run("print('private')\nraise ValueError('private')")
            rows(page).get_by_role("link").click()
            expect(page.get_by_role("alert")).to_be_empty()
            expect(entry(page, "Step 1")).to_contain_text("Failed")
            expect(page.get_by_text("telemetry.watch_content")).to_be_visible()
            assert "private" not in page.content()
            command.send_signal(signal.SIGINT)
            assert (command.wait(), command.stderr.read()) == (130, b"")
        expect(page.get_by_role("alert")).to_contain_text("The console is not answering")


def test_a_program_prints_one_link_and_takes_its_console_with_it(page):
    def run(code):
        print(code, file=program.stdin, flush=True)
        return program.stdout.readline()

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | {"SANDGATE_CONSOLE": "1"}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], env=env, text=True, **pipes) as program:
        try:
            assert run("print(6 * 7)") == "42\n"
            page.goto(re.fullmatch(r"sandgate: The console is at (\S+)\n", program.stderr.readline())[1])
            rows(page).get_by_role("link").click()
            expect(page.locator(".code")).to_have_text("print(6 * 7)")
            children = {child.cmdline()[3]: child for child in psutil.Process(program.pid).children()}
            embedded = children["executor_server.app.embedded"]
            embedded.terminate()
            eventually(lambda: has_ended(embedded.pid))
            assert run("print('anew')") == "anew\n"
            page.get_by_role("link", name="← Sessions").click()
            rows(page).get_by_role("link").click()
            expect(page.locator(".output")).to_have_text("anew")
        finally:
            program.kill()
        expect(page.get_by_role("alert")).to_contain_text("The console is not answering")
        assert program.stderr.read() == ""
