"""Applies, lists and deletes scale requests on a cluster, always in the native format."""

import contextlib
import os

from paceline.api import rules
from paceline.api.model import load
from paceline.api.scaling import REQUEST_KIND, RequestStatus, ScaleRequest, StoredScaleRequest
from paceline.client.base import NO_STATUS_YET, seconds_of
from paceline.client.kubernetes.commands import OPERATOR_SECONDS
from paceline.client.kubernetes.connection import Connection, polls
from paceline.client.kubernetes.view import NO_OPERATOR
from paceline.errors import FieldError
from paceline.formats import requests as formats
from paceline.json_types import Json
from paceline.kube.resources import REQUEST_KINDS, SCALE_REQUESTS, served_requests

_NO_STATUS_YET = RequestStatus(
    reason=NO_STATUS_YET, message=f"no operator has seen it; {NO_OPERATOR}"
)


async def views(connection: Connection, namespace: str | None, name: str | None) -> list[Json]:
    return [_view(each) for each in await _stored(connection, namespace, name)]


async def apply(
    connection: Connection,
    manifests: list[Json],
    namespace: str,
    mode: rules.Mode,
    *,
    dry_run: bool,
) -> list[Json]:
    items = []
    for position, manifest in enumerate(manifests):
        with rules.at_position(position):
            request = load(ScaleRequest, manifest)
            request = request.with_metadata(namespace=request.metadata.namespace or namespace)
            request = rules.named(request, os.urandom(5))
            items.append(await _apply_one(connection, request, mode, dry_run=dry_run))
    return items


async def delete(connection: Connection, view: Json) -> None:
    metadata = view["metadata"]
    for stored in await _stored(connection, metadata["namespace"], metadata["name"]):
        if stored["metadata"]["uid"] == metadata["uid"]:
            await _delete(connection, stored)


async def _apply_one(
    connection: Connection, request: ScaleRequest, mode: rules.Mode, *, dry_run: bool
) -> Json:
    stored = next(iter(await _stored(connection, request.namespace, request.name)), None)
    existing = None
    with contextlib.suppress(FieldError):  # an invalid request can be replaced
        existing = _parse(stored) if stored else None
    result, warnings = rules.result_of_scale_request(request, existing, mode)
    if stored and result != "unchanged":
        await _delete(connection, stored, dry_run=dry_run)
    if stored is None or not (dry_run or result == "unchanged"):
        stored = await connection.api.create(SCALE_REQUESTS, request.dump(), dry_run=dry_run)
        stored = stored if dry_run else await _answered(connection, stored)
    return {"result": result, "request": _view(stored), "warnings": warnings}


async def _answered(connection: Connection, stored: Json) -> Json:
    """Returns the request after the operator's first answer, which may be a refusal."""
    place = stored["metadata"]["namespace"], stored["metadata"]["name"]
    async for _ in polls(OPERATOR_SECONDS):
        stored = await connection.api.get(SCALE_REQUESTS, *place)
        if stored.get("status", {}).get("reason", "Created") != "Created":
            break
    return stored


async def _stored(connection: Connection, namespace: str | None, name: str | None) -> list[Json]:
    kinds = dict.fromkeys([SCALE_REQUESTS, *await served_requests(connection.api)])
    fields = f"metadata.name={name}" if name else ""
    lists = [await connection.api.list(kind, namespace, fields=fields) for kind in kinds]
    return sorted((stored for each in lists for stored in each), key=formats.age_of)


async def _delete(connection: Connection, stored: Json, *, dry_run: bool = False) -> None:
    resource = next(each for each in REQUEST_KINDS if each.kind == stored["kind"])
    await connection.delete(resource, stored, dry_run=dry_run)


def _parse(stored: Json) -> StoredScaleRequest:
    """Returns the request in the native format. Raises FieldError."""
    metadata, request = stored["metadata"], formats.request_in(stored)
    created = seconds_of(metadata["creationTimestamp"])
    notes = metadata.get("annotations", {}).items()
    shown = {key: text for key, text in notes if not key.startswith("kubectl.kubernetes.io/")}
    status = formats.status_in(stored) or _NO_STATUS_YET
    return StoredScaleRequest(
        metadata["uid"], created, request.with_metadata(annotations=shown), status
    )


def _view(stored: Json) -> Json:
    with contextlib.suppress(FieldError):
        return _parse(stored).view()
    fields = ("name", "namespace", "uid", "creationTimestamp")
    metadata = {key: stored["metadata"][key] for key in fields}
    return {
        "apiVersion": SCALE_REQUESTS.group_version,
        "kind": REQUEST_KIND,
        "metadata": metadata | {"labels": stored["metadata"].get("labels", {})},
        "spec": {"job": formats.job_in(stored)},
        "status": (formats.status_in(stored) or _NO_STATUS_YET).dump(),
    }
