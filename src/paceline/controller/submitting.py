"""Creating and updating jobs. A request is checked whole before anything is changed."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from paceline.api.manifest import Job
from paceline.api.model import GPU, load
from paceline.api.submission import Requests, Submission
from paceline.backends.local.check import check_locally
from paceline.backends.local.machine import LOOPBACK
from paceline.backends.local.template import render
from paceline.controller.entry import Entry
from paceline.controller.loop import Controller
from paceline.controller.steering import delete
from paceline.errors import FieldError
from paceline.frameworks import framework_of, settle
from paceline.frameworks.contract import Seat
from paceline.scheduling.scheduler import never_fits

_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"  # no vowels, so no words


@dataclass(frozen=True)
class Application:
    id: str  # the same when a request is sent again, which then creates nothing twice
    jobs: list[dict[str, Any]]
    submission: Submission
    mode: Literal["apply", "replace", "run"] = "apply"
    dry_run: bool = False


@dataclass
class _Step:
    entry: Entry  # the job as it would be if it were new
    existing: Entry | None
    result: str
    warnings: list[str] = field(default_factory=list)


@contextlib.contextmanager
def _blaming(position: int) -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        error.job = position
        raise


async def submit(controller: Controller, application: Application) -> list[dict[str, Any]]:
    steps = _check(controller, application)
    while not application.dry_run and (
        doomed := [s.existing for s in steps if s.existing and s.result == "replaced"]
    ):
        await delete(controller, doomed)
        replaced = {entry.key for entry in doomed}
        steps = _check(controller, application)  # others may have acted while we waited
        for step in steps:
            step.result = "replaced" if step.entry.key in replaced else step.result
    if not application.dry_run:
        controller.save([_change(step) for step in steps if step.result != "unchanged"])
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


def _check(controller: Controller, application: Application) -> list[_Step]:
    steps: list[_Step] = []
    for position, manifest in enumerate(application.jobs):
        with _blaming(position):
            uid = uuid.uuid5(uuid.NAMESPACE_OID, f"{application.id}/{position}")
            step = _step(controller, application, _entry(controller, application, manifest, uid))
            if any(other.entry.key == step.entry.key for other in steps):
                raise FieldError(("metadata", "name"), "two jobs have this name; rename one")
            steps.append(step)
    return steps


def _entry(
    controller: Controller, application: Application, manifest: dict[str, Any], uid: uuid.UUID
) -> Entry:
    submission = application.submission
    job, _ = settle(load(Job, manifest))
    name = job.metadata.name or job.name + "".join(_NAME_LETTERS[b % 27] for b in uid.bytes[-5:])
    job = job.with_metadata(name=name, namespace=job.namespace)
    has_gpus = controller.machine.visible_gpus(submission.env) and not submission.ignore_resources
    for name, role in job.spec.roles.items():
        if submission.gpu_per_rank and has_gpus:
            job = job.with_role(name, resources=role.resources | {GPU: role.processes})
    check_locally(job, submission)
    return Entry(str(uid), time.time(), job, submission)


def _step(controller: Controller, application: Application, entry: Entry) -> _Step:
    existing, name = controller.by_name.get(entry.key), entry.job.name
    if existing and existing.uid == entry.uid:
        return _Step(entry, existing, "unchanged")
    if existing is None:
        step = _Step(entry, None, "created")
    elif application.mode == "replace" or existing.requests.delete:
        step = _Step(entry, existing, "replaced")
    elif application.mode == "run":
        if not existing.status.final:
            raise FieldError(
                ("metadata", "name"),
                f"the job {name} is {existing.status.phase}; "
                f"choose another name, or end it with `paceline delete {name}`",
            )
        step = _Step(entry, existing, "replaced")
    else:
        step = _update(entry, existing)
    if step.result != "unchanged":
        _check_fit(controller, step)
    return step


def _update(entry: Entry, existing: Entry) -> _Step:
    fix = "cannot change on a job that exists; `apply --replace` starts the job afresh"
    if path := existing.job.frozen_change(entry.job):
        raise FieldError(path, fix)
    old, new = existing.submission, entry.submission
    if new.mounts != old.mounts:
        raise FieldError((), f"--mount {fix}")
    if changed := [name for name, data in new.data.items() if old.data.get(name, data) != data]:
        raise FieldError((), f"{changed[0]} {fix}")
    entry = Entry(entry.uid, entry.created, entry.job, old)
    same = entry.job.dump() == existing.job.dump()
    step = _Step(entry, existing, "unchanged" if same else "configured")
    if existing.status.final:
        step.warnings.append(f"it has {existing.status.phase}; `apply --replace` runs it again")
    return step


def _check_fit(controller: Controller, step: _Step) -> None:
    entry, capacity = step.entry, controller.machine.capacity
    roles = entry.plan.roles
    if why := never_fits(controller.claim(entry), capacity):
        name = next(name for name, role in roles.items() if role.resources)
        raise FieldError(
            ("spec", "roles", name, "resources"),
            f"the job {why}; ask for less, or pass --ignore-resources to run it anyway",
        )
    unasked = not entry.submission.ignore_resources and not entry.submission.gpu_per_rank
    if capacity.gpus and unasked and not any(role.resources.get(GPU) for role in roles.values()):
        step.warnings.append(f"it asks for no {GPU}, so it will see none of this machine's GPUs")


def _change(step: _Step) -> tuple[Entry, Job, Requests]:
    job, existing = step.entry.job, step.existing
    if existing is None:
        return step.entry, job, Requests()
    before = existing.job.spec.roles
    sizes = {
        name: size
        for name, size in existing.requests.sizes.items()
        if job.spec.roles[name].replicas == before[name].replicas
    }
    rebooted = existing.requests.rebooted and job.spec.run_policy.suspend
    return existing, job, replace(existing.requests, sizes=sizes, rebooted=rebooted)


def _preview(entry: Entry) -> list[dict[str, Any]]:
    """Each replica as it would start. Values from Secrets are masked."""
    masked = {
        name: dict.fromkeys(data, "KioqKg==") if name.startswith("Secret/") else data
        for name, data in entry.submission.data.items()
    }
    submission = replace(entry.submission, data=masked)
    previews = []
    for role, plan in entry.plan.roles.items():
        for index in range(plan.desired):
            rendering = render(entry.job, role, index, submission, "SCRATCH")
            seat = Seat(
                entry.job, entry.uid, role, index, 1, "127.0.0.1", 0, submission.env, LOOPBACK
            )
            wiring = framework_of(entry.job).wire(seat)
            defaults = {k: v for k, v in wiring["defaults"].items() if k not in submission.env}
            previews.append(
                {
                    "name": f"{role}-{index}",
                    "processes": plan.processes,
                    "command": rendering.main["command"],
                    "workingDir": rendering.main["cwd"],
                    "env": defaults | rendering.main["env"] | wiring["variables"],
                    "helpers": {each["name"]: each["command"] for each in rendering.helpers},
                    "files": sorted(rendering.files),
                }
            )
    return previews
