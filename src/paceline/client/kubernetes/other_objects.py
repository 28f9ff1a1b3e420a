"""Applies the Secrets and other objects that come in the same files as a job.

The rights of `paceline-editor` are enough, although that role may neither get nor patch a Secret.
"""

from collections.abc import Sequence

from paceline.backends.kubernetes import conventions
from paceline.errors import InputError
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError, Resource, unless_absent
from paceline.kube.resources import SECRETS


async def apply(api: Api, objects: Sequence[Json], *, dry_run: bool) -> None:
    resources = {}
    for version in dict.fromkeys(obj["apiVersion"] for obj in objects):
        for each in await api.discover(version):
            resource = Resource(version, each["name"], each["kind"], each["namespaced"])
            resources[version, resource.kind] = resource
    for obj in objects:
        version, kind, name = obj["apiVersion"], obj["kind"], obj["metadata"]["name"]
        if (version, kind) not in resources:
            raise InputError(
                f"{kind} {name}: the cluster has no kind {kind} in {version}; "
                "install its CustomResourceDefinition first, or correct the spelling"
            )
        if (version, kind) == (SECRETS.group_version, SECRETS.kind):
            await _apply_secret(api, obj, dry_run=dry_run)
        else:
            await api.apply(resources[version, kind], obj, dry_run=dry_run)


async def _apply_secret(api: Api, secret: Json, *, dry_run: bool) -> None:
    """Applies a Secret, and labels it as a job's own if it is new or had that label."""
    metadata = secret["metadata"]
    labels = (metadata.get("labels") or {}) | {conventions.APPLIED_WITH_JOB: "true"}
    marked = secret | {"metadata": metadata | {"labels": labels}}
    namespace = metadata.get("namespace") or api.namespace
    try:
        found = await api.find(SECRETS, namespace, metadata["name"])
        is_own = not found or conventions.APPLIED_WITH_JOB in found["metadata"].get("labels", {})
        await api.apply(SECRETS, marked if is_own else secret, dry_run=dry_run)
    except ApiError as error:
        if error.code != 403:
            raise
        await put_secret(api, marked, dry_run=dry_run)


async def put_secret(api: Api, secret: Json, *, dry_run: bool = False) -> None:
    """Replaces a Secret, or else creates it. A full quota would refuse the creation."""
    if await unless_absent(api.replace(SECRETS, secret, dry_run=dry_run)) is None:
        await api.create(SECRETS, secret, dry_run=dry_run)
