"""Keeps finished jobs in the database and out of memory, and limits how much they keep."""

import asyncio
import contextlib
import json
import logging
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from paceline.backends.standalone.archive_table import Archived
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.database import Database
from paceline.controller.workqueue import MAX_SLEEP_SECONDS
from paceline.home import Home
from paceline.json_types import Json
from paceline.supervisor.output.logfile import bytes_in, discard

log = logging.getLogger(__name__)
_PAUSE_SECONDS = 1.0  # so that a burst of endings costs one look at the limits
_SETTING = "keeping"


@dataclass(frozen=True)
class Limits:
    jobs: int = 20_000
    log_bytes: int = 10 << 30


class Archive:
    def __init__(
        self, home: Home, database: Database, remove: Callable[[str, tuple[str, str]], None]
    ) -> None:
        """`remove` deletes all that is stored of a job, given its uid and its key."""
        self._home, self._database, self._remove = home, database, remove
        self.limits = Limits(**json.loads(database.setting(_SETTING) or "{}"))
        # So that all requests about one job at one time share one object.
        self._in_use: WeakValueDictionary[str, CachedJob] = WeakValueDictionary()
        self._changed = asyncio.Event()
        self._cleaner: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Returns once no job is left whose time ran out while there was no controller."""
        with contextlib.suppress(sqlite3.Error):
            await self._expire()
        self._cleaner = asyncio.create_task(self._clean())

    def close(self) -> None:
        if self._cleaner:
            self._cleaner.cancel()

    def configure(self, changes: Json) -> None:
        if not changes:
            return
        chosen = json.loads(self._database.setting(_SETTING) or "{}") | changes
        limits = Limits(**chosen)
        self._database.set_setting(_SETTING, json.dumps(chosen))
        self.limits = limits
        self._changed.set()

    def describe(self) -> Json:
        return {"keepJobs": self.limits.jobs, "keepLogBytes": self.limits.log_bytes}

    def add(self, cached: CachedJob) -> None:
        view, ended = cached.view(), cached.status.completion_time or cached.created
        lifetime = cached.job.spec.run_policy.ttl_seconds_after_finished
        row = Archived(
            uid=cached.uid,
            namespace=cached.job.namespace,
            name=cached.job.name,
            created=cached.created,
            ended=ended,
            expires=None if lifetime is None else ended + lifetime,
            phase=cached.status.phase.value,
            log_bytes=bytes_in(self._home.log_folder(cached.uid)),
            brief=_compact(_brief(view)),
            view=_compact(view),
        )
        self._database.finished.add(row)
        self._in_use[cached.uid] = cached
        self._changed.set()

    def find(self, key: tuple[str, str]) -> CachedJob | None:
        if (uid := self._database.finished.uid_of(key)) is None:
            return None
        if (cached := self._in_use.get(uid)) is None:
            cached = self._in_use[uid] = CachedJob.load(self._database.job(uid))
        return cached

    def phases(self) -> Counter[str]:
        return Counter(self._database.finished.phases())

    async def _clean(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            self._changed.clear()
            delay = MAX_SLEEP_SECONDS
            try:
                await self._expire()
                await self._enforce_limits()
                if (expiry := self._database.finished.next_expiry()) is not None:
                    delay = min(delay, expiry - time.time() - _PAUSE_SECONDS)
            except sqlite3.Error as error:
                log.warning("cannot remove finished jobs: %s", error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), delay)

    async def _expire(self) -> None:
        for uid in self._database.finished.expired(time.time()):
            await self._delete(uid, "its time to live is over")

    async def _enforce_limits(self) -> None:
        count = self.limits.jobs
        for uid in self._database.finished.beyond_count(count):
            await self._delete(uid, f"only the latest {count} finished jobs are kept")
        why = "its output is gone: only the latest finished jobs keep theirs (see --keep-logs)"
        for uid in self._database.finished.beyond_bytes(self.limits.log_bytes):
            if key := await self._key_if_unwatched(uid):
                discard(self._home.log_folder(uid), why)
                self._database.finished.note_logs_gone(uid)
                log.info("%s/%s: %s", *key, why)

    async def _delete(self, uid: str, why: str) -> None:
        if key := await self._key_if_unwatched(uid):
            self._remove(uid, key)
            log.info("%s/%s: deleted: %s", *key, why)
            if cached := self._in_use.get(uid):
                cached.deleted = True
                cached.notify()

    async def _key_if_unwatched(self, uid: str) -> tuple[str, str] | None:
        """Lets the event loop run, and returns the job's key unless a client watches the job."""
        await asyncio.sleep(0)
        if (cached := self._in_use.get(uid)) and cached.watchers:
            self._changed.set()  # a client that follows the output must get its end
            return None
        return self._database.finished.key_of(uid)


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _brief(view: Json) -> Json:
    """Returns the fields that a table of jobs and a label selector need."""
    metadata, status = view["metadata"], view["status"]
    named = ("name", "namespace", "uid", "creationTimestamp", "labels")
    shown = ("phase", "message", "round", "counts", "roles", "progress")
    return {
        "kind": view["kind"],
        "metadata": {key: metadata[key] for key in named if key in metadata},
        "spec": {"framework": view["spec"]["framework"]},
        "status": {key: status[key] for key in shown if key in status} | {"grant": {"devices": {}}},
    }
