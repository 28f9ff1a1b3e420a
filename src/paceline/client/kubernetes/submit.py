"""Creates and updates jobs on a cluster, after a server-side dry run of every write."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from paceline.api import rules
from paceline.api.manifest import SIZES, Job
from paceline.api.model import load
from paceline.api.overlay import pod_of
from paceline.api.status import Slot
from paceline.backends.kubernetes import conventions
from paceline.client.kubernetes import commands, other_objects, owners, queues, workdir
from paceline.client.kubernetes.archive import Archive
from paceline.client.kubernetes.connection import Connection, is_missing
from paceline.client.kubernetes.target import check_for_cluster
from paceline.client.kubernetes.view import HIDDEN, manifest_of, status_of, view_of
from paceline.errors import FieldError
from paceline.formats.integrations.kinds import owner_of
from paceline.frameworks import apply_defaults
from paceline.frameworks.contract import POD_TRAITS
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.kube.resources import JOBS, NAMESPACES, SECRETS
from paceline.lifecycle.preview import preview


@dataclass(frozen=True)
class Submission:
    """What comes with the jobs. `ClusterTarget` makes its fields."""

    archive: Archive | None
    objects: Sequence[Json] = ()  # to apply; the default namespace is the context's
    documents: Sequence[Json] = ()  # all that the files hold, as written
    gpu_per_rank: bool = False  # A pod gets only the GPUs that its role requests.


@dataclass(frozen=True)
class _NewJob:
    job: Job  # settled and named, without the annotations that are ours
    code: str | None  # the name of the Secret that holds it
    secret: Json | None  # that Secret, if it is for us to make
    documents: Sequence[Json]


_Step = rules.SubmitStep[_NewJob, Json]


async def submit(
    connection: Connection, request: rules.SubmitRequest[Submission], namespace: str
) -> list[Json]:
    api, mode, submission = connection.api, request.mode, request.submission
    new_jobs: list[_NewJob] = []
    items = []
    # Nothing can even be tried in a namespace that does not exist yet.
    namespaces = [obj for obj in submission.objects if obj["kind"] == NAMESPACES.kind]
    await other_objects.apply(api, namespaces, dry_run=request.dry_run)
    for position, manifest in enumerate(request.jobs):
        with rules.at_position(position), _as_fields():
            new_job = _new_job(manifest, submission, namespace)
            rules.check_unique(new_job.job, [each.job for each in new_jobs])
            new_jobs.append(new_job)
            items.append(await _submit_one(connection, new_job, mode, dry_run=True))
    await other_objects.apply(api, submission.objects, dry_run=True)
    if request.dry_run:
        for item, new_job in zip(items, new_jobs, strict=True):
            describe = functools.partial(_describe, new_job.job, submission.archive)
            item["replicas"] = preview(new_job.job, "POD_IP", {}, POD_TRAITS, describe)
        return items
    await other_objects.apply(api, submission.objects, dry_run=False)
    for position, new_job in enumerate(new_jobs):
        with rules.at_position(position), _as_fields():
            items[position] = await _submit_one(connection, new_job, mode, dry_run=False)
        items[position]["warnings"] += await queues.warnings_for(connection, new_job.job)
    return items


def _new_job(manifest: Json, submission: Submission, namespace: str) -> _NewJob:
    job, _ = apply_defaults(load(Job, manifest))
    job = job.with_metadata(namespace=job.metadata.namespace or namespace)
    job = rules.named(job, os.urandom(5))
    check_for_cluster(job, has_workdir=bool(submission.archive))
    annotations = job.metadata.annotations
    secret = workdir.secret_of(job, submission.archive) if submission.archive else None
    code = secret["metadata"]["name"] if secret else annotations.get(conventions.WORKDIR)
    shown = {key: text for key, text in annotations.items() if key not in HIDDEN}
    return _NewJob(job.with_metadata(annotations=shown), code, secret, submission.documents)


async def _submit_one(
    connection: Connection, new_job: _NewJob, mode: rules.Mode, *, dry_run: bool
) -> Json:
    tries = 0
    while True:
        step = _plan(new_job, await connection.find(new_job.job.namespace, new_job.job.name), mode)
        try:
            if step.existing and owner_of(step.existing):
                return await _through_owner(connection, step, step.existing, dry_run=dry_run)
            stored = await _write(connection, step, dry_run=dry_run)
            return step.reply(view_of(stored))
        except ApiError as error:
            tries += 1
            lost_race = error.code == 409 or (step.existing and is_missing(error))
            if not lost_race or tries == commands.TRIES:
                raise


async def _through_owner(connection: Connection, step: _Step, job: Json, *, dry_run: bool) -> Json:
    new_job = step.new
    source = owners.source_for(job, new_job.documents)
    if step.result != "replaced":
        step.result = await owners.update(connection, job, source, step.result, dry_run=dry_run)
        job = await commands.until_observed(connection, await connection.read_again(job))
    elif new_job.code or not (source and owners.is_only_source(source, new_job.job)):
        step.warnings.append(owners.replacement_warning(job))
        job = await _write(connection, step, dry_run=dry_run)
    elif dry_run:
        with _unless_taken():
            await owners.create(connection, source, dry_run=True)
    else:
        await commands.delete(connection, job)
        job = await owners.create(connection, source)
    return step.reply(view_of(job))


def _plan(new_job: _NewJob, existing: Json | None, mode: rules.Mode) -> _Step:
    if existing is None:
        return _Step(new_job, None, *rules.result_of(new_job.job, None, mode))
    leaving = "deletionTimestamp" in existing["metadata"]
    old = rules.ExistingJob(manifest_of(existing), status_of(existing)["phase"], leaving)
    result, warnings = rules.result_of(new_job.job, old, mode)
    code = existing["metadata"].get("annotations", {}).get(conventions.WORKDIR)
    if result != "replaced" and new_job.code not in (None, code):
        raise FieldError((), f"the code in --workdir {rules.FROZEN}")
    if result == "replaced" and code and not new_job.code:
        warnings.append("the job that it replaces had code from --workdir, and this job has none")
    return _Step(new_job, existing, result, warnings)


async def _write(connection: Connection, step: _Step, *, dry_run: bool) -> Json:
    api, new_job, existing = connection.api, step.new, step.existing
    if existing and step.result == "unchanged":
        return existing
    if existing and step.result == "configured":
        stored = await api.replace(JOBS, _updated(existing, new_job.job), dry_run=dry_run)
        return stored if dry_run else await commands.until_observed(connection, stored)
    if dry_run:
        return await _try_to_create(connection, new_job, existing)
    if existing:
        await commands.delete(connection, existing)
    if not new_job.secret:
        return await api.create(JOBS, _new(new_job))
    async with workdir.with_secret(connection, new_job.job, new_job.secret):
        return await api.create(JOBS, _new(new_job))


async def _try_to_create(connection: Connection, new_job: _NewJob, existing: Json | None) -> Json:
    api, new = connection.api, _new(new_job)
    if new_job.secret:
        with _unless_taken():
            await api.create(SECRETS, new_job.secret, dry_run=True)
    if not existing:
        return await api.create(JOBS, new, dry_run=True)
    await api.delete(JOBS, new_job.job.namespace, new_job.job.name, dry_run=True)
    with _unless_taken():
        await api.create(JOBS, new, dry_run=True)
    return new | {"metadata": existing["metadata"] | new["metadata"]}


def _new(new_job: _NewJob) -> Json:
    stored = new_job.job.dump()
    if new_job.code:
        stored["metadata"]["annotations"][conventions.WORKDIR] = new_job.code
    return _sized(stored, {})


def _updated(existing: Json, job: Job) -> Json:
    new, before = job.dump(), manifest_of(existing)
    assert before
    annotations = existing["metadata"].get("annotations", {})
    new["metadata"]["annotations"] |= {
        key: annotations[key] for key in HIDDEN if key in annotations
    }
    # The server compares a role's other fields as written, and kubectl writes them unsettled.
    new["spec"]["roles"] = {
        name: {key: it for key, it in existing["spec"]["roles"][name].items() if key not in SIZES}
        | {size: role[size] for size in SIZES if size in role}
        for name, role in new["spec"]["roles"].items()
    }
    new["metadata"] = existing["metadata"] | new["metadata"]
    return _sized(new, rules.surviving_sizes(conventions.sizes(existing), before, job))


def _sized(stored: Json, overrides: dict[str, int]) -> Json:
    """Fills in `spec.scale`, which `kubectl scale` reads."""
    patch = conventions.scale_patch(stored, conventions.sizes(stored) | overrides)
    stored["metadata"]["annotations"] |= patch["metadata"]["annotations"]
    stored["spec"] |= patch["spec"]
    return stored


@contextlib.contextmanager
def _unless_taken() -> Iterator[None]:
    """Ignores a name conflict, which the server reports only after all other checks pass."""
    try:
        yield
    except ApiError as error:
        if error.code != 409:
            raise


@contextlib.contextmanager
def _as_fields() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        causes = [each for each in error.details.get("causes", ()) if each.get("field")]
        if error.code != 422 or not causes:
            raise
        parts = re.findall(r"[^.\[\]]+", causes[0]["field"].replace("<nil>", ""))
        path = tuple(int(part) if part.isdecimal() else part for part in parts)
        raise FieldError(path, causes[0]["message"]) from None


def _describe(job: Job, archive: Archive | None, slot: Slot) -> Json:
    """Returns a replica's part of a dry run. Capitals stand for what only the cluster knows."""
    pod = pod_of(job, slot[0])
    return {
        "image": job.spec.roles[slot[0]].image or pod.main.image,
        "command": pod.command,
        "workingDir": pod.main.working_dir,
        "env": {e.name: "VALUE_FROM" if e.value_from else e.value for e in pod.main.env},
        "files": list(archive.files) if archive else [],
    }
