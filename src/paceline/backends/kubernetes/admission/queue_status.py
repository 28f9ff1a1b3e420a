"""Publishes the state of the queues, for users who may not read nodes or other namespaces.

The status of each Queue has its usage. Each namespace gets the whole report, with the places of its
own jobs only, as a record of its oldest unfinished job. So a moving queue costs one write for each
namespace, and not one for each job.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from paceline.backends.kubernetes.admission.cluster_cache import ClusterCache
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.store import ClusterRecords
from paceline.controller.admission import AdmissionDriver
from paceline.controller.backend import StoredJob
from paceline.controller.queue_report import QueueReport
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.kube.resources import QUEUES

log = logging.getLogger(__name__)
_REST_SECONDS, _REST_FACTOR = 1.0, 10
_ESTIMATE_SECONDS = 30.0  # between two estimates, when nothing else has changed
_DRIFT = 0.1  # an estimate is written again only if it moves by this share of the wait
_MAX_JOBS = 5000  # in one record


class QueueStatusPublisher:
    def __init__(self, context: Context, driver: AdmissionDriver, cluster: ClusterCache) -> None:
        self._api, self._leads = context.api, context.leads
        self._driver, self._cluster = driver, cluster
        self._starts: dict[str, float] = {}
        self._written: dict[str, Json] = {}  # by the uid of the queue or the job

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._driver.reported.wait(), _ESTIMATE_SECONDS)
            self._driver.reported.clear()
            began = time.process_time()
            try:
                if self._driver.report and self._leads():
                    await self._publish(self._driver.report)
            except Exception:
                log.exception("cannot publish the queues")
            await asyncio.sleep(
                min(_REST_SECONDS + _REST_FACTOR * (time.process_time() - began), 30)
            )

    async def _publish(self, report: QueueReport) -> None:
        now, before = time.time(), self._starts
        self._starts = {
            uid: old if abs((old := before.get(uid, 0)) - new) < _DRIFT * (new - now) else new
            for uid, new in (await report.estimate_starts()).items()
        }
        whole = report.dump(self._starts, self._cluster.catalog.invalid)
        written, self._written = self._written, {}
        rows = {row["name"]: row for row in whole["queues"]}
        for queue in self._cluster.queues:
            row = rows.get(queue.name, {"problem": queue.problem})
            with self._writing(queue.uid, row):
                if row != written.get(queue.uid):
                    patch = [{"op": "add", "path": "/status", "value": row}]
                    await self._api.patch(
                        QUEUES, None, queue.name, patch, "json", subresource="status"
                    )
        for jobs in self._by_namespace().values():
            oldest = min(jobs, key=lambda job: (int(job.created), job.job.name))
            if oldest.uid not in self._driver.states:
                continue  # it has been deleted during an earlier write
            owner = Owner(oldest.job.namespace, oldest.job.name, oldest.uid)
            uids = [job.uid for job in jobs if job.uid in whole["jobs"]]
            uids.sort(key=lambda uid: whole["jobs"][uid].get("place", 0))
            record = whole | {"jobs": {uid: whole["jobs"][uid] for uid in uids[:_MAX_JOBS]}}
            with self._writing(owner.uid, record):
                if record != written.get(owner.uid):
                    await ClusterRecords(self._api, owner).save("queues", record)

    @contextlib.contextmanager
    def _writing(self, uid: str, body: Json) -> Iterator[None]:
        """Remembers a successful write. A failed write is repeated later, and blocks no other."""
        with contextlib.suppress(ApiError):
            yield
            self._written[uid] = body

    def _by_namespace(self) -> dict[str, list[StoredJob]]:
        found: dict[str, list[StoredJob]] = {}
        for job in (state.job for state in self._driver.states.values()):
            if not (job.status.final or job.plan.requests.delete):
                found.setdefault(job.job.namespace, []).append(job)
        return found
