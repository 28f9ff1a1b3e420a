"""Hands a job's pods to Volcano or to coscheduling, which place all of them or none."""

from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.quantities import format_quantity
from paceline.api.status import Grant
from paceline.backends.kubernetes.job_object import Owner
from paceline.controller.backend import StoredJob
from paceline.controller.claims import is_active
from paceline.json_types import Json
from paceline.kube.api import Resource
from paceline.kube.resources import COSCHEDULING_GROUPS, VOLCANO_GROUPS


@dataclass(frozen=True)
class Gang:
    """A gang scheduler, and how a pod joins one of its PodGroups."""

    name: Literal["volcano", "coscheduling"]
    resource: Resource
    scheduler: str  # its usual name
    field: str  # of a pod's metadata, where `key` names the group
    key: str


VOLCANO = Gang("volcano", VOLCANO_GROUPS, "volcano", "annotations", "scheduling.k8s.io/group-name")
_GANGS = {
    "Volcano": VOLCANO,
    "Coscheduling": Gang(
        "coscheduling",
        COSCHEDULING_GROUPS,
        "scheduler-plugins-scheduler",
        "labels",
        "scheduling.x-k8s.io/pod-group",
    ),
}


class PodGroupAdmitter:
    """Implements `ExternalAdmitter`. All pods are created, and the gang scheduler holds them."""

    def grant(self, job: StoredJob) -> Grant:
        roles = job.plan.with_positions(job.status).roles
        slots = [
            (n, i) for n, role in roles.items() for i in role.indexes(role.desired + role.spares)
        ]
        return Grant.of(roles, slots) if is_active(job) else Grant()

    def committed(self, job: StoredJob) -> None:
        """The runtime writes the PodGroup together with the pods."""


def _of_pods(job: Job, field: str) -> list[str]:
    specs = (role.template.get("spec") or {} for role in job.spec.roles.values())
    return [spec[field] for spec in specs if spec.get(field)]


def gang_of(job: Job) -> Gang | None:
    named = (each for each in _GANGS.values() if each.scheduler in _of_pods(job, "schedulerName"))
    return _GANGS[job.spec.pod_group] if job.spec.pod_group else next(named, None)


def group_of(job: Job, owner: Owner, plan: Plan, queue: str | None) -> tuple[Gang, Json] | None:
    """Returns the PodGroup, or None if the job needs none or has one. `queue` is Volcano's."""
    gang = gang_of(job)
    written = (role.pod.metadata for role in job.spec.roles.values())
    if gang is None or any(gang.key in getattr(each, gang.field) for each in written):
        return None
    least: dict[str, Decimal] = defaultdict(Decimal)
    # Helper roles start before the other pods exist, so the group must not wait for them.
    for role in plan.training.values():
        for name, amount in role.resources.items():
            least[name] += amount * role.least
    spec: Json = {
        "minMember": sum(role.least for role in plan.training.values()),
        "minResources": {name: format_quantity(amount) for name, amount in least.items()},
    }
    if gang is VOLCANO:
        classes = [job.spec.priority_class, *_of_pods(job, "priorityClassName")]
        spec |= {"queue": queue, "priorityClassName": next(filter(None, classes), None)}
    else:
        spec["scheduleTimeoutSeconds"] = job.spec.run_policy.start_deadline_seconds
    given = {key: value for key, value in spec.items() if value}
    return gang, {"metadata": owner.metadata(owner.own_name), "spec": given}


def add_to_group(pod: Json, gang: Gang, owner: Owner, role: str) -> None:
    pod["metadata"][gang.field][gang.key] = owner.own_name
    # Coscheduling may be a plugin of the default scheduler.
    if gang is VOLCANO:
        pod["spec"].setdefault("schedulerName", gang.scheduler)
        pod["metadata"]["annotations"].setdefault("volcano.sh/task-spec", role)
