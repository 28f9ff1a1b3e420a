"""Creating and updating jobs on a cluster. The server tries every write before any is made."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from paceline.api import rules
from paceline.api.manifest import Job
from paceline.api.model import load
from paceline.api.overlay import pod_of
from paceline.api.status import slot_name
from paceline.backends.kubernetes import conventions
from paceline.client.kubernetes import commands, other_objects, owners, queues, workdir
from paceline.client.kubernetes.archive import Archive
from paceline.client.kubernetes.connection import Connection, is_missing
from paceline.client.kubernetes.target import check_for_cluster
from paceline.client.kubernetes.view import HIDDEN, manifest_of, status_of, view_of
from paceline.errors import FieldError
from paceline.formats.served.kinds import owner_of
from paceline.frameworks import settle
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.kube.resources import JOBS, NAMESPACES, SECRETS
from paceline.lifecycle.preview import first_round

_SIZES = ("replicas", "minReplicas", "maxReplicas")


@dataclass(frozen=True)
class Application:
    jobs: list[Json]
    objects: list[Json]  # that come with the jobs; with no namespace, they go to the context's
    archive: Archive | None
    namespace: str  # of jobs that name none
    mode: rules.Mode
    dry_run: bool
    documents: Sequence[Json] = ()  # all that the files hold, as written


@dataclass(frozen=True)
class _Wish:
    job: Job  # settled and named, without the annotations that are ours
    code: str | None  # the name of the Secret that holds it
    secret: Json | None  # that Secret, if it is for us to make
    documents: Sequence[Json]


@dataclass(frozen=True)
class _Step:
    wish: _Wish
    existing: Json | None
    result: rules.Result
    warnings: list[str]


async def submit(connection: Connection, application: Application) -> list[dict[str, Any]]:
    api, mode = connection.api, application.mode
    wishes: list[_Wish] = []
    items = []
    # Nothing can even be tried in a namespace that does not exist yet.
    namespaces = [obj for obj in application.objects if obj["kind"] == NAMESPACES.kind]
    await other_objects.apply(api, namespaces, dry_run=application.dry_run)
    for position, manifest in enumerate(application.jobs):
        with rules.blaming(position), _as_fields():
            wish = _wish(application, manifest)
            rules.check_unique(wish.job, [each.job for each in wishes])
            wishes.append(wish)
            items.append(await _carry_out(connection, wish, mode, dry_run=True))
    await other_objects.apply(api, application.objects, dry_run=True)
    if application.dry_run:
        return [
            item | {"replicas": _preview(wish.job, application.archive)}
            for item, wish in zip(items, wishes, strict=True)
        ]
    await other_objects.apply(api, application.objects, dry_run=False)
    for position, wish in enumerate(wishes):
        with rules.blaming(position), _as_fields():
            items[position] = await _carry_out(connection, wish, mode, dry_run=False)
        items[position]["warnings"] += await queues.misgivings(connection, wish.job)
    return items


def _wish(application: Application, manifest: Json) -> _Wish:
    job, _ = settle(load(Job, manifest))
    job = job.with_metadata(namespace=job.metadata.namespace or application.namespace)
    job = rules.named(job, os.urandom(5))
    check_for_cluster(job)
    annotations = job.metadata.annotations
    secret = workdir.secret_of(job, application.archive) if application.archive else None
    code = secret["metadata"]["name"] if secret else annotations.get(conventions.WORKDIR)
    shown = {key: text for key, text in annotations.items() if key not in HIDDEN}
    return _Wish(job.with_metadata(annotations=shown), code, secret, application.documents)


async def _carry_out(
    connection: Connection, wish: _Wish, mode: rules.Mode, *, dry_run: bool
) -> dict[str, Any]:
    tries = 0
    while True:
        step = _plan(wish, await connection.find(wish.job.namespace, wish.job.name), mode)
        try:
            if step.existing and owner_of(step.existing):
                return await _through_owner(connection, step, step.existing, dry_run=dry_run)
            stored = await (_rehearse if dry_run else _perform)(connection, step)
            return {"result": step.result, "job": view_of(stored), "warnings": step.warnings}
        except ApiError as error:
            tries += 1
            overtaken = error.code == 409 or (step.existing and is_missing(error))
            if not overtaken or tries == commands.TRIES:
                raise


async def _through_owner(
    connection: Connection, step: _Step, job: Json, *, dry_run: bool
) -> dict[str, Any]:
    wish, result, warnings = step.wish, step.result, step.warnings
    source = owners.source_for(job, wish.documents)
    if result != "replaced":
        result = await owners.update(connection, job, source, result, dry_run=dry_run)
        job = await commands.taken_up(connection, await connection.read_again(job))
    elif wish.code or not (source and owners.says_all(source, wish.job)):
        warnings = [*warnings, owners.loss_of(job)]
        job = await (_rehearse if dry_run else _perform)(connection, step)
    elif dry_run:
        with _unless_taken():
            await owners.create(connection, source, dry_run=True)
    else:
        await commands.delete(connection, job)
        job = await owners.create(connection, source)
    return {"result": result, "job": view_of(job), "warnings": warnings}


def _plan(wish: _Wish, existing: Json | None, mode: rules.Mode) -> _Step:
    if existing is None:
        return _Step(wish, None, *rules.result_of(wish.job, None, mode))
    leaving = "deletionTimestamp" in existing["metadata"]
    standing = rules.Standing(manifest_of(existing), status_of(existing)["phase"], leaving)
    result, warnings = rules.result_of(wish.job, standing, mode)
    code = existing["metadata"].get("annotations", {}).get(conventions.WORKDIR)
    if result != "replaced" and wish.code not in (None, code):
        raise FieldError((), f"the code in --workdir {rules.FROZEN}")
    if result == "replaced" and code and not wish.code:
        warnings.append("the job that it replaces had code from --workdir, and this one has none")
    return _Step(wish, existing, result, warnings)


async def _rehearse(connection: Connection, step: _Step) -> Json:
    api, wish, existing = connection.api, step.wish, step.existing
    if existing and step.result == "unchanged":
        return existing
    if existing and step.result == "configured":
        return await api.replace(JOBS, _updated(existing, wish.job), dry_run=True)
    if wish.secret:
        with _unless_taken():
            await api.create(SECRETS, wish.secret, dry_run=True)
    new = _new(wish)
    if not existing:
        return await api.create(JOBS, new, dry_run=True)
    await api.delete(JOBS, wish.job.namespace, wish.job.name, dry_run=True)
    with _unless_taken():
        await api.create(JOBS, new, dry_run=True)
    return new | {"metadata": existing["metadata"] | new["metadata"]}


async def _perform(connection: Connection, step: _Step) -> Json:
    api, wish, existing = connection.api, step.wish, step.existing
    if existing and step.result == "unchanged":
        return existing
    if existing and step.result == "configured":
        stored = await api.replace(JOBS, _updated(existing, wish.job))
        return await commands.taken_up(connection, stored)
    if existing:
        await commands.delete(connection, existing)
    if not wish.secret:
        return await api.create(JOBS, _new(wish))
    async with workdir.shipped(connection, wish.job, wish.secret):
        return await api.create(JOBS, _new(wish))


def _new(wish: _Wish) -> Json:
    stored = wish.job.dump()
    if wish.code:
        stored["metadata"]["annotations"][conventions.WORKDIR] = wish.code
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
        name: existing["spec"]["roles"][name] | {size: role[size] for size in _SIZES}
        for name, role in new["spec"]["roles"].items()
    }
    new["metadata"] = existing["metadata"] | new["metadata"]
    return _sized(new, rules.surviving_sizes(conventions.sizes(existing), before, job))


def _sized(stored: Json, overrides: dict[str, int]) -> Json:
    """With `spec.scale` filled in, without which `kubectl scale` has nothing to read."""
    patch = conventions.scale_patch(stored, conventions.sizes(stored) | overrides)
    stored["metadata"]["annotations"] |= patch["metadata"]["annotations"]
    stored["spec"] |= patch["spec"]
    return stored


@contextlib.contextmanager
def _unless_taken() -> Iterator[None]:
    """The server finds a name taken only after all its other checks."""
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


def _preview(job: Job, archive: Archive | None) -> list[dict[str, Any]]:
    """Each replica as it would start. What only the cluster knows is in capitals."""
    previews = []
    for slot, defaults, wired, files in first_round(job, "POD_IP", {}, None):
        role, pod = job.spec.roles[slot[0]], pod_of(job, slot[0])
        env = {each.name: "VALUE_FROM" if each.value_from else each.value for each in pod.main.env}
        previews.append(
            {
                "name": slot_name(slot),
                "processes": role.processes,
                "image": role.image or pod.main.image,
                "command": pod.command,
                "workingDir": pod.main.working_dir,
                "env": defaults | env | wired,
                "files": list(archive.files) if archive else [],
            }
            | ({"frameworkFiles": files} if files else {})
        )
    return previews
