"""Defers to a real Kueue: keeps a Workload for each of its jobs, and does as Kueue says."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from paceline.api.status import Grant, Phase
from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.admission import workloads
from paceline.backends.kubernetes.admission.cluster_cache import Survey
from paceline.backends.kubernetes.admission.state import Case
from paceline.backends.kubernetes.job_object import Owner
from paceline.controller.claims import wants
from paceline.controller.workqueue import WorkQueue
from paceline.json_types import Json
from paceline.kube.api import Api, ApiError, Resource
from paceline.kube.cache import Cache
from paceline.kube.resources import POD_CLASSES, served_workloads
from paceline.lifecycle.pods.refusals import brief
from paceline.scheduling.catalog import class_of_pods

KUEUE = "kueue/"  # in a grant, begins the name of a queue of Kueue's
_RANK = "paceline.dev/priority"  # on a Workload: the job's class and priority, as last copied
_WORKERS = 4
_POD_SECONDS = 0.5


@dataclass(frozen=True)
class _Watch:
    resource: Resource
    cache: Cache[Json]
    task: asyncio.Task[None]


class Kueue:
    def __init__(
        self,
        api: Api,
        namespaces: Sequence[str],
        cases: Mapping[str, Case],
        survey: Survey,
        on_change: Callable[[str], None],
        job_of: Callable[[str], Json | None],
        leads: Callable[[], bool],
    ) -> None:
        self.ready = False
        self._api, self._namespaces, self._cases, self._survey = api, namespaces, cases, survey
        self._on_change, self._job_of, self._leads = on_change, job_of, leads
        self._watch: _Watch | None = None
        self._queue = WorkQueue(self._tend, _WORKERS)
        # By the namespace and uid of the job.
        self._workloads: dict[str, Json] = {}
        self._flavored: dict[str, Json] = {}  # the admission whose flavors have been read
        self._troubles: dict[str, str] = {}

    @property
    def is_installed(self) -> bool:
        return self._watch is not None

    async def run(self) -> None:
        await self._queue.run()

    async def discover(self, tasks: asyncio.TaskGroup) -> None:
        resource = await served_workloads(self._api)
        if self._watch and self._watch.resource != resource:
            self._watch.task.cancel()
            self._watch = None
            self._workloads.clear()
        if resource and not self._watch:
            cache = Cache(
                self._api,
                resource,
                self._namespaces,
                self._see,
                selector=conventions.UID,
                slim=job_object.slim,
            )
            task = tasks.create_task(cache.run())
            while not (cache.synced.is_set() or cache.error):
                await asyncio.sleep(0.02)
            self._watch = _Watch(resource, cache, task)
        self.ready = True

    def has(self, owner: Owner) -> bool:
        return _key(owner) in self._workloads

    def tend(self, owner: Owner) -> None:
        self._queue.add(_key(owner))

    def grant_for(self, case: Case) -> Grant:
        crew, key = case.crew, _key(case.crew.owner)
        plan, before, workload = crew.plan, crew.status.grant, self._workloads.get(key)
        if not wants(plan, crew.status):
            return Grant()
        if self._watch and not self._watch.cache.synced.is_set():
            return (
                before if before.sizes else _waiting(f"waits for Kueue: {self._watch.cache.error}")
            )
        trouble = self._troubles.get(key)
        if workload is None:
            return _waiting(trouble or f"waits for Kueue to admit it from {crew.job.spec.queue}")
        if why := workloads.obstacle(workload):
            is_evicted = workloads.condition(workload, "Evicted").get("reason") == "Preempted"
            return replace(_waiting(why), reason="Preempted" if is_evicted else "WaitingForQuota")
        if _has_outgrown(case, workload):
            return _waiting("needs more than Kueue has admitted, and asks anew")
        admission, counts = workloads.admission(workload), workloads.counts(workload)
        if not before.sizes and self._flavored.get(key) != admission:
            return _waiting(trouble or "waits for Kueue's flavors to be read")
        sizes = {name: min(role.desired, counts[name]) for name, role in plan.roles.items()}
        slots = [
            (name, at) for name, role in plan.roles.items() for at in role.indexes(sizes[name])
        ]
        grant = replace(Grant.of(plan.roles, slots), queue=KUEUE + admission["clusterQueue"])
        if len(slots) == len(plan.desired):
            return grant
        lack = f"Kueue has admitted {len(slots)} of its {len(plan.desired)} replicas"
        return replace(grant, shortfall=lack, reason="WaitingForQuota")

    def _see(self, old: Json | None, new: Json | None) -> None:
        workload = new or old
        assert workload
        metadata = workload["metadata"]
        key = f"{metadata['namespace']}/{(uid := metadata['labels'][conventions.UID])}"
        if new:
            self._workloads[key] = new
        elif self._workloads.get(key) is old:
            del self._workloads[key]
            self._flavored.pop(key, None)
        self._queue.add(key)
        self._on_change(uid)

    async def _tend(self, key: str) -> None:
        uid, before = key.partition("/")[2], self._troubles.pop(key, None)
        try:
            if self._watch and self._leads():
                await self._step(self._watch, key, uid)
        except ApiError as error:
            if error.code == 409:
                self._queue.add_after(key, 1)  # the watch will bring what we have missed
                return
            if uid in self._cases:
                self._troubles[key] = brief(f"cannot be queued with Kueue: {error}")
            raise
        finally:
            if self._troubles.get(key) != before:
                self._on_change(uid)

    async def _step(self, watch: _Watch, key: str, uid: str) -> None:
        workload, case = self._workloads.get(key), self._cases.get(uid)
        if case and case.keeper == "kueue" and workload:
            await self._follow(watch, case, workload)
        elif case and case.keeper == "kueue":
            if wants(case.crew.plan, case.crew.status) and not case.holds:
                watch.cache.put(
                    await self._api.create(watch.resource, await self._new(watch, case))
                )
        elif workload and self._job_of(uid) is None:
            if self._survey.pods_of(uid) or not self._survey.ready:
                self._queue.add_after(key, _POD_SECONDS)
            else:
                await self._remove(watch, workload)

    async def _follow(self, watch: _Watch, case: Case, workload: Json) -> None:
        crew, status, now = case.crew, case.crew.status, time.time()
        admission, changed = workloads.admission(workload), None
        is_over = "deletionTimestamp" in workload["metadata"] or workloads.condition(
            workload, "Finished"
        )
        if case.holds:
            if status.phase is Phase.RUNNING and not workloads.condition(workload, "PodsReady"):
                changed = workloads.noting(workload, "PodsReady", True, "Started", "it runs", now)
        elif status.final and is_over:
            return await self._let_go(watch, workload)
        elif status.final:
            changed = workloads.noting(
                workload, "Finished", True, status.phase, status.message, now
            )
        elif is_over or crew.plan.policy.suspend or (admission and _has_outgrown(case, workload)):
            return await self._remove(watch, workload)
        elif admission and workloads.condition(workload, "Evicted"):
            changed = workloads.released(workload, now)
        if changed:
            return watch.cache.put(await self._api.replace(watch.resource, changed, "status"))
        if not workloads.obstacle(workload) and self._flavored.get(_key(crew.owner)) != admission:
            await self._read_flavors(watch, case, workload)
        is_ranked = workload["metadata"].get("annotations", {}).get(_RANK) == _rank_note(case)
        if not (is_ranked and (admission or workloads.asks_for(workload, crew.plan))):
            await self._update(watch, case, workload)
        return None

    async def _read_flavors(self, watch: _Watch, case: Case, workload: Json) -> None:
        kind = Resource(watch.resource.group_version, "resourceflavors", "ResourceFlavor", False)
        admission, owner = workloads.admission(workload), case.crew.owner
        names = {
            n for each in admission["podSetAssignments"] for n in each.get("flavors", {}).values()
        }
        specs = {name: (await self._api.get(kind, None, name)).get("spec", {}) for name in names}
        case.crew.additions = workloads.additions(workload, specs)
        self._flavored[_key(owner)] = admission
        self._on_change(owner.uid)

    async def _new(self, watch: _Watch, case: Case) -> Json:
        crew, version = case.crew, watch.resource.group_version
        job, rank = crew.job, workloads.Rank(crew.job.spec.priority)
        kueues = Resource(version, "workloadpriorityclasses", "WorkloadPriorityClass", False)
        for kind, name in [
            (kueues, job.spec.priority_class),
            (POD_CLASSES, job.spec.priority_class or (not rank.value and class_of_pods(job))),
        ]:
            with _unless_gone():
                if name and not rank.name:
                    value = (await self._api.get(kind, None, name)).get("value", 0)
                    rank = workloads.Rank(value, kind.group_version.split("/")[0], kind.kind, name)
        if not rank.name:
            rank = workloads.Rank(self._survey.catalog.priority_of(job))
        new = workloads.new(
            crew.owner, job.spec.queue or "", crew.plan, case.pods, rank.fields(version)
        )
        new["metadata"]["annotations"] = {_RANK: _rank_note(case)}
        return new

    async def _update(self, watch: _Watch, case: Case, workload: Json) -> None:
        """In place, so that it keeps its age. Once it has quota, only its priority may change."""
        new = await self._new(watch, case)
        spec = {"priority": new["spec"]["priority"]}
        kept = workload["spec"]
        if not workloads.admission(workload):
            spec = new["spec"] | {"queueName": kept.get("queueName")}
            kept = {name: value for name, value in kept.items() if not name.startswith("priority")}
        metadata = workload["metadata"]
        notes = metadata.get("annotations", {}) | new["metadata"]["annotations"]
        changed = workload | {"metadata": metadata | {"annotations": notes}, "spec": kept | spec}
        watch.cache.put(await self._api.replace(watch.resource, changed))

    async def _remove(self, watch: _Watch, workload: Json) -> None:
        metadata = workload["metadata"]
        if "deletionTimestamp" in metadata:
            return await self._let_go(watch, workload)
        with _unless_gone():
            place = metadata["namespace"], metadata["name"]
            await self._api.delete(watch.resource, *place, uid=metadata["uid"])
        return None

    async def _let_go(self, watch: _Watch, workload: Json) -> None:
        if patch := workloads.letting_go(workload):
            metadata = workload["metadata"]
            with _unless_gone():
                await self._api.patch(
                    watch.resource, metadata["namespace"], metadata["name"], patch
                )


@contextlib.contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code != 404:
            raise


def _key(owner: Owner) -> str:
    return f"{owner.namespace}/{owner.uid}"


def _rank_note(case: Case) -> str:
    spec = case.crew.job.spec
    return spec.priority_class or str(spec.priority)


def _waiting(why: str) -> Grant:
    return Grant(shortfall=why, reason="WaitingForQuota")


def _has_outgrown(case: Case, workload: Json) -> bool:
    counts = workloads.counts(workload)
    return any(counts.get(name, 0) < role.least for name, role in case.crew.plan.roles.items())
