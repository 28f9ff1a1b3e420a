"""The objects that say how capacity is shared. `docs/guides/queues.md` describes each field."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field
from pydantic import model_validator as validator

from paceline.api.manifest import Manifest, Metadata
from paceline.api.model import Model, Priority, Quantity, check_resources, load, matching
from paceline.api.quantities import parse_quantity
from paceline.errors import FieldError

COHORT = "cohort."  # begins the name of the Queue that holds a cohort's own quota and parent
PODS = "pods"  # in a quota, counts replicas

_PART = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
Name = Annotated[
    str,
    Field(max_length=253),
    matching(rf"{_PART}(\.{_PART})*", "use lower-case letters, digits, inner hyphens and dots"),
]
Amounts = dict[str, Quantity]
Stop = Literal["None", "Hold", "HoldAndDrain"]
_Search = Literal["MayStopSearch", "TryNextFlavor"]
_STOP = "Hold admits nothing more. HoldAndDrain also requeues running jobs."


def _check_quota(quota: Amounts) -> Amounts:
    """Refuses a misspelt resource, because its quota would silently limit nothing."""
    check_resources({name: each for name, each in quota.items() if name != PODS})
    return quota


class Requirement(Model):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: list[str] = Field(default_factory=list)

    @validator(mode="after")
    def _has_values(self) -> "Requirement":
        if bool(self.values) != self.operator.endswith("In"):
            raise FieldError(("values",), "In and NotIn need values, and the others take none")
        return self

    def holds(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class Selector(Model):
    match_labels: dict[str, str] = Field(default_factory=dict)
    match_expressions: list[Requirement] = Field(default_factory=list)

    def selects(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            each.holds(labels) for each in self.match_expressions
        )


class Share(Model):
    quota: Amounts = Field(default_factory=dict, description="The total that its jobs may use.")
    borrowing_limit: Amounts = Field(
        default_factory=dict, description="The most that it may borrow. Unset means no limit."
    )
    lending_limit: Amounts = Field(
        default_factory=dict, description="The most of its quota that others may borrow."
    )

    @validator(mode="after")
    def _limits_have_a_quota(self) -> "Share":
        limits = {"borrowingLimit": self.borrowing_limit, "lendingLimit": self.lending_limit}
        for field, amounts in limits.items():
            for name in amounts.keys() - self.quota.keys():
                raise FieldError((field, name), "has no quota; add a quota, which may be 0")
        for name, amount in self.lending_limit.items():
            if parse_quantity(amount) > parse_quantity(self.quota[name]):
                problem = f"is more than the quota, which is {self.quota[name]}"
                raise FieldError(("lendingLimit", name), problem)
        return self


class FlavorShare(Share):
    name: Name = Field(description="The name of a Flavor.")


class Preemption(Model):
    within_queue: Literal["Never", "LowerPriority", "LowerOrNewerEqualPriority"] = Field(
        default="LowerPriority", description="Which of the queue's own jobs can be preempted."
    )
    reclaim: Literal["Never", "LowerPriority", "Any"] = Field(
        default="Any", description="Which borrowing jobs are preempted to reclaim quota."
    )
    to_borrow: Literal["Never", "LowerPriority"] = Field(
        default="Never",
        description="Which borrowing jobs are preempted for a job that also borrows.",
    )
    to_borrow_up_to: Priority | None = Field(
        default=None, description="The highest priority of a job that toBorrow preempts."
    )

    @validator(mode="after")
    def _reclaims(self) -> "Preemption":
        if self.to_borrow != "Never" and self.reclaim == "Never":
            raise FieldError(("toBorrow",), "needs a queue that also reclaims its own quota")
        return self


class QueueSpec(Share):
    quota: Annotated[Amounts, AfterValidator(_check_quota)] = Field(
        default_factory=dict,
        description="The total that its jobs may use, like {nvidia.com/gpu: 4}.",
    )
    flavors: list[FlavorShare] = Field(
        default_factory=list, max_length=256, description="Quotas by kind of node, tried in order."
    )
    other_resources: Literal["Unlimited", "Refused"] = Field(
        default="Unlimited", description="How a request for a resource with no quota is treated."
    )
    cohort: Name | None = Field(
        default=None, description="Queues of one cohort borrow each other's unused quota."
    )
    order: Literal["BestEffort", "Strict"] = Field(
        default="BestEffort", description="Under Strict, no job starts before a job ahead of it."
    )
    stop_policy: Stop = Field(default="None", description=_STOP)
    namespace_selector: Selector | None = Field(
        default=None, description="The namespaces whose jobs it admits. Unset means all."
    )
    preemption: Preemption = Field(
        default_factory=Preemption, description="Which jobs a waiting job may preempt."
    )
    when_can_borrow: _Search = Field(
        default="MayStopSearch", description="Whether to accept a flavor that needs borrowing."
    )
    when_can_preempt: _Search = Field(
        default="TryNextFlavor", description="Whether to accept a flavor that needs preemption."
    )

    @property
    def shares(self) -> dict[str, Share]:
        """The shares by flavor. The share of the plain quota has an empty name."""
        return ({"": self} if self.quota else {}) | {each.name: each for each in self.flavors}

    @validator(mode="after")
    def _is_consistent(self) -> "QueueSpec":
        for at, flavor in enumerate(self.flavors):
            if any(other.name == flavor.name for other in self.flavors[:at]):
                raise FieldError(("flavors", at, "name"), "is listed twice; merge the two")
            for name in flavor.quota.keys() & self.quota.keys():
                problem = "is in spec.quota too; give it one quota, or one for each flavor"
                raise FieldError(("flavors", at, "quota", name), problem)
            for other in self.flavors[:at]:
                own, theirs = flavor.quota.keys(), other.quota.keys()
                if own & theirs and own != theirs:
                    problem = f"must have all the resources that {other.name} has, or none of them"
                    raise FieldError(("flavors", at, "quota"), problem)
        limited = any(each.borrowing_limit or each.lending_limit for each in self.shares.values())
        if limited and not self.cohort:
            raise FieldError(("cohort",), "a limit on borrowing or lending needs a cohort; add it")
        return self


class AliasSpec(Model):
    queue: Name = Field(description="The Queue that the name stands for in this namespace.")
    stop_policy: Stop = Field(default="None", description=_STOP)


class Taint(Model):
    key: str
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"]


class Toleration(Model):
    key: str | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: str | None = None
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: int | None = None


class FlavorSpec(Model):
    node_labels: dict[str, str] = Field(
        default_factory=dict, description="Added to the nodeSelector of pods that get the flavor."
    )
    node_taints: list[Taint] = Field(
        default_factory=list, description="Only a role that tolerates these gets the flavor."
    )
    tolerations: list[Toleration] = Field(
        default_factory=list, description="Added to the pods that get the flavor."
    )


class ClassSpec(Model):
    value: Priority = Field(description="The priority of jobs of this class.")
    global_default: bool = Field(
        default=False, description="It also applies to jobs with neither a class nor a priority."
    )
    description: str | None = Field(default=None, description="For people to read.")


class _Metadata(Metadata):
    name: Name | None = None

    @validator(mode="after")
    def _has_a_fixed_name(self) -> "_Metadata":
        if not self.name:
            raise FieldError(("generateName",), "jobs refer to it by name, so write `name`")
        return self


class _Shared(Manifest):
    metadata: _Metadata

    @property
    def key(self) -> tuple[str, str, str]:
        """Its kind, namespace and name. Only an alias has a namespace."""
        return self.kind, self.namespace if isinstance(self, QueueAlias) else "", self.name


class Queue(_Shared):
    kind: Literal["Queue"]
    spec: QueueSpec = Field(
        default_factory=QueueSpec, description="A quota, and the rules for using it."
    )


class QueueAlias(_Shared):
    kind: Literal["QueueAlias"]
    spec: AliasSpec = Field(description="The name of a Queue in one namespace.")


class Flavor(_Shared):
    kind: Literal["Flavor"]
    spec: FlavorSpec = Field(default_factory=FlavorSpec, description="A kind of node.")


class PriorityClass(_Shared):
    kind: Literal["PriorityClass"]
    spec: ClassSpec = Field(description="A name for a priority.")


QueueObject = Queue | QueueAlias | Flavor | PriorityClass
KINDS: dict[str, type[QueueObject]] = {
    model.__name__: model for model in (Queue, QueueAlias, Flavor, PriorityClass)
}


def load_queue_object(manifest: Mapping[str, Any]) -> QueueObject:
    """Returns the manifest as the model of its kind. Raises FieldError."""
    return load(KINDS[manifest["kind"]], manifest)
