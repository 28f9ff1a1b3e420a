"""Creates pods and Services under the names that another system knows, which others may hold."""

import time
from collections.abc import Collection
from datetime import datetime

from paceline.api.manifest import KIND
from paceline.backends.kubernetes import conventions
from paceline.json_types import Json
from paceline.kube.api import Api, Resource
from paceline.kube.resources import PODS, SERVICES

_OVERDUE_SECONDS = 5  # after the end of its grace period, a pod may never go


class NameHeldError(Exception):
    """By something that is about to go. Where it may not, the text says what holds the name."""


async def create_service(api: Api, service: Json) -> None:
    """One that is there will do, unless it is leaving or leads to an earlier job's pods."""
    metadata = service["metadata"]
    if await api.add(SERVICES, service) is None:
        holder = (await _holder(api, SERVICES, metadata))["metadata"]
        theirs, ours = holder.get("labels", {}), metadata["labels"]
        is_namesakes = theirs.get(conventions.JOB) == ours[conventions.JOB]
        is_earlier = is_namesakes and theirs.get(conventions.UID) != ours[conventions.UID]
        if is_earlier or "deletionTimestamp" in holder:
            raise NameHeldError(f"waiting for the earlier Service {metadata['name']} to be deleted")


async def create_pod(api: Api, pod: Json, name: str, lost_nodes: Collection[str]) -> Json | None:
    """None if it must do without that name, so that whatever lingers under it holds up nothing."""
    metadata = pod["metadata"] | {"name": name}
    if created := await api.add(PODS, pod | {"metadata": metadata}):
        return created
    holder = await _holder(api, PODS, metadata)
    labels = holder["metadata"].get("labels", {})
    if conventions.life_of(labels) == conventions.life_of(metadata["labels"]):
        return holder
    if labels.get(conventions.STANDING) == "fenced" or holder["spec"].get("nodeName") in lost_nodes:
        return None
    if due := holder["metadata"].get("deletionTimestamp"):
        leaves = time.time() < datetime.fromisoformat(due).timestamp() + _OVERDUE_SECONDS
    else:
        leaves = _is_of_namesake(holder, metadata)  # then the operator deletes it next
    if leaves:
        raise NameHeldError
    return None


def _is_of_namesake(holder: Json, metadata: Json) -> bool:
    """Whether it belongs to this job, or to an earlier one of the same name."""
    owners = holder["metadata"].get("ownerReferences", ())
    job = KIND, metadata["labels"][conventions.JOB]
    return any((each["kind"], each["name"]) == job for each in owners)


async def _holder(api: Api, resource: Resource, metadata: Json) -> Json:
    if found := await api.find(resource, metadata["namespace"], metadata["name"]):
        return found
    raise NameHeldError
