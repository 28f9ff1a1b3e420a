"""Makes docs/guides/dashboard.png: a real DDP job that recovers from a hang, a resize and a kill.

Usage: python -m bench.screenshot
"""

import contextlib
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page

from bench.browser import chromium
from bench.stopwatch import Trial, trial
from paceline.api.commands import InjectFault
from paceline.api.documents import to_yaml
from paceline.api.status import Status
from paceline.client.standalone.client import LocalClient

ROOT = Path(__file__).parents[1]
_PICTURE, _MOST_BYTES = ROOT / "docs/guides/dashboard.png", 200_000
_TRAINING_SECONDS = 25  # in each round
_TIMEOUT_SECONDS = 100
_WORKER = {"replicas": 2, "maxReplicas": 4, "command": ["python", "train.py", "out", "800"]}


def dashboard_of(run: Trial) -> str:
    """Starts the dashboard, and returns its address."""
    server = run.start(["paceline", "dashboard", "--port=0"])
    while not (found := re.search(r"http://\S+", run.output())):
        if server.poll() is not None:
            sys.exit(run.output())
        time.sleep(0.1)
    return found[0]


def _apply(run: Trial, **monitor: int) -> None:
    roles = {"worker": _WORKER | {"workingDir": str(run.folder)}}
    head = {"apiVersion": "paceline.dev/v1", "kind": "PacelineJob", "metadata": {"name": "digits"}}
    # The picture shows the rounds of a job, so each incident must start a round.
    spec = {"framework": "pytorch", "roles": roles, "monitor": {"inPlace": False, **monitor}}
    (path := run.folder / "job.yaml").write_text(to_yaml(head | {"spec": spec}))
    run.paceline("apply", "-f", str(path))


def _train(client: LocalClient, round_: int) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for jobs in client.listings():
        (job,) = (each for each in jobs if each["metadata"]["name"] == "digits")
        steps = Status.load(job["status"]).progress
        if steps and steps.round >= round_ and steps.time > steps.first_time + _TRAINING_SECONDS:
            return
        if time.monotonic() > deadline:
            sys.exit(f"round {round_} did not train: {job['status']}")


@contextlib.contextmanager
def recovered_job() -> Iterator[Page]:
    with trial() as run:
        os.environ["PACELINE_HOME"] = run.env["PACELINE_HOME"]
        shutil.copy(ROOT / "examples/lossless/train.py", run.folder)
        address, client = dashboard_of(run), LocalClient()
        _apply(run)
        try:
            _train(client, 1)
            _apply(run, hangTimeoutSeconds=6)  # only now, since a first start may take longer
            client.send_command(client.get("digits"), InjectFault("worker", "STOP"))
            _train(client, 2)
            run.paceline("scale", "digits", "--replicas=3")
            _train(client, 3)
            client.send_command(client.get("digits"), InjectFault("worker", "KILL"))
            _train(client, 4)
            with chromium() as browser:
                page = browser.new_page(viewport={"width": 1360, "height": 1140})
                page.goto(f"{address}#/jobs/default/digits")
                page.get_by_label("Round", exact=True).select_option("4")
                page.locator(".voice[title$='round 3']").first.wait_for(state="detached")
                page.locator(".why strong").wait_for()
                yield page
        finally:
            run.paceline("delete", "digits", "--force")


def save(page: Page) -> None:
    if path := re.search(r"(?<!\w)/\w+/\S+", page.inner_text("body")):
        sys.exit(f"the page shows the path {path[0]}")
    picture = page.screenshot()
    if len(picture) > _MOST_BYTES:
        sys.exit(f"the picture has {len(picture):,} bytes")
    _PICTURE.write_bytes(picture)


if __name__ == "__main__":
    with recovered_job() as shown:
        save(shown)
