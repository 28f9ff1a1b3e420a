"""Creates and updates jobs. The whole request is checked before anything is changed."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from paceline.api import rules
from paceline.api.manifest import Job
from paceline.api.model import GPU, load
from paceline.api.overlay import pod_of
from paceline.api.status import Slot
from paceline.api.submission import Requests, Submission
from paceline.backends.local import limits
from paceline.backends.local.check import check_locally, runnable
from paceline.backends.local.machine import TRAITS
from paceline.backends.local.template import render
from paceline.backends.standalone.cached_job import CachedJob
from paceline.backends.standalone.controller import Controller
from paceline.errors import FieldError
from paceline.frameworks import apply_defaults
from paceline.json_types import Json
from paceline.lifecycle.preview import preview
from paceline.protocol.messages import Inherited
from paceline.supervisor.process.children import unattainable_settings

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_Request = rules.SubmitRequest[Submission]
_Step = rules.SubmitStep[CachedJob, CachedJob]


async def submit(controller: Controller, request: _Request) -> list[Json]:
    limits.require_installation("accept a job")
    drafts = await _draft(controller, request)
    if request.dry_run:
        steps = _check(controller, request, drafts)
        return [step.reply(step.new.view()) | {"replicas": _preview(step.new)} for step in steps]
    steps = await _store(controller, request, drafts)
    return [step.reply((step.existing or step.new).view()) for step in steps]


async def _store(
    controller: Controller, request: _Request, drafts: list[tuple[CachedJob, _Step]]
) -> list[_Step]:
    if sizes := {_size(e.job): e.job.name for e, step in drafts if step.result != "unchanged"}:
        limits.require_room(f"start {sizes[max(sizes)]}", max(sizes))
    # The code comes first, so that no job is deleted for a successor whose code cannot be kept.
    async with controller.store.code.taking([(c.job, c.submission) for c, _ in drafts]) as taken:
        steps = _check(controller, request, drafts)
        while outdated := [s.existing for s in steps if s.existing and s.result == "replaced"]:
            await controller.delete(outdated)
            replaced = {cached.key for cached in outdated}
            steps = _check(controller, request, drafts)
            for step in steps:
                step.result = "replaced" if step.new.key in replaced else step.result
        new = {s.new.uid: code for s, code in zip(steps, taken, strict=True) if not s.existing}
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
    return sum(r.most if job.spec.autoscale else r.replicas + (r.spares or 0) for r in roles)


async def _draft(controller: Controller, request: _Request) -> list[tuple[CachedJob, _Step]]:
    """Returns each job as submitted, and its step. Reconciles run between two jobs."""
    drafts: dict[tuple[str, str], tuple[CachedJob, _Step]] = {}
    for position, manifest in enumerate(request.jobs):
        await asyncio.sleep(0)
        with rules.at_position(position):
            uid = uuid.uuid5(uuid.NAMESPACE_OID, f"{request.id}/{position}")
            cached = _new_job(controller, request, manifest, uid)
            step = _step(controller, request, cached)
            if duplicate := drafts.get(cached.key):
                rules.check_unique(cached.job, [duplicate[0].job])
            drafts[cached.key] = cached, step
    return list(drafts.values())


def _check(
    controller: Controller, request: _Request, drafts: list[tuple[CachedJob, _Step]]
) -> list[_Step]:
    """Plans the steps again, unless the name is still free, as other requests may have run."""
    steps: list[_Step] = []
    for position, (cached, step) in enumerate(drafts):
        with rules.at_position(position):
            holds = not (step.existing or controller.store.find(cached.key))
            steps.append(step if holds else _step(controller, request, cached))
    return steps


def _new_job(
    controller: Controller, request: _Request, manifest: Json, uid: uuid.UUID
) -> CachedJob:
    submission = request.submission
    job, _ = apply_defaults(load(Job, manifest))
    job = rules.named(job, uid.bytes)
    has_gpus = controller.machine.visible_gpus(submission.env) and not submission.ignore_resources
    for name, role in job.spec.roles.items():
        if submission.gpu_per_rank and has_gpus:
            job = job.with_role(name, resources=role.resources | {GPU: role.processes})
    check_locally(job, submission)
    return CachedJob(str(uid), time.time(), job, submission)


def _step(controller: Controller, request: _Request, cached: CachedJob) -> _Step:
    existing = controller.store.find(cached.key)
    if existing and existing.uid == cached.uid:
        return _Step(cached, existing, "unchanged", [])
    old = None
    if existing:
        old = rules.ExistingJob(existing.job, existing.status.phase, existing.requests.delete)
    step = _Step(cached, existing, *rules.result_of(cached.job, old, request.mode))
    if existing and step.result != "replaced":
        _check_unchanged(existing.submission, cached.submission)
        step.new = CachedJob(cached.uid, cached.created, cached.job, existing.submission)
    if step.result != "unchanged":
        _check_fit(controller, step)
        step.warnings += _warnings(controller, step.new)
    return step


def _check_unchanged(old: Submission, new: Submission) -> None:
    if new.mounts != old.mounts:
        raise FieldError((), f"--mount {rules.FROZEN}")
    if changed := [name for name, data in new.data.items() if old.data.get(name, data) != data]:
        raise FieldError((), f"{changed[0]} {rules.FROZEN}")


def _check_fit(controller: Controller, step: _Step) -> None:
    roles = step.new.plan.roles
    asks = any(role.resources for role in roles.values())
    if why := asks and controller.resources.why_never_fits(step.new):
        name = next(name for name, role in roles.items() if role.resources)
        raise FieldError(
            ("spec", "roles", name, "resources"),
            f"the job {why}; ask for less, or pass --ignore-resources to run it anyway",
        )


def _warnings(controller: Controller, cached: CachedJob) -> Iterator[str]:
    """Yields each way in which the job will not get what its submitter expects."""
    machine, submission = controller.machine, cached.submission
    if lost := unattainable_settings(cast(Inherited, submission.inherited)):
        yield (
            f"the controller was started with a stricter {' and '.join(lost)} than yours, and the "
            "job gets that; run `paceline controller stop` first, from this shell"
        )
    yield from controller.resources.catalog.warnings(cached.job)
    if any(role.spares and role.processes > 1 for role in cached.plan.roles.values()):
        yield (
            "a spare replaces a whole replica, and not one of its ranks; for a spare that takes "
            "any lost rank, give each rank its own replica: use --nnodes, not --nproc-per-node"
        )
    if submission.ignore_resources:
        return
    if machine.problem:
        yield machine.problem
    if not machine.capacity.gpus:
        return
    asks = any(role.resources.get(GPU) for role in cached.plan.roles.values())
    if not asks and not submission.gpu_per_rank:
        yield f"it asks for no {GPU}, so it will see none of this machine's GPUs"
    elif not asks and (hidden := submission.env.get(_VISIBLE, "")) not in ("", "-1"):
        yield f"{_VISIBLE}={hidden} names none of this machine's GPUs, so it gets none"
    variables = (each for role in cached.plan.roles for each in pod_of(cached.job, role).main.env)
    if any(each.name == _VISIBLE for each in variables):
        yield f"Paceline assigns the GPUs, so the manifest's {_VISIBLE} is overridden"


def _change(step: _Step) -> tuple[CachedJob, Job, Requests]:
    job, existing = step.new.job, step.existing
    if existing is None:
        return step.new, job, Requests()
    sizes = rules.surviving_sizes(existing.requests.sizes, existing.job, job)
    rebooted = existing.requests.rebooted and job.spec.run_policy.suspend
    return existing, job, replace(existing.requests, sizes=sizes, rebooted=rebooted)


def _preview(cached: CachedJob) -> list[Json]:
    """Returns each replica as it would start. Values from Secrets are masked."""
    masked = {
        name: dict.fromkeys(data, "KioqKg==") if name.startswith("Secret/") else data
        for name, data in cached.submission.data.items()
    }
    submission = replace(cached.submission, data=masked)

    def describe(slot: Slot) -> Json:
        rendering = render(cached.job, *slot, submission, "SCRATCH")
        return {
            "command": rendering.main["command"],
            "workingDir": rendering.main["cwd"],
            "env": rendering.main["env"],
            "helpers": {each["name"]: each["command"] for each in rendering.helpers},
            "files": sorted(rendering.files),
        }

    return preview(cached.job, "127.0.0.1", submission.env, TRAITS, describe)
