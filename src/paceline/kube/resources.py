"""The kinds of object that Paceline reads or writes, and their conditions."""

from paceline.json_types import Json
from paceline.kube.api import Api, Resource

JOBS = Resource("paceline.dev/v1", "pacelinejobs", "PacelineJob")
SCALE_REQUESTS = Resource("paceline.dev/v1", "scalerequests", "ScaleRequest")
ET_OPERATOR_KINDS = [
    Resource("kai.alibabacloud.com/v1alpha1", "scaleouts", "ScaleOut"),
    Resource("kai.alibabacloud.com/v1alpha1", "scaleins", "ScaleIn"),
]
REQUEST_KINDS = [SCALE_REQUESTS, *ET_OPERATOR_KINDS]
# With plain names these would take `kubectl get queues` and `flavors` from Volcano and Kueue.
QUEUES = Resource("paceline.dev/v1", "pacelinequeues", "Queue", namespaced=False)
SHARING_KINDS = [
    QUEUES,
    Resource("paceline.dev/v1", "pacelinequeuealiases", "QueueAlias"),
    Resource("paceline.dev/v1", "pacelineflavors", "Flavor", namespaced=False),
    Resource("paceline.dev/v1", "pacelinepriorityclasses", "PriorityClass", namespaced=False),
]
POD_CLASSES = Resource("scheduling.k8s.io/v1", "priorityclasses", "PriorityClass", namespaced=False)
KUEUE_VERSIONS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
VOLCANO_GROUPS = Resource("scheduling.volcano.sh/v1beta1", "podgroups", "PodGroup")
COSCHEDULING_GROUPS = Resource("scheduling.x-k8s.io/v1alpha1", "podgroups", "PodGroup")
PODS = Resource("v1", "pods", "Pod")
SERVICES = Resource("v1", "services", "Service")
SECRETS = Resource("v1", "secrets", "Secret")
CONFIG_MAPS = Resource("v1", "configmaps", "ConfigMap")
EVENTS = Resource("v1", "events", "Event")
QUOTAS = Resource("v1", "resourcequotas", "ResourceQuota")
LEASES = Resource("coordination.k8s.io/v1", "leases", "Lease")
NAMESPACES = Resource("v1", "namespaces", "Namespace", namespaced=False)
NODES = Resource("v1", "nodes", "Node", namespaced=False)
DEFINITIONS = Resource(
    "apiextensions.k8s.io/v1",
    "customresourcedefinitions",
    "CustomResourceDefinition",
    namespaced=False,
)

# The category of every CRD that we install. Unlike a label, it is visible with no permission.
CATEGORY = "paceline"


def condition(obj: Json, kind: str, status: str = "True") -> Json:
    """Returns the object's condition of this type if it has this status, or else an empty dict."""
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


async def served_workloads(api: Api) -> Resource | None:
    """Returns Kueue's Workload kind, or None if Kueue is not installed."""
    for version in KUEUE_VERSIONS:
        if any(each["name"] == "workloads" for each in await api.discover(version)):
            return Resource(version, "workloads", "Workload")
    return None


async def served_requests(api: Api) -> list[Resource]:
    """Returns the kinds of scale request that we serve. et-operator's own CRDs are not ours."""
    native = await api.discover(SCALE_REQUESTS.group_version)
    foreign = await api.discover(ET_OPERATOR_KINDS[0].group_version)
    if not all(CATEGORY in each.get("categories", ()) for each in foreign):
        foreign = []
    defined = {each["name"] for each in native + foreign}
    return [resource for resource in REQUEST_KINDS if resource.plural in defined]
