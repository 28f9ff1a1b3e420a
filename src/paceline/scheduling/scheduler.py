"""Shares nodes and quotas among jobs.

The caller stores the grants and passes them to the lifecycle. The grants hold all that a pass must
know about earlier passes, so a new controller continues where the last controller stopped.
"""

from collections.abc import Sequence
from dataclasses import replace

from paceline.api.status import Grant, Slot, slot_name
from paceline.scheduling.admission.admit import AdmissionPass, priority_order
from paceline.scheduling.admission.existing import add_job, enforce_minimum, queue_of
from paceline.scheduling.admission.quotas import PRESENT, ZERO
from paceline.scheduling.admission.reasons import WaitReasons
from paceline.scheduling.autoscaling.autoscaler import autoscale
from paceline.scheduling.model import (
    PODS,
    Claim,
    ClusterResources,
    QueueStatus,
    Quota,
    QuotaUsage,
    ScheduleResult,
    Settings,
)
from paceline.scheduling.snapshot import Allocation, JobInfo, Snapshot

_SOON_SECONDS = 0.05


def schedule(
    claims: Sequence[Claim], cluster: ClusterResources, settings: Settings, now: float
) -> ScheduleResult:
    snapshot = Snapshot(cluster, settings, claims, now)
    jobs = sorted((add_job(claim, snapshot) for claim in claims), key=priority_order)
    for job in jobs:
        if job.allocations:
            enforce_minimum(job, snapshot)
    reasons = WaitReasons(snapshot, jobs)
    AdmissionPass(snapshot, jobs, reasons).run()
    autoscale(snapshot, jobs)
    promises = [(job, promised) for job in jobs if job.allocations and (promised := _promised(job))]
    for job, promised in promises:
        if any(each not in job.spares(each.slot[0]) for each in promised):
            job.set_reason("WaitingForCapacity", reasons.why_promised(job))
    for job, promised in promises:
        snapshot.release(job, promised)  # the next pass promises them again
    # No event tells when an allocation that never had a replica is free.
    if any(slot not in job.claim.alive for job in jobs for slot in job.leaving):
        snapshot.wake_times.append(now + _SOON_SECONDS)
    nodes = {
        job.claim.key: chosen for job in jobs if job.allocations and (chosen := _chosen_nodes(job))
    }
    grants = {job.claim.key: _grant(job, now) for job in jobs}
    wake = min(snapshot.wake_times, default=None)
    return ScheduleResult(grants, wake, nodes, _queue_statuses(snapshot, jobs))


def never_fits(claim: Claim, cluster: ClusterResources) -> str:
    """Returns why the job could not start even if nothing else ran, or an empty text."""
    snapshot = Snapshot(cluster, Settings(), [claim])
    queue = queue_of(claim, snapshot)
    job = JobInfo(claim, queue if queue in cluster.queues else "", 0)
    return WaitReasons(snapshot, [job]).why_never_fits(job)


def _promised(job: JobInfo) -> list[Allocation]:
    return [each for each in job.allocations.values() if job.promised or each.promised]


def _chosen_nodes(job: JobInfo) -> dict[Slot, str]:
    placed, allocations = job.claim.nodes, job.allocations.items()
    return {
        slot: each.host.node.name for slot, each in allocations if each.host and slot not in placed
    }


def _grant(job: JobInfo, now: float) -> Grant:
    claim, before, allocations = job.claim, job.claim.grant, job.allocations
    if not allocations:
        return _no_grant(job)
    sizes, skipped, resized = before.sizes, before.skipped, before.resized
    if allocations.keys() != job.granted:
        shape = Grant.of(claim.roles, allocations)
        sizes, skipped, resized = shape.sizes, shape.skipped, now if before.sizes else None
    devices, nodes = {}, {}
    for slot, each in allocations.items():
        if each.devices:
            devices[name := slot_name(slot)] = each.devices
            nodes[name] = each.host.node.name if each.host else claim.nodes.get(slot, "")
    return Grant(
        sizes=sizes,
        skipped=skipped,
        devices=devices,
        nodes=nodes,
        shortfall=job.shortfall,
        reason=job.reason,
        queue=job.queue,
        flavors={role: flavors for role, flavors in job.flavors.items() if flavors},
        admitted=job.admitted,
        resized=resized,
        rates=job.rates,
        timeouts=job.timeouts,
        not_before=job.not_before,
    )


def _no_grant(job: JobInfo) -> Grant:
    before = job.claim.grant
    was_stopped = not before.sizes and before.reason in ("Preempted", "Drained")
    why = before if was_stopped and job.claim.alive and job.leaving else job
    grant = Grant(
        shortfall=why.shortfall,
        reason=why.reason,
        rates=job.rates,
        timeouts=job.timeouts,
        not_before=job.not_before,
    )
    if not job.claim.active:
        grant = Grant(rates=job.rates)
    return replace(grant, queue=before.queue, flavors=before.flavors) if job.leaving else grant


def _queue_statuses(snapshot: Snapshot, jobs: Sequence[JobInfo]) -> dict[str, QueueStatus]:
    uses = {
        name: [QuotaUsage(*key, each.used[PRESENT], each.quota) for key, each in accounts.items()]
        for name, accounts in snapshot.quotas.accounts.items()
    }
    whole, ready = uses.setdefault("", []), snapshot.node_index.ready
    for resource in sorted({name for host in ready for name in host.node.amounts} - {PODS}):
        total, free = snapshot.node_index.totals(resource)
        total -= sum(host.node.used.get(resource, ZERO) for host in ready)
        leaving = sum(host.leaving.get(resource, ZERO) for host in ready)
        if total > 0:
            whole.append(QuotaUsage("", resource, total - free + leaving, Quota(total)))
    admitted: dict[str, list[str]] = {name: [] for name in uses}
    waiting: dict[str, list[str]] = {name: [] for name in uses}
    for job in sorted(jobs, key=lambda job: job.reason == "NeverFits"):
        if job.claim.active and job.queue in uses:
            (admitted if job.allocations else waiting)[job.queue].append(job.claim.key)
    return {name: QueueStatus(use, admitted[name], waiting[name]) for name, use in uses.items()}
