"""Publishes the scheduler's view, for users who may see neither nodes nor other namespaces.

Each Queue's status has its use. The whole, but with the places of one namespace's jobs alone, is a
record of that namespace's oldest unfinished job. So a line that moves costs no write for each job.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from paceline.backends.kubernetes.admission.cluster_cache import Survey
from paceline.backends.kubernetes.admission.state import Case
from paceline.backends.kubernetes.records import ClusterRecords
from paceline.controller.claims import board_of, with_progress
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import QUEUES
from paceline.scheduling.forecast import estimate_starts
from paceline.scheduling.model import Claim, Outcome, Settings, Site

log = logging.getLogger(__name__)
_REST_SECONDS, _REST_FACTOR = 1.0, 10
_ESTIMATE_SECONDS = 30.0  # between two estimates, when nothing else has changed
_DRIFT = 0.1  # of the wait, by which an estimate must move to be worth a write
_MAX_JOBS = 5000  # in one record


class Board:
    def __init__(
        self, api: Api, cases: Mapping[str, Case], survey: Survey, leads: Callable[[], bool]
    ) -> None:
        self._api, self._cases, self._survey, self._leads = api, cases, survey, leads
        self._latest: tuple[Outcome, Sequence[Claim], Site, Settings] | None = None
        self._changed = asyncio.Event()
        self._starts: dict[str, float] = {}
        self._written: dict[str, Json] = {}  # by the uid of the queue or the job

    def show(
        self, outcome: Outcome, claims: Sequence[Claim], site: Site, settings: Settings
    ) -> None:
        self._latest = outcome, claims, site, settings
        self._changed.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _ESTIMATE_SECONDS)
            self._changed.clear()
            began = time.process_time()
            try:
                if self._latest and self._leads():
                    await self._publish(*self._latest)
            except Exception:
                log.exception("cannot publish the queues")
            await asyncio.sleep(
                min(_REST_SECONDS + _REST_FACTOR * (time.process_time() - began), 30)
            )

    async def _publish(
        self, outcome: Outcome, claims: Sequence[Claim], site: Site, settings: Settings
    ) -> None:
        is_idle = not any(standing.waiting for standing in outcome.queues.values())
        self._starts = {} if is_idle else await self._estimate(claims, site, settings)
        board = board_of(claims, site, outcome, self._starts, self._survey.catalog.invalid)
        written, self._written = self._written, {}
        rows = {row["name"]: row for row in board["queues"]}
        for queue in self._survey.queues:
            row = rows.get(queue.name, {"problem": queue.problem})
            with self._noting(queue.uid, row):
                if row != written.get(queue.uid):
                    patch = [{"op": "add", "path": "/status", "value": row}]
                    await self._api.patch(
                        QUEUES, None, queue.name, patch, "json", subresource="status"
                    )
        for cases in self._by_namespace().values():
            owner = min(
                cases, key=lambda case: (int(case.created), case.crew.owner.name)
            ).crew.owner
            uids = [uid for case in cases if (uid := case.crew.owner.uid) in board["jobs"]]
            uids.sort(key=lambda uid: board["jobs"][uid].get("place", 0))
            record = board | {"jobs": {uid: board["jobs"][uid] for uid in uids[:_MAX_JOBS]}}
            with self._noting(owner.uid, record):
                if record != written.get(owner.uid):
                    await ClusterRecords(self._api, owner).save("queues", record)

    @contextlib.contextmanager
    def _noting(self, uid: str, body: Json) -> Iterator[None]:
        """What cannot be written is tried again in time, and holds up nothing else."""
        with contextlib.suppress(ApiError):
            yield
            self._written[uid] = body

    def _by_namespace(self) -> dict[str, list[Case]]:
        found: dict[str, list[Case]] = {}
        for case in self._cases.values():
            if not (case.crew.status.final or case.crew.plan.requests.delete):
                found.setdefault(case.crew.owner.namespace, []).append(case)
        return found

    async def _estimate(
        self, claims: Sequence[Claim], site: Site, settings: Settings
    ) -> dict[str, float]:
        now = time.time()
        claims = [
            with_progress(claim, case.crew.plan, case.crew.status)
            if (case := self._cases.get(claim.key))
            else claim
            for claim in claims
        ]
        starts = await asyncio.to_thread(estimate_starts, claims, site, settings, now)
        return {
            uid: old if abs((old := self._starts.get(uid, 0)) - new) < _DRIFT * (new - now) else new
            for uid, new in starts.items()
        }
