"""The job store of a standalone controller: an SQLite database, and its live jobs in memory."""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Sequence

from paceline.api.manifest import Job
from paceline.api.status import Phase, Status
from paceline.api.submission import Requests
from paceline.backends.local.check import check_size
from paceline.backends.local.code import LocalCode
from paceline.backends.standalone.archive import Archive
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.database import Database
from paceline.backends.standalone.listing import Listing
from paceline.backends.standalone.scale_requests import Key, ScaleRequests
from paceline.controller.backend import Conflict, Records, StoredJob
from paceline.controller.workqueue import JobQueue
from paceline.errors import PacelineError
from paceline.home import Home
from paceline.json_types import Json
from paceline.lifecycle import scale_requests
from paceline.lifecycle.inputs import Replica

_WATCHER_SECONDS = 0.25
JobChange = tuple[CachedJob, Job, Requests]


class SqliteStore:
    """Implements `JobStore`, and the writes that users ask for."""

    check_size = staticmethod(check_size)

    def __init__(
        self,
        home: Home,
        database: Database,
        queue: JobQueue,
        track: Callable[[StoredJob], None],
        delete_files: Callable[[str], None],
    ) -> None:
        """`track` is the admitter's method. `delete_files` gets the uid of a deleted job."""
        self._database, self._queue = database, queue
        self._track, self._delete_files = track, delete_files
        self.jobs: dict[str, CachedJob] = {}  # by uid; all but the archived jobs
        self._by_name: dict[Key, CachedJob] = {}
        self.archive = Archive(home, database, self._erase)
        self.listing = Listing(self.archive, self.jobs)
        self.code = LocalCode(home)
        self.scale_requests = ScaleRequests(database)

    def load(self) -> None:
        for stored in self._database.jobs():
            self._cache(CachedJob.load(stored))
        self.code.load(self.jobs)

    def find(self, key: Key) -> CachedJob | None:
        return self._by_name.get(key) or self.archive.find(key)

    def phases(self) -> Counter[str]:
        live = Counter(cached.status.phase.value for cached in self.jobs.values())
        return self.archive.phases() + live

    def save(self, changes: Sequence[JobChange]) -> None:
        """Creates or updates all of the jobs, or none of them."""
        with self._database.transaction():
            for cached, job, requests in changes:
                submission = vars(cached.submission)
                self._database.save_job(
                    cached.uid, cached.created, job.dump(), submission, requests.dump()
                )
        for cached, job, requests in changes:
            is_new = cached.uid not in self.jobs
            cached.update(job, requests, cached.scale_requests)
            self._cache(cached)
            self._notify(cached, is_new=is_new)
        self._database.sync()

    def refresh_scale_requests(self) -> list[str]:
        """Hands new and deleted scale requests to their jobs, and returns the jobs' uids."""
        requests = self.scale_requests
        changed = [c for c in self.jobs.values() if c.scale_requests != requests.queue_of(c.key)]
        for cached in changed:
            self._cache(cached)
        archived = [c for c in map(self.archive.find, requests.awaited_jobs()) if c]
        if archived:
            self.save([(cached, cached.job, cached.requests) for cached in archived])
        return [cached.uid for cached in (*changed, *archived)]

    def phase(self, uid: str) -> Phase | None:
        return self.jobs[uid].status.phase if uid in self.jobs else None

    async def read(self, uid: str) -> StoredJob | None:
        return self.jobs[uid].stored() if uid in self.jobs else None

    async def write_status(self, job: StoredJob, status: Status) -> None:
        """Never raises Conflict, because the state directory's lock allows one controller."""
        cached, before = self.jobs[job.uid], job.status
        if status != before:
            is_incident = status.counts != before.counts
            self._database.save_status(job.uid, status.dump(), new_incident=is_incident)
            cached.status = status
            self._notify(cached)
            if status.final and not before.final:
                self._database.sync()
                self._enqueue(cached)  # one more reconcile releases its capacity
        # The token changes only between two rounds, so the ranks of one round have the same code.
        self.code.follow(job.uid, status.internal.restart, cached.requests.restart)

    async def write_requests(self, job: StoredJob, requests: Requests) -> None:
        cached = self.jobs.get(job.uid)
        if cached is None or (cached.job, cached.requests) != (job.job, job.plan.requests):
            raise Conflict
        self.save([(cached, cached.job, requests)])

    async def delete(self, job: StoredJob) -> None:
        cached = self.jobs[job.uid]
        if cached.watchers and not cached.requests.delete:
            # With a short time to live, `run` would otherwise lose the end of the output.
            self._queue.add_after(job.uid, _WATCHER_SECONDS)
            return
        self._erase(job.uid, cached.key)
        self._uncache(cached, is_deleted=True)
        cached.deleted = True
        cached.notify()

    def records(self, uid: str) -> Records:
        return _Records(self._database, uid)

    def show_error(self, uid: str, error: str) -> None:
        if (cached := self.jobs.get(uid)) and cached.error != error:
            cached.error = error
            self._notify(cached)

    def reconciled(self, job: StoredJob, replicas: Sequence[Replica]) -> None:
        cached = self.jobs[job.uid]
        self._update_scale_requests(cached)
        if cached.is_over and job.uid not in self._queue:
            self.code.drop(job.uid)
            self.archive.add(cached)
            self._uncache(cached, is_deleted=False)

    def _update_scale_requests(self, cached: CachedJob) -> None:
        pending, progress = cached.scale_requests, cached.requests.scaling
        for request in pending:
            status = scale_requests.status_of(
                request, pending, cached.status, progress, time.time()
            )
            if status != request.status:
                self.scale_requests.note(request, status)
        if pending != self.scale_requests.queue_of(cached.key):
            self._database.sync()
            self._cache(cached)

    def _notify(self, cached: CachedJob, *, is_new: bool = False) -> None:
        self.listing.note(cached.uid, is_new=is_new)
        cached.notify()

    def _cache(self, cached: CachedJob) -> None:
        cached.update(cached.job, cached.requests, self.scale_requests.queue_of(cached.key))
        self.jobs[cached.uid] = self._by_name[cached.key] = cached
        self._enqueue(cached)

    def _enqueue(self, cached: CachedJob) -> None:
        """Tells the admitter at once, so that one pass sees all jobs that are saved together."""
        self._track(cached.stored())
        self._queue.add(cached.uid)

    def _uncache(self, cached: CachedJob, *, is_deleted: bool) -> None:
        del self.jobs[cached.uid], self._by_name[cached.key]
        self._queue.remove(cached.uid, is_deleted=is_deleted)

    def _erase(self, uid: str, key: Key) -> None:
        self.code.drop(uid)
        self._delete_files(uid)
        self.scale_requests.delete(self.scale_requests.queue_of(key))
        self._database.delete_job(uid)
        self.listing.note(uid, is_gone=True)


class _Records:
    seconds_between_writes = 2.0

    def __init__(self, database: Database, uid: str) -> None:
        self._database, self._uid = database, uid

    async def load(self, name: str) -> Json | None:
        return self._database.record(self._uid, name)

    async def save(self, name: str, body: Json) -> None:
        try:
            self._database.save_record(self._uid, name, body)
        except sqlite3.Error as error:
            raise PacelineError(f"cannot store the job's {name}: {error}") from None
