"""The names and labels of an installation's objects."""

from typing import Any

from paceline.backends.kubernetes import conventions
from paceline.json_types import Json

# Of the Deployment, its Service, ServiceAccount and PodDisruptionBudget, and the leader's Lease.
NAME = "paceline"
# The Secret in which the operator keeps its certificate authority and the key to jobs' credentials.
AUTHORITY = "paceline-authority"

INSTALLED = conventions.INSTALLED
# All of et-operator's CRDs. If someone else has installed any of them, we change none of them.
ET_OPERATOR_DEFINITIONS = [
    f"{plural}.kai.alibabacloud.com" for plural in ("scaleouts", "scaleins", "trainingjobs")
]
OPERATOR_PODS = {"app.kubernetes.io/name": NAME, "app.kubernetes.io/component": "operator"}


def metadata(name: str, namespace: Any = None) -> Json:
    return {
        "name": name,
        **({} if namespace is None else {"namespace": namespace}),
        "labels": {"app.kubernetes.io/name": NAME, INSTALLED: "true"},
    }


def manifest(version: str, kind: str, name: str, namespace: Any = None, **fields: Any) -> Json:
    return {"apiVersion": version, "kind": kind, "metadata": metadata(name, namespace), **fields}
