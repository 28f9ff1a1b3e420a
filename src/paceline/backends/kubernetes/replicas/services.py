"""The names by which a job's pods are found, and the Services that put them in DNS."""

from paceline.api.manifest import Job
from paceline.api.overlay import host_of
from paceline.api.status import Slot, slot_name
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.job_object import Owner
from paceline.json_types import Json

_MAX_HOSTNAME = 63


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
