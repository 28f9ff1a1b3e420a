"""Removes Paceline from a cluster. It needs neither the operator nor any node.

Every step can be repeated, so running it again finishes a removal that was interrupted.
"""

from collections.abc import Callable

from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.admission import workloads
from paceline.errors import InputError, PacelineError
from paceline.formats.integrations.kinds import JOB_KINDS, owner_of
from paceline.installation import inventory
from paceline.installation.inventory import DEPLOYMENTS, RESOURCES, key_of
from paceline.installation.manifests.names import AUTHORITY, INSTALLED, NAME
from paceline.json_types import Json
from paceline.kube.api import Api, Resource, unless_absent
from paceline.kube.resources import (
    CONFIG_MAPS,
    DEFINITIONS,
    ET_OPERATOR_KINDS,
    JOBS,
    LEASES,
    NAMESPACES,
    NODES,
    PODS,
    SCALE_REQUESTS,
    SECRETS,
    SERVICES,
    SHARING_KINDS,
    condition,
    served_workloads,
)

# This long after its grace period, a pod's node is assumed never to confirm the pod's end.
_OVERDUE_SECONDS = 10
# If the operator's namespace still has any of these, someone else uses the namespace.
_USER_KINDS = [
    PODS,
    SECRETS,
    CONFIG_MAPS,
    SERVICES,
    DEPLOYMENTS,
    Resource("v1", "persistentvolumeclaims", "PersistentVolumeClaim"),
    Resource("apps/v1", "statefulsets", "StatefulSet"),
    Resource("batch/v1", "cronjobs", "CronJob"),
]
_PUT_IN_EVERY_NAMESPACE = ("kube-root-ca.crt", "openshift-service-ca.crt")


async def uninstall(
    api: Api, namespace: str, *, delete_jobs: bool, timeout: float, warn: Callable[[str], None]
) -> bool:
    """Returns whether there was anything to remove."""
    await inventory.refuse_other_installation(api, namespace, "run `helm uninstall` first")
    jobs, served = await inventory.jobs(api), await inventory.served(api)
    owners = [obj for kind, found in served.items() if kind in JOB_KINDS for obj in found]
    # If an object has a job, the job's status counts, because its group may no longer be served.
    had = {owner[1] for job in jobs if (owner := owner_of(job))}
    jobless = [obj for obj in owners if obj["metadata"]["uid"] not in had]
    if (live := inventory.unfinished(jobs + jobless)) and not delete_jobs:
        raise InputError(
            f"these jobs have not finished: {inventory.names_of(live)}; "
            "wait for them, or add --delete-jobs"
        )
    parts = await inventory.parts(api)
    for obj in parts:
        await inventory.remove(api, RESOURCES[obj["kind"]], *key_of(obj))
    await inventory.remove(api, LEASES, namespace, NAME)
    await inventory.remove(api, SECRETS, namespace, AUTHORITY)
    await _remove_jobs(api, jobs)
    await _remove_pods(api, namespace, timeout)
    await _release_workloads(api, remove=True)
    theirs = await inventory.foreign_definitions(api)
    kinds = [*([] if theirs else ET_OPERATOR_KINDS), *SHARING_KINDS, SCALE_REQUESTS, JOBS]
    for kind, found in served.items():
        if found and kind not in JOB_KINDS:
            warn(
                f"kept the definition {kind.definition}, because it holds "
                f"{inventory.names_of(found)}; `kubectl delete crd {kind.definition}` "
                "deletes them all"
            )
            continue
        if found:
            warn(f"deleting every {kind.name} of {kind.group}: {inventory.names_of(found)}")
        kinds.insert(0, Resource(*kind.resource))
    defined = any([await _remove_definition(api, kind, timeout) for kind in kinds])
    emptied = await _remove_namespace(api, namespace, timeout, warn)
    return bool(parts) or defined or emptied


async def clean_up_after_helm(api: Api, namespace: str, warn: Callable[[str], None]) -> None:
    """Removes finalizers, but keeps the jobs and what a later installation needs for them."""
    await inventory.remove_finalizers(api, await inventory.job_pods(api))
    await _release_workloads(api, remove=False)
    await inventory.remove(api, LEASES, namespace, NAME)
    if live := inventory.unfinished(await inventory.jobs(api)):
        warn(
            f"no operator manages these unfinished jobs now: {inventory.names_of(live)}; "
            f"install again in {namespace} to adopt them, or run `paceline uninstall --delete-jobs`"
        )
    else:
        await inventory.remove(api, SECRETS, namespace, AUTHORITY)


async def _release_workloads(api: Api, *, remove: bool) -> None:
    """Removes our finalizer from Workloads, which would otherwise keep Kueue's quota."""
    if kind := await served_workloads(api):
        for obj in await api.list(kind, None, conventions.UID):
            if patch := workloads.finalizer_patch(obj):
                await unless_absent(api.patch(kind, *key_of(obj), patch))
            if remove:
                await inventory.remove(api, kind, *key_of(obj))


async def _remove_jobs(api: Api, jobs: list[Json]) -> None:
    # The garbage collector never deletes objects whose owner is of an unknown kind.
    for namespace in sorted({job["metadata"]["namespace"] for job in jobs}):
        for resource in (SERVICES, SECRETS, CONFIG_MAPS):
            for obj in await api.list(resource, namespace):
                owners = obj["metadata"].get("ownerReferences", [])
                if {owner["apiVersion"] for owner in owners} == {JOBS.group_version}:
                    await inventory.remove(api, resource, *key_of(obj))
    for job in jobs:
        await inventory.remove(api, JOBS, *key_of(job))


async def _remove_pods(api: Api, namespace: str, timeout: float) -> None:
    asked_at: dict[str, float] = {}
    async for passed in inventory.polls(timeout):
        pods = await inventory.job_pods(api) + await inventory.operator_pods(api, namespace)
        if not pods:
            return
        await inventory.remove_finalizers(api, pods)
        nodes = await api.list(NODES, None)
        ready = {node["metadata"]["name"] for node in nodes if condition(node, "Ready")}
        for pod in pods:
            about = pod["metadata"]
            if "deletionTimestamp" not in about:
                await inventory.remove(api, PODS, *key_of(pod))
                continue
            waited = passed - asked_at.setdefault(about["uid"], passed)
            overdue = waited > about.get("deletionGracePeriodSeconds", 0) + _OVERDUE_SECONDS
            if overdue or pod["spec"].get("nodeName") not in ready:
                await unless_absent(api.delete(PODS, *key_of(pod), grace=0))
    raise _not_gone(pods, timeout)


async def _remove_definition(api: Api, kind: Resource, timeout: float) -> bool:
    name = f"{kind.plural}.{kind.group_version.partition('/')[0]}"
    if not await unless_absent(api.delete(DEFINITIONS, None, name)):
        return False
    async for _ in inventory.polls(timeout):
        if not (found := await api.find(DEFINITIONS, None, name)):
            return True
    assert found
    raise _not_gone(await unless_absent(api.list(kind, None)) or [found], timeout)


async def _remove_namespace(
    api: Api, name: str, timeout: float, warn: Callable[[str], None]
) -> bool:
    found = await api.find(NAMESPACES, None, name)
    if not found or INSTALLED not in found["metadata"].get("labels", {}):
        return False
    for resource in _USER_KINDS:
        for obj in await api.list(resource, name):
            if (other := obj["metadata"]["name"]) not in _PUT_IN_EVERY_NAMESPACE:
                warn(f"kept the namespace {name}, because it holds the {resource.kind} {other}")
                return False
    await inventory.remove(api, NAMESPACES, None, name)
    async for _ in inventory.polls(timeout):
        if not await api.find(NAMESPACES, None, name):
            return True
    raise _not_gone([found], timeout)


def _not_gone(left: list[Json], timeout: float) -> PacelineError:
    holds = sorted({name for obj in left for name in obj["metadata"].get("finalizers", [])})
    return PacelineError(
        f"still being deleted after {timeout:g} s: {left[0]['kind']} {inventory.names_of(left)}"
        + (f", blocked by the finalizers {', '.join(holds)}" if holds else "")
        + "; run this command again to finish"
    )
