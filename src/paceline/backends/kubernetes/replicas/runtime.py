"""The replica runtime of a cluster: it caches the pods of all jobs, and queues the work on them."""

import asyncio
import functools
import hmac
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from paceline.api.overlay import pod_of
from paceline.api.status import Slot, Status
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.context import Context
from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.node_health import NodeMonitor, WitnessNodes
from paceline.backends.kubernetes.replicas import pod_spec
from paceline.backends.kubernetes.replicas.job_pods import JobPods
from paceline.backends.kubernetes.replicas.log_tails import LogTails
from paceline.backends.kubernetes.replicas.names import dns_name
from paceline.backends.kubernetes.replicas.pod_control import PodControl, digest
from paceline.backends.kubernetes.replicas.pod_info import read_pod
from paceline.controller.backend import Authenticated, ReplicaAction, ReplicaRuntime, StoredJob
from paceline.controller.supervisors.messages import Message, Refusal
from paceline.controller.workqueue import WorkQueue
from paceline.frameworks.contract import POD_TRAITS
from paceline.kube.api import Api
from paceline.kube.cache import Cache
from paceline.kube.resources import PODS, QUOTAS
from paceline.lifecycle.health.liveness import LivenessLimits, ReplicaState
from paceline.lifecycle.health.node_loss import HOLD_SECONDS, misses_a_member
from paceline.lifecycle.inputs import Replica
from paceline.lifecycle.pods.predecessors import Predecessors
from paceline.lifecycle.pods.refusals import QUOTA_CHECK_SECONDS
from paceline.lifecycle.pods.replica import PodInfo, PodReplica
from paceline.lifecycle.pods.steps import gates_to_open
from paceline.lifecycle.replica_actions import Create, Dismiss
from paceline.protocol.messages import Hello, Order, Setup, Witnesses

_WORKERS = 32
_HOLD_CHECK_SECONDS = 1.0  # the end of an earlier job's pod does not enqueue this job
_DEFERRED_CHECK_SECONDS, _LONGEST_DEFERRAL_SECONDS = 0.1, 60.0
_NO_ADDRESS_YET = "127.0.0.1"
_REPLACED = "this replica has been replaced"


class PodRuntime(ReplicaRuntime):
    traits = POD_TRAITS
    limits = LivenessLimits(
        absent=60.0,
        needs_witness=True,
        unreachable=15.0,  # longer than it takes to find that a node is lost
        unreachable_message="its supervisor cannot reach the operator; see `kubectl logs {name}`",
        adoption=10.0,
    )

    def __init__(self, context: Context, direct: Api, authority: Callable[[], str]) -> None:
        """`direct` is a client without a rate limit. `authority` returns the certificate."""
        api, namespaces, installation = context.api, context.namespaces, context.installation
        self.jobs: dict[str, JobPods] = {}
        self.on_lost_nodes: Callable[[], None] = lambda: None  # tells the scheduler
        self.witness_nodes = WitnessNodes(installation.node)
        self.nodes = nodes = NodeMonitor(
            direct,
            installation.node,
            self._is_missed,
            self._on_node_health,
            lambda: self.witness_nodes.chosen,
        )
        self.cache = Cache(
            api, PODS, namespaces, self._on_pod, selector=conventions.UID, slim=read_pod
        )
        self._api, self._queue, self._job_of = api, context.queue, context.jobs.get
        self._predecessors = Predecessors(nodes.isolated, nodes.with_quorum)
        self._control = PodControl(context, self.cache, nodes.lost, authority)
        self._began = time.monotonic()
        self._pods: dict[str, dict[tuple[Slot, int], PodInfo]] = {}  # by job, slot and incarnation
        self._deferred: dict[str, float] = {}  # since when a job's reconcile has been deferred
        self._unsynced = WorkQueue(self._sync_replica, _WORKERS, self._can_wait)
        self._strays = WorkQueue(self._discard, _WORKERS)
        self._shortages = WorkQueue(self._check_quota, 2)

    async def run(self) -> None:
        """Works on pods until it is cancelled. Call it when all pods and jobs are known."""
        self._began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for queue in (self._unsynced, self._strays, self._shortages):
                tasks.create_task(queue.run())
            tasks.create_task(self._enqueue_deferred())
            await self.nodes.run(self._nodes_in_use)

    # What the reconciler calls.

    def track(self, job: StoredJob) -> None:
        if (pods := self.jobs.get(job.uid)) is None:
            obj = self._job_of(job.uid)
            assert obj
            owner, notes = Owner.of(obj), obj["metadata"].get("annotations", {})
            tails, workdir = LogTails(self._api, owner), notes.get(conventions.WORKDIR, "")
            pods = JobPods(owner, tails, job.job, job.plan, job.status, workdir)
            self.jobs[job.uid] = pods
            self.resync(job.uid)
        if pods.job is not job.job:
            pods.environments.clear()
        pods.job, pods.plan, pods.status = job.job, job.plan, job.status
        name = pods.owner.namespace, pods.owner.name
        group, now = job.status.group, time.monotonic()
        if now < self._began + HOLD_SECONDS and group and group.present - pods.replicas.keys():
            self._predecessors.note_missing(name, self._began)
        if hold := self._predecessors.hold(name, now):
            self._queue.add_after(job.uid, min(hold.until - now, _HOLD_CHECK_SECONDS))

    def replicas(self, uid: str) -> Iterable[ReplicaState]:
        pods, lost, wall_time = self.jobs[uid], self.nodes.lost, time.time()
        final, is_short = pods.status.final, pods.refusals.shortage is not None
        states = (
            each.state(lost, wall_time, final=final, is_quota_short=is_short)
            for each in pods.replicas.values()
        )
        hold = self._predecessors.hold((pods.owner.namespace, pods.owner.name), time.monotonic())
        return map(hold.applied_to, states) if hold else states

    def rejection(self, uid: str) -> str:
        return self.jobs[uid].refusals.invalid

    async def prepare(self, job: StoredJob, status: Status) -> None:
        pods, before = self.jobs[job.uid], job.status
        if before.replicas and not status.replicas:
            # A client that waits until the job has no replicas reads their output next.
            await self._control.store_tails(pods, *pods.replicas.values())
        if _holds_capacity(before) and not _holds_capacity(status):
            await self._control.delete_pod_group(pods)  # no later status would lead to this

    def apply(
        self, job: StoredJob, actions: Sequence[ReplicaAction], replicas: list[Replica]
    ) -> None:
        pods, now = self.jobs[job.uid], time.monotonic()
        before, pods.status = pods.status, job.status
        if job.status.avoided_nodes != before.avoided_nodes:
            self.resync(job.uid)  # a pending pod may avoid a node that it could use now
        for action in actions:
            if isinstance(action, Create):
                self._sync_later(pods, pods.create(action.slot, action.incarnation))
            elif replica := pods.replicas.get(action.slot):
                replica.apply(action, now)
                self._sync_later(pods, replica)
                if isinstance(action, Dismiss):
                    self._queue.add(job.uid)
        if any(isinstance(action, Create) for action in actions):
            # If a role has no supervisor that will connect, the next reconcile opens the round.
            all_connect = all(role.supervised for role in pods.plan.roles.values())
            self.enqueue(pods, can_defer=all_connect)
        for replica in gates_to_open(job.status, pods.replicas):
            replica.open_gate = True
            self._sync_later(pods, replica)
        for observed in replicas if job.status.final else ():
            if replica := pods.replicas.get(observed.slot):
                replica.release |= bool(observed.gone)
                self._sync_later(pods, replica)

    def forget(self, uid: str) -> None:
        self.jobs.pop(uid, None)
        self.resync(uid)

    # What the supervisor server calls.

    def authenticate(self, hello: Hello) -> Authenticated:
        if (pods := self.jobs.get(hello["job"])) is None:
            # The job has not been read yet, or another operator has it. Its ranks must go on.
            raise ConnectionError
        key = (hello["role"], hello["index"]), hello["incarnation"]
        pod = self._pods.get(hello["job"], {}).get(key)
        if not (pod and hmac.compare_digest(digest(hello["token"]), pod.credential)):
            raise Refusal("no such replica, or wrong credential")
        if (replica := pods.replica_of(pod)) is None or self._is_replaced(replica):
            raise Refusal(_REPLACED)
        accept = functools.partial(self._accept, pods, replica)
        return Authenticated(replica.supervisor, pod.node, accept)

    def setup(self, uid: str, slot: Slot) -> Setup:
        return pod_spec.setup(self.jobs[uid].job, self.jobs[uid].owner, slot)

    def environment(self, uid: str, slot: Slot) -> Mapping[str, str]:
        pods, role = self.jobs[uid], slot[0]
        if role not in pods.environments:
            pods.environments[role] = {v.name: v.value for v in pod_of(pods.job, role).main.env}
        return pods.environments[role]

    def address(self, uid: str, slot: Slot) -> str:
        replica = self.jobs[uid].replicas.get(slot)
        return replica.address if replica else ""

    def peer_address(self, uid: str, slot: Slot) -> str:
        pods = self.jobs[uid]
        # An unwrapped pod is created only after its peers have been told of it.
        if (role := pods.plan.roles[slot[0]]).policy.stable_name or not role.supervised:
            return dns_name(pods.job, pods.owner, slot)
        return self.address(uid, slot) or _NO_ADDRESS_YET

    def deliver(self, uid: str, slot: Slot, order: Order) -> None:
        if (replica := self.jobs[uid].replicas.get(slot)) and order != replica.order:
            replica.take_order(order)
            self._sync_later(self.jobs[uid], replica)
            self._queue.add(uid)

    def leaving(self, uid: str) -> Iterator[tuple[Slot, int]]:
        for each in self.jobs[uid].replicas.values():
            # A container's first process misses a SIGTERM that comes before it has its handler.
            may_miss_signal = each.pod and each.pod.deleting and not each.supervisor.report.round
            if each.dismiss_by is not None or may_miss_signal:
                yield each.slot, each.incarnation

    def witnesses(self, node: str) -> Witnesses | None:
        return self.witness_nodes.for_pod_on(node)

    def _accept(self, pods: JobPods, replica: PodReplica, message: Message) -> bool:
        assert replica.pod
        if self._is_replaced(replica):
            raise Refusal(_REPLACED)
        self.nodes.note_message(replica.pod.node)
        if output := message.get("output"):
            pods.tails.append(replica, output)
        return True

    def _is_replaced(self, replica: PodReplica) -> bool:
        assert replica.pod
        is_predecessor = self._predecessors.is_replaced(replica.pod, time.monotonic())
        return replica.fence or replica.pod.fenced or is_predecessor

    # The changes to pods, and the work that follows from them.

    def resync(self, uid: str) -> None:
        """Looks again at each pod of a job. The latest incarnation in a slot is the replica."""
        for pod in sorted(self._pods.get(uid, {}).values(), key=lambda pod: -pod.incarnation):
            self._assign(pod)

    def _on_node_health(self) -> None:
        self.resync_all()
        self.on_lost_nodes()

    def resync_all(self) -> None:
        for uid in self._pods:
            self.resync(uid)

    def enqueue(self, pods: JobPods, *, can_defer: bool = False) -> None:
        """Asks for a reconcile. Use `can_defer` for a change that affects only the status message.

        Such a reconcile is deferred while the job starts and many pods wait to be created.
        """
        if not pods.status.is_first_start:
            self._queue.add(pods.owner.uid)
        elif can_defer and len(self._unsynced) > _WORKERS:
            self._deferred.setdefault(pods.owner.uid, time.monotonic())
        else:
            self._queue.add_throttled(pods.owner.uid)

    async def _enqueue_deferred(self) -> None:
        while True:
            await asyncio.sleep(_DEFERRED_CHECK_SECONDS)
            longest = _LONGEST_DEFERRAL_SECONDS if len(self._unsynced) > _WORKERS else 0
            for uid, since in list(self._deferred.items()):
                if time.monotonic() < since + longest:
                    break
                del self._deferred[uid]
                self._queue.add(uid)

    def _can_wait(self, key: str) -> bool:
        pods = self.jobs.get(key.partition("/")[0])
        return pods is None or pods.status.is_first_start or pods.status.final

    def _nodes_in_use(self) -> set[tuple[str, str]]:
        return {(p.node, p.node_address) for p in self.cache.values() if p.node and not p.terminal}

    def _is_missed(self, node: str) -> bool:
        failing = (pods for pods in self.jobs.values() if misses_a_member(pods.status))
        replicas = (replica for pods in failing for replica in pods.replicas.values())
        return any(each.pod and each.pod.running and each.pod.node == node for each in replicas)

    def _is_foreign(self, pod: PodInfo) -> bool:
        """Anyone can copy labels, but only the job's own pod has its name in its namespace."""
        if (job := self._job_of(pod.job_uid)) is None:
            return False
        metadata = job["metadata"]
        name = conventions.pod_name(metadata["name"], pod.job_uid, *pod.slot, pod.incarnation)
        names = name, conventions.exact_name(job, *pod.slot)
        return pod.namespace != metadata["namespace"] or pod.name not in names

    def _on_pod(self, old: PodInfo | None, new: PodInfo | None) -> None:
        if new is None:
            assert old
            self._on_removal(old)
        elif self._is_foreign(new):
            self._strays.add(new.uid)
        else:
            self._pods.setdefault(new.job_uid, {})[new.slot, new.incarnation] = new
            if new != old:
                self._assign(new)
                if old and old.blocked_reason and (pods := self.jobs.get(new.job_uid)):
                    self.enqueue(pods)

    def _on_removal(self, pod: PodInfo) -> None:
        of_job, key = self._pods.get(pod.job_uid, {}), (pod.slot, pod.incarnation)
        if key not in of_job or of_job[key].uid != pod.uid:
            return
        del of_job[key]
        if not of_job:
            del self._pods[pod.job_uid]
        has_left = False
        if (pods := self.jobs.get(pod.job_uid)) and (replica := pods.replica_of(pod)):
            replica.vanished, has_left = True, pods.tails.is_complete(replica)
            self._queue.add(pod.job_uid)
        self._predecessors.note_removal(pod, time.monotonic(), has_left=has_left)

    def _assign(self, pod: PodInfo) -> None:
        """Gives a pod to its replica, or else queues the pod to be discarded."""
        pods, now = self.jobs.get(pod.job_uid), time.monotonic()
        self._predecessors.note_pod(pod, now, job_is_gone=self._job_of(pod.job_uid) is None)
        if pods and (replica := pods.update(pod, now)):
            self._sync_later(pods, replica)
        else:
            self._strays.add(pod.uid)
        if pods:
            is_well = not (pod.blocked_reason or pod.exit or pod.terminal or pod.deleting)
            self.enqueue(pods, can_defer=is_well)

    def _sync_later(self, pods: JobPods, *replicas: PodReplica) -> None:
        for replica in replicas:
            self._unsynced.add(f"{pods.owner.uid}/{replica.slot[0]}/{replica.slot[1]}")

    async def _sync_replica(self, key: str) -> None:
        uid, role, index = key.split("/")
        pods = self.jobs.get(uid)
        if pods is None or (replica := pods.replicas.get((role, int(index)))) is None:
            return
        creation, refusals, others = replica.creation, pods.refusals, pods.replicas.values()
        errors = creation.refusal, creation.sandbox_error
        if (recheck := await self._control.sync(pods, replica)) is not None:
            self._unsynced.add_after(key, recheck - time.monotonic())
        if refusals.end_retry(replica):
            self._create_again(pods)
        elif seconds := refusals.begin_shortage(replica, pods.plan, pods.status, others):
            self._shortages.add_after(uid, seconds)
            self._sync_later(pods, *others)
            self._queue.add(uid)
        if replica.forget and replica.pod:
            self._strays.add(replica.pod.uid)
        if replica.forget or (creation.refusal, creation.sandbox_error) != errors:
            self._queue.add(uid)

    def _create_again(self, pods: JobPods) -> None:
        self._sync_later(pods, *(each for each in pods.replicas.values() if each.pod is None))

    async def _check_quota(self, uid: str) -> None:
        if (pods := self.jobs.get(uid)) is None or (shortage := pods.refusals.shortage) is None:
            return
        if pods.replicas and shortage.continues(await self._api.list(QUOTAS, pods.owner.namespace)):
            self._shortages.add_after(uid, QUOTA_CHECK_SECONDS)
        else:
            pods.refusals.shortage = None
            self._create_again(pods)

    async def _discard(self, pod_uid: str) -> None:
        if (pod := self.cache.get(pod_uid)) is None:
            return
        pods, job = self.jobs.get(pod.job_uid), self._job_of(pod.job_uid)
        is_gone = job is None or "deletionTimestamp" in job["metadata"]
        if self._is_foreign(pod):
            await self._control.release(pod, delete=False)
        # The pods of a job that cannot be read are left as they are.
        elif not pods.replica_of(pod) if pods else is_gone:
            await self._control.discard(pod, job_is_gone=is_gone)


def _holds_capacity(status: Status) -> bool:
    return bool(status.replicas or status.grant.sizes)
