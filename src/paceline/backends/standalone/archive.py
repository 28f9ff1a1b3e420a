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
        self._query, self._value = database.query, database.value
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
        expires = None if lifetime is None else ended + lifetime
        log_bytes = bytes_in(self._home.log_folder(cached.uid))
        times, texts = (cached.created, ended, expires), (_compact(_brief(view)), _compact(view))
        row = cached.uid, *cached.key, *times, cached.status.phase.value, log_bytes, *texts
        self._query("INSERT INTO archive VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
        self._in_use[cached.uid] = cached
        self._changed.set()

    def find(self, key: tuple[str, str]) -> CachedJob | None:
        uid = self._value("SELECT uid FROM archive WHERE namespace = ? AND name = ?", *key)
        if uid is None:
            return None
        if (cached := self._in_use.get(uid)) is None:
            cached = self._in_use[uid] = CachedJob.load(self._database.job(uid))
        return cached

    def key_of(self, uid: str) -> tuple[str, str] | None:
        rows = self._query("SELECT namespace, name FROM archive WHERE uid = ?", uid)
        return rows[0] if rows else None

    def within(self, namespace: str | None) -> list[tuple[float, str]]:
        """Returns each job's time of creation and uid."""
        query = "SELECT created, uid FROM archive WHERE ? IS NULL OR namespace = ?"
        return self._query(query, namespace, namespace)

    def views(self, uids: list[str], *, brief: bool) -> dict[str, str]:
        """Returns the JSON text of each job, without parsing it."""
        column, marks = "brief" if brief else "view", ",".join("?" * len(uids))
        return dict(self._query(f"SELECT uid, {column} FROM archive WHERE uid IN ({marks})", *uids))

    def phases(self) -> Counter[str]:
        return Counter(dict(self._query("SELECT phase, COUNT(*) FROM archive GROUP BY phase")))

    async def _clean(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            self._changed.clear()
            delay = MAX_SLEEP_SECONDS
            try:
                await self._expire()
                await self._enforce_limits()
                expiry = self._value("SELECT MIN(expires) FROM archive WHERE expires IS NOT NULL")
                if expiry is not None:
                    delay = min(delay, expiry - time.time() - _PAUSE_SECONDS)
            except sqlite3.Error as error:
                log.warning("cannot remove finished jobs: %s", error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), delay)

    async def _expire(self) -> None:
        for (uid,) in self._query("SELECT uid FROM archive WHERE expires <= ?", time.time()):
            await self._delete(uid, "its time to live is over")

    async def _enforce_limits(self) -> None:
        count = self.limits.jobs
        older = self._query("SELECT uid FROM archive ORDER BY ended DESC LIMIT -1 OFFSET ?", count)
        for (uid,) in reversed(older):
            await self._delete(uid, f"only the latest {count} finished jobs are kept")
        why = "its output is gone: only the latest finished jobs keep theirs (see --keep-logs)"
        if (total := self._value("SELECT TOTAL(log_bytes) FROM archive")) <= self.limits.log_bytes:
            return
        logs = self._query("SELECT uid, log_bytes FROM archive WHERE log_bytes > 0 ORDER BY ended")
        for uid, size in logs[:-1]:  # the job that ended last always keeps its output
            if total <= self.limits.log_bytes:
                break
            total -= size
            if key := await self._key_if_unwatched(uid):
                discard(self._home.log_folder(uid), why)
                self._query("UPDATE archive SET log_bytes = 0 WHERE uid = ?", uid)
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
        return self.key_of(uid)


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
