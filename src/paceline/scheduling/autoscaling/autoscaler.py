"""Shares the capacity that admission has left over among autoscaled jobs.

It first computes the best sizes as if all nodes were one pool. It then moves toward those sizes on
the real nodes, and moves replicas between jobs only where the gain exceeds the loss.
"""

import heapq
import math
from collections.abc import Sequence
from decimal import Decimal

from paceline.scheduling.admission.quotas import PLANNED
from paceline.scheduling.autoscaling.candidates import Candidate, candidates_of
from paceline.scheduling.placement.node_index import NodeInfo
from paceline.scheduling.snapshot import Allocation, JobInfo, Request, Snapshot

_ROUNDS = 3  # each round redistributes the replicas for which a job found no node
_MAX_DONORS = 16  # the jobs that may shrink for one job in one round


def autoscale(snapshot: Snapshot, infos: Sequence[JobInfo]) -> None:
    if autoscaled := [info for info in infos if info.autoscaled_role and info.allocations]:
        _Autoscaler(snapshot, candidates_of(autoscaled, snapshot)).run()


class _Autoscaler:
    def __init__(self, snapshot: Snapshot, jobs: list[Candidate]) -> None:
        self._snapshot, self._jobs = snapshot, jobs
        self._room: dict[str, Decimal] = {}  # below the maximum load
        for resource in {resource for job in jobs for resource, _ in job.shape.need}:
            total, free = snapshot.node_index.totals(resource)
            self._room[resource] = free
            if resource == "cpu" or "/" in resource:
                # Rounded up, or one of eight GPUs would always idle.
                limit = Decimal(math.ceil(total * Decimal(str(snapshot.settings.max_load))))
                # The reserve is for new jobs, so no job shrinks for them while they are new.
                new_jobs = (job for job in jobs if job.is_new)
                limit += sum(dict(job.shape.need).get(resource, 0) * job.least for job in new_jobs)
                self._room[resource] = min(free, limit - total + free)

    def run(self) -> None:
        for _ in range(_ROUNDS):
            self._set_targets()
            self._shrink()
            growers = [job for job in self._jobs if job.target > job.size]
            growers.sort(
                key=lambda job: (job.precedence(), job.target <= job.together, self._slope(job)),
                reverse=True,
            )
            donors = sorted(
                (job for job in self._jobs if job.target < job.size),
                key=lambda job: (job.precedence(), self._slope(job)),
                reverse=True,
            )
            for job in growers:
                while donors and donors[-1].size <= donors[-1].target:
                    donors.pop()
                self._grow(job, donors[: -_MAX_DONORS - 1 : -1])
            if not (stuck := [job for job in growers if job.size < job.target]):
                break
            for job in stuck:
                job.most = job.size
        for job in self._jobs:
            # All at once, since each change costs a restart.
            new = [each for each in job.info.allocations.values() if not each.in_use]
            if job.info.claim.grant.sizes and any(each.promised for each in new):
                for allocation in new:
                    allocation.promised |= allocation.slot[0] == job.info.autoscaled_role

    def _slope(self, job: Candidate) -> float:
        gain = job.utility.of(job.target) - job.utility.of(job.size)
        return gain / (job.target - job.size) / job.weight

    def _affordable(self, job: Candidate, borrow_depth: int = -1) -> int:
        most = min([self._room[resource] // amount for resource, amount in job.shape.need])
        for account, amount in job.shape.charges:
            most = min(most, account.room(PLANNED, borrow_depth) // amount)
        return int(most) if most > 0 else 0

    def _charge(self, job: Candidate, count: int, *, quota: bool = False) -> None:
        for resource, amount in job.shape.need:
            self._room[resource] -= amount * count
        for account, amount in job.shape.charges if quota else ():
            account.add(PLANNED, amount * count)

    def _set_targets(self) -> None:
        """Sets each job's target size. All queues get their own quota before any queue borrows."""
        jobs = self._jobs
        for job in jobs:
            job.target = min(job.least, job.size)
            self._charge(job, job.target - job.size, quota=True)
        for borrow_depth in (0, -1) if self._snapshot.quotas.ancestors else (-1,):
            heap = [step for n in range(len(jobs)) if (step := self._step(n, borrow_depth))]
            heapq.heapify(heap)
            while heap:
                *_, number, size = heapq.heappop(heap)
                job = jobs[number]
                if size - job.target <= self._affordable(job, borrow_depth):
                    self._charge(job, size - job.target, quota=True)
                    job.target = size
                if step := self._step(number, borrow_depth):
                    heapq.heappush(heap, step)
        for job in jobs:
            self._charge(job, job.size - job.target, quota=True)

    def _step(self, number: int, borrow_depth: int) -> tuple[int, float, bool, int, int] | None:
        job = self._jobs[number]
        if job.target >= job.most:
            return None
        most = min(job.most, job.target + self._affordable(job, borrow_depth))
        if not (step := job.utility.step(job.target, most)):
            return None
        gain, size = step
        return -job.info.claim.priority, -gain / job.weight, size > job.size, number, size

    def _is_over(self, job: Candidate) -> bool:
        is_overloaded = any(self._room[resource] < 0 for resource, _ in job.shape.need)
        return is_overloaded or any(account.overdrawn for account, _ in job.shape.charges)

    def _shrink(self) -> None:
        """Removes replicas that do not help, or that exceed the maximum load or a quota."""
        for job in sorted((j for j in self._jobs if j.size > j.target), key=self._slope):
            size, utility = job.size, job.utility
            if size > job.most or utility.of(job.target) > utility.of(size) or self._is_over(job):
                self._remove_replicas(job, size - job.target)
        for job in reversed(self._jobs):
            while job.size > job.role.least and self._is_over(job):
                self._remove_replicas(job, 1)
                job.target = job.least = job.most = job.size

    def _remove_replicas(
        self, job: Candidate, count: int, first: NodeInfo | None = None
    ) -> list[Allocation]:
        allocations = job.info.in_release_order(job.info.autoscaled_role)
        if first:
            allocations.sort(key=lambda each: each.host is not first)
        return self._release(job, allocations[:count])

    def _release(self, job: Candidate, allocations: list[Allocation]) -> list[Allocation]:
        self._snapshot.release(job.info, allocations)
        self._charge(job, -len(allocations))
        return allocations

    def _restore_replicas(self, job: Candidate, allocations: list[Allocation]) -> None:
        self._snapshot.add_each(job.info, allocations)
        self._charge(job, len(allocations))

    def _attainable(self, job: Candidate) -> int:
        size = job.size
        if job.target <= job.together:
            possible = (n for n in range(job.target, size, -1) if self._one_node_request(job, n))
            return next(possible, size)
        low, high = size, min(job.target, size + self._affordable(job))
        if high > low and self._snapshot.fits(job.request(high)):
            return high
        while high - low > 1:
            middle = (low + high) // 2
            fits = self._snapshot.fits(job.request(middle))
            low, high = (middle, high) if fits else (low, middle)
        return low

    def _one_node_request(self, job: Candidate, size: int) -> Request | None:
        """Returns a request for `size` replicas on one node: the job's own node, or another."""
        more, only_node = size - job.size, _only_node(job)
        if more > (affordable := self._affordable(job)):
            return None
        if only_node and only_node.room(job.shape) >= more:
            request = job.request(size)
        elif size <= affordable and job.size + size <= job.role.desired:
            # The old replicas go in a later pass, so that they can pass on their state.
            request = job.request(job.size + size, on_one_node=True)
        else:
            return None
        return request if self._snapshot.fits(request) else None

    def _enlarge(self, job: Candidate, size: int) -> None:
        on_one_node = job.target <= job.together
        request = self._one_node_request(job, size) if on_one_node else job.request(size)
        assert request
        self._charge(job, len(self._snapshot.take(request) or ()))
        if request.on_one_node:
            job.least = job.most = job.size

    def _grow(self, job: Candidate, donors: list[Candidate]) -> None:
        before, utility, precedence = job.size, job.utility, job.precedence()
        size = alone = self._attainable(job)
        only_node = _only_node(job) if job.target <= job.together else None
        taken: list[tuple[Candidate, list[Allocation]]] = []
        for donor in donors if alone < job.target else ():
            if donor.size > donor.target:
                allocations = self._remove_replicas(donor, donor.size - donor.target, only_node)
                taken.append((donor, allocations))
                if (size := self._attainable(job)) == job.target:
                    break
        loss = 0.0
        for donor, allocations in reversed(taken):
            had = donor.size + len(allocations)
            while allocations:
                self._restore_replicas(donor, allocations[-1:])
                if self._attainable(job) < size:
                    self._release(donor, allocations[-1:])
                    break
                allocations.pop()
            borrowed = any(
                a.used[PLANNED] + n * len(allocations) > a.total for a, n in donor.shape.charges
            )
            outranks = (not borrowed, donor.info.claim.priority) < precedence
            if not outranks:
                loss += donor.utility.of(had) - donor.utility.of(donor.size)
        if utility.of(size) - max(utility.of(before), utility.of(alone)) <= loss + 1e-12:
            for donor, allocations in taken:
                self._restore_replicas(donor, allocations)
            size = alone
        if utility.of(size) > utility.of(before):
            self._enlarge(job, size)


def _only_node(job: Candidate) -> NodeInfo | None:
    """Returns the node that holds the whole job, if there is such a node."""
    hosts = {each.host for each in job.info.allocations.values()}
    return hosts.pop() if len(hosts) == 1 else None
