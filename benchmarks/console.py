"""How quick the console's overview is with few sessions and with many, in a real browser."""

from __future__ import annotations

import argparse
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.support import measuring
from benchmarks.support.measuring import heading, row, summary
from executor_api.v1.session_pb2 import CreateSessionRequest
from sandgate import Client
from tests.browser.consoles import chromium, console_of, crowd

RUNS = 15
# Each gives milliseconds. Reading a height makes the browser lay the page out.
REFRESH = """async () => {
  const { ask } = await import("./api.js"), began = performance.now();
  await ask("overview");
  return performance.now() - began;
}"""
SEARCH = """text => {
  const field = document.querySelector("input"), began = performance.now();
  field.value = text;
  field.dispatchEvent(new Event("input"));
  document.body.offsetHeight;
  return performance.now() - began;
}"""


def measure(page: Any, link: str, sessions: int, kind: str) -> None:
    def load() -> None:
        page.reload()
        page.locator("footer", has_text=f" of {sessions:,}").wait_for()

    page.goto(link)
    loads = measuring.repeat(load, RUNS)
    refreshes = [page.evaluate(REFRESH) / 1000 for _ in range(RUNS)]
    searches = [page.evaluate(SEARCH, str(run % 10)) / 1000 for run in range(RUNS)]
    page.evaluate(SEARCH, "")
    elements = page.evaluate("document.querySelectorAll('*').length")
    row(f"{sessions:,}, {kind}", summary(loads), summary(refreshes), summary(searches), f"{elements:,}")
    page.goto("about:blank")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, nargs="+", default=[100, 1000], help="in rising order")
    sizes = parser.parse_args().sessions
    heading("The console", "Sessions", "Load, ms", "Refresh, ms", "Search, ms", "Elements")
    with (
        measuring.shared_server('profiles.native.backend = "native"') as server,
        Client(server.address) as client,
        console_of(server.address) as link,
        chromium() as browser,
    ):

        def start(number: int) -> None:
            # Not `create_session`, whose thread for each lease would share the console's process.
            request = CreateSessionRequest(labels={"job": str(number)})
            client.connection.call_once("CreateSession", request, 300)

        page = browser.new_page()
        for size in (100, 1000):
            with crowd(size) as address, console_of(address) as other_link:
                measure(page, other_link, size, "listed with no sandbox")
        for have, wanted in zip([0, *sizes], sizes, strict=False):
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(start, range(have, wanted)))
            measure(page, link, wanted, "native")


if __name__ == "__main__":
    main()
