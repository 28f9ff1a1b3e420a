"""Converts nodes and pods to the scheduler's model, and adds its answer to a pod. It is pure."""

from collections.abc import Iterable
from decimal import Decimal

from paceline.api.quantities import parse_quantity
from paceline.json_types import Json
from paceline.kube.resources import condition
from paceline.scheduling.catalog import toleration
from paceline.scheduling.model import Amounts, Constraints, Node, Requirement, Taint

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_UNSCHEDULED = {"operator": "Exists", "effect": "NoSchedule"}


def node_of(node: Json) -> Node:
    spec, status = node.get("spec", {}), node.get("status", {})
    return Node(
        name=node["metadata"]["name"],
        amounts=_parsed(status.get("allocatable", {})),
        labels=node["metadata"].get("labels", {}),
        taints=tuple(
            Taint(each["key"], each.get("value", ""), each["effect"])
            for each in spec.get("taints", ())
        ),
        ready=bool(condition(node, "Ready")) and not spec.get("unschedulable"),
    )


def demand_of(pod: Json) -> dict[str, Decimal]:
    """Returns the requests of a pod's spec, as the Kubernetes scheduler counts them."""
    sidecars: Amounts = {}
    stages = []
    for container in pod.get("initContainers", ()):
        stages.append(_sum(sidecars, _requests(container)))
        if container.get("restartPolicy") == "Always":
            sidecars = stages[-1]
    stages.append(_sum(sidecars, *map(_requests, pod["containers"])))
    most = {name: max(each.get(name, Decimal(0)) for each in stages) for name in _sum(*stages)}
    whole = _parsed(pod.get("resources", {}).get("requests", {}))
    total = _sum(most | whole, _parsed(pod.get("overhead", {})))
    return {name: amount for name, amount in total.items() if amount}


def _requests(container: Json) -> Amounts:
    resources = container.get("resources", {})
    return _parsed(resources.get("limits", {}) | resources.get("requests", {}))


def _parsed(amounts: Json) -> dict[str, Decimal]:
    return {name: parse_quantity(amount) for name, amount in amounts.items()}


def _sum(*parts: Amounts) -> dict[str, Decimal]:
    total: dict[str, Decimal] = {}
    for part in parts:
        for name, amount in part.items():
            total[name] = total.get(name, 0) + amount
    return total


def constraints_of(pod: Json) -> Constraints:
    required = pod.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    terms = [
        _requirements([*term.get("matchExpressions", ()), *term.get("matchFields", ())])
        for term in required.get("nodeSelectorTerms", ())
    ]
    if name := pod.get("nodeName"):
        terms = [
            (*term, Requirement("metadata.name", "In", (str(name),))) for term in terms or [()]
        ]
    # Managed clusters taint GPU nodes with the resource's name, and their API server adds these.
    added = [_UNSCHEDULED | {"key": each} for each in sorted(demand_of(pod)) if "/" in each]
    # A pod that names its node bypasses the scheduler, and only the scheduler checks NoSchedule.
    added += [_UNSCHEDULED] if name else []
    return Constraints(
        tuple((key, str(value)) for key, value in pod.get("nodeSelector", {}).items()),
        tuple(terms),
        tuple(map(toleration, [*pod.get("tolerations", ()), *added])),
    )


def _requirements(written: Iterable[Json]) -> tuple[Requirement, ...]:
    return tuple(
        Requirement(
            str(each["key"]), str(each["operator"]), tuple(map(str, each.get("values", ())))
        )
        for each in written
    )


def apply_admission(pod: Json, additions: Json, node: str) -> None:
    """Adds to a pod what its flavors give it, and a preference for the chosen node."""
    spec = pod["spec"]
    for part, key in [
        ("metadata", "labels"),
        ("metadata", "annotations"),
        ("spec", "nodeSelector"),
    ]:
        if added := additions.get(key):
            pod[part][key] = added | pod[part].get(key, {})
    for each in additions.get("tolerations", ()):
        if each not in spec.setdefault("tolerations", []):
            spec["tolerations"].append(each)
    affinity = spec.get("affinity", {})
    has_own_placement = (
        spec.keys() & {"nodeName", "topologySpreadConstraints"}
        or affinity.keys() - {"nodeAffinity"}
        or _PREFERRED in affinity.get("nodeAffinity", {})
    )
    has_requests = any(each.get("resources") for each in spec["containers"])
    if node and has_requests and not has_own_placement:
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        node_affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
        node_affinity[_PREFERRED] = [{"weight": 100, "preference": term}]
