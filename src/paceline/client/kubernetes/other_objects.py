"""Applies the objects that come in the same files as a job."""

from paceline.client.kubernetes import secret_writing
from paceline.errors import InputError
from paceline.json_types import Json
from paceline.kube.api import Api, Resource
from paceline.kube.resources import SECRETS


async def apply(api: Api, objects: list[Json], *, dry_run: bool) -> None:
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
                "install its CustomResourceDefinition first, or mend the spelling"
            )
        if (version, kind) == (SECRETS.group_version, SECRETS.kind):
            await secret_writing.apply(api, obj, dry_run=dry_run)
        else:
            await api.apply(resources[version, kind], obj, dry_run=dry_run)
