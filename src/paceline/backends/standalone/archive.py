"""Finished jobs, which stay in the store and out of memory, and the limits on what they keep."""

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
from paceline.backends.standalone.database import Json, Store
from paceline.backends.standalone.entry import Entry
from paceline.controller.alarm import MAX_SLEEP_SECONDS
from paceline.home import Home
from paceline.supervisor.logfile import bytes_in, discard

log = logging.getLogger(__name__)
_PAUSE_SECONDS = 1.0  # so that a burst of endings costs one look at the limits
_SETTING = "keeping"
_SPARED = "spared"  # jobs created up to this time were stored before there were limits


@dataclass(frozen=True)
class Limits:
    jobs: int = 20_000
    log_bytes: int = 10 << 30


class Archive:
    def __init__(
        self, home: Home, store: Store, remove: Callable[[str, tuple[str, str]], None]
    ) -> None:
        """`remove` deletes all that is stored of a job, given its uid and its key."""
        self._home, self._store, self._remove = home, store, remove
        self.limits = Limits(**json.loads(store.setting(_SETTING) or "{}"))
        # So that all who watch or steer a job at one time have the same entry.
        self._in_use: WeakValueDictionary[str, Entry] = WeakValueDictionary()
        self._changed = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Returns once no job is left whose time ran out while there was no controller."""
        with contextlib.suppress(sqlite3.Error):
            await self._expire()
        self._keeper = asyncio.create_task(self._keep())

    def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()

    def configure(self, changes: Json) -> None:
        if not changes:
            return
        chosen = json.loads(self._store.setting(_SETTING) or "{}") | changes
        limits = Limits(**chosen)
        with self._store.transaction():
            self._store.set_setting(_SETTING, json.dumps(chosen))
            self._store.set_setting(_SPARED, "")
        self.limits = limits
        self._changed.set()

    def describe(self) -> Json:
        return {"keepJobs": self.limits.jobs, "keepLogBytes": self.limits.log_bytes}

    def add(self, entry: Entry) -> None:
        view, ended = entry.view(), entry.status.completion_time or entry.created
        lifetime = entry.job.spec.run_policy.ttl_seconds_after_finished
        row = Archived(
            uid=entry.uid,
            namespace=entry.job.namespace,
            name=entry.job.name,
            created=entry.created,
            ended=ended,
            expires=None if lifetime is None else ended + lifetime,
            phase=entry.status.phase.value,
            log_bytes=bytes_in(self._home.log_folder(entry.uid)),
            brief=_compact(_brief(view)),
            view=_compact(view),
        )
        self._store.finished.add(row)
        self._in_use[entry.uid] = entry
        self._changed.set()

    def load_the_rest(self) -> list[Entry]:
        """The stored jobs that need a controller. An earlier release's others are archived."""
        rest, spared = [], self._spared()
        with self._store.transaction():
            for stored in self._store.jobs():
                entry = Entry.load(*stored)
                if entry.created <= spared and entry.is_over and not entry.requests.delete:
                    self.add(entry)
                else:
                    rest.append(entry)
        return rest

    def find(self, key: tuple[str, str]) -> Entry | None:
        if (uid := self._store.finished.uid_of(key)) is None:
            return None
        if (entry := self._in_use.get(uid)) is None:
            entry = self._in_use[uid] = Entry.load(*self._store.job(uid))
        return entry

    def phases(self) -> Counter[str]:
        return Counter(self._store.finished.phases())

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            self._changed.clear()
            delay = MAX_SLEEP_SECONDS
            try:
                await self._expire()
                await self._enforce_limits()
                if (expiry := self._store.finished.next_expiry()) is not None:
                    delay = min(delay, expiry - time.time() - _PAUSE_SECONDS)
            except sqlite3.Error as error:
                log.warning("cannot remove finished jobs: %s", error)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), delay)

    async def _expire(self) -> None:
        for uid in self._store.finished.expired(time.time()):
            await self._delete(uid, "its time to live is over")

    async def _enforce_limits(self) -> None:
        count = self.limits.jobs
        for uid in self._store.finished.beyond_count(count, self._spared()):
            await self._delete(uid, f"only the latest {count} finished jobs are kept")
        why = "its output is gone: only the latest finished jobs keep theirs (see --keep-logs)"
        for uid in self._store.finished.beyond_bytes(self.limits.log_bytes, self._spared()):
            if key := await self._turn_of(uid):
                discard(self._home.log_folder(uid), why)
                self._store.finished.note_logs_gone(uid)
                log.info("%s/%s: %s", *key, why)

    async def _delete(self, uid: str, why: str) -> None:
        if key := await self._turn_of(uid):
            self._remove(uid, key)
            log.info("%s/%s: deleted: %s", *key, why)
            if entry := self._in_use.get(uid):
                entry.deleted = True
                entry.announce()

    async def _turn_of(self, uid: str) -> tuple[str, str] | None:
        """Lets all else go first. Returns the job's key, unless it must now be left alone."""
        await asyncio.sleep(0)
        if (entry := self._in_use.get(uid)) and entry.watchers:
            self._changed.set()  # whoever follows its output is to get the end of it
            return None
        return self._store.finished.key_of(uid)

    def _spared(self) -> float:
        return float(self._store.setting(_SPARED) or "-inf")


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _brief(view: Json) -> Json:
    """What a table of jobs and a label selector need."""
    metadata, status = view["metadata"], view["status"]
    named = ("name", "namespace", "uid", "creationTimestamp", "labels")
    shown = ("phase", "message", "round", "counts", "roles", "progress")
    return {
        "kind": view["kind"],
        "metadata": {key: metadata[key] for key in named if key in metadata},
        "spec": {"framework": view["spec"]["framework"]},
        "status": {key: status[key] for key in shown if key in status} | {"grant": {"devices": {}}},
    }
