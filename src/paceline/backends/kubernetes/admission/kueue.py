"""Lets Kueue admit jobs: keeps a Workload for each such job, and reports Kueue's answer."""

import asyncio
import time
from collections.abc import Callable, Mapping

from paceline.api.status import Grant, Phase
from paceline.backends.kubernetes import conventions, job_object
from paceline.backends.kubernetes.admission import workloads
from paceline.backends.kubernetes.admission.cluster_cache import ClusterCache
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.replicas.job_pods import JobPods
from paceline.controller.admission import AdmissionDriver
from paceline.controller.backend import StoredJob
from paceline.controller.claims import is_active
from paceline.controller.workqueue import WorkQueue
from paceline.json_types import Json
from paceline.kube.api import ApiError, Resource, unless_absent
from paceline.kube.cache import Cache
from paceline.kube.resources import POD_CLASSES, condition, served_workloads
from paceline.lifecycle.pods.refusals import brief
from paceline.scheduling.admission.external import KueueAnswer, grant_from_kueue, has_outgrown
from paceline.scheduling.catalog import class_of_pods

_PRIORITY = "paceline.dev/priority"  # on a Workload: the job's class or priority, as last copied
_WORKERS = 4
_POD_SECONDS = 0.5


class KueueAdmitter:
    """Implements `ExternalAdmitter`."""

    def __init__(
        self,
        context: Context,
        driver: AdmissionDriver,
        cluster: ClusterCache,
        pods: Mapping[str, JobPods],
        pod_specs: Callable[[str], Mapping[str, Json]],
    ) -> None:
        self.ready = False
        self._context, self._api, self._jobs = context, context.api, context.queue
        self._driver, self._cluster, self._pods, self._pod_specs = driver, cluster, pods, pod_specs
        self._cache: Cache[Json] | None = None
        self._queue = WorkQueue(self._reconcile, _WORKERS)
        self._flavors_read: dict[str, Json] = {}  # the admission whose flavors have been read
        self._errors: dict[str, str] = {}

    @property
    def is_installed(self) -> bool:
        return self._cache is not None

    async def run(self) -> None:
        await self._queue.run()

    async def discover(self, tasks: asyncio.TaskGroup) -> None:
        """Starts or ends the watch of Workloads, when Kueue has been installed or removed."""
        resource, before = await served_workloads(self._api), self._cache
        if self._cache and self._cache.resource != resource:
            self._cache.stop()
            self._cache = None
        if resource and not self._cache:
            cache = Cache(
                self._api,
                resource,
                self._context.namespaces,
                self._on_workload,
                selector=conventions.UID,
                slim=job_object.slim,
                index=_key_of_workload,
            )
            cache.start(tasks)
            while not (cache.synced.is_set() or cache.error):
                await asyncio.sleep(0.02)
            self._cache = cache
            for workload in cache.values():  # its job may have been deleted under no leader
                self._queue.add(_key_of_workload(workload))
        if self._cache is not before:
            self._driver.invalidate()
        self.ready = True

    def has_workload(self, job: StoredJob) -> bool:
        return self._workload(_key(job)) is not None

    def grant(self, job: StoredJob) -> Grant:
        if not is_active(job):
            return Grant()
        roles = job.plan.with_positions(job.status).roles
        return grant_from_kueue(roles, job.status.grant, self._answer(job))

    def committed(self, job: StoredJob) -> None:
        self._queue.add(_key(job))

    def _answer(self, job: StoredJob) -> KueueAnswer:
        if self._cache and not self._cache.synced.is_set():
            return KueueAnswer(f"waits for Kueue: {self._cache.error}", is_known=False)
        error = self._errors.get(key := _key(job))
        if (workload := self._workload(key)) is None:
            return KueueAnswer(error or f"waits for Kueue to admit it from {job.job.spec.queue}")
        admission = workloads.admission(workload)
        has_flavors = self._flavors_read.get(key) == admission
        return KueueAnswer(
            obstacle=workloads.obstacle(workload),
            is_preempted=condition(workload, "Evicted").get("reason") == "Preempted",
            queue=admission.get("clusterQueue", ""),
            counts=workloads.counts(workload),
            flavors_obstacle="" if has_flavors else error or "waits for Kueue's flavors to be read",
        )

    def _workload(self, key: str) -> Json | None:
        return next(iter(self._cache.with_key(key)), None) if self._cache else None

    def _on_workload(self, old: Json | None, new: Json | None) -> None:
        key = _key_of_workload(new or old or {})
        uid = key.partition("/")[2]
        if not (new or self._workload(key)):
            self._flavors_read.pop(key, None)
        if not (old and new):
            self._driver.invalidate(uid)
        self._queue.add(key)
        self._jobs.add(uid)

    async def _reconcile(self, key: str) -> None:
        uid, before = key.partition("/")[2], self._errors.pop(key, None)
        try:
            if self._cache and self._context.leads():
                await self._sync(self._cache, key, uid)
        except ApiError as error:
            if error.code == 409:
                self._queue.add_after(key, 1)  # the watch will bring the newer version
                return
            if uid in self._driver.states:
                self._errors[key] = brief(f"cannot be queued with Kueue: {error}")
            raise
        finally:
            if self._errors.get(key) != before:
                self._jobs.add(uid)

    async def _sync(self, cache: Cache[Json], key: str, uid: str) -> None:
        workload, state = self._workload(key), self._driver.states.get(uid)
        if state and state.admitter is self and key == _key(state.job):
            if workload:
                await self._sync_workload(cache, state.job, workload)
            elif is_active(state.job) and not self._driver.holds_capacity(uid):
                new = await self._new(cache, state.job)
                cache.put(await self._api.create(cache.resource, new))
        elif workload and self._context.jobs.get(uid) is None:
            if self._cluster.pods_of(uid) or not self._cluster.ready:
                self._queue.add_after(key, _POD_SECONDS)
            else:
                await self._remove(cache, workload)

    async def _sync_workload(self, cache: Cache[Json], job: StoredJob, workload: Json) -> None:
        status, now, with_condition = job.status, time.time(), workloads.with_condition
        admission, changed = workloads.admission(workload), None
        is_deleting = "deletionTimestamp" in workload["metadata"]
        has_ended = is_deleting or condition(workload, "Finished")
        is_too_small = admission and has_outgrown(job.plan.roles, workloads.counts(workload))
        if self._driver.holds_capacity(job.uid):
            if status.phase is Phase.RUNNING and not condition(workload, "PodsReady"):
                changed = with_condition(workload, "PodsReady", True, "Started", "it runs", now)
        elif status.final and has_ended:
            return await self._remove_finalizer(cache, workload)
        elif status.final:
            changed = with_condition(workload, "Finished", True, status.phase, status.message, now)
        elif has_ended or job.plan.policy.suspend or is_too_small:
            return await self._remove(cache, workload)
        elif admission and condition(workload, "Evicted"):
            changed = workloads.released(workload, now)
        if changed:
            return cache.put(await self._api.replace(cache.resource, changed, "status"))
        if not workloads.obstacle(workload) and self._flavors_read.get(_key(job)) != admission:
            await self._read_flavors(cache, job, workload)
        has_priority = workload["metadata"].get("annotations", {}).get(_PRIORITY) == _priority(job)
        if not (has_priority and (admission or workloads.asks_for(workload, job.plan))):
            await self._update(cache, job, workload)
        return None

    async def _read_flavors(self, cache: Cache[Json], job: StoredJob, workload: Json) -> None:
        kind = Resource(cache.resource.group_version, "resourceflavors", "ResourceFlavor", False)
        admission, pods = workloads.admission(workload), self._pods[job.uid]
        names = {
            n for each in admission["podSetAssignments"] for n in each.get("flavors", {}).values()
        }
        specs = {name: (await self._api.get(kind, None, name)).get("spec", {}) for name in names}
        pods.additions = workloads.additions(workload, specs)
        self._flavors_read[_key(job)] = admission
        self._jobs.add(job.uid)

    async def _new(self, cache: Cache[Json], job: StoredJob) -> Json:
        owner, pod_specs = self._pods[job.uid].owner, self._pod_specs(job.uid)
        spec, version = job.job.spec, cache.resource.group_version
        priority = {"priority": self._cluster.catalog.priority_of(job.job)}
        classes = Resource(version, "workloadpriorityclasses", "WorkloadPriorityClass", False)
        for kind, name in [
            (classes, spec.priority_class),
            (POD_CLASSES, spec.priority_class or (not spec.priority and class_of_pods(job.job))),
        ]:
            if name and (found := await self._api.find(kind, None, name)):
                priority = workloads.priority_of_class(version, kind, found)
                break
        new = workloads.new(owner, spec.queue or "", job.plan, pod_specs, priority)
        new["metadata"]["annotations"] = {_PRIORITY: _priority(job)}
        return new

    async def _update(self, cache: Cache[Json], job: StoredJob, workload: Json) -> None:
        """Updates a Workload in place, to keep its age. With quota, only its priority changes."""
        if job.uid not in self._pods:
            return  # the job has been deleted while its flavors were read
        new = await self._new(cache, job)
        spec = {"priority": new["spec"]["priority"]}
        kept = workload["spec"]
        if not workloads.admission(workload):
            spec = new["spec"] | {"queueName": kept.get("queueName")}
            kept = {name: value for name, value in kept.items() if not name.startswith("priority")}
        metadata = workload["metadata"]
        notes = metadata.get("annotations", {}) | new["metadata"]["annotations"]
        changed = workload | {"metadata": metadata | {"annotations": notes}, "spec": kept | spec}
        cache.put(await self._api.replace(cache.resource, changed))

    async def _remove(self, cache: Cache[Json], workload: Json) -> None:
        metadata = workload["metadata"]
        if "deletionTimestamp" in metadata:
            return await self._remove_finalizer(cache, workload)
        place = metadata["namespace"], metadata["name"]
        await unless_absent(self._api.delete(cache.resource, *place, uid=metadata["uid"]))
        return None

    async def _remove_finalizer(self, cache: Cache[Json], workload: Json) -> None:
        if patch := workloads.finalizer_patch(workload):
            place = workload["metadata"]["namespace"], workload["metadata"]["name"]
            await unless_absent(self._api.patch(cache.resource, *place, patch))


def _key(job: StoredJob) -> str:
    """The key has the job's namespace too, so that a Workload elsewhere cannot admit the job."""
    return f"{job.job.namespace}/{job.uid}"


def _key_of_workload(workload: Json) -> str:
    return f"{workload['metadata']['namespace']}/{workload['metadata']['labels'][conventions.UID]}"


def _priority(job: StoredJob) -> str:
    return job.job.spec.priority_class or str(job.job.spec.priority)
