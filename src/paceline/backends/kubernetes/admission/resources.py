"""What a cluster shares among jobs, what their pods need, and which scheduler admits each job."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Set
from dataclasses import replace

from paceline.api.status import Grant, Slot
from paceline.backends.kubernetes.admission import pod_groups
from paceline.backends.kubernetes.admission.cluster_cache import ClusterCache, PodUsage
from paceline.backends.kubernetes.admission.kueue import KueueAdmitter
from paceline.backends.kubernetes.admission.placement import constraints_of, demand_of
from paceline.backends.kubernetes.admission.queue_status import QueueStatusPublisher
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.node_health import NodeAddress
from paceline.backends.kubernetes.replicas.pod_spec import PodBuilder
from paceline.backends.kubernetes.replicas.runtime import PodRuntime
from paceline.controller.admission import AdmissionDriver
from paceline.controller.backend import (
    AdmitterChoice,
    Demand,
    Occupancy,
    ResourceProvider,
    StoredJob,
)
from paceline.controller.claims import is_active
from paceline.formats import kueue
from paceline.json_types import Json
from paceline.kube.api import ApiError
from paceline.scheduling.admission.external import AdmitterFacts, choose_admitter
from paceline.scheduling.admission.reasons import Obstacle
from paceline.scheduling.catalog import Catalog
from paceline.scheduling.model import ClusterResources, Settings

log = logging.getLogger(__name__)
_RETRY_SECONDS = 1.0
_DISCOVERY_SECONDS = 10.0


class KubernetesResources(ResourceProvider):
    schedules_in_background = True

    def __init__(
        self,
        context: Context,
        settings: Settings,
        runtime: PodRuntime,
        has_read_all_jobs: Callable[[], bool],
    ) -> None:
        self._installation, self._settings, self._runtime = context.installation, settings, runtime
        self._job_of, self._has_read_all_jobs = context.jobs.get, has_read_all_jobs
        self.driver = driver = AdmissionDriver(self, context.queue)
        self._cache = ClusterCache(
            context.api, context.namespaces, runtime.cache, self._on_usage, driver.invalidate
        )
        self._cache.nodes.share(runtime.witness_nodes.update, NodeAddress.of)
        runtime.on_lost_nodes = driver.request_pass
        self._kueue = KueueAdmitter(context, driver, self._cache, runtime.jobs, self._pod_specs)
        self._pod_groups = pod_groups.PodGroupAdmitter()
        self._publisher = QueueStatusPublisher(context, driver, self._cache)
        self._demands: dict[str, Demand] = {}
        self._first_seen: dict[str, float] = {}
        self._must_list = asyncio.Event()
        self._listed_at = -1.0  # when the latest list of the queues began

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for part in (self._cache, self._kueue, self._publisher, self.driver):
                tasks.create_task(part.run())
            await self._discover(tasks)

    @property
    def catalog(self) -> Catalog:
        return self._cache.catalog

    @property
    def settings(self) -> Settings:
        sees_nodes = self._cache.nodes.synced.is_set()
        return self._settings if sees_nodes else replace(self._settings, quota_only=True)

    def is_ready(self) -> bool:
        return self._cache.ready and self._kueue.ready and self._has_read_all_jobs()

    def resources(self, counted: Set[str]) -> ClusterResources:
        return self._cache.resources(counted, self._runtime.nodes.lost)

    def demand(self, job: StoredJob) -> Demand:
        if (demand := self._demands.get(job.uid)) is None:
            resources, constraints = {}, {}
            for role, pod in self._pod_specs(job.uid).items():
                # The API server will refuse a malformed pod, and say what is wrong with it.
                with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                    resources[role], constraints[role] = demand_of(pod), constraints_of(pod)
            demand = self._demands[job.uid] = Demand(resources, constraints)
        return replace(demand, namespace_labels=self._cache.labels_of(job.job.namespace))

    def occupancy(self, uid: str) -> Occupancy:
        if (pods := self._runtime.jobs.get(uid)) is None:
            left = self._cache.pods_of(uid)
            return Occupancy({p.slot: () for p in left}, {p.slot: p.node for p in left if p.node})
        alive = {slot: replica for slot, replica in pods.replicas.items() if replica.is_alive}
        nodes: dict[Slot, str] = {}
        pending: dict[Slot, Obstacle | None] = {}
        for slot, replica in alive.items():
            if (pod := replica.pod) and pod.node:
                nodes[slot] = pod.node
            elif pod:
                pending[slot] = Obstacle(pod.blocked_reason) if pod.blocked_reason else None
            elif replica.creation.refusal:
                pending[slot] = Obstacle(replica.creation.refusal, is_refusal=True)
        return Occupancy(dict.fromkeys(alive, ()), nodes, pending)

    def choose_admitter(self, job: StoredJob, grant: Grant) -> AdmitterChoice:
        spec, gang = job.job.spec, pod_groups.gang_of(job.job)
        is_listed = self._listed_at >= self._first_seen.setdefault(job.uid, time.monotonic())
        labels = (self._job_of(job.uid) or {}).get("metadata", {}).get("labels", {})
        facts = AdmitterFacts(
            grant=grant,
            is_active=is_active(job),
            names_queue=bool(spec.queue),
            has_own_queue=self.catalog.has_queue(job.job.namespace, spec.queue or "default"),
            may_have_new_names=not is_listed and any(self.catalog.warnings(job.job)),
            kueue_is_installed=self._kueue.is_installed,
            has_workload=self._kueue.has_workload(job),
            has_kueue_label=kueue.QUEUE_LABEL in labels,
            gang_scheduler=gang.name if gang else "",
        )
        match choose_admitter(facts):
            case "kueue":
                return self._kueue
            case "pod-group":
                return self._pod_groups
            case "unknown":
                self._must_list.set()
                return "unknown"
        return "builtin"

    def assign(self, uid: str, grant: Grant, nodes: Mapping[Slot, str]) -> None:
        pods, additions = self._runtime.jobs[uid], self.catalog.pod_additions
        pods.additions = {role: additions(flavors) for role, flavors in grant.flavors.items()}
        pods.preferred_nodes = nodes

    def forget(self, job: StoredJob) -> None:
        self._demands.pop(job.uid, None)
        self._first_seen.pop(job.uid, None)
        self._kueue.committed(job)  # its Workload must be deleted

    def _pod_specs(self, uid: str) -> dict[str, Json]:
        """Returns the spec of each role's pod. The specs cannot change."""
        job, owner = self._runtime.jobs[uid].job, self._runtime.jobs[uid].owner
        builders = {
            role: PodBuilder(job, owner, (role, 0), 1, self._installation, "", ())
            for role in job.spec.roles
        }
        return {role: builder.supervised("", "")["spec"] for role, builder in builders.items()}

    def _on_usage(self, pod: PodUsage | None) -> None:
        """Asks for a pass, unless the job's next reconcile will report the change of its pod."""
        state = self.driver.states.get(pod.job) if pod else None
        if not (state and state.admitter == "builtin"):
            self.driver.request_pass()

    async def _discover(self, tasks: asyncio.TaskGroup) -> None:
        """Keeps looking for Kueue. Lists the queues when a job names a queue that is unknown."""
        while True:
            began, must_list = time.monotonic(), self._must_list.is_set()
            self._must_list.clear()
            try:
                await self._kueue.discover(tasks)
                if must_list:
                    await self._cache.list_queues()
                    self._listed_at = began
                    states = self.driver.states.items()
                    self.driver.invalidate(*(u for u, s in states if s.admitter == "unknown"))
            except ApiError as error:
                log.warning("cannot tell whether Kueue is installed: %s", error)
                self._must_list.set()
                await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._must_list.wait(), _DISCOVERY_SECONDS)
