"""Polls every job many times per second, and checks each status against the previous status."""

import contextlib
import threading
import time
from collections.abc import Iterator

from chaos import invariants
from chaos.invariants import Json
from chaos.site import Site
from chaos.tally import Tally
from chaos.waiting import until
from paceline import PacelineError


class Watch:
    def __init__(self, site: Site, tally: Tally) -> None:
        self._site, self._tally = site, tally
        self._statuses: dict[str, Json] = {}
        self._asked = 0.0  # when the request for those was sent
        self.error = ""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Polls in the background. Locally, this also starts the next controller."""
        over = threading.Event()

        def follow() -> None:
            while not over.wait(0.2 if self._site.on_cluster else 0.06):
                try:
                    self._look()
                except (PacelineError, OSError) as error:
                    self.error = str(error)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join(10)

    def catch_up(self) -> None:
        now = time.monotonic()
        until(lambda: self._asked > now, "a list of the jobs")

    def status(self, uid: str) -> Json | None:
        return self._statuses.get(uid)

    def _look(self) -> None:
        asked, statuses = time.monotonic(), {}
        for job in self._site.client.list():
            status = statuses[job.uid] = job.raw["status"]
            before = self._statuses.get(job.uid, status)
            self._tally.broken(job.name, *invariants.of_change(before, status))
            if job.raw["spec"]["framework"] == "generic":
                self._tally.broken(job.name, *invariants.of_counting(status))
            if _summary(status) != _summary(before):
                self._tally.write(job.name, _summary(status))
        self._statuses, self._asked, self.error = statuses, asked, ""


def _summary(status: Json) -> str:
    counts = "/".join(str(status["counts"][kind]) for kind in invariants.KINDS)
    return f"  {status['phase']} in round {status['round']}, {counts}: {status['message']}"
