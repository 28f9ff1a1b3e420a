"""Polls every job many times per second, and checks each status against the previous status."""

import contextlib
import threading
import time
from collections.abc import Iterator

from chaos import invariants
from chaos.backend import Backend
from chaos.invariants import Json
from chaos.results import Results
from chaos.waiting import until
from paceline import PacelineError


class Poller:
    def __init__(self, backend: Backend, results: Results) -> None:
        self._backend, self._results = backend, results
        self._statuses: dict[str, Json] = {}
        self._asked = 0.0  # when the request for the statuses was sent
        self.error = ""
        self.fallbacks: dict[tuple[str, int], str] = {}  # the reasons, by job and round

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Polls in the background. Locally, this also starts the next controller."""
        over = threading.Event()

        def follow() -> None:
            while not over.wait(0.2 if self._backend.on_cluster else 0.06):
                try:
                    self._poll()
                except (PacelineError, OSError) as error:
                    self.error = str(error)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join(10)

    def wait_for_poll(self) -> None:
        now = time.monotonic()
        until(lambda: self._asked > now, "a list of the jobs")

    def status(self, uid: str) -> Json | None:
        return self._statuses.get(uid)

    def _poll(self) -> None:
        asked, statuses = time.monotonic(), {}
        for job in self._backend.client.list():
            status = statuses[job.uid] = job.raw["status"]
            before = self._statuses.get(job.uid, status)
            self._results.add_violations(job.name, *invariants.of_change(before, status))
            if "fallback" in (incident := status.get("incident", {})):
                self.fallbacks[job.uid, incident["round"]] = incident["fallback"]
            if job.raw["spec"]["framework"] == "generic":
                self._results.add_violations(job.name, *invariants.of_counting(status))
            if _summary(status) != _summary(before):
                self._results.write(job.name, _summary(status))
        self._statuses, self._asked, self.error = statuses, asked, ""


def _summary(status: Json) -> str:
    counts = "/".join(str(status["counts"][kind]) for kind in invariants.KINDS)
    return f"  {status['phase']} in round {status['round']}, {counts}: {status['message']}"
