"""The pods of one job."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from paceline.api.manifest import Job
from paceline.api.plan import Plan
from paceline.api.status import Slot, Status
from paceline.backends.kubernetes.admission.pod_groups import Gang
from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.replicas.log_tails import LogTails
from paceline.json_types import Json
from paceline.lifecycle.health.liveness import SupervisorState
from paceline.lifecycle.inputs import last_known
from paceline.lifecycle.pods.refusals import Refusals
from paceline.lifecycle.pods.replica import PodInfo, PodReplica


@dataclass
class SharedObjects:
    """The objects that a job's pods need besides themselves. `PodControl` creates them."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    credential: str = ""  # the digest of the token that new pods get
    deleted_credentials: set[str] = field(default_factory=set)
    services: set[str] = field(default_factory=set)
    pod_group: Json | None = None  # as last written
    gang: Gang | None = None  # set if the cluster has accepted the PodGroup


@dataclass(eq=False)
class JobPods:
    owner: Owner
    tails: LogTails
    job: Job
    plan: Plan
    status: Status
    workdir: str
    replicas: dict[Slot, PodReplica] = field(default_factory=dict)
    refusals: Refusals = field(default_factory=Refusals)
    shared: SharedObjects = field(default_factory=SharedObjects)
    environments: dict[str, dict[str, str]] = field(default_factory=dict)  # a cache, by role
    # What each role's pods get with their flavors. None until the admitter has looked that up.
    additions: dict[str, Json] | None = None
    preferred_nodes: Mapping[Slot, str] = field(default_factory=dict)  # the scheduler's choice

    def update(self, pod: PodInfo, now: float) -> PodReplica | None:
        """Takes a new version of a pod. Returns its replica, or None if it no longer has one."""
        replica = self.replicas.get(pod.slot)
        if replica is None or replica.incarnation < pod.incarnation:
            if pod.slot[0] not in self.plan.roles or (pod.deleting and not pod.has_finalizer):
                return None
            supervisor = SupervisorState(last_known(self.status, pod.slot, pod.incarnation))
            replica = PodReplica(pod.slot, pod.incarnation, pod.rank < 0, supervisor)
            self.replicas[pod.slot] = replica
        if replica.incarnation != pod.incarnation:
            return None
        replica.update(pod, now)
        if not self.shared.credential and pod.credential not in self.shared.deleted_credentials:
            self.shared.credential = pod.credential
        return replica

    def replica_of(self, pod: PodInfo) -> PodReplica | None:
        replica = self.replicas.get(pod.slot)
        return replica if replica and replica.pod and replica.pod.uid == pod.uid else None

    def create(self, slot: Slot, incarnation: int) -> PodReplica:
        """Adds a replica that has no pod yet, unless the slot has a replica already."""
        if slot not in self.replicas:
            replica = PodReplica(slot, incarnation, self.plan.roles[slot[0]].supervised)
            if self.refusals.shortage:
                replica.creation.refusal = self.refusals.shortage.message
            self.replicas[slot] = replica
        return self.replicas[slot]

    def drop(self, replica: PodReplica) -> None:
        if self.replicas.get(replica.slot) is replica:
            del self.replicas[replica.slot]
            self.tails.drop(replica)
