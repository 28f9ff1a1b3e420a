"""Applies and lists queue objects on a cluster, and reads their status."""

import asyncio
import contextlib
import time

from paceline.api import rules
from paceline.api.manifest import Job
from paceline.backends.kubernetes.admission import pod_groups
from paceline.backends.kubernetes.admission.cluster_cache import StoredQueueObject
from paceline.client.kubernetes import other_objects
from paceline.client.kubernetes.connection import Connection
from paceline.errors import FieldError
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError, Resource
from paceline.kube.resources import (
    KUEUE_VERSIONS,
    NAMESPACES,
    POD_CLASSES,
    QUEUES,
    SHARING_KINDS,
    served_workloads,
)
from paceline.scheduling.catalog import Catalog

_KINDS = {resource.kind: resource for resource in SHARING_KINDS}
_SHOWN = ("name", "namespace", "labels", "uid", "creationTimestamp")
_SERVER_FIELDS = ("uid", "resourceVersion", "managedFields")
_PUBLISH_SECONDS = 3.0  # how long the operator may take to publish a change


async def apply(
    connection: Connection, entries: list[Json], others: list[Json], *, dry_run: bool
) -> list[Json]:
    """Applies queue objects after a dry run of all of them. `others` came in the same files."""
    api = connection.api
    namespaces = [obj for obj in others if obj["kind"] == NAMESPACES.kind]
    await other_objects.apply(api, namespaces, dry_run=dry_run)
    targets = []
    for position, entry in enumerate(entries):
        with rules.at_position(position):
            targets.append(await _target(api, entry["native"], entry["written"]))
    items = [await _apply(api, *target, dry_run=True) for target in targets]
    return items if dry_run else [await _apply(api, *target, dry_run=False) for target in targets]


async def _target(api: Api, native: Json, written: Json) -> tuple[Resource, Json]:
    """Returns the object as written if the cluster serves its kind, or else the native object."""
    version, kind = written["apiVersion"], written["kind"]
    for served in [version, *KUEUE_VERSIONS] if version in KUEUE_VERSIONS else [version]:
        for each in await api.discover(served) if version != native["apiVersion"] else ():
            if each["kind"] == kind and served != version:
                raise FieldError(("apiVersion",), f"the cluster's Kueue serves only {served}")
            if each["kind"] == kind:
                place = {"namespace": native["metadata"].get("namespace")}
                metadata = {k: v for k, v in written["metadata"].items() if k not in _SERVER_FIELDS}
                as_it_is = written | {"metadata": metadata | place}
                return Resource(version, each["name"], kind, each["namespaced"]), as_it_is
    return _KINDS[native["kind"]], native


async def _apply(api: Api, resource: Resource, obj: Json, *, dry_run: bool) -> Json:
    def content(stored: Json) -> object:
        rest = {key: value for key, value in stored.items() if key not in ("metadata", "status")}
        return rest, stored["metadata"].get("labels"), stored["metadata"].get("annotations")

    old = await api.find(resource, obj["metadata"].get("namespace"), obj["metadata"]["name"])
    new = await api.apply(resource, obj, dry_run=dry_run)
    result = (
        "created" if old is None else "unchanged" if content(old) == content(new) else "configured"
    )
    return {"result": result, "object": _view(new)}


async def views(connection: Connection, kind: str, namespace: str | None) -> list[Json]:
    return [_view(each) for each in await connection.api.list(_KINDS[kind], namespace)]


async def delete(connection: Connection, view: Json) -> None:
    await connection.delete(_KINDS[view["kind"]], view)


def _view(stored: Json) -> Json:
    metadata: Json = {"labels": {}} | {k: v for k, v in stored["metadata"].items() if k in _SHOWN}
    ours = stored["apiVersion"] == QUEUES.group_version and StoredQueueObject.of(stored).read
    return stored | {"metadata": metadata} | ({"spec": ours.spec.dump()} if ours else {})


async def warnings_for(connection: Connection, job: Job) -> list[str]:
    """Returns warnings about a job's queue and priority class, if the user can list them."""
    api, namespace = connection.api, job.namespace
    if not (job.spec.queue or job.spec.priority_class):
        return []
    with contextlib.suppress(ApiError):
        if not (pod_groups.gang_of(job) or await served_workloads(api)):
            lists = [api.list(kind, namespace) for kind in (POD_CLASSES, *SHARING_KINDS)]
            listed = [
                StoredQueueObject.of(obj) for each in await asyncio.gather(*lists) for obj in each
            ]
            invalid = {each.name: each.problem for each in listed if each.problem}
            catalog = Catalog((each.read for each in listed if each.read), invalid)
            return list(catalog.warnings(job))
    return []


async def status(connection: Connection, jobs: list[Json]) -> Json:
    """Returns the operator's view of the queues and of `jobs`, which are given oldest first.

    The operator writes that view to a record of the oldest unfinished job in each namespace.
    """
    oldest = {job["metadata"]["namespace"]: job for job in reversed(jobs)}
    queued = {
        job["metadata"]["uid"]
        for job in jobs
        if job["status"]["phase"] == "Queued" and "Kueue" not in job["status"]["message"]
    }
    # A job whose queue does not exist never gets a place.
    held = {job["metadata"]["uid"] for job in jobs if job["status"]["reason"] == "Held"}
    deadline = time.monotonic() + _PUBLISH_SECONDS
    while True:
        found = await asyncio.gather(*(connection.record(job, "queues") for job in oldest.values()))
        records = [each for each in found if each and each.get("version") == 1]
        scheduled = {uid: each for record in records for uid, each in record["jobs"].items()}
        placed = {uid for uid, each in scheduled.items() if "place" in each or uid in held}
        if (len(records) == len(oldest) and placed == queued) or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.25)
    if records:
        return {"queues": records[0]["queues"], "jobs": scheduled}
    try:
        statuses = [each.get("status", {}) for each in await connection.api.list(QUEUES, None)]
    except ApiError as error:
        if error.code not in (403, 404):
            raise
        statuses = []
    return {"queues": [each for each in statuses if "use" in each], "jobs": {}}
