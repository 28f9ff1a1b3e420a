"""What users can ask of a job that exists."""

from collections.abc import Sequence
from dataclasses import replace

from paceline.backends.local.check import check_size
from paceline.controller.entry import Entry
from paceline.controller.loop import Controller
from paceline.errors import InputError


def _require_live(entry: Entry, verb: str) -> None:
    name = entry.job.name
    if entry.status.final:
        raise InputError(
            f"cannot {verb} {name}: it has {entry.status.phase}; run it again with `paceline run`, "
            "or `paceline apply --replace`"
        )


def scale(controller: Controller, entry: Entry, role_name: str | None, replicas: int) -> None:
    _require_live(entry, "scale")
    job, roles = entry.job, entry.job.spec.roles
    role_name = role_name or (next(iter(roles)) if len(roles) == 1 else "worker")
    if role_name not in roles:
        raise InputError(f"{job.name} has no role {role_name}; --role takes {' or '.join(roles)}")
    if job.spec.autoscale:
        raise InputError(f"{job.name} has autoscale: true, so the scheduler picks its size")
    role = roles[role_name]
    if not role.least <= replicas <= role.most:
        raise InputError(
            f"{replicas} is out of range: the role {role_name} of {job.name} can have "
            f"{role.least} to {role.most} replicas (see minReplicas, maxReplicas and --nnodes)"
        )
    sizes = entry.requests.sizes | {role_name: replicas}
    check_size(job, sizes)
    controller.save([(entry, job, replace(entry.requests, sizes=sizes))])


def set_suspended(controller: Controller, entry: Entry, suspended: bool) -> None:
    _require_live(entry, "suspend" if suspended else "resume")
    requests = replace(entry.requests, rebooted=entry.requests.rebooted and suspended)
    controller.save([(entry, entry.job.with_run_policy(suspend=suspended), requests)])


def restart(controller: Controller, entry: Entry, token: str) -> None:
    _require_live(entry, "restart")
    if entry.plan.policy.suspend:
        raise InputError(f"{entry.job.name} is suspended; use `paceline resume {entry.job.name}`")
    controller.save([(entry, entry.job, replace(entry.requests, restart=token))])


def cancel(controller: Controller, entry: Entry, *, force: bool) -> None:
    controller.save([(entry, entry.job, replace(entry.requests, cancel=True, force=force))])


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
