"""The names by which a job's pods are found, and the Services that put these names into DNS.

Another system may expect exact names for pods and Services. Such a name may still be in use.
"""

import time
from collections.abc import Collection
from datetime import datetime

from paceline.api.manifest import KIND, Job
from paceline.api.overlay import host_of
from paceline.api.status import Slot, slot_name
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.job_object import Owner
from paceline.json_types import Json
from paceline.kube.api import Api, Resource
from paceline.kube.resources import PODS, SERVICES

_MAX_HOSTNAME = 63
_OVERDUE_SECONDS = 5  # after the end of its grace period, a pod may never go


def host(job: Job, owner: Owner, slot: Slot) -> tuple[str, str]:
    """Returns the pod's host name and subdomain."""
    written = job.spec.roles[slot[0]].template.get("spec") or {}
    name, subdomain = host_of(job, slot)
    name = name or f"{owner.name}-{slot_name(slot)}"[-_MAX_HOSTNAME:].lstrip("-")
    return written.get("hostname") or name, written.get("subdomain") or subdomain or owner.own_name


def dns_name(job: Job, owner: Owner, slot: Slot) -> str:
    return ".".join([*host(job, owner, slot), owner.namespace, "svc"])


def services(job: Job, owner: Owner, slot: Slot) -> list[Json]:
    """Returns the job's Service, and the Service that the replica's `knownAs.host` needs."""
    name, subdomain = host_of(job, slot)
    selectors: dict[str, dict[str, str]] = {owner.own_name: {}}
    if subdomain:
        selectors[subdomain] = {}
    elif name:
        selectors[name] = {conventions.ROLE: slot[0], conventions.INDEX: str(slot[1])}
    members = {conventions.UID: owner.uid, conventions.STANDING: "member"}
    return [
        {
            "metadata": owner.metadata(each),
            "spec": {
                "clusterIP": "None",
                "selector": members | own,
                "publishNotReadyAddresses": True,
            },
        }
        for each, own in selectors.items()
    ]


class NameInUseError(Exception):
    """An object that is about to be deleted has the name. A text says if that may take long."""


async def create_service(api: Api, service: Json) -> None:
    """Creates a Service. An existing Service is used, unless it is deleted or an earlier job's."""
    metadata = service["metadata"]
    if await api.add(SERVICES, service) is None:
        holder = (await _holder(api, SERVICES, metadata))["metadata"]
        theirs, ours = holder.get("labels", {}), metadata["labels"]
        has_same_job_name = theirs.get(conventions.JOB) == ours[conventions.JOB]
        is_earlier = has_same_job_name and theirs.get(conventions.UID) != ours[conventions.UID]
        if is_earlier or "deletionTimestamp" in holder:
            raise NameInUseError(
                f"waiting for the earlier Service {metadata['name']} to be deleted"
            )


async def create_pod(api: Api, pod: Json, name: str, lost_nodes: Collection[str]) -> Json | None:
    """Creates a pod. Returns None if the name may stay in use, so that the job need not wait."""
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
        will_go = time.time() < datetime.fromisoformat(due).timestamp() + _OVERDUE_SECONDS
    else:
        will_go = _has_same_job_name(holder, metadata)  # then the operator deletes it next
    if will_go:
        raise NameInUseError
    return None


def _has_same_job_name(holder: Json, metadata: Json) -> bool:
    """Returns whether the object belongs to this job, or to an earlier job of the same name."""
    owners = holder["metadata"].get("ownerReferences", ())
    job = KIND, metadata["labels"][conventions.JOB]
    return any((each["kind"], each["name"]) == job for each in owners)


async def _holder(api: Api, resource: Resource, metadata: Json) -> Json:
    if found := await api.find(resource, metadata["namespace"], metadata["name"]):
        return found
    raise NameInUseError
