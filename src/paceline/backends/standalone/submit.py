"""Creating and updating jobs. A request is checked whole before anything is changed."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

from paceline.api import rules
from paceline.api.manifest import Job
from paceline.api.model import GPU, load
from paceline.api.overlay import pod_of
from paceline.api.status import slot_name
from paceline.api.submission import Requests, Submission
from paceline.backends.local import limits
from paceline.backends.local.check import check_locally, runnable
from paceline.backends.local.machine import LOOPBACK
from paceline.backends.local.template import render
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.commands import delete
from paceline.backends.standalone.controller import Controller
from paceline.errors import FieldError
from paceline.frameworks import settle
from paceline.lifecycle.preview import first_round
from paceline.scheduling.model import Site
from paceline.scheduling.scheduler import never_fits
from paceline.supervisor.helpers import beyond_reach
from paceline.supervisor.protocol import Inherited

_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Application:
    id: str  # the same when a request is sent again, which then creates nothing twice
    jobs: list[dict[str, Any]]
    submission: Submission
    mode: rules.Mode = "apply"
    dry_run: bool = False


@dataclass
class _Step:
    entry: CachedJob  # the job as it would be if it were new
    existing: CachedJob | None
    result: str
    warnings: list[str] = field(default_factory=list)


async def submit(controller: Controller, application: Application) -> list[dict[str, Any]]:
    limits.require_installation("take a job")
    drafts = await _draft(controller, application)
    if application.dry_run:
        steps = _check(controller, application, drafts)
    else:
        steps = await _carry_out(controller, application, drafts)
    return [
        {
            "result": step.result,
            "job": (
                step.existing if step.existing and not application.dry_run else step.entry
            ).view(),
            "warnings": step.warnings,
            **({"replicas": _preview(step.entry)} if application.dry_run else {}),
        }
        for step in steps
    ]


async def _carry_out(
    controller: Controller, application: Application, drafts: list[tuple[CachedJob, _Step]]
) -> list[_Step]:
    if sizes := {_size(e.job): e.job.name for e, step in drafts if step.result != "unchanged"}:
        limits.require_room(f"start {sizes[max(sizes)]}", max(sizes))
    with controller.store.code.taking() as taker:
        # First, so that no job is deleted for a successor whose code cannot be kept.
        taken = await taker.take([(entry.job, entry.submission) for entry, _ in drafts])
        steps = _check(controller, application, drafts)
        while doomed := [s.existing for s in steps if s.existing and s.result == "replaced"]:
            await delete(controller, doomed)
            replaced = {entry.key for entry in doomed}
            steps = _check(controller, application, drafts)
            for step in steps:
                step.result = "replaced" if step.entry.key in replaced else step.result
        new = {s.entry.uid: code for s, code in zip(steps, taken, strict=True) if not s.existing}
        try:
            for uid, code in new.items():
                controller.store.code.attach(uid, "", code)
            await controller.save([_change(step) for step in steps if step.result != "unchanged"])
        finally:
            for uid in new.keys() - controller.store.jobs.keys():
                controller.store.code.drop(uid)
    return steps


def _size(job: Job) -> int:
    roles = runnable(job).spec.roles.values()
    return sum(role.most if job.spec.autoscale else role.replicas for role in roles)


async def _draft(controller: Controller, application: Application) -> list[tuple[CachedJob, _Step]]:
    """Each job as submitted, and its step. A thousand take long, so decisions go on meanwhile."""
    drafts: dict[tuple[str, str], tuple[CachedJob, _Step]] = {}
    for position, manifest in enumerate(application.jobs):
        await asyncio.sleep(0)
        with rules.blaming(position):
            uid = uuid.uuid5(uuid.NAMESPACE_OID, f"{application.id}/{position}")
            entry = _entry(controller, application, manifest, uid)
            step = _step(controller, application, entry)
            if twin := drafts.get(entry.key):
                rules.check_unique(entry.job, [twin[0].job])
            drafts[entry.key] = entry, step
    return list(drafts.values())


def _check(
    controller: Controller, application: Application, drafts: list[tuple[CachedJob, _Step]]
) -> list[_Step]:
    """Others may have acted since the drafts, so only those for a name that is free still hold."""
    steps: list[_Step] = []
    for position, (entry, step) in enumerate(drafts):
        with rules.blaming(position):
            holds = not (step.existing or controller.store.find(entry.key))
            steps.append(step if holds else _step(controller, application, entry))
    return steps


def _entry(
    controller: Controller, application: Application, manifest: dict[str, Any], uid: uuid.UUID
) -> CachedJob:
    submission = application.submission
    job, _ = settle(load(Job, manifest))
    job = rules.named(job, uid.bytes)
    has_gpus = controller.machine.visible_gpus(submission.env) and not submission.ignore_resources
    for name, role in job.spec.roles.items():
        if submission.gpu_per_rank and has_gpus:
            job = job.with_role(name, resources=role.resources | {GPU: role.processes})
    check_locally(job, submission)
    return CachedJob(str(uid), time.time(), job, submission)


def _step(controller: Controller, application: Application, entry: CachedJob) -> _Step:
    existing = controller.store.find(entry.key)
    if existing and existing.uid == entry.uid:
        return _Step(entry, existing, "unchanged")
    standing = None
    if existing:
        standing = rules.Standing(existing.job, existing.status.phase, existing.requests.delete)
    step = _Step(entry, existing, *rules.result_of(entry.job, standing, application.mode))
    if existing and step.result != "replaced":
        _check_surroundings(existing.submission, entry.submission)
        step.entry = CachedJob(entry.uid, entry.created, entry.job, existing.submission)
    if step.result != "unchanged":
        _check_fit(controller, step)
        step.warnings += _surprises(controller, step.entry)
    return step


def _check_surroundings(old: Submission, new: Submission) -> None:
    if new.mounts != old.mounts:
        raise FieldError((), f"--mount {rules.FROZEN}")
    if changed := [name for name, data in new.data.items() if old.data.get(name, data) != data]:
        raise FieldError((), f"{changed[0]} {rules.FROZEN}")


def _check_fit(controller: Controller, step: _Step) -> None:
    entry, capacity = step.entry, controller.machine.capacity
    roles = entry.plan.roles
    asks = any(role.resources for role in roles.values())
    if why := asks and never_fits(controller.admitter.claim(entry), Site(capacity)):
        name = next(name for name, role in roles.items() if role.resources)
        raise FieldError(
            ("spec", "roles", name, "resources"),
            f"the job {why}; ask for less, or pass --ignore-resources to run it anyway",
        )


def _surprises(controller: Controller, entry: CachedJob) -> Iterator[str]:
    """How the job will not get what its submitter would expect."""
    machine, submission = controller.machine, entry.submission
    if lost := beyond_reach(cast(Inherited, submission.inherited)):
        yield (
            f"the controller was started with a stricter {' and '.join(lost)} than yours, and the "
            "job gets that; run `paceline controller stop` first, from this shell"
        )
    yield from controller.admitter.catalog.misgivings(entry.job)
    if submission.ignore_resources:
        return
    if machine.problem:
        yield machine.problem
    if not machine.capacity.gpus:
        return
    asks = any(role.resources.get(GPU) for role in entry.plan.roles.values())
    if not asks and not submission.gpu_per_rank:
        yield f"it asks for no {GPU}, so it will see none of this machine's GPUs"
    elif not asks and (hidden := submission.env.get(_VISIBLE, "")) not in ("", "-1"):
        yield f"{_VISIBLE}={hidden} names none of this machine's GPUs, so it gets none"
    variables = (each for role in entry.plan.roles for each in pod_of(entry.job, role).main.env)
    if any(each.name == _VISIBLE for each in variables):
        yield f"Paceline assigns the GPUs, so the manifest's {_VISIBLE} is overridden"


def _change(step: _Step) -> tuple[CachedJob, Job, Requests]:
    job, existing = step.entry.job, step.existing
    if existing is None:
        return step.entry, job, Requests()
    sizes = rules.surviving_sizes(existing.requests.sizes, existing.job, job)
    rebooted = existing.requests.rebooted and job.spec.run_policy.suspend
    return existing, job, replace(existing.requests, sizes=sizes, rebooted=rebooted)


def _preview(entry: CachedJob) -> list[dict[str, Any]]:
    """Each replica as it would start. Values from Secrets are masked."""
    masked = {
        name: dict.fromkeys(data, "KioqKg==") if name.startswith("Secret/") else data
        for name, data in entry.submission.data.items()
    }
    submission = replace(entry.submission, data=masked)
    previews = []
    for slot, defaults, wired, files in first_round(
        entry.job, "127.0.0.1", submission.env, LOOPBACK
    ):
        rendering = render(entry.job, *slot, submission, "SCRATCH")
        previews.append(
            {
                "name": slot_name(slot),
                "processes": entry.plan.roles[slot[0]].processes,
                "command": rendering.main["command"],
                "workingDir": rendering.main["cwd"],
                "env": defaults | rendering.main["env"] | wired,
                "helpers": {each["name"]: each["command"] for each in rendering.helpers},
                "files": sorted(rendering.files),
            }
            | ({"frameworkFiles": files} if files else {})
        )
    return previews
