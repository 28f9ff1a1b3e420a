"""The kinds of object that Paceline reads or writes."""

from paceline.kube.api import Resource

JOBS = Resource("paceline.dev/v1", "pacelinejobs", "PacelineJob")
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
