"""Adds what each job holds to the snapshot, and releases what the job may not keep."""

from paceline.api.status import Slot, slot_name
from paceline.scheduling.model import Claim
from paceline.scheduling.snapshot import Allocation, JobInfo, Request, Snapshot

_MAX_DOUBLINGS = 6


def queue_of(claim: Claim, snapshot: Snapshot) -> str:
    return claim.queue if snapshot.cluster.queues else ""


def hold_reason(job: JobInfo, snapshot: Snapshot) -> str:
    """Returns why the job may get nothing more even if there is room, or an empty text."""
    name = job.queue
    if job.claim.held:
        return job.claim.held
    if name and name not in snapshot.cluster.queues:
        return f"waits for the queue {name}, which does not exist"
    if name in snapshot.quotas.errors:
        return f"waits for the queue {name}, which {snapshot.quotas.errors[name]}"
    if snapshot.queue(name).stop != "None":
        return f"waits for the queue {name}, which is on hold"
    return ""


def add_job(claim: Claim, snapshot: Snapshot) -> JobInfo:
    grant = claim.grant
    granted = grant.slots() if claim.active and grant.sizes else set()
    admitted = grant.admitted if grant.admitted is not None else claim.created
    job = JobInfo(claim, grant.queue, admitted, grant.flavors, granted=granted)
    job.timeouts, job.rates = grant.timeouts, grant.rates
    if claim.autoscale:
        ranges = {name: role.desired - role.least for name, role in claim.roles.items()}
        widest = "worker" if ranges.get("worker") else max(ranges, key=ranges.__getitem__)
        job.autoscaled_role = widest if ranges[widest] else ""
    if grant.not_before is not None and snapshot.now < grant.not_before:
        job.not_before = grant.not_before
    if granted or claim.alive:
        _add_allocations(job, granted, snapshot)
    if job.allocations and (claim.drained or snapshot.queue(job.queue).stop == "HoldAndDrain"):
        snapshot.release(job, job.allocations.values())
        job.set_reason("Drained", hold_reason(job, snapshot))
    if claim.unplaced:
        _time_out(job, snapshot)
    elif job.allocations and job.not_before is None and len(claim.nodes) >= len(job.allocations):
        job.timeouts = 0
    if job.not_before is not None and claim.active:
        snapshot.wake_times.append(job.not_before)
        wait = f"{snapshot.settings.placement_seconds:g} s"
        why = f"released replicas that found no node in {wait}, and will retry"
        job.set_reason("PlacementTimeout", why)
    return job


def enforce_minimum(job: JobInfo, snapshot: Snapshot) -> None:
    """Brings a job up to its minimum, which may have been raised, or releases all it has."""
    roles = job.claim.roles
    if any(job.size(name) < role.least for name, role in roles.items()):
        slots = {name: job.missing_slots(name, role.least) for name, role in roles.items()}
        request = Request(job, slots, job.shapes, quota_only=snapshot.settings.quota_only)
        allocations = None if job.reason or hold_reason(job, snapshot) else snapshot.take(request)
        if allocations is None or any(each.promised for each in allocations):
            snapshot.release(job, job.allocations.values())


def _add_allocations(job: JobInfo, granted: set[Slot], snapshot: Snapshot) -> None:
    claim, by_name = job.claim, snapshot.node_index.by_name
    alive, nodes = claim.alive, claim.nodes
    by_role: dict[str, list[Slot]] = {}
    for slot in sorted(granted.union(alive)):
        by_role.setdefault(slot[0], []).append(slot)
    for name, role in claim.roles.items():
        shape = snapshot.shape(claim, name, job.queue, job.flavors.get(name, ()))
        job.shapes[name] = shape
        size = role.desired + role.spares
        asked = set(role.indexes(size)) if role.vacant or role.moved else range(size)
        allocations, going = [], []
        for slot in by_role.get(name, ()):
            kept = slot in granted and slot[1] in asked
            if kept or slot in alive:
                host = by_name.get(nodes.get(slot, ""))
                devices = alive.get(slot)
                if devices is None:
                    devices = claim.grant.devices.get(slot_name(slot), ())
                allocations.append(Allocation(slot, shape, host, devices, in_use=True))
                if not kept:
                    going.append(allocations[-1])
        if allocations:
            snapshot.add_batch(job, allocations)
        if going:
            snapshot.release(job, going)


def _time_out(job: JobInfo, snapshot: Snapshot) -> None:
    claim, settings, now = job.claim, snapshot.settings, snapshot.now
    allocations = [job.allocations[slot] for slot in claim.unplaced if slot in job.allocations]
    # If no pod has a node, the job blocks nobody, and its pods may trigger a node autoscaler.
    if not allocations or (settings.quota_only and not claim.nodes):
        return
    since = max(min(claim.unplaced[each.slot] for each in allocations), job.admitted)
    if now < (deadline := since + settings.placement_seconds):
        snapshot.wake_times.append(deadline)
        return
    snapshot.release(job, allocations)
    pause = settings.placement_seconds / 5 * 2 ** min(job.timeouts, _MAX_DOUBLINGS)
    job.timeouts, job.not_before = job.timeouts + 1, now + pause
