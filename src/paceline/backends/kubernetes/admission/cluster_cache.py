"""What a cluster has to share: its nodes, the pods on them, and its queues.

A kind that is not defined, or that the operator may not see, counts as having no objects.
"""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from paceline.api.queues import Sharing, load_sharing
from paceline.api.status import Slot
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.admission.placement import constraints_of, demand_of, node_of
from paceline.errors import FieldError
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError, Resource
from paceline.kube.cache import Cache
from paceline.kube.resources import NAMESPACES, NODES, POD_CLASSES, PODS, QUEUES, SHARING_KINDS
from paceline.scheduling import model
from paceline.scheduling.catalog import Catalog

_ENDED = "Succeeded", "Failed"
_LIVE = ",".join(f"status.phase!={phase}" for phase in _ENDED)
_Named = tuple[str, dict[str, str]]  # a namespace, and its labels
_Load = defaultdict[str, defaultdict[str, Decimal]]  # by node, then by resource


@dataclass(frozen=True, slots=True)
class Tenant:
    """A pod, whoever's it is."""

    uid: str
    job: str  # the uid of its job, if it is one of ours
    slot: Slot
    node: str
    amounts: tuple[tuple[str, Decimal], ...]
    stranger: model.Stranger | None  # if Kubernetes has found no node for it

    @staticmethod
    def of(pod: Json) -> "Tenant | None":
        """None once it has ended."""
        if pod.get("status", {}).get("phase") in _ENDED:
            return None
        spec, labels = pod["spec"], pod["metadata"].get("labels", {})
        # Such a pod only keeps a node warm, and Kubernetes removes it for any of ours.
        amounts = {} if spec.get("priority", 0) < 0 else demand_of(spec)
        reasons = (each.get("reason") for each in pod.get("status", {}).get("conditions", ()))
        waits = amounts and "nodeName" not in spec and "Unschedulable" in reasons
        index = labels.get(conventions.INDEX, "")
        return Tenant(
            pod["metadata"]["uid"],
            labels.get(conventions.UID, ""),
            (labels.get(conventions.ROLE, ""), int(index) if index.isdecimal() else 0),
            spec.get("nodeName", ""),
            _shared((*amounts.items(), (model.PODS, Decimal(1)))),
            model.Stranger(amounts, constraints_of(spec)) if waits else None,
        )


@dataclass(frozen=True)
class Listed:
    """A queue or one of its like."""

    name: str
    uid: str
    read: Sharing | None
    problem: str = ""

    @staticmethod
    def of(obj: Json) -> "Listed":
        metadata = obj["metadata"]
        spec = obj.get("spec")
        if obj["apiVersion"] == POD_CLASSES.group_version:
            spec = {key: obj.get(key) for key in ("value", "globalDefault")}
        named = {key: metadata.get(key) for key in ("name", "namespace")}
        manifest = QUEUES.typed({"kind": obj["kind"], "metadata": named, "spec": spec})
        try:
            return Listed(metadata["name"], metadata["uid"], load_sharing(manifest))
        except FieldError as error:
            return Listed(metadata["name"], metadata["uid"], None, str(error))


class Survey:
    def __init__(
        self,
        api: Api,
        namespaces: Sequence[str],
        ours: Cache[Any],
        on_change: Callable[[Tenant | None], None],
    ) -> None:
        """`ours` holds the jobs' pods. `on_change` is given the pod, if only that has changed."""
        self._api, self._namespaces, self._on_change = api, namespaces, on_change
        self._catalog: Catalog | None = None
        self._labels: dict[str, dict[str, str]] = {}
        self._load: _Load = defaultdict(lambda: defaultdict(Decimal))  # by pods of no job
        self._strangers: dict[str, model.Stranger] = {}
        self._of_jobs: dict[str, dict[str, Tenant]] = {}
        self.nodes = Cache(api, NODES, [], self._see_node, slim=node_of)
        # Ours come last, so that a class of ours counts before Kubernetes' of the same name.
        self._listed = {
            kind: Cache(api, kind, self._scope(kind), self._see_listed, slim=Listed.of)
            for kind in (POD_CLASSES, *SHARING_KINDS)
        }
        ours.share(self._see_pod, Tenant.of)
        others = f"!{conventions.UID}"
        self._caches: list[Cache[Any]] = [
            self.nodes,
            *self._listed.values(),
            Cache(
                api, PODS, namespaces, self._see_pod, slim=Tenant.of, selector=others, fields=_LIVE
            ),
            Cache(api, NAMESPACES, [], self._see_namespace, slim=_name_and_labels),
        ]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for cache in self._caches:
                tasks.create_task(cache.run())
            await self.nodes.synced.wait()  # which may be long after it was first refused
            self._on_change(None)

    @property
    def ready(self) -> bool:
        return all(
            cache.synced.is_set() or (cache.error and cache.error.code in (403, 404))
            for cache in self._caches
        )

    @property
    def sees_nodes(self) -> bool:
        return self.nodes.synced.is_set()

    @property
    def queues(self) -> list[Listed]:
        return self._listed[QUEUES].values()

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            listed = (each.read for cache in self._listed.values() for each in cache.values())
            invalid = {each.name: each.problem for each in self.queues if each.problem}
            self._catalog = Catalog(filter(None, listed), invalid)
        return self._catalog

    async def catch_up(self) -> None:
        """A queue that was made just before a job may reach its watch after the job does."""
        for kind, cache in self._listed.items():
            for namespace in self._scope(kind) or [""]:
                with contextlib.suppress(ApiError):
                    for obj in await self._api.list(kind, namespace):
                        cache.put(obj)

    def labels_of(self, namespace: str) -> dict[str, str]:
        return self._labels.get(namespace, {})

    def pods_of(self, job: str) -> Collection[Tenant]:
        return self._of_jobs.get(job, {}).values()

    def site(self, counted: Collection[str], lost: Collection[str]) -> model.Site:
        """The pods of the jobs that are `counted` are left to their claims."""
        load = defaultdict(self._load.default_factory, {n: a.copy() for n, a in self._load.items()})
        strangers = list(self._strangers.values())
        for job, pods in self._of_jobs.items():
            for pod in () if job in counted else pods.values():
                _add(load, pod, 1)
                strangers += filter(None, [pod.stranger])
        nodes = [
            replace(node, used=dict(load[node.name]), ready=node.ready and node.name not in lost)
            for node in sorted(self.nodes.values(), key=lambda node: node.name)
        ]
        return replace(self.catalog.site, nodes=nodes, strangers=strangers)

    def _scope(self, kind: Resource) -> Sequence[str]:
        return self._namespaces if kind.namespaced else []

    def _see_node(self, old: model.Node | None, new: model.Node | None) -> None:
        if old != new:
            self._on_change(None)

    def _see_listed(self, old: Listed | None, new: Listed | None) -> None:
        if old != new:
            self._catalog = None
            self._on_change(None)

    def _see_namespace(self, old: _Named | None, new: _Named | None) -> None:
        if old:
            self._labels.pop(old[0], None)
        if new:
            self._labels[new[0]] = new[1]
        if old != new:
            self._on_change(None)

    def _see_pod(self, old: Tenant | None, new: Tenant | None) -> None:
        if old == new:
            return
        if old and old.job:
            del self._of_jobs[old.job][old.uid]
            if not self._of_jobs[old.job]:
                del self._of_jobs[old.job]
        elif old:
            _add(self._load, old, -1)
            self._strangers.pop(old.uid, None)
        if new and new.job:
            self._of_jobs.setdefault(new.job, {})[new.uid] = new
        elif new:
            _add(self._load, new, 1)
            self._strangers |= {new.uid: new.stranger} if new.stranger else {}
        self._on_change(new or old)


@functools.lru_cache(maxsize=256)
def _shared(amounts: tuple[tuple[str, Decimal], ...]) -> tuple[tuple[str, Decimal], ...]:
    """One copy for all the pods that ask alike."""
    return amounts


def _name_and_labels(obj: Json) -> _Named:
    return obj["metadata"]["name"], obj["metadata"].get("labels", {})


def _add(load: _Load, pod: Tenant, sign: int) -> None:
    if pod.node:
        for name, amount in pod.amounts:
            load[pod.node][name] += sign * amount
        if not load[pod.node][model.PODS]:
            del load[pod.node]
