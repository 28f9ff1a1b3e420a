"""Converts queue objects to the scheduler's model, and resolves the names that a job uses."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

from paceline.api import queues
from paceline.api.manifest import Job
from paceline.api.quantities import parse_quantity
from paceline.scheduling import model
from paceline.scheduling.model import Claim, ClusterResources

_DEFAULT = "default"  # the queue, if there is one, of jobs that name none
_NAMESPACE_NAME = "kubernetes.io/metadata.name"


class Catalog:
    def __init__(
        self, objects: Iterable[queues.QueueObject], invalid: Mapping[str, str] | None = None
    ) -> None:
        """Of two objects with one name, the later counts. `invalid` has errors by queue."""
        self.invalid = invalid or {}
        self._queues: dict[str, queues.QueueSpec] = {}
        self._aliases: dict[tuple[str, str], queues.AliasSpec] = {}
        self._flavors: dict[str, queues.FlavorSpec] = {}
        self._classes: dict[str, queues.ClassSpec] = {}
        cohorts = {}
        for each in objects:
            if isinstance(each, queues.QueueAlias):
                self._aliases[each.namespace, each.name] = each.spec
            elif isinstance(each, queues.Flavor):
                self._flavors[each.name] = each.spec
            elif isinstance(each, queues.PriorityClass):
                self._classes[each.name] = each.spec
            elif each.name.startswith(queues.COHORT):
                cohort = model.Cohort(each.spec.cohort or "", _groups(each.spec))
                cohorts[each.name.removeprefix(queues.COHORT)] = cohort
            else:
                self._queues[each.name] = each.spec
        defaults = (each.value for each in self._classes.values() if each.global_default)
        self._default_priority = min(defaults, default=0)
        self.cluster = ClusterResources(
            flavors={name: _flavor(spec) for name, spec in self._flavors.items()},
            queues={name: _queue(spec) for name, spec in self._queues.items()}
            | dict.fromkeys(self.invalid, model.Queue(stop="Hold")),
            cohorts=cohorts,
        )

    def has_queue(self, namespace: str, name: str) -> bool:
        return (namespace, name) in self._aliases or name in self.cluster.queues

    def priority_of(self, job: Job) -> int:
        if named := self._classes.get(job.spec.priority_class or ""):
            return named.value
        of_pods = self._classes.get(class_of_pods(job))
        return job.spec.priority or (of_pods.value if of_pods else self._default_priority)

    def with_queue(self, claim: Claim, job: Job, labels: Mapping[str, str]) -> Claim:
        """Fills in a claim's queue and priority. `labels` are those of the job's namespace."""
        claim = replace(claim, priority=self.priority_of(job))
        given = job.spec.queue or _DEFAULT
        alias = self._aliases.get((job.namespace, given))
        name = alias.queue if alias else given
        queue = self._queues.get(name)
        selector = queue.namespace_selector if queue else None
        is_excluded = selector and not selector.selects({**labels, _NAMESPACE_NAME: job.namespace})
        if not (job.spec.queue or alias) and (is_excluded or name not in self.cluster.queues):
            return claim
        held = ""
        if alias and alias.stop_policy != "None":
            held = f"waits for the queue {given}, which is on hold"
        elif name in self.invalid:
            held = f"waits for the queue {name}, which is invalid: {self.invalid[name]}"
        elif alias and not queue:
            held = f"waits for the queue {name}, the target of the alias {given}, to be defined"
        elif is_excluded:
            held = f"waits for the namespaceSelector of the queue {name} to select {job.namespace}"
        drained = bool(alias and alias.stop_policy == "HoldAndDrain")
        return replace(claim, queue=name, held=held, drained=drained)

    def warnings(self, job: Job) -> Iterator[str]:
        """Yields a warning for each queue or priority class of the job that is not defined."""
        queue, priority_class = job.spec.queue, job.spec.priority_class
        if queue and not self.has_queue(job.namespace, queue):
            if self.cluster.queues:
                yield f"there is no queue {queue}, so the job waits until it is defined"
            else:
                yield f"no queue is defined, so the job runs with no quota, and not in {queue}"
        if priority_class and priority_class not in self._classes:
            priority = self.priority_of(job)
            yield f"there is no priority class {priority_class}, so its priority is {priority}"

    def pod_additions(self, flavors: Iterable[str]) -> dict[str, Any]:
        """Returns the node selector and the tolerations that these flavors add to a pod."""
        specs = [self._flavors[name] for name in flavors if name in self._flavors]
        return {
            "nodeSelector": {k: v for spec in specs for k, v in spec.node_labels.items()},
            "tolerations": [each.dump() for spec in specs for each in spec.tolerations],
        }


def class_of_pods(job: Job) -> str:
    specs = (role.template.get("spec") or {} for role in job.spec.roles.values())
    return next((str(name) for spec in specs if (name := spec.get("priorityClassName"))), "")


def _queue(spec: queues.QueueSpec) -> model.Queue:
    may = spec.preemption
    return model.Queue(
        groups=_groups(spec),
        cohort=spec.cohort or "",
        strict=spec.order == "Strict",
        stop=spec.stop_policy,
        preemption=model.Preemption(
            may.within_queue, may.reclaim, may.to_borrow, may.to_borrow_up_to
        ),
        when_can_borrow=spec.when_can_borrow,
        when_can_preempt=spec.when_can_preempt,
        exhaustive=spec.other_resources == "Refused",
    )


def _groups(spec: queues.QueueSpec) -> list[model.ResourceGroup]:
    def limit(amounts: queues.Amounts, resource: str) -> Decimal | None:
        return parse_quantity(amounts[resource]) if resource in amounts else None

    groups: dict[frozenset[str], dict[str, dict[str, model.Quota]]] = {}
    for flavor, share in spec.shares.items():
        groups.setdefault(frozenset(share.quota), {})[flavor] = {
            resource: model.Quota(
                parse_quantity(amount),
                limit(share.borrowing_limit, resource),
                limit(share.lending_limit, resource),
            )
            for resource, amount in share.quota.items()
        }
    return list(groups.values())


def _flavor(spec: queues.FlavorSpec) -> model.Flavor:
    return model.Flavor(
        tuple(spec.node_labels.items()),
        tuple(model.Taint(each.key, each.value, each.effect) for each in spec.node_taints),
        tuple(toleration(each.dump()) for each in spec.tolerations),
    )


def toleration(written: Mapping[str, Any]) -> model.Toleration:
    fields = ("key", "operator", "value", "effect")
    return model.Toleration(**{name: str(written[name]) for name in fields if written.get(name)})
