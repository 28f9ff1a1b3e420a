"""Admits and grows jobs: first the jobs that need not borrow, and then by priority and age."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from paceline.scheduling.admission.existing import hold_reason, queue_of
from paceline.scheduling.admission.preemption import Level, Preemptor
from paceline.scheduling.admission.quotas import PLANNED, ZERO, Account
from paceline.scheduling.admission.reasons import WaitReasons
from paceline.scheduling.model import Claim
from paceline.scheduling.placement.node_index import Need, NodeInfo, Shape
from paceline.scheduling.snapshot import Allocation, Flavors, JobInfo, Request, Snapshot

_MAX_RESERVATIONS = 4  # of nodes, in one pass
_HIGHEST_PRIORITY = 2**63


def priority_order(job: JobInfo) -> tuple[int, float, str]:
    return -job.claim.priority, job.claim.created, job.claim.key


class AdmissionPass:
    def __init__(self, snapshot: Snapshot, jobs: Sequence[JobInfo], reasons: WaitReasons) -> None:
        """`jobs` must be sorted by `priority_order`."""
        self._snapshot, self._jobs, self._reasons, self._now = snapshot, jobs, reasons, snapshot.now
        self._preemptor = Preemptor(snapshot, jobs)
        self._unfit: set[object] = set()
        self._refused: list[tuple[JobInfo, Request]] = []
        self._heads: dict[str, JobInfo] = {}  # by queue, the job that no other job may overtake
        self._closed: set[Account] = set()  # for the jobs behind such a job
        self._reserved_quota: list[tuple[Account, Decimal]] = []
        self._reserved_nodes: list[tuple[NodeInfo, Need, int]] = []
        self._reserving: list[JobInfo] = []

    def run(self) -> None:
        self._place_granted()
        self._place_unmanaged_pods()
        queues: dict[str, list[JobInfo]] = {}
        for job in reversed([job for job in self._jobs if self._is_waiting(job)]):
            queues.setdefault(job.queue, []).append(job)
        heads = [self._entry(queued[-1]) for queued in queues.values()]
        heapq.heapify(heads)
        while heads:
            queued = queues[heapq.heappop(heads)[-1]]
            self._schedule_job(queued.pop())
            if queued:
                heapq.heappush(heads, self._entry(queued[-1]))
        for job in self._jobs:
            if any(role.spares for role in job.claim.roles.values()):
                self._add_spares(job)
        # The autoscaler may use reserved capacity, because autoscaled jobs shrink on demand.
        for account, amount in self._reserved_quota:
            account.add(PLANNED, -amount)
        for host, need, count in self._reserved_nodes:
            self._snapshot.node_index.take(host, need, -count)
        for job, request in self._refused:
            head = self._heads.get(job.queue, job)
            ahead = next((t for t in (head, *self._reserving) if t is not job), None)
            if ahead and self._snapshot.fits(request):
                _wait_behind(job, ahead, "which has waited for a long time")
            else:
                job.set_reason(*self._reasons.why_waiting(request))

    def _is_waiting(self, job: JobInfo) -> bool:
        claim = job.claim
        if not claim.active or job.reason or (job.allocations and not self._incomplete_roles(job)):
            return False
        if not job.allocations:
            job.queue = queue_of(claim, self._snapshot)
        if why := hold_reason(job, self._snapshot):
            job.set_reason("Held", why)
        return not why

    def _incomplete_roles(self, job: JobInfo) -> list[str]:
        roles = job.claim.roles.items()
        return [n for n, role in roles if n != job.autoscaled_role and job.size(n) < role.desired]

    def _entry(self, job: JobInfo) -> tuple[bool, tuple[int, float, str], str]:
        borrows = False
        if self._snapshot.quotas.ancestors.get(job.queue):
            if job.allocations:
                requests = [self._growth(job, role, 1) for role in self._incomplete_roles(job)]
            else:
                requests = [request for _, request in self._snapshot.choices(job)]
            borrows = not any(request.within_quota(0) for request in requests)
        return borrows, priority_order(job), job.queue

    def _schedule_job(self, job: JobInfo) -> None:
        if job.reason:  # it has been preempted earlier in this pass
            return
        head = self._heads.get(job.queue)
        if head and self._snapshot.queue(job.queue).strict:
            if not job.allocations and (why := self._reasons.why_never_fits(job)):
                job.set_reason("NeverFits", why)
            _wait_behind(job, head, "because its queue is strict")
        elif job.allocations:
            self._grow(job)
        elif self._admit(job):
            self._grow(job)
            self._preemptor.add_candidate(job)

    def _admit(self, job: JobInfo) -> bool:
        snapshot = self._snapshot
        choices = snapshot.choices(job)
        if not (choice := self._choose(job, choices)):
            if why := self._reasons.why_never_fits(job):
                job.set_reason("NeverFits", why)
                return False
            possible = [request for _, request in choices if self._reasons.could_fit(request)]
            request = next((r for r in possible if r.within_quota(-1)), possible[0])
            self._refused.append((job, request))
            self._reserve_for(job, request)
            return False
        flavors, request = choice
        allocations = snapshot.take(request)
        assert allocations
        # Its old replicas count against what the stored grant says, so that must not change yet.
        moves = bool(job.leaving) and request.shapes != job.shapes
        job.promised = moves or any(each.promised for each in allocations)
        job.flavors, job.shapes, job.admitted = flavors, dict(request.shapes), self._now
        return True

    def _choose(
        self, job: JobInfo, choices: list[tuple[Flavors, Request]]
    ) -> tuple[Flavors, Request] | None:
        queue, borrowing = self._snapshot.queue(job.queue), None
        eager = queue.when_can_preempt == "MayStopSearch"
        if self._closed:
            choices = [each for each in choices if self._closed.isdisjoint(each[1].charges())]
        for choice in choices:
            request = choice[1]
            if self._fits(request):
                if queue.when_can_borrow == "MayStopSearch" or request.within_quota(0):
                    return choice
                borrowing = borrowing or choice
            elif eager and not borrowing and self._make_room(request, Level.SUSPEND):
                return choice
        if borrowing or eager:
            return borrowing
        # Among several flavors, take the flavor that needs the mildest preemption.
        for max_level in Level if len(choices) > 1 else [Level.SUSPEND]:
            for choice in choices:
                if self._make_room(choice[1], max_level):
                    return choice
        return None

    def _fits(self, request: Request) -> bool:
        if (equivalence_key := request.equivalence_key) in self._unfit:
            return False
        if not (fits := self._snapshot.fits(request)):
            self._unfit.add(equivalence_key)
        return fits

    def _make_room(self, request: Request, max_level: Level) -> bool:
        if made := self._preemptor.make_room(request, max_level):
            self._unfit.clear()
        return made

    def _growth(self, job: JobInfo, role: str, count: int) -> Request:
        slots = {role: job.missing_slots(role, job.size(role) + count)}
        return Request(job, slots, job.shapes, quota_only=self._snapshot.settings.quota_only)

    def _grow(self, job: JobInfo) -> None:
        """Grows a job to its desired size. It may shrink other jobs, but not suspend them."""
        for role in self._incomplete_roles(job):
            if refused := self._grow_role(job, role, job.claim.roles[role].desired, preempts=True):
                self._refused.append((job, refused))

    def _add_spares(self, job: JobInfo) -> None:
        """Gives a complete job its spares, from the capacity that no waiting job could use."""
        is_behind = job.queue in self._heads and self._snapshot.queue(job.queue).strict
        if not job.allocations or job.promised or job.reason or self._incomplete_roles(job):
            return
        if not (is_behind or hold_reason(job, self._snapshot)):
            for name, role in job.claim.roles.items():
                if role.spares:
                    self._grow_role(job, name, role.desired + role.spares, preempts=False)

    def _grow_role(self, job: JobInfo, role: str, size: int, *, preempts: bool) -> Request | None:
        """Grows a role as far toward `size` as it can. Returns the request that did not fit."""
        count = size
        while count := min(count, size - job.size(role)):
            request = self._growth(job, role, count)
            is_open = self._closed.isdisjoint(request.charges())
            if is_open and (
                self._fits(request) or (preempts and self._make_room(request, Level.SHRINK))
            ):
                self._snapshot.take(request)
            elif not (count := count // 2):
                return request
        return None

    def _reserve_for(self, job: JobInfo, request: Request) -> None:
        """Reserves the capacity that becomes free for a job that has waited for too long."""
        snapshot = self._snapshot
        may_be_overtaken = self._now < job.claim.created + snapshot.settings.overtake_seconds
        if snapshot.queue(job.queue).strict:
            self._heads[job.queue] = job
        if may_be_overtaken or job.queue in self._heads:
            return
        if request.within_quota(-1) and not self._reserve_nodes(request):
            return
        self._heads[job.queue] = job
        for account, amount in request.charges().items():
            if account.room() < amount:
                self._closed.add(account)
            # It may reserve only the quota of its own queue, and none that it would borrow.
            reserved = min(amount, max(account.total - account.used[PLANNED], ZERO))
            account.add(PLANNED, reserved)
            self._reserved_quota.append((account, reserved))

    def _reserve_nodes(self, request: Request) -> bool:
        node_index = self._snapshot.node_index
        if len(self._reserving) >= _MAX_RESERVATIONS:
            return False
        reserved = []
        for role, slots in request.slots.items():
            shape = request.shapes[role]
            if (layout := node_index.nearest_to_free(shape, len(slots))) is None:
                return False
            reserved += [(host, shape.need, count) for host, count in layout]
        for host, need, count in reserved:
            node_index.take(host, need, count)
        self._reserved_nodes += reserved
        self._reserving.append(request.job)
        return True

    def _place_granted(self) -> None:
        """Finds nodes for the granted replicas that have no node yet."""
        for job in self._jobs:
            nodes = job.claim.nodes
            if all(each.host for each in job.allocations.values()):
                continue
            for role in self._snapshot.in_placing_order(job.shapes):
                own = job.allocations.items()
                allocations = [s for at, s in own if at[0] == role and not (s.host or at in nodes)]
                shape = replace(job.shapes[role], charges=())
                near = {slot: each for slot, each in own if each.host}
                placeholder = JobInfo(job.claim, "", self._now, allocations=near)
                placed = self._place(placeholder, shape, len(allocations))
                for allocation, found in zip(allocations, placed, strict=False):
                    allocation.host, allocation.devices = found.host, found.devices

    def _place_unmanaged_pods(self) -> None:
        snapshot = self._snapshot
        pods = snapshot.cluster.unmanaged_pods
        kinds = Counter((tuple(pod.amounts.items()), pod.constraints) for pod in pods)
        for (amounts, constraints), count in kinds.items():
            shape = Shape(snapshot.node_index.need_of(dict(amounts)), (), constraints)
            self._place(JobInfo(Claim("", "", {}, _HIGHEST_PRIORITY), "", self._now), shape, count)

    def _place(self, placeholder: JobInfo, shape: Shape, count: int) -> list[Allocation]:
        """Finds nodes for as many replicas as possible. Only autoscaled jobs shrink for them."""
        placed: list[Allocation] = []
        batch = count
        while batch := min(batch, count - len(placed)):
            slots = [("", len(placed) + n) for n in range(batch)]
            request = Request(placeholder, {"": slots}, {"": shape})
            if self._snapshot.fits(request) or self._make_room(request, Level.AUTOSCALED):
                placed += self._snapshot.take(request) or ()
            else:
                batch //= 2
        return placed


def _wait_behind(job: JobInfo, ahead: JobInfo, why: str) -> None:
    job.set_reason("WaitingInLine", f"waits behind {ahead.claim.name}, {why}")
