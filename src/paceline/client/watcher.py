"""Watches jobs: from a thread, or as a sequence of changes."""

import contextlib
import queue
import threading
from collections.abc import Iterable, Iterator

from paceline.client.base import Client, Job
from paceline.client.selectors import Selects
from paceline.json_types import Json

POLL_SECONDS = 0.05  # between two reads of the output of a job that is watched
Change = tuple[Job, bool]  # with whether it has been deleted


class Watcher:
    """Watches one job from a thread, so that the caller can do other work and can time out."""

    def __init__(self, client: Client, job: Job) -> None:
        self.job = job
        self.deleted = False
        self.incidents: list[Json] = []  # for the caller to take
        self._updates: queue.SimpleQueue[Json | Exception] = queue.SimpleQueue()
        self._stop = threading.Event()
        threading.Thread(target=self._watch, args=(client,), daemon=True).start()

    def advance(self, timeout: float | None) -> bool:
        """Applies the next change, and returns False if none comes in time. No state is skipped."""
        with contextlib.suppress(queue.Empty):
            update = self._updates.get(timeout=timeout)
            if isinstance(update, Exception):
                raise update
            self.job, self.deleted = update["job"], update["deleted"]
            self.incidents += update["incidents"]
            return True
        return False

    def close(self) -> None:
        """Ends the thread and its connection. A long-running program must call this."""
        self._stop.set()

    def _watch(self, client: Client) -> None:
        try:
            for update in client.watch(self.job, self._stop):
                self._updates.put(update)
        except Exception as error:
            self._updates.put(error)


def changes_of(client: Client, job: Job) -> Iterator[Change]:
    """Yields the job as it is, and then each change until it is deleted."""
    yield job, False
    for update in client.watch(job):
        if update["deleted"] or update["job"] != job:
            yield (job := update["job"]), update["deleted"]


def changes_by_name(client: Client, job: Job) -> Iterator[Change]:
    """Follows the job, and then each job that takes its name. Ends with NotFoundError."""
    while True:
        yield from changes_of(client, job)
        job = client.get(job["metadata"]["name"])


def changes_in(listings: Iterable[list[Job]], selects: Selects) -> Iterator[list[Change]]:
    """Yields, for each listing, how it differs from the previous listing."""
    seen: dict[str, Job] = {}
    for jobs in listings:
        present = {job["metadata"]["uid"]: job for job in jobs}
        gone = [(job, True) for uid, job in seen.items() if uid not in present]
        chosen = {uid: job for uid, job in present.items() if selects(job)}
        changed = [(job, False) for uid, job in chosen.items() if seen.get(uid) != job]
        seen = chosen
        yield gone + changed
