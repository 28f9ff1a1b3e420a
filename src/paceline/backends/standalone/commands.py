"""Applies users' commands to the jobs of a standalone controller, and deletes jobs."""

from collections.abc import Sequence

from paceline.api.commands import Command, Delete, Restart, Resume, Scale, apply_command
from paceline.api.rules import no_such_job
from paceline.backends.local import limits
from paceline.backends.local.check import check_size
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.controller import Controller
from paceline.backends.standalone.store import JobChange


async def run(controller: Controller, cached: CachedJob, command: Command) -> None:
    """Stores the effect of a command, and returns when the job's status shows it."""
    change = _change(cached, command)
    if not isinstance(command, Restart):
        return await controller.save([change])
    with controller.store.code.taking() as taker:
        (taken,) = await taker.take([(cached.job, cached.submission)])
        change = _change(cached, command)  # the job may have changed or ended meanwhile
        controller.store.code.attach(cached.uid, command.token, taken)
        return await controller.save([change])


def _change(cached: CachedJob, command: Command) -> JobChange:
    """Applies the command, and checks that this machine can do what it asks."""
    if cached.deleted:
        raise no_such_job(*cached.key)
    job, requests = apply_command(cached.job, cached.requests, cached.status, command)
    if isinstance(command, Resume | Restart):
        limits.require_installation(f"{type(command).__name__.lower()} {job.name}")
    if isinstance(command, Scale):
        check_size(job, requests.sizes)
        total = sum(requests.sizes.get(name, r.replicas) for name, r in job.spec.roles.items())
        if total > sum(cached.status.grant.sizes.values()):
            limits.require_room(f"scale {job.name} up", total)
    return cached, job, requests


async def delete(
    controller: Controller, entries: Sequence[CachedJob], *, force: bool = False
) -> None:
    """Deletes the jobs, and returns when nothing of them is left."""
    await controller.save(
        [(e, *apply_command(e.job, e.requests, e.status, Delete(force))) for e in entries]
    )
    for entry in entries:
        while not entry.deleted:
            await entry.changed.wait()
