"""A watched cache of what a cluster shares: its nodes, the pods on them, and its queues.

A kind that is not defined, or that the operator may not read, counts as having no objects.
"""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from paceline.api.queues import QueueObject, load_queue_object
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
_Named = tuple[str, dict[str, str]]  # a namespace's name and labels
_Load = defaultdict[str, defaultdict[str, Decimal]]  # by node, then by resource


@dataclass(frozen=True, slots=True)
class PodUsage:
    """What one pod takes from its node. The pod need not belong to a job."""

    uid: str
    job: str  # the uid of its PacelineJob, if it has one
    slot: Slot
    node: str
    amounts: tuple[tuple[str, Decimal], ...]
    unschedulable: model.UnmanagedPod | None  # if Kubernetes has found no node for it

    @staticmethod
    def of(pod: Json) -> "PodUsage | None":
        """Returns None for a pod that has ended."""
        if pod.get("status", {}).get("phase") in _ENDED:
            return None
        spec, labels = pod["spec"], pod["metadata"].get("labels", {})
        # A pod of negative priority is a placeholder. Kubernetes evicts it for any job's pod.
        amounts = {} if spec.get("priority", 0) < 0 else demand_of(spec)
        reasons = (each.get("reason") for each in pod.get("status", {}).get("conditions", ()))
        is_unschedulable = amounts and "nodeName" not in spec and "Unschedulable" in reasons
        index = labels.get(conventions.INDEX, "")
        return PodUsage(
            pod["metadata"]["uid"],
            labels.get(conventions.UID, ""),
            (labels.get(conventions.ROLE, ""), int(index) if index.isdecimal() else 0),
            spec.get("nodeName", ""),
            _interned((*amounts.items(), (model.PODS, Decimal(1)))),
            model.UnmanagedPod(amounts, constraints_of(spec)) if is_unschedulable else None,
        )


@dataclass(frozen=True)
class StoredQueueObject:
    """A Queue, QueueAlias, Flavor or PriorityClass, and the error if it is invalid."""

    name: str
    uid: str
    read: QueueObject | None
    problem: str = ""

    @staticmethod
    def of(obj: Json) -> "StoredQueueObject":
        metadata = obj["metadata"]
        spec = obj.get("spec")
        if obj["apiVersion"] == POD_CLASSES.group_version:
            spec = {key: obj.get(key) for key in ("value", "globalDefault")}
        named = {key: metadata.get(key) for key in ("name", "namespace")}
        manifest = QUEUES.typed({"kind": obj["kind"], "metadata": named, "spec": spec})
        try:
            return StoredQueueObject(metadata["name"], metadata["uid"], load_queue_object(manifest))
        except FieldError as error:
            return StoredQueueObject(metadata["name"], metadata["uid"], None, str(error))


class ClusterCache:
    def __init__(
        self,
        api: Api,
        namespaces: Sequence[str],
        job_pods: Cache[Any],
        on_usage: Callable[[PodUsage | None], None],
        on_queues: Callable[[], None],
    ) -> None:
        """`on_usage` gets the pod that has changed, or None if a node has changed."""
        self._api, self._namespaces = api, namespaces
        self._on_usage, self._on_queues = on_usage, on_queues
        self._catalog: Catalog | None = None
        self._load: _Load = defaultdict(lambda: defaultdict(Decimal))  # by pods of no job
        self._unschedulable: dict[str, model.UnmanagedPod] = {}
        self._pods_by_job: dict[str, dict[str, PodUsage]] = {}
        self.nodes = Cache(api, NODES, [], self._on_node, slim=node_of)
        # Our kinds come last, so that our PriorityClass overrides Kubernetes' of the same name.
        self._queue_objects = {
            kind: Cache(
                api, kind, self._scope(kind), self._on_queue_object, slim=StoredQueueObject.of
            )
            for kind in (POD_CLASSES, *SHARING_KINDS)
        }
        self._labels = Cache(
            api,
            NAMESPACES,
            [],
            self._on_namespace,
            slim=_name_and_labels,
            index=lambda each: each[0],
        )
        job_pods.share(self._on_pod, PodUsage.of)
        others = f"!{conventions.UID}"
        self._caches: list[Cache[Any]] = [
            self.nodes,
            *self._queue_objects.values(),
            Cache(
                api, PODS, namespaces, self._on_pod, slim=PodUsage.of, selector=others, fields=_LIVE
            ),
            self._labels,
        ]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for cache in self._caches:
                tasks.create_task(cache.run())
            await self.nodes.synced.wait()  # a permission may be granted much later
            self._on_usage(None)

    @property
    def ready(self) -> bool:
        return all(
            cache.synced.is_set() or (cache.error and cache.error.code in (403, 404))
            for cache in self._caches
        )

    @property
    def queues(self) -> list[StoredQueueObject]:
        return self._queue_objects[QUEUES].values()

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            listed = (
                each.read for cache in self._queue_objects.values() for each in cache.values()
            )
            invalid = {each.name: each.problem for each in self.queues if each.problem}
            self._catalog = Catalog(filter(None, listed), invalid)
        return self._catalog

    async def list_queues(self) -> None:
        """Lists the queues now. A watch may deliver a new queue later than a job that uses it."""
        for kind, cache in self._queue_objects.items():
            for namespace in self._scope(kind) or [""]:
                with contextlib.suppress(ApiError):
                    for obj in await self._api.list(kind, namespace):
                        cache.put(obj)

    def labels_of(self, namespace: str) -> dict[str, str]:
        return next((labels for _, labels in self._labels.with_key(namespace)), {})

    def pods_of(self, job: str) -> Collection[PodUsage]:
        return self._pods_by_job.get(job, {}).values()

    def resources(self, counted: Collection[str], lost: Collection[str]) -> model.ClusterResources:
        """Returns the nodes and queues. `Node.used` omits the pods of the `counted` jobs."""
        load = defaultdict(self._load.default_factory, {n: a.copy() for n, a in self._load.items()})
        unmanaged_pods = list(self._unschedulable.values())
        for job, pods in self._pods_by_job.items():
            for pod in () if job in counted else pods.values():
                _add(load, pod, 1)
                unmanaged_pods += filter(None, [pod.unschedulable])
        nodes = [
            replace(node, used=dict(load[node.name]), ready=node.ready and node.name not in lost)
            for node in sorted(self.nodes.values(), key=lambda node: node.name)
        ]
        return replace(self.catalog.cluster, nodes=nodes, unmanaged_pods=unmanaged_pods)

    def _scope(self, kind: Resource) -> Sequence[str]:
        return self._namespaces if kind.namespaced else []

    def _on_node(self, old: model.Node | None, new: model.Node | None) -> None:
        if old != new:
            self._on_usage(None)

    def _on_queue_object(
        self, old: StoredQueueObject | None, new: StoredQueueObject | None
    ) -> None:
        if old != new:
            self._catalog = None
            self._on_queues()

    def _on_namespace(self, old: _Named | None, new: _Named | None) -> None:
        if old != new and self.queues:
            self._on_queues()

    def _on_pod(self, old: PodUsage | None, new: PodUsage | None) -> None:
        if old == new:
            return
        if old and old.job:
            del self._pods_by_job[old.job][old.uid]
            if not self._pods_by_job[old.job]:
                del self._pods_by_job[old.job]
        elif old:
            _add(self._load, old, -1)
            self._unschedulable.pop(old.uid, None)
        if new and new.job:
            self._pods_by_job.setdefault(new.job, {})[new.uid] = new
        elif new:
            _add(self._load, new, 1)
            self._unschedulable |= {new.uid: new.unschedulable} if new.unschedulable else {}
        self._on_usage(new or old)


@functools.lru_cache(maxsize=256)
def _interned(amounts: tuple[tuple[str, Decimal], ...]) -> tuple[tuple[str, Decimal], ...]:
    """Returns one shared copy for all pods that request the same."""
    return amounts


def _name_and_labels(obj: Json) -> _Named:
    return obj["metadata"]["name"], obj["metadata"].get("labels", {})


def _add(load: _Load, pod: PodUsage, sign: int) -> None:
    if pod.node:
        for name, amount in pod.amounts:
            load[pod.node][name] += sign * amount
        if not load[pod.node][model.PODS]:
            del load[pod.node]
