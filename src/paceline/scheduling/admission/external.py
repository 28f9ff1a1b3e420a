"""Decides which scheduler admits a job, and turns another scheduler's answer into a grant."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from paceline.api.plan import RolePlan
from paceline.api.status import Grant

KUEUE_PREFIX = "kueue/"  # in a grant, it begins the name of a ClusterQueue of Kueue


@dataclass(frozen=True)
class AdmitterFacts:
    """What is known about a job and its cluster when the job's admitter is chosen."""

    grant: Grant = field(default_factory=Grant)
    is_active: bool = True
    names_queue: bool = False
    has_own_queue: bool = False  # Paceline defines the queue that it names, or the default queue
    may_have_new_names: bool = False  # it names something unknown, which may be just defined
    kueue_is_installed: bool = False
    has_workload: bool = False
    has_kueue_label: bool = False
    gang_scheduler: Literal["", "volcano", "coscheduling"] = ""


def choose_admitter(facts: AdmitterFacts) -> Literal["builtin", "kueue", "pod-group", "unknown"]:
    grant = facts.grant
    was_admitted_by_kueue = grant.sizes and grant.queue.startswith(KUEUE_PREFIX)
    if facts.has_workload or (facts.kueue_is_installed and was_admitted_by_kueue):
        return "kueue"
    is_new = facts.is_active and not grant.sizes
    if is_new and facts.may_have_new_names:
        return "unknown"
    if facts.has_own_queue:
        return "builtin"
    # Volcano has queues of its own, which a job may name.
    if facts.gang_scheduler == "volcano" and not facts.has_kueue_label:
        return "pod-group"
    if is_new and facts.names_queue and facts.kueue_is_installed:
        return "kueue"
    return "pod-group" if facts.gang_scheduler and not facts.names_queue else "builtin"


@dataclass(frozen=True)
class KueueAnswer:
    """What Kueue says about the Workload of a job."""

    obstacle: str = ""  # why the job may not run, in words that follow "the job"
    is_known: bool = True  # False while the Workloads cannot be read
    is_preempted: bool = False
    queue: str = ""
    counts: Mapping[str, int] = field(default_factory=dict)  # the replicas with quota, by role
    flavors_obstacle: str = ""  # why the node labels and tolerations of its pods are not known


def grant_from_kueue(roles: Mapping[str, RolePlan], stored: Grant, answer: KueueAnswer) -> Grant:
    """Returns the grant of an active job. A job that runs goes on while Kueue cannot be read."""
    if stored.sizes and not answer.is_known:
        return stored
    if answer.obstacle:
        reason = "Preempted" if answer.is_preempted else "WaitingForQuota"
        return Grant(shortfall=answer.obstacle, reason=reason)
    if has_outgrown(roles, answer.counts):
        why = "needs more than Kueue has admitted, and asks Kueue again"
        return Grant(shortfall=why, reason="WaitingForQuota")
    if answer.flavors_obstacle and not stored.sizes:
        return Grant(shortfall=answer.flavors_obstacle, reason="WaitingForQuota")
    slots = [
        (name, index)
        for name, role in roles.items()
        for index in role.indexes(min(role.desired + role.spares, answer.counts[name]))
    ]
    grant = replace(Grant.of(roles, slots), queue=KUEUE_PREFIX + answer.queue)
    if len(slots) >= (desired := sum(role.desired for role in roles.values())):
        return grant
    why = f"Kueue has admitted {len(slots)} of its {desired} replicas"
    return replace(grant, shortfall=why, reason="WaitingForQuota")


def has_outgrown(roles: Mapping[str, RolePlan], counts: Mapping[str, int]) -> bool:
    """Returns whether the minimum of a role is more than Kueue has admitted."""
    return any(counts.get(name, 0) < role.least for name, role in roles.items())
