"""What users can ask of a job that exists."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.api import faults, rules
from paceline.backends.local import limits
from paceline.backends.local.check import check_size
from paceline.backends.standalone.entry import Entry
from paceline.backends.standalone.loop import Controller


def _require_live(entry: Entry, verb: str) -> None:
    rules.require_live(entry.job.name, entry.status.phase, verb)


def scale(controller: Controller, entry: Entry, role_name: str | None, replicas: int) -> None:
    _require_live(entry, "scale")
    job = entry.job
    sizes = entry.requests.sizes | {rules.role_to_scale(job, role_name, replicas): replicas}
    check_size(job, sizes)
    total = sum(sizes.get(name, role.replicas) for name, role in job.spec.roles.items())
    if total > sum(entry.status.grant.sizes.values()):
        limits.require_room(f"scale {job.name} up", total)
    controller.save([(entry, job, replace(entry.requests, sizes=sizes))])


def set_suspended(controller: Controller, entry: Entry, suspended: bool) -> None:
    _require_live(entry, "suspend" if suspended else "resume")
    if not suspended:
        limits.require_installation(f"resume {entry.job.name}")
    requests = replace(entry.requests, rebooted=entry.requests.rebooted and suspended)
    controller.save([(entry, entry.job.with_run_policy(suspend=suspended), requests)])


async def restart(controller: Controller, entry: Entry, token: str) -> None:
    _check_restart(entry)
    with controller.code.taking() as taker:
        (taken,) = await taker.take([(entry.job, entry.submission)])
        _check_restart(entry)  # it may have ended meanwhile
        controller.code.attach(entry.uid, token, taken)
        controller.save([(entry, entry.job, replace(entry.requests, restart=token))])


def _check_restart(entry: Entry) -> None:
    if entry.deleted:
        raise rules.no_such_job(*entry.key)
    _require_live(entry, "restart")
    limits.require_installation(f"restart {entry.job.name}")
    rules.check_restart(entry.job)


def ask_for_stacks(controller: Controller, entry: Entry, token: str) -> None:
    controller.save([(entry, entry.job, replace(entry.requests, stacks=token))])


def cancel(controller: Controller, entry: Entry, *, force: bool) -> None:
    force = force or entry.requests.force
    controller.save([(entry, entry.job, replace(entry.requests, cancel=True, force=force))])


def fault(controller: Controller, entry: Entry, role: str, signal: str, token: str) -> None:
    request = faults.request(entry.status, role, signal, token)
    controller.save([(entry, entry.job, replace(entry.requests, fault=request))])


async def delete(controller: Controller, entries: Sequence[Entry], *, force: bool = False) -> None:
    """Returns when nothing of them is left."""
    controller.save(
        [
            (e, e.job, replace(e.requests, delete=True, force=force or e.requests.force))
            for e in entries
        ]
    )
    for entry in entries:
        while not entry.deleted:
            await entry.changed.wait()
