"""Reads Kueue's kinds, in v1beta1 and v1beta2, and Kubernetes' PriorityClass."""

from typing import Annotated, Any, Literal

from pydantic import Field

from paceline.api.documents import Document, Path
from paceline.api.model import Priority, Quantity
from paceline.api.quantities import parse_quantity
from paceline.api.queues import COHORT, Stop
from paceline.errors import FieldError
from paceline.formats.bundle import Bundle, validated
from paceline.formats.foreign import Foreign, Ignored, Source, Translation, converts
from paceline.json_types import Json

# Every namespace has this label.
_NO_NAMESPACE = {
    "matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "DoesNotExist"}]
}
_NO_FAIR_SHARING = Ignored("jobs are ordered by priority and age, not by their queue's share")
_NO_CHECKS = Ignored("no check is run, so a job starts once it has quota and fits")
_BORROWS_FIRST = Ignored("between flavors, borrowing comes before preempting")


class _Quota(Foreign):
    name: str
    nominal_quota: Quantity
    borrowing_limit: Quantity | None = None
    lending_limit: Quantity | None = None


class _FlavorQuotas(Foreign):
    name: str
    resources: list[_Quota] = Field(min_length=1)


class _Group(Foreign):
    covered_resources: list[str] = Field(min_length=1)
    flavors: list[_FlavorQuotas] = Field(min_length=1)


class _WhileBorrowing(Foreign):
    policy: Literal["Never", "LowerPriority"] = "Never"
    max_priority_threshold: Priority | None = None


class _Preemption(Foreign):
    within_cluster_queue: Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"] = "Never"
    reclaim_within_cohort: Literal["Never", "LowerPriority", "Any"] = "Never"
    borrow_within_cohort: _WhileBorrowing = Field(default_factory=_WhileBorrowing)


class _Fungibility(Foreign):
    when_can_borrow: Literal["MayStopSearch", "Borrow", "TryNextFlavor"] = "MayStopSearch"
    when_can_preempt: Literal["MayStopSearch", "Preempt", "TryNextFlavor"] = "TryNextFlavor"
    preference: Annotated[str | None, _BORROWS_FIRST] = None


class _Shares(Foreign):
    resource_groups: list[_Group] = Field(default_factory=list)
    fair_sharing: Annotated[Any, _NO_FAIR_SHARING] = None


class _ClusterQueueSpec(_Shares):
    cohort: str = ""
    cohort_name: str = ""
    namespace_selector: Json | None = None
    queueing_strategy: Literal["BestEffortFIFO", "StrictFIFO"] = "BestEffortFIFO"
    stop_policy: Stop = "None"
    preemption: _Preemption = Field(default_factory=_Preemption)
    flavor_fungibility: _Fungibility = Field(default_factory=_Fungibility)
    admission_checks: Annotated[Any, _NO_CHECKS] = None
    admission_checks_strategy: Annotated[Any, _NO_CHECKS] = None
    admission_scope: Annotated[Any, _NO_FAIR_SHARING] = None


class _CohortSpec(_Shares):
    parent_name: str = ""


class _LocalQueueSpec(Foreign):
    cluster_queue: str
    stop_policy: Stop = "None"
    fair_sharing: Annotated[Any, _NO_FAIR_SHARING] = None


class _FlavorSpec(Foreign):
    node_labels: Json | None = None
    node_taints: list[Json] | None = None
    tolerations: list[Json] | None = None
    topology_name: Annotated[str, Ignored("placement ignores racks and blocks")] = ""


class WorkloadPriorityClass(Source):
    value: Priority
    description: str | None = None


class PodPriorityClass(WorkloadPriorityClass):
    value: Priority = 0
    global_default: bool = False
    preemption_policy: Literal["PreemptLowerPriority", "Never"] = "PreemptLowerPriority"


@converts(_ClusterQueueSpec, to="Queue")
def read_cluster_queue(queue: Translation, spec: _ClusterQueueSpec) -> None:
    if spec.cohort and spec.cohort_name not in ("", spec.cohort):
        raise FieldError(("spec", "cohort"), "differs from cohortName; remove one")
    named_in = "cohort" if queue.source_version.endswith("1") else "cohortName"
    _put_shares(queue, spec, spec.cohort_name or spec.cohort, named_in)
    queue.put("otherResources", "Refused")
    queue.put("order", spec.queueing_strategy.removesuffix("FIFO"))
    queue.put("stopPolicy", spec.stop_policy)
    selector = spec.namespace_selector
    queue.put("namespaceSelector", _NO_NAMESPACE if selector is None else selector or None)
    preemption, at = spec.preemption, ("spec", "preemption", "borrowWithinCohort")
    queue.put("preemption.withinQueue", preemption.within_cluster_queue)
    queue.put("preemption.reclaim", preemption.reclaim_within_cohort)
    queue.put("preemption.toBorrow", preemption.borrow_within_cohort.policy, at)
    queue.put("preemption.toBorrowUpTo", preemption.borrow_within_cohort.max_priority_threshold)
    given = spec.flavor_fungibility
    searches = {"whenCanBorrow": given.when_can_borrow, "whenCanPreempt": given.when_can_preempt}
    for name, word in searches.items():
        queue.put(name, word if word == "TryNextFlavor" else "MayStopSearch")


@converts(_CohortSpec, to="Queue")
def read_cohort(queue: Translation, spec: _CohortSpec) -> None:
    if isinstance(name := queue.metadata.get("name"), str) and name:
        queue.metadata["name"] = COHORT + name
    _put_shares(queue, spec, spec.parent_name, "parentName")


@converts(_LocalQueueSpec, to="QueueAlias")
def read_local_queue(alias: Translation, spec: _LocalQueueSpec) -> None:
    alias.put("queue", spec.cluster_queue, ("spec", "clusterQueue"))
    alias.put("stopPolicy", spec.stop_policy)


@converts(_FlavorSpec, to="Flavor")
def read_flavor(flavor: Translation, spec: _FlavorSpec) -> None:
    flavor.put("nodeLabels", spec.node_labels)
    flavor.put("nodeTaints", spec.node_taints)
    flavor.put("tolerations", spec.tolerations)


def read_class(document: Document, bundle: Bundle) -> None:
    is_for_pods = document.value["kind"] == "PriorityClass"
    source = validated(PodPriorityClass if is_for_pods else WorkloadPriorityClass, document)
    made = Translation.of(source)
    made.put("value", source.value, ("value",))
    made.put("description", source.description)
    if isinstance(source, PodPriorityClass):
        made.put("globalDefault", source.global_default)
        if source.preemption_policy == "Never":
            made.warn(("preemptionPolicy",), "applies only to pods; a job's queue sets preemption")
    made.add_to(bundle, document, "PriorityClass")


def _put_shares(queue: Translation, spec: _Shares, cohort: str, named_in: str) -> None:
    """Sets the cohort and the quotas. Groups are implied by flavors with the same resources."""
    queue.put("cohort", cohort or None)
    queue.origins["spec", "cohort"] = ("spec", named_in)
    flavors: list[Json] = []
    covered: set[str] = set()
    for number, group in enumerate(spec.resource_groups):
        at: Path = ("spec", "resourceGroups", number)
        if twice := covered.intersection(group.covered_resources):
            problem = f"{min(twice)} is in an earlier group too; merge the two groups"
            raise FieldError((*at, "coveredResources"), problem)
        covered.update(group.covered_resources)
        for position, flavor in enumerate(group.flavors):
            queue.origins["spec", "flavors", len(flavors)] = where = (*at, "flavors", position)
            flavors.append(_share(flavor, group.covered_resources, (*where, "resources")))
    queue.put("flavors", flavors)


def _share(flavor: _FlavorQuotas, covered: list[str], at: Path) -> Json:
    quotas = flavor.resources
    if sorted(each.name for each in quotas) != sorted(covered):
        raise FieldError(at, f"must list each of coveredResources once: {', '.join(covered)}")
    for position, each in enumerate(quotas):
        if parse_quantity(each.lending_limit or 0) > parse_quantity(each.nominal_quota):
            raise FieldError((*at, position, "lendingLimit"), "is more than nominalQuota")
    return {
        "name": flavor.name,
        "quota": {q.name: q.nominal_quota for q in quotas},
        "borrowingLimit": {
            q.name: q.borrowing_limit for q in quotas if q.borrowing_limit is not None
        },
        "lendingLimit": {q.name: q.lending_limit for q in quotas if q.lending_limit is not None},
    }
