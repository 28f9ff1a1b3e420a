"""Writes Secrets with the rights of `paceline-editor`, which may neither get nor patch one."""

from paceline.backends.kubernetes import conventions
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError
from paceline.kube.resources import SECRETS


async def apply(api: Api, secret: Json, *, dry_run: bool) -> None:
    """One that comes in a job's file. It becomes a job's own only if it is new, or was so."""
    metadata = secret["metadata"]
    labels = (metadata.get("labels") or {}) | {conventions.APPLIED_WITH_JOB: "true"}
    marked = secret | {"metadata": metadata | {"labels": labels}}
    try:
        found = await api.find(
            SECRETS, metadata.get("namespace") or api.namespace, metadata["name"]
        )
        is_own = not found or conventions.APPLIED_WITH_JOB in found["metadata"].get("labels", {})
        await api.apply(SECRETS, marked if is_own else secret, dry_run=dry_run)
    except ApiError as error:
        if error.code != 403:
            raise
        await put(api, marked, dry_run=dry_run)


async def put(api: Api, secret: Json, *, dry_run: bool = False) -> None:
    """Replaces it whole, or creates it. In that order, since a full quota refuses any creation."""
    try:
        await api.replace(SECRETS, secret, dry_run=dry_run)
    except ApiError as error:
        if error.code != 404:
            raise
        await api.create(SECRETS, secret, dry_run=dry_run)
