"""Follows the list of jobs, and keeps their rows with revisions so that a page gets changes."""

import os
import threading
import time
from collections import OrderedDict

from paceline.client.base import Client, Job, current_progress, replica_counts
from paceline.errors import PacelineError
from paceline.json_types import Json

_MESSAGE_CHARACTERS = 240
_REMOVALS_KEPT = 4096
_RETRY_SECONDS = 2.0


class Feed:
    """Follows the jobs from one thread, however many pages are open."""

    def __init__(self, client: Client, *, all_namespaces: bool) -> None:
        """Lists the jobs, or raises an error. After a later error it tries again."""
        self._client, self._everywhere = client, all_namespaces
        self._listings = client.listings(all_namespaces=all_namespaces)
        self.jobs: list[Job] = next(self._listings)
        self.trouble = ""  # why they may be out of date
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        while True:
            try:
                for jobs in self._listings:
                    self.jobs, self.trouble = jobs, ""
            except PacelineError as error:
                self.trouble = str(error)
            except Exception as error:  # the page must say that the list is no longer updated
                self.trouble = repr(error)
            time.sleep(_RETRY_SECONDS)
            self._listings = self._client.listings(all_namespaces=self._everywhere)


def row_of(job: Job, queue: str | None = None) -> Json:
    """Returns the job's row. `queue` is the queue that the scheduler uses for it."""
    metadata, status = job["metadata"], job["status"]
    progress, (active, desired) = status.get("progress", {}), replica_counts(job)
    return {
        **{field: metadata[field] for field in ("uid", "namespace", "name", "labels")},
        **{field: status[field] for field in ("phase", "reason", "round", "counts")},
        **{field: progress.get(field) for field in ("step", "total", "stride")},
        "created": metadata["creationTimestamp"],
        "message": status["message"][:_MESSAGE_CHARACTERS],
        "queue": queue or status["grant"].get("queue") or job["spec"].get("queue", ""),
        "active": active,
        "desired": desired,
        "rate": current_progress(job).get("rate"),
        "stepped": progress.get("time"),
    }


class Rows:
    def __init__(self) -> None:
        self._epoch = os.urandom(4).hex()
        self._revision = 0
        self._floor = 0  # removals up to here are forgotten
        self._jobs: dict[str, Job] = {}
        self._queues: dict[str, str] = {}
        self._rows: dict[str, tuple[int, Json]] = {}
        self._removed: OrderedDict[str, int] = OrderedDict()

    def update(self, jobs: list[Job]) -> None:
        """Updates the rows. An unchanged job is usually the same object, and costs nothing."""
        before, self._jobs = self._jobs, {job["metadata"]["uid"]: job for job in jobs}
        for uid, job in self._jobs.items():
            if before.get(uid) is not job:
                self._write(uid)
        for uid in before.keys() - self._jobs.keys():
            self._revision += 1
            self._removed[uid] = self._revision
            del self._rows[uid]
        while len(self._removed) > _REMOVALS_KEPT:
            self._floor = self._removed.popitem(last=False)[1]

    def set_queues(self, queues: dict[str, str]) -> None:
        before, self._queues = self._queues, queues
        for uid in self._jobs:
            if before.get(uid) != queues.get(uid):
                self._write(uid)

    def since(self, cursor: str) -> Json:
        """Returns the changes since the answer with this cursor, or else the `whole` list."""
        epoch, _, number = cursor.partition(".")
        known = epoch == self._epoch and number.isdecimal() and len(number) < 20
        whole = not (known and self._floor <= int(number) <= self._revision)
        seen = 0 if whole else int(number)
        return {
            "cursor": f"{self._epoch}.{self._revision}",
            "whole": whole,
            "rows": [row for revision, row in self._rows.values() if revision > seen],
            "removed": [] if whole else [uid for uid, at in self._removed.items() if at > seen],
        }

    def _write(self, uid: str) -> None:
        row = row_of(self._jobs[uid], self._queues.get(uid))
        if uid not in self._rows or self._rows[uid][1] != row:
            self._revision += 1
            self._rows[uid] = self._revision, row
            self._removed.pop(uid, None)
