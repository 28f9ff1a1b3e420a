"""Stores the scale requests of a standalone controller, with their status."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from paceline.api import rules
from paceline.api.model import load
from paceline.api.scaling import RequestStatus, ScaleRequest, StoredScaleRequest
from paceline.backends.standalone.database import Database
from paceline.lifecycle.scale_requests import pending, refused

Key = tuple[str, str]  # a namespace and a name
FINISHED_KEPT = 1000


@dataclass(frozen=True)
class Filing:
    id: str  # the same when it is sent again, which then files nothing twice
    requests: list[dict[str, Any]]
    mode: rules.Mode = "apply"
    dry_run: bool = False


class ScaleRequests:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._filed: dict[Key, StoredScaleRequest] = {}  # oldest first
        self._by_job: dict[Key, dict[str, StoredScaleRequest]] = {}
        for uid, created, manifest, status in database.scale_requests():
            request = ScaleRequest.model_validate(manifest)
            self._index(StoredScaleRequest(uid, created, request, RequestStatus.load(status)))

    def all(self) -> list[StoredScaleRequest]:
        return list(self._filed.values())

    def queue_of(self, job: Key) -> list[StoredScaleRequest]:
        return list(self._by_job.get(job, {}).values())

    def awaited_jobs(self) -> set[Key]:
        """Returns the jobs that have an unfinished request."""
        return {_job_of(filed) for filed in self._filed.values() if not filed.status.final}

    def current(self, filed: StoredScaleRequest) -> StoredScaleRequest:
        return self._by_job.get(_job_of(filed), {}).get(filed.uid, filed)

    def file(
        self, filing: Filing, exists: Callable[[Key], object]
    ) -> list[tuple[StoredScaleRequest, str, list[str]]]:
        """Stores all of the requests or none. Returns each with its result and warnings."""
        steps = []
        for position, manifest in enumerate(filing.requests):
            with rules.at_position(position):
                uid = uuid.uuid5(uuid.NAMESPACE_OID, f"{filing.id}/{position}")
                request = rules.named(load(ScaleRequest, manifest), uid.bytes)
                steps.append(self._step(str(uid), request, filing.mode, exists))
        new = [f for f, result, _ in steps if result != "unchanged" and not filing.dry_run]
        old = [self._filed[_key(filed)] for filed in new if _key(filed) in self._filed]
        if new:
            named = {_key(filed) for filed, _, _ in steps}
            ended = [f for key, f in self._filed.items() if f.status.final and key not in named]
            old += ended[:-FINISHED_KEPT]
        with self._database.transaction():
            self._database.delete_scale_requests([filed.uid for filed in old])
            for filed in new:
                self._save(filed)
        self._database.sync()
        self._forget(old)
        for filed in new:
            self._index(filed)
        return steps

    def note(self, filed: StoredScaleRequest, status: RequestStatus) -> None:
        self._save(noted := replace(filed, status=status))
        self._index(noted)

    def delete(self, requests: list[StoredScaleRequest]) -> None:
        self._database.delete_scale_requests([filed.uid for filed in requests])
        self._forget(requests)

    def _forget(self, requests: list[StoredScaleRequest]) -> None:
        for filed in requests:
            del self._filed[_key(filed)], self._by_job[_job_of(filed)][filed.uid]
            if not self._by_job[_job_of(filed)]:
                del self._by_job[_job_of(filed)]

    def _step(
        self, uid: str, request: ScaleRequest, mode: rules.Mode, exists: Callable[[Key], object]
    ) -> tuple[StoredScaleRequest, str, list[str]]:
        now = time.time()
        filed = StoredScaleRequest(uid, now, request, pending(now))
        existing = self._filed.get(_key(filed))
        if existing and existing.uid == uid:
            return existing, "unchanged", []
        result, warnings = rules.result_of_scale_request(request, existing, mode)
        if existing and result == "unchanged":
            return existing, result, warnings
        if not exists(_job_of(filed)):
            why = str(rules.no_such_job(*_job_of(filed)))
            filed = replace(filed, status=refused(now, "NoSuchJob", why, now))
        return filed, result, warnings

    def _save(self, filed: StoredScaleRequest) -> None:
        manifest, status = filed.request.dump(), filed.status.dump()
        self._database.save_scale_request(filed.uid, filed.created, manifest, status)

    def _index(self, filed: StoredScaleRequest) -> None:
        self._filed[_key(filed)] = self._by_job.setdefault(_job_of(filed), {})[filed.uid] = filed


def _job_of(filed: StoredScaleRequest) -> Key:
    return filed.request.namespace, filed.request.spec.job


def _key(filed: StoredScaleRequest) -> Key:
    return filed.request.namespace, filed.request.name
