"""Every pod of every job: who it belongs to, and the queue of what is to be done to it."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from paceline.api.status import Slot, Status
from paceline.backends.kubernetes import conventions
from paceline.backends.kubernetes.job_object import Owner
from paceline.backends.kubernetes.node_health.monitor import Nodes
from paceline.backends.kubernetes.node_health.witnesses import WitnessNodes
from paceline.backends.kubernetes.replicas.job_pods import Crew
from paceline.backends.kubernetes.replicas.log_tails import Tails
from paceline.backends.kubernetes.replicas.pod_control import Chores
from paceline.backends.kubernetes.replicas.pod_info import Sighting, sight
from paceline.backends.kubernetes.replicas.pod_replica import ABSENT_SECONDS, Member
from paceline.backends.kubernetes.replicas.pod_spec import Site
from paceline.backends.kubernetes.replicas.predecessors import HOLD_SECONDS, Predecessors
from paceline.controller.backend import ReplicaAction, StoredJob
from paceline.controller.workqueue import JobQueue, WorkQueue
from paceline.json_types import Json
from paceline.kube.api import Api
from paceline.kube.cache import Cache
from paceline.kube.resources import PODS, QUOTAS
from paceline.lifecycle.observations import Replica
from paceline.lifecycle.population import Create, Dismiss
from paceline.lifecycle.verdict import delay

_WORKERS = 32
_QUOTA_SECONDS = 2.0
_HOLD_REVIEW_SECONDS = 1.0  # the end of an earlier job's pod is no news of this one
_REST_FACTOR = 4  # so a large job's news take a fifth of the processor at most
_CALM_SECONDS, _LONGEST_DELAY_SECONDS = 0.1, 60.0


class Fleet:
    def __init__(
        self,
        api: Api,
        direct: Api,
        namespaces: Sequence[str],
        site: Site,
        *,
        authority: Callable[[], str],
        turns: JobQueue,
        job_of: Callable[[str], Json | None],
    ) -> None:
        """Jobs are known by their uid. `direct` is a client that nothing holds up."""
        self.crews: dict[str, Crew] = {}
        self.on_change, self._turns = turns.add, turns
        self._vouched: dict[str, dict[str, float]] = {}  # by namespace and node
        self._untold: dict[str, float] = {}  # since when
        self.witnesses = WitnessNodes(site.node)
        self.nodes = Nodes(
            direct, site.node, self._is_missed, self.review_all, lambda: self.witnesses.chosen
        )
        self.predecessors = Predecessors(self.nodes.isolated, self.nodes.outnumbering)
        self.cache = Cache(api, PODS, namespaces, self._see, selector=conventions.UID, slim=sight)
        self.chores = Chores(api, self.cache, site, self.nodes.lost, authority, job_of)
        self._api, self._job_of = api, job_of
        self._began = time.monotonic()
        self._pods: dict[str, dict[tuple[Slot, int], Sighting]] = {}
        self._members = WorkQueue(self._tend, _WORKERS, self._can_wait)
        self._strays = WorkQueue(self._discard, _WORKERS)
        self._shortages = WorkQueue(self._review_shortage, 2)

    async def run(self) -> None:
        """Call it once both the pods and the jobs are known."""
        self._began = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            for queue in (self._members, self._strays, self._shortages):
                tasks.create_task(queue.run())
            tasks.create_task(self._tell_when_calm())
            await self.nodes.run(
                lambda: {
                    (p.node, p.node_address) for p in self.cache.values() if p.node and not p.over
                }
            )

    def track(self, job: StoredJob) -> None:
        if (crew := self.crews.get(job.uid)) is None:
            obj = self._job_of(job.uid)
            assert obj
            owner = Owner.of(obj)
            workdir = obj["metadata"].get("annotations", {}).get(conventions.WORKDIR, "")
            crew = Crew(owner, Tails(self._api, owner), job.job, job.plan, job.status, workdir)
            self.crews[job.uid] = crew
            self.review(job.uid)
        crew.job, crew.status = job.job, job.status
        crew.plan = replace(job.plan, invalid=crew.invalid)

    def rejection(self, uid: str) -> str:
        return self.crews[uid].invalid

    def shortage(self, count: int) -> str:
        """The API server refuses a pod by itself, and the replica then shows why."""
        return ""

    async def prepare(self, job: StoredJob, status: Status) -> None:
        crew, before = self.crews[job.uid], job.status
        if before.replicas and not status.replicas:
            # Whoever waits for the job to rest reads its output next.
            members = list(crew.members.values())
            await asyncio.gather(*(self.chores.keep_tail(crew, m) for m in members))
        if _holds_room(before) and not _holds_room(status):
            await self.chores.ungroup(crew)  # first, since nothing would remind us of it

    def committed(self, job: StoredJob, replicas: list[Replica]) -> None:
        crew = self.crews[job.uid]
        avoided = crew.status.avoided_nodes
        crew.follow(job.status, replicas)
        if job.status.avoided_nodes != avoided:
            self.review(job.uid)  # a pod that waits may be avoiding a node for nothing

    def apply(
        self, job: StoredJob, actions: Sequence[ReplicaAction], replicas: list[Replica]
    ) -> None:
        crew = self.crews[job.uid]
        for action in actions:
            if action.slot in crew.members or isinstance(action, Create):
                self.tend(crew, crew.carry_out(action))
                if isinstance(action, Dismiss):
                    self.on_change(job.uid)
        if any(isinstance(action, Create) for action in actions):
            # Where no supervisor will call, only the next reconcile opens the round.
            all_call = all(role.supervised for role in crew.plan.roles.values())
            (self.mention if all_call else self.tell)(crew)
        for admitted in crew.open_gates():
            self.tend(crew, admitted)
        for replica in replicas if crew.status.final else ():
            if member := crew.members.get(replica.slot):
                member.release |= bool(replica.gone)
                self.tend(crew, member)

    def forget(self, uid: str) -> None:
        self.crews.pop(uid, None)
        self.review(uid)

    def pod(self, job: str, slot: Slot, incarnation: int) -> Sighting | None:
        return self._pods.get(job, {}).get((slot, incarnation))

    def review(self, job: str) -> None:
        """Looks again at each of a job's pods. Of an index, the latest is the replica."""
        for pod in sorted(self._pods.get(job, {}).values(), key=lambda pod: -pod.incarnation):
            self._place(pod)

    def review_all(self) -> None:
        self._vouched.clear()  # or nodes that have left would stay for ever
        for job in self._pods:
            self.review(job)

    def tend(self, crew: Crew, member: Member) -> None:
        self._members.add(f"{crew.owner.uid}/{member.slot[0]}/{member.slot[1]}")

    def observe(self, crew: Crew) -> list[Replica]:
        """While a predecessor may write, no replica is ready to start its ranks."""
        owner, group, now = crew.owner, crew.status.group, time.monotonic()
        replicas = crew.observe(self.nodes.lost, self._vouched.get(owner.namespace, {}))
        due = min((member.alarm(now) for member in crew.members.values()), default=math.inf)
        if due < math.inf:
            self._turns.add_after(owner.uid, due - time.monotonic())
        job = owner.namespace, owner.name
        if now < self._began + HOLD_SECONDS and group and group.present - crew.members.keys():
            self.predecessors.miss(job, self._began)
        if (hold := self.predecessors.hold(job, now)) is None:
            return replicas
        self._turns.add_after(owner.uid, min(hold.until - now, _HOLD_REVIEW_SECONDS))
        return [_held(replica, hold.why) for replica in replicas]

    def hear(self, crew: Crew, member: Member) -> None:
        assert member.pod
        now = member.heard = time.monotonic()
        self.nodes.heard(member.pod.node)
        if now - member.connected_since >= ABSENT_SECONDS:
            crew.vouched = self._vouched.setdefault(crew.owner.namespace, {})[member.pod.node] = now

    def tell(self, crew: Crew, reporter: Member | None = None) -> None:
        """Asks for a turn. A job that starts has news of every replica, and few of them matter."""
        if crew.is_setting_out or (reporter and crew.still_awaits_others(reporter)):
            cost = self._turns.decision_seconds.get(crew.owner.uid, 0)
            self._turns.add_after(crew.owner.uid, _REST_FACTOR * cost)
        else:
            self._turns.add(crew.owner.uid)

    def mention(self, crew: Crew) -> None:
        """Likewise, for what will only change the job's words. They wait while many pods do."""
        if crew.is_setting_out and len(self._members) > _WORKERS:
            self._untold.setdefault(crew.owner.uid, time.monotonic())
        else:
            self.tell(crew)

    async def _tell_when_calm(self) -> None:
        while True:
            await asyncio.sleep(_CALM_SECONDS)
            patience = _LONGEST_DELAY_SECONDS if len(self._members) > _WORKERS else 0
            for uid, since in list(self._untold.items()):
                if time.monotonic() < since + patience:
                    break
                del self._untold[uid]
                self.on_change(uid)

    def _can_wait(self, key: str) -> bool:
        crew = self.crews.get(key.partition("/")[0])
        return crew is None or crew.is_setting_out or crew.status.final

    def _is_missed(self, node: str) -> bool:
        for crew in self.crews.values():
            ending = crew.status.group.ending if crew.status.group else None
            there = (m.pod.node == node for m in crew.members.values() if m.pod and m.pod.running)
            if ending and not ending.planned and ending.kind == "failure" and any(there):
                return True
        return False

    def _is_foreign(self, pod: Sighting) -> bool:
        """Anyone can copy labels, but only the job's own pod has its name in its namespace."""
        if (job := self._job_of(pod.job)) is None:
            return False
        name = conventions.pod_name(job["metadata"]["name"], pod.job, *pod.slot, pod.incarnation)
        names = name, conventions.exact_name(job, *pod.slot)
        return pod.namespace != job["metadata"]["namespace"] or pod.name not in names

    def _see(self, old: Sighting | None, new: Sighting | None) -> None:
        if new and self._is_foreign(new):
            self._strays.add(new.uid)
        elif new:
            self._pods.setdefault(new.job, {})[new.slot, new.incarnation] = new
            if new != old:
                self._place(new)
                if old and old.trouble and (crew := self.crews.get(new.job)):
                    self.tell(crew)
        elif old and (held := self.pod(old.job, old.slot, old.incarnation)) and held.uid == old.uid:
            self._pods.get(old.job, {}).pop((old.slot, old.incarnation), None)
            if not self._pods.get(old.job):
                self._pods.pop(old.job, None)
            member = crew.member_of(old) if (crew := self.crews.get(old.job)) else None
            has_left = bool(member and member.has_left)
            self.predecessors.see_vanish(old, time.monotonic(), has_left=has_left)
            if member:
                member.vanished = True
                self.on_change(old.job)

    def _place(self, pod: Sighting) -> None:
        self.predecessors.see(pod, time.monotonic(), job_is_gone=self._job_of(pod.job) is None)
        crew = self.crews.get(pod.job)
        if crew and crew.see(pod):
            self.tend(crew, crew.members[pod.slot])
        else:
            self._strays.add(pod.uid)
        if crew:
            is_well = not (pod.trouble or pod.exit or pod.over or pod.deleting)
            (self.mention if is_well else self.tell)(crew)

    async def _tend(self, key: str) -> None:
        job, role, index = key.split("/")
        crew = self.crews.get(job)
        if crew is None or (member := crew.members.get((role, int(index)))) is None:
            return
        refusal, obstacle = member.refusal, member.obstacle
        again = await self.chores.tend(crew, member)
        if again is not None:
            self._members.add_after(key, again - time.monotonic())
        if crew.scouts.get(role) is member and (member.pod or member.forget):
            del crew.scouts[role]
            self._try_again(crew)
        elif crew.scouts.get(role) is member and crew.let_go_for(member):
            self._shortages.add_after(job, _QUOTA_SECONDS + delay(crew.shortages))
            for each in crew.members.values():
                self.tend(crew, each)
        if crew.shortage and member.pod and member.dismiss_by is None:
            member.dismiss_by = time.monotonic()
            self.tend(crew, member)
            self.on_change(job)
        if member.forget and member.pod:
            self._strays.add(member.pod.uid)
        if member.forget or (member.refusal, member.obstacle) != (refusal, obstacle):
            self.on_change(job)

    def _try_again(self, crew: Crew) -> None:
        for member in crew.members.values():
            if member.pod is None:
                self.tend(crew, member)

    async def _review_shortage(self, job: str) -> None:
        if (crew := self.crews.get(job)) is None or (shortage := crew.shortage) is None:
            return
        if crew.members and shortage.lasts(await self._api.list(QUOTAS, crew.owner.namespace)):
            self._shortages.add_after(job, _QUOTA_SECONDS)
            return
        crew.shortage = None
        self._try_again(crew)

    async def _discard(self, uid: str) -> None:
        if (pod := self.cache.get(uid)) is None:
            return
        crew, job = self.crews.get(pod.job), self._job_of(pod.job)
        gone = job is None or "deletionTimestamp" in job["metadata"]
        if self._is_foreign(pod):
            await self.chores.release(pod, forget=False)
        # The pods of a job that cannot be read are left as they are.
        elif (crew and not crew.member_of(pod)) or (crew is None and gone):
            await self.chores.discard(pod, stranded=pod.node in self.nodes.lost, job_is_gone=gone)


def _holds_room(status: Status) -> bool:
    return bool(status.replicas or status.grant.sizes)


def _held(replica: Replica, why: str) -> Replica:
    if not replica.report.ready or replica.report.state in ("starting", "running"):
        return replica
    return replace(replica, report=replace(replica.report, ready=False, waiting_for=why))
