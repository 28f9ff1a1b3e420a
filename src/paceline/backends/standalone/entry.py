"""One job as the controller holds it."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.scaling import Filed
from paceline.api.status import Status, format_time
from paceline.api.submission import Requests, Submission
from paceline.backends.local.check import runnable
from paceline.controller.alarm import Alarm
from paceline.frameworks import plan_of
from paceline.lifecycle.scaling import steer
from paceline.lifecycle.size_fallback import with_fallback
from paceline.supervisor.protocol import Lessons


@dataclass
class Entry:
    uid: str
    created: float
    job: Job
    submission: Submission
    requests: Requests = field(default_factory=Requests)
    status: Status = field(default_factory=Status)
    queue: list[Filed] = field(default_factory=list)  # its scale requests, oldest first
    lessons: dict[str, Lessons] = field(default_factory=dict)  # by role
    trouble: str = ""  # why the stored status may be out of date
    deleted: bool = False
    alarm: Alarm = field(default_factory=Alarm)
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # set once, then replaced
    watchers: int = 0

    @classmethod
    def load(
        cls,
        uid: str,
        created: float,
        manifest: dict[str, Any],
        submission: dict[str, Any],
        requests: dict[str, Any],
        status: dict[str, Any],
    ) -> "Entry":
        job, asked = Job.model_validate(manifest), Requests.load(requests)
        return cls(uid, created, job, Submission(**submission), asked, Status.load(status))

    @property
    def key(self) -> tuple[str, str]:
        return self.job.namespace, self.job.name

    def amend(self, job: Job, requests: Requests, queue: list[Filed]) -> None:
        if (job, requests, queue) != (self.job, self.requests, self.queue):
            self.job, self.requests, self.queue = job, requests, queue
            vars(self).pop("_asked_plan", None)

    @property
    def plan(self) -> Plan:
        return with_fallback(self._asked_plan, self.status)

    @cached_property
    def _asked_plan(self) -> Plan:
        plan = steer(plan_of(runnable(self.job), self.requests), self.queue)
        if not self.submission.ignore_resources:
            return plan
        return replace(plan, roles={n: replace(r, resources={}) for n, r in plan.roles.items()})

    @property
    def is_over(self) -> bool:
        """It has finished, holds nothing, and nobody has yet to be told."""
        status = self.status
        return status.final and not (status.replicas or status.grant.sizes or status.ledger.notices)

    def announce(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def view(self) -> dict[str, Any]:
        """The native job with its status, as users see it."""
        view = self.job.dump()
        view["metadata"] |= {
            "namespace": self.job.namespace,
            "uid": self.uid,
            "creationTimestamp": format_time(self.created),
        }
        status = self.status.dump()
        del status["ledger"]
        if self.trouble:
            status |= {"reason": "ControllerError", "message": self.trouble}
        return view | {"status": status}
