"""One job as a standalone controller holds it in memory."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.scaling import StoredScaleRequest
from paceline.api.status import Status, format_time
from paceline.api.submission import Requests, Submission
from paceline.backends.local.check import runnable
from paceline.backends.standalone.database import JobRow
from paceline.controller.backend import StoredJob
from paceline.frameworks import plan_of
from paceline.lifecycle.failures.size_fallback import with_fallback
from paceline.lifecycle.scale_requests import plan_with_request


@dataclass
class CachedJob:
    uid: str
    created: float
    job: Job
    submission: Submission
    requests: Requests = field(default_factory=Requests)
    status: Status = field(default_factory=Status)
    scale_requests: list[StoredScaleRequest] = field(default_factory=list)  # oldest first
    error: str = ""  # why the stored status may be out of date
    deleted: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # set once, then replaced
    watchers: int = 0

    @classmethod
    def load(cls, row: JobRow) -> "CachedJob":
        uid, created, manifest, submission, requests, status = row
        job, asked = Job.model_validate(manifest), Requests.load(requests)
        return cls(uid, created, job, Submission(**submission), asked, Status.load(status))

    @property
    def key(self) -> tuple[str, str]:
        return self.job.namespace, self.job.name

    def update(
        self, job: Job, requests: Requests, scale_requests: list[StoredScaleRequest]
    ) -> None:
        if (job, requests, scale_requests) != (self.job, self.requests, self.scale_requests):
            self.job, self.requests, self.scale_requests = job, requests, scale_requests
            vars(self).pop("_asked_plan", None)

    @property
    def plan(self) -> Plan:
        return with_fallback(self._asked_plan, self.status)

    @cached_property
    def _asked_plan(self) -> Plan:
        plan = plan_with_request(plan_of(runnable(self.job), self.requests), self.scale_requests)
        if not self.submission.ignore_resources:
            return plan
        return replace(plan, roles={n: replace(r, resources={}) for n, r in plan.roles.items()})

    @property
    def is_over(self) -> bool:
        """Whether the job has finished, holds no capacity, and has no notice left to send."""
        status = self.status
        return status.final and not (
            status.replicas or status.grant.sizes or status.internal.notices
        )

    @property
    def is_active(self) -> bool:
        """Whether the job holds or wants capacity, or its reconcile keeps failing."""
        status = self.status
        is_stopped = status.final or self.job.spec.run_policy.suspend
        return bool(self.error or status.replicas or status.grant.sizes or not is_stopped)

    def stored(self) -> StoredJob:
        return StoredJob(
            self.uid, self.created, self.job, self.plan, self.status, self.scale_requests
        )

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def view(self) -> dict[str, Any]:
        """Returns the native job with its status, as users see it."""
        view = self.job.dump()
        view["metadata"] |= {
            "namespace": self.job.namespace,
            "uid": self.uid,
            "creationTimestamp": format_time(self.created),
        }
        status = self.status.dump()
        del status["ledger"]
        if self.error:
            status |= {"reason": "ControllerError", "message": self.error}
        return view | {"status": status}
