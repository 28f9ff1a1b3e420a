"""Finds the objects of Paceline in a cluster, and deletes single objects."""

import asyncio
from collections.abc import AsyncIterator, Iterable

from paceline.backends.kubernetes import conventions
from paceline.errors import InputError
from paceline.formats.integrations.kinds import KINDS, Kind
from paceline.installation.manifests import secret_policy
from paceline.installation.manifests.names import (
    ET_OPERATOR_DEFINITIONS,
    INSTALLED,
    NAME,
    OPERATOR_PODS,
)
from paceline.json_types import Json
from paceline.kube.api import Api, Resource, unless_absent
from paceline.kube.resources import DEFINITIONS, JOBS, PODS, SERVICES

_RBAC = "rbac.authorization.k8s.io/v1"
_POLL_SECONDS = 0.25

DEPLOYMENTS = Resource("apps/v1", "deployments", "Deployment")
# In the order of removal. The bindings come first, so that a running operator loses its rights.
PARTS = [
    Resource(_RBAC, "clusterrolebindings", "ClusterRoleBinding", namespaced=False),
    Resource(_RBAC, "rolebindings", "RoleBinding"),
    Resource(_RBAC, "clusterroles", "ClusterRole", namespaced=False),
    Resource(_RBAC, "roles", "Role"),
    # After the roles, which these two confine.
    *(
        Resource(secret_policy.GROUP_VERSION, plural, kind, namespaced=False)
        for plural, kind in [
            ("validatingadmissionpolicybindings", "ValidatingAdmissionPolicyBinding"),
            ("validatingadmissionpolicies", "ValidatingAdmissionPolicy"),
        ]
    ),
    Resource("policy/v1", "poddisruptionbudgets", "PodDisruptionBudget"),
    Resource("batch/v1", "jobs", "Job"),
    SERVICES,
    Resource("v1", "serviceaccounts", "ServiceAccount"),
    DEPLOYMENTS,
]
RESOURCES = {resource.kind: resource for resource in [*PARTS, DEFINITIONS]}


def key_of(obj: Json) -> tuple[str | None, str]:
    return obj["metadata"].get("namespace"), obj["metadata"]["name"]


def names_of(objects: list[Json]) -> str:
    names = sorted({"/".join(filter(None, key_of(obj))) for obj in objects})
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


async def parts(api: Api) -> list[Json]:
    """Returns the objects of an installation, except the CRDs and the namespace."""
    lists = (unless_absent(api.list(resource, None, INSTALLED)) for resource in PARTS)
    return [obj for objects in await asyncio.gather(*lists) for obj in objects or ()]


async def refuse_other_installation(api: Api, namespace: str, with_helm: str) -> None:
    """Raises InputError for another installation, because a cluster can have only one."""
    for found in await api.list(DEPLOYMENTS, None, INSTALLED, fields=f"metadata.name={NAME}"):
        where = found["metadata"]["namespace"]
        if release := found["metadata"].get("annotations", {}).get("meta.helm.sh/release-name"):
            raise InputError(
                f"Helm manages Paceline here, as the release {release} in {where}; {with_helm}"
            )
        if where != namespace:
            raise InputError(f"Paceline is installed in {where}, not {namespace}; add -n {where}")


async def foreign_definitions(
    api: Api, names: Iterable[str] = ET_OPERATOR_DEFINITIONS
) -> list[Json]:
    """Returns the CRDs that someone else has installed, or has applied over ours."""
    found = await asyncio.gather(*(api.find(DEFINITIONS, None, n) for n in names))
    return [each for each in found if each and not conventions.is_our_definition(each)]


async def served(api: Api) -> dict[Kind, list[Json]]:
    """Returns the objects of each foreign kind whose CRD we have installed."""
    labelled = await api.list(DEFINITIONS, None, INSTALLED)
    ours = {each["metadata"]["name"] for each in labelled if conventions.is_our_definition(each)}
    return {
        kind: await unless_absent(api.list(Resource(*kind.resource), None)) or []
        for kind in KINDS
        if kind.definition in ours
    }


async def jobs(api: Api) -> list[Json]:
    return await unless_absent(api.list(JOBS, None)) or []


def unfinished(found: list[Json]) -> list[Json]:
    """Returns the jobs, or the served objects, that have not finished."""

    def phase(status: Json) -> object:
        return status.get(conventions.OUR_STATUS, status).get("phase")

    return [job for job in found if phase(job.get("status", {})) not in ("Succeeded", "Failed")]


async def job_pods(api: Api) -> list[Json]:
    return await api.list(PODS, None, conventions.UID)


async def operator_pods(api: Api, namespace: str) -> list[Json]:
    selector = ",".join(f"{key}={value}" for key, value in OPERATOR_PODS.items())
    return await api.list(PODS, namespace, selector)


async def remove_finalizers(api: Api, pods: list[Json]) -> None:
    """Removes only our finalizers from pods that no operator will manage."""
    for pod in pods:
        if conventions.FINALIZER in pod["metadata"].get("finalizers", []):
            ours = conventions.finalizers(pod["metadata"].get("annotations", {}))
            patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": ours}}
            await unless_absent(api.patch(PODS, *key_of(pod), patch, "strategic"))


async def remove(api: Api, resource: Resource, namespace: str | None, name: str) -> None:
    await unless_absent(api.delete(resource, namespace, name, propagation="Background"))


async def polls(seconds: float) -> AsyncIterator[float]:
    """Yields the seconds that have passed, at once and then at intervals, up to `seconds`."""
    now = asyncio.get_running_loop().time
    began = now()
    yield 0
    while now() - began < seconds:
        await asyncio.sleep(min(_POLL_SECONDS + (now() - began) / 20, 2))
        yield now() - began
