"""What users can ask of a job that exists."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.api import faults, rules
from paceline.backends.local import limits
from paceline.backends.local.check import check_size
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.controller import Controller


def _require_live(entry: CachedJob, verb: str) -> None:
    rules.require_live(entry.job.name, entry.status.phase, verb)


async def scale(
    controller: Controller, entry: CachedJob, role_name: str | None, replicas: int
) -> None:
    _require_live(entry, "scale")
    job = entry.job
    sizes = entry.requests.sizes | {rules.role_to_scale(job, role_name, replicas): replicas}
    check_size(job, sizes)
    total = sum(sizes.get(name, role.replicas) for name, role in job.spec.roles.items())
    if total > sum(entry.status.grant.sizes.values()):
        limits.require_room(f"scale {job.name} up", total)
    await controller.save([(entry, job, replace(entry.requests, sizes=sizes))])


async def set_suspended(controller: Controller, entry: CachedJob, suspended: bool) -> None:
    _require_live(entry, "suspend" if suspended else "resume")
    if not suspended:
        limits.require_installation(f"resume {entry.job.name}")
    requests = replace(entry.requests, rebooted=entry.requests.rebooted and suspended)
    await controller.save([(entry, entry.job.with_run_policy(suspend=suspended), requests)])


async def restart(controller: Controller, entry: CachedJob, token: str) -> None:
    _check_restart(entry)
    with controller.store.code.taking() as taker:
        (taken,) = await taker.take([(entry.job, entry.submission)])
        _check_restart(entry)  # it may have ended meanwhile
        controller.store.code.attach(entry.uid, token, taken)
        await controller.save([(entry, entry.job, replace(entry.requests, restart=token))])


def _check_restart(entry: CachedJob) -> None:
    if entry.deleted:
        raise rules.no_such_job(*entry.key)
    _require_live(entry, "restart")
    limits.require_installation(f"restart {entry.job.name}")
    rules.check_restart(entry.job)


async def ask_for_stacks(controller: Controller, entry: CachedJob, token: str) -> None:
    await controller.save([(entry, entry.job, replace(entry.requests, stacks=token))])


async def cancel(controller: Controller, entry: CachedJob, *, force: bool) -> None:
    force = force or entry.requests.force
    await controller.save([(entry, entry.job, replace(entry.requests, cancel=True, force=force))])


async def fault(
    controller: Controller, entry: CachedJob, role: str, signal: str, token: str
) -> None:
    request = faults.request(entry.status, role, signal, token)
    await controller.save([(entry, entry.job, replace(entry.requests, fault=request))])


async def delete(
    controller: Controller, entries: Sequence[CachedJob], *, force: bool = False
) -> None:
    """Returns when nothing of them is left."""
    await controller.save(
        [
            (e, e.job, replace(e.requests, delete=True, force=force or e.requests.force))
            for e in entries
        ]
    )
    for entry in entries:
        while not entry.deleted:
            await entry.changed.wait()
