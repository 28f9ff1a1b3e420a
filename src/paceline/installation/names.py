"""What the parts of an installation are called, and how they are marked."""

from typing import Any

# Of the Deployment, its Service, ServiceAccount and PodDisruptionBudget, and the leader's Lease.
NAME = "paceline"
# The Secret in which the operator keeps its certificate authority and the key to jobs' credentials.
AUTHORITY = "paceline-authority"

# Whatever has this label is ours to prune, so it is not one that people put on their own objects.
INSTALLED = "paceline.dev/installed"
# All of et-operator's definitions. Where one is another's, we leave every one of them alone.
ET_OPERATOR_DEFINITIONS = [
    f"{plural}.kai.alibabacloud.com" for plural in ("scaleouts", "scaleins", "trainingjobs")
]
OPERATOR_PODS = {"app.kubernetes.io/name": NAME, "app.kubernetes.io/component": "operator"}


def metadata(name: str, namespace: Any = None, labels: dict[str, str] | None = None) -> Any:
    return {
        "name": name,
        **({} if namespace is None else {"namespace": namespace}),
        "labels": {"app.kubernetes.io/name": NAME, INSTALLED: "true", **(labels or {})},
    }
