"""What the admission driver knows about one job, and the claim that it builds from that."""

from dataclasses import dataclass, field, replace

from paceline.api.status import Grant, Slot, Status, slot_name
from paceline.controller.backend import AdmitterChoice, Demand, Occupancy, StoredJob
from paceline.scheduling.admission.external import KUEUE_PREFIX
from paceline.scheduling.admission.reasons import Obstacle
from paceline.scheduling.model import Claim, Devices, JobProgress


def is_active(job: StoredJob) -> bool:
    """Returns whether the job asks for capacity."""
    return not (job.status.final or job.plan.policy.suspend)


@dataclass(eq=False)
class AdmissionState:
    """None of this is stored. A new controller starts from the grant in the job's status."""

    job: StoredJob
    admitter: AdmitterChoice = "unknown"
    latest_grant: Grant | None = None  # from the built-in scheduler
    answered: object = None  # the `inputs` for which the admitter and the grant were chosen
    unstored: list[Grant] = field(default_factory=list)  # handed out, and perhaps stored
    scheduled: Claim | None = None  # the claim in the latest pass
    obstacle: Obstacle | None = None  # of the replica that was last seen without a node
    _pending_since: dict[Slot, float] = field(default_factory=dict)

    @property
    def grant(self) -> Grant:
        return self.latest_grant or self.job.status.grant

    @property
    def inputs(self) -> object:
        """When these change, the latest grant is outdated, and a reconcile must wait for a pass."""
        job, spec = self.job, self.job.job.spec
        return job.plan.roles, is_active(job), spec.priority, spec.priority_class, spec.autoscale

    def claim(self, demand: Demand, occupancy: Occupancy, now: float) -> Claim:
        """Returns the claim without its queue, priority and progress.

        A replica counts as alive if it exists, or if any grant that may be stored allows it.
        """
        job, grant, plan = self.job, self.grant, self.job.plan.with_positions(self.job.status)
        alive: dict[Slot, Devices] = {}
        nodes: dict[Slot, str] = {}
        stored = [] if grant == job.status.grant else [job.status.grant]
        for each in (*stored, *self.unstored, grant):
            granted = each.slots()  # the last value is that of the latest grant
            alive |= dict.fromkeys(granted, ())
            for slot in granted if each.devices else ():
                alive[slot] = each.devices.get(name := slot_name(slot), ())
                nodes |= {slot: each.nodes[name]} if name in each.nodes else {}
        alive |= occupancy.devices
        nodes = dict.fromkeys(alive, demand.node) if demand.node else nodes | {**occupancy.nodes}
        # A pod that is replaced while it has no node does not get a new timeout.
        pending = (occupancy.pending.keys() | self._pending_since.keys()) & granted - nodes.keys()
        pending -= plan.spares_among(pending)  # a spare may wait for a node without a limit
        self._pending_since = {slot: self._pending_since.get(slot, now) for slot in pending}
        self.obstacle = next(filter(None, map(occupancy.pending.get, pending)), self.obstacle)
        if grant.queue.startswith(KUEUE_PREFIX):  # Kueue has been removed from the cluster
            grant = replace(grant, queue="", flavors={})
        return Claim(
            key=job.uid,
            name=job.job.name,
            roles={
                name: replace(role, resources=dict(demand.resources[name]))
                if name in demand.resources
                else role
                for name, role in plan.roles.items()
            },
            created=job.created,
            active=is_active(job),
            grant=grant,
            alive=alive,
            nodes=nodes,
            unplaced=self._pending_since,
            constraints=demand.constraints,
            avoid=frozenset(() if demand.node else job.status.avoided_nodes or ()),
            visible_devices=demand.visible_devices,
            autoscale=job.job.spec.autoscale,
            # Other jobs omit it, so that their restarts cause no pass.
            training_since=_training_since(job.status) if job.job.spec.autoscale else None,
        )


def with_progress(claim: Claim, job: StoredJob, now: float) -> Claim:
    """Adds what only the autoscaler and the estimates read. A change of it causes no pass."""
    status, limit, progress = job.status, job.plan.policy.active_deadline_seconds, None
    if seen := status.progress:
        rate = seen.rate if seen.round == status.round else None
        progress = JobProgress(rate or 0, seen.step, seen.total)
    spent = now - status.start_time if status.start_time else 0
    return replace(
        claim,
        progress=progress,
        training_since=_training_since(status),
        time_limit=max(limit - spent, 0) if limit else None,
    )


def _training_since(status: Status) -> float | None:
    group, grant = status.group, status.grant
    if group and group.running and not group.ending and group.present == grant.slots():
        if group.in_place and any(each.outside for each in group.attempts.values()):
            return None
        return max(group.since, grant.resized or 0, (group.in_place and group.in_place.since) or 0)
    return None
