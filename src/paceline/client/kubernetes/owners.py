"""Acts on a job that a foreign object, such as a PyTorchJob, owns.

A size or a suspension is set on the job, and the operator copies it to the owner.
"""

import contextlib
from collections.abc import Sequence

from paceline.api import rules
from paceline.api.manifest import Job
from paceline.backends.kubernetes import conventions
from paceline.client.kubernetes.connection import Connection, polls
from paceline.errors import FieldError, PacelineError
from paceline.formats.integrations.edits import merge_patch, restart_patch
from paceline.formats.integrations.kinds import kind_of, owner_of
from paceline.formats.integrations.reader import as_written, read
from paceline.json_types import Json
from paceline.kube.api import ApiError, Resource

_COPY_SECONDS = 3
_JOB_SECONDS = 30


async def find(connection: Connection, job: Json) -> Json | None:
    """Returns the job's owner. Raises ApiError if the user may not read it."""
    if (owner := owner_of(job)) is None:
        return None
    kind, uid = owner
    found = await connection.api.find(Resource(*kind.resource), *_place(job))
    return found if found and found["metadata"]["uid"] == uid else None


async def until_copied(connection: Connection, job: Json) -> None:
    """Waits until the owner shows this version of the job, if the user can read the owner."""
    with contextlib.suppress(ApiError):
        async for _ in polls(_COPY_SECONDS):
            if (owner := await find(connection, job)) is None:
                return
            ours = owner.get("status", {}).get(conventions.OUR_STATUS, {})
            if ours.get("jobGeneration", 0) >= job["metadata"]["generation"]:
                return
        connection.warn(
            f"{_label(job)} does not show this change; check that its kind is still served"
        )


async def delete(connection: Connection, job: Json) -> None:
    """Deletes the owner of a deleted job. The operator does it for users without that right."""
    with contextlib.suppress(ApiError):
        if owner := await find(connection, job):
            await connection.delete(_resource(owner), owner)


def source_for(job: Json, documents: Sequence[Json]) -> Json | None:
    """Returns the document in the user's files that is a new version of the job's owner."""
    owner, (namespace, name) = owner_of(job), _place(job)
    for each in documents:
        if owner and isinstance(each, dict) and kind_of(each) == owner[0]:
            metadata = each.get("metadata") or {}
            if (metadata.get("namespace") or namespace, metadata.get("name")) == (namespace, name):
                return each | {"metadata": metadata | {"namespace": namespace}}
    return None


async def update(
    connection: Connection, job: Json, source: Json | None, result: rules.Result, *, dry_run: bool
) -> rules.Result:
    """Updates the owner. `result` is what applying the file to the job would have done."""
    if source is None or (owner := await find(connection, job)) is None:
        if result == "unchanged":
            return result
        problem = f"the job belongs to {_label(job)}; apply a file of that kind, or use --replace"
        raise FieldError(("metadata", "name"), problem)
    new, notes = _stored(source), owner["metadata"].get("annotations", {}).items()
    kept = {key: text for key, text in notes if key.startswith("kubectl.kubernetes.io/")}
    new["metadata"]["annotations"] |= kept
    new["metadata"] = owner["metadata"] | new["metadata"]
    tried = await connection.api.replace(_resource(new), new, dry_run=True)
    if as_written(tried) == as_written(owner):
        return "unchanged"
    new = tried if dry_run else await connection.api.replace(_resource(new), new)
    async for _ in polls(0 if dry_run else _COPY_SECONDS):
        status = (await find(connection, job) or {}).get("status", {})
        if status.get("observedGeneration", 0) >= new["metadata"]["generation"]:
            break
    return "configured"


def is_only_source(source: Json, job: Job) -> bool:
    """Returns whether no flag and no other document has changed the job."""
    alone = read(as_written(_stored(source))).job
    return alone is not None and alone.spec == job.spec


async def create(connection: Connection, source: Json, *, dry_run: bool = False) -> Json:
    """Creates the owner and returns its job. A dry run returns the owner."""
    owner = await connection.api.create(_resource(source), _stored(source), dry_run=dry_run)
    if dry_run:
        return owner
    async for _ in polls(_JOB_SECONDS):
        if (job := await connection.find(*_place(owner))) and owner_of(job):
            return job
    kind, name = owner["kind"], owner["metadata"]["name"]
    raise PacelineError(f"the {kind} {name} has no job yet; see `kubectl describe {kind} {name}`")


def replacement_warning(job: Json) -> str:
    return f"{_label(job)} is deleted with the old job; the new job is a plain PacelineJob"


def _stored(source: Json) -> Json:
    given = source["metadata"]
    metadata = {key: given[key] for key in ("name", "namespace")}
    metadata |= {key: dict(given.get(key) or {}) for key in ("labels", "annotations")}
    spec = next(value for key, value in source.items() if key.lower() == "spec")
    stored = {"apiVersion": source["apiVersion"], "kind": source["kind"], "metadata": metadata}
    # The command restarts the job by itself, so the operator must not as well.
    return merge_patch(stored, restart_patch(stored)) | {"spec": spec}


def _resource(obj: Json) -> Resource:
    kind = kind_of(obj)
    assert kind
    return Resource(obj["apiVersion"], kind.plural, kind.name)


def _place(obj: Json) -> tuple[str, str]:
    return obj["metadata"]["namespace"], obj["metadata"]["name"]


def _label(job: Json) -> str:
    owner = owner_of(job)
    assert owner
    return f"the {owner[0].name} {job['metadata']['name']} ({owner[0].group})"
