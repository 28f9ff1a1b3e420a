"""Which nodes and flavors a pod may use, by Kubernetes' rules for labels and taints."""

from collections.abc import Iterable, Mapping

from paceline.scheduling.model import Constraints, Flavor, Node, Requirement, Taint, Toleration


def node_matches(node: Node, constraints: Constraints) -> bool:
    if any(node.labels.get(key) != value for key, value in constraints.selector):
        return False
    if constraints.terms:
        labels = {**node.labels, "metadata.name": node.name}
        if not any(all(_holds(each, labels) for each in term) for term in constraints.terms):
            return False
    return _tolerated(node.taints, constraints.tolerations)


def flavor_matches(flavor: Flavor, constraints: Constraints) -> bool:
    """Returns whether a pod may use the flavor. Labels that the flavor omits do not matter."""
    labels = dict(flavor.labels)
    terms = [[each for each in term if each.key in labels] for term in constraints.terms]
    return (
        all(labels.get(key, value) == value for key, value in constraints.selector)
        and any(all(_holds(each, labels) for each in term) for term in terms or [[]])
        and _tolerated(flavor.taints, constraints.tolerations + flavor.tolerations)
    )


def with_flavor(constraints: Constraints, flavor: Flavor) -> Constraints:
    return Constraints(
        constraints.selector + flavor.labels,
        constraints.terms,
        constraints.tolerations + flavor.tolerations,
    )


def _holds(requirement: Requirement, labels: Mapping[str, str]) -> bool:
    value = labels.get(requirement.key)
    match requirement.operator:
        case "In" | "NotIn":
            return (value in requirement.values) == (requirement.operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (requirement.operator == "Exists")
    try:
        (bound,) = requirement.values
        difference = int(value or "") - int(bound)
    except ValueError:
        return False
    return {"Gt": difference > 0, "Lt": difference < 0}.get(requirement.operator, False)


def _tolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> bool:
    return all(
        taint.effect == "PreferNoSchedule"
        or any(
            each.key in ("", taint.key)
            and each.effect in ("", taint.effect)
            and (each.operator == "Exists" or each.value == taint.value)
            for each in tolerations
        )
        for taint in taints
    )
