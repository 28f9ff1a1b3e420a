"""Measures the dashboard with 1,000 jobs, and compares it with `paceline get -o json`.

Usage: python -m bench.dashboard
"""

import statistics
import time
from collections.abc import Callable

import psutil
from playwright.sync_api import Page

from bench.browser import chromium
from bench.screenshot import dashboard_of
from bench.stopwatch import trial
from paceline.api.documents import to_yaml

_JOBS, _TRIES, _IDLE_SECONDS = 1000, 5, 10
_FILTER = """text => {
  const input = document.querySelector("input"), began = performance.now();
  input.value = text;
  input.dispatchEvent(new Event("input"));
  document.body.offsetHeight;
  return performance.now() - began;
}"""


def _job(number: int) -> str:
    spec = {"roles": {"worker": {"command": ["true"]}}, "runPolicy": {"suspend": True}}
    head = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob"}
    return to_yaml(head | {"metadata": {"name": f"sweep-{number}"}, "spec": spec})


def _seconds(act: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        act()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(_TRIES))


def _load(page: Page, address: str) -> None:
    page.goto(address)
    page.locator("tbody tr").first.wait_for()


def main() -> None:
    with trial() as run, chromium() as browser:
        (run.folder / "jobs.yaml").write_text("---\n".join(map(_job, range(_JOBS))))
        run.paceline("apply", "-f", str(run.folder / "jobs.yaml"))
        listing = _seconds(lambda: run.paceline("get", "-o", "json"))
        size = len(run.paceline("get", "-o", "json"))
        print(f"paceline get -o json   {listing:.2f} s, {size:,} bytes")
        address, page = dashboard_of(run), browser.new_page()
        load = _seconds(lambda: _load(page, address))
        print(f"opening the page       {load:.2f} s, {load / listing:.2f} times as long")
        typed = statistics.median(page.evaluate(_FILTER, str(digit)) for digit in range(10))
        print(f"a key in the filter    {typed:.0f} ms")
        with page.expect_response("**/api/jobs?*") as update:
            pass
        print(f"an update, no change   {len(update.value.body())} bytes")
        server = psutil.Process(run.launchers[0].pid)
        server.cpu_percent()
        page.wait_for_timeout(_IDLE_SECONDS * 1000)
        memory = server.memory_info().rss >> 20
        print(f"the server, watched    {server.cpu_percent():.1f}% of a core, {memory} MiB")


if __name__ == "__main__":
    main()
